"""The planner alone, on the headers of models of real sizes."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.headers import gemma4_header, llama_header, qwen35_header
from treadle.kernels.cpu.free_rows import cpu_free_rows
from treadle.workers.config.cpu_experts import CpuExperts, TensorOverride
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.memory.planner import plan_memory, useful_ram_bytes
from treadle.workers.memory.stage_planner import PipelinePlanner, StageDevice
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import TreadleError

MIB, GIB = 2**20, 2**30


def header(layers, width, inner, heads, kv_heads, vocab, context, format, tied, experts=0):
    shape = layers, width, inner, heads, kv_heads, vocab, context
    return ModelSpec.from_file(llama_header(*shape, lambda _: format, tied, experts))


SMOL = header(30, 576, 1536, 9, 3, 49152, 8192, "Q8_0", tied=True)  # 22.5 KiB of f16 KV for each token
LLAMA_8B = header(32, 4096, 14336, 32, 8, 128256, 131072, "Q4_K", tied=False)  # and 128 KiB


def planned(model, *free_bytes, **settings):
    settings = {"free_ram_bytes": 64 * GIB, "total_ram_bytes": 128 * GIB} | settings
    return plan_memory(WorkerConfig("unused", **settings), model, free_bytes)


@pytest.mark.parametrize("reserve", [{}, {"gpu_reserve_bytes": 0}])
def test_a_larger_context_leaves_room_for_fewer_layers(reserve):
    small = planned(SMOL, 616 * MIB, slots=1, pool_tokens=512, **reserve)
    large = planned(SMOL, 616 * MIB, slots=4, pool_tokens=4 * 8192, **reserve)
    assert small.gpu_layers > large.gpu_layers > 0
    assert sum(run.footprint.pool_bytes for run in large.runs) == 720 * MIB
    assert max(small.gpu_bytes, large.gpu_bytes) <= 616 * MIB


@pytest.mark.parametrize("pool_tokens", [0, 512, 4 * 8192])
def test_from_no_memory_to_a_gibibyte_the_plan_fits_and_layers_never_fall(pool_tokens):
    budgets = range(0, GIB + 1, 16 * MIB)
    plans = [planned(SMOL, budget, pool_tokens=pool_tokens, gpu_reserve_bytes=0) for budget in budgets]
    layers = [chosen.gpu_layers for chosen in plans]
    assert (layers[0], layers[-1], layers) == (0, 30, sorted(layers))
    assert all(chosen.gpu_bytes <= budget and not chosen.problem for chosen, budget in zip(plans, budgets, strict=True))


def test_a_quantised_cache_makes_room_for_more_layers():
    settings = {"slots": 4, "pool_tokens": 4 * 8192}
    unquantised = planned(SMOL, 1012 * MIB, **settings)
    quantised = planned(SMOL, 1012 * MIB, key_type="q8_0", value_type="q8_0", **settings)
    assert unquantised.gpu_layers == 15
    assert quantised.gpu_layers > 22


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_covers_each_layer_once_within_its_budgets_and_gains_from_more_memory(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 40), 256 * rng.randint(1, 8), 256 * rng.randint(1, 30), 8, rng.choice([1, 2, 8])
    model = header(*shape, rng.randint(300, 99999), 2 ** rng.randint(8, 20), rng.choice(["F16", "Q4_K"]), seed % 2)
    free = [int(2 ** rng.uniform(25, 33)) for _ in range(rng.randint(1, 4))]
    settings = {
        "slots": rng.choice([0, 1, 200]),
        "pool_tokens": rng.choice([0, 0, 100, 30000]),
        "key_type": rng.choice(["f16", "q8_0"]),
        "gpu_reserve_bytes": rng.choice([0, 100 * MIB]),
        "tensor_split": rng.choice([(), (), tuple(rng.randint(1, 5) for _ in free)]),
    }
    fewest = 0
    for _ in range(4):
        chosen = planned(model, *free, **settings)
        assert not chosen.problem
        assert [layer for run in chosen.runs for layer in run.layers] == list(range(shape[0]))
        order = [-1 if run.gpu is None else run.gpu for run in chosen.runs]
        assert order == sorted(set(order))
        for run in chosen.gpu_runs:
            assert run.footprint.total_bytes + settings["gpu_reserve_bytes"] <= free[run.gpu]
        assert 0 < chosen.sizes.request_tokens <= min(chosen.sizes.pool_tokens, model.context_tokens)
        assert fewest <= chosen.gpu_layers
        fewest = chosen.gpu_layers
        free[rng.randrange(len(free))] += int(2 ** rng.uniform(20, 31))


def test_a_huge_context_is_cut_to_the_memory_that_the_layers_leave():
    chosen = planned(LLAMA_8B, 8 * GIB)
    assert chosen.gpu_layers == 32
    assert (chosen.sizes.slots, chosen.sizes.batch_tokens, chosen.sizes.busy_tokens) == (64, 2048, 512)
    assert 16384 < chosen.sizes.request_tokens == chosen.sizes.pool_tokens < 32768
    assert 0 <= 8 * GIB - 500_000_000 - chosen.gpu_bytes < 3 * MIB  # a page is 2 MiB


def test_a_model_too_large_for_one_gpu_spreads_over_two_before_it_takes_to_the_cpu():
    one, two = planned(LLAMA_8B, 4 * GIB), planned(LLAMA_8B, 4 * GIB, 4 * GIB)
    assert [run.gpu for run in one.runs] == [None, 0]
    assert (one.sizes.slots, one.sizes.batch_tokens, one.sizes.busy_tokens) == (16, 256, 64)
    assert [run.gpu for run in two.runs] == [0, 1]


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"gpu_layers": 999, "tensor_split": (3, 1)}, {0: 24, 1: 8}),
        ({"gpu_layers": 8, "tensor_split": (1, 1)}, {None: 24, 0: 4, 1: 4}),
        ({"tensor_split": (1, 0)}, {0: 32}),
        ({"gpu_layers": 0}, {None: 32}),
    ],
)
def test_the_flags_override_the_placement(settings, layers):
    chosen = planned(LLAMA_8B, 24 * GIB, 24 * GIB, **settings)
    assert {run.gpu: len(run.layers) for run in chosen.runs} == layers


@pytest.mark.parametrize(
    ("settings", "slots_pool_request"),
    [
        ({}, (16, 16 * 8192, 8192)),
        ({"slots": 2, "request_tokens": 100}, (2, 208, 100)),
        ({"pool_tokens": 1000}, (16, 1008, 1000)),
        ({"free_ram_bytes": 0}, (16, 1024, 1024)),
        ({"free_ram_bytes": 0, "request_tokens": 4096}, (16, 4096, 4096)),
    ],
)
def test_on_the_cpu_sizes_follow_the_flags_then_the_model_and_the_memory(settings, slots_pool_request):
    sizes = planned(SMOL, **settings).sizes
    assert (sizes.slots, sizes.pool_tokens, sizes.request_tokens) == slots_pool_request


def test_on_the_cpu_a_default_pool_takes_a_quarter_of_what_the_weights_leave():
    assert planned(SMOL, free_ram_bytes=(137 + 4 * 720) * MIB).sizes.pool_tokens == pytest.approx(32768, abs=16)


def test_what_cannot_fit_is_named():
    assert "180.0 GiB of RAM" in planned(SMOL, pool_tokens=2**23).problem
    assert "use -ngl auto" in planned(LLAMA_8B, 4 * GIB, gpu_layers=99).problem
    assert "the weights on the CPU need 4,309 MiB" in planned(LLAMA_8B, total_ram_bytes=4 * GIB).problem


@pytest.mark.parametrize(
    ("settings", "is_long"),
    [
        ({"free_ram_bytes": 5 * GIB}, True),
        ({"request_tokens": 2048, "is_context_settled": True}, True),
        ({"request_tokens": 4096}, False),
        ({"request_tokens": 4097}, True),
        ({"pool_tokens": 4096}, False),  # as llama-server's -c 4096
        ({"pool_tokens": 4096, "request_tokens": 4096, "is_context_settled": True}, False),
        ({"pool_tokens": 4097}, True),
    ],
)
def test_only_a_flag_chooses_between_longropes_factors(settings, is_long):
    model = replace(LLAMA_8B, rope=replace(LLAMA_8B.rope, orig_tokens=4096))
    assert planned(model, **settings).sizes.has_long_rope == is_long


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"request_tokens": 9000}, "limit of 8192"),
        ({"request_tokens": 2048, "pool_tokens": 1024}, "--ctx-size 1024"),
        ({"tensor_split": (1, 1)}, "2 shares for 1 GPUs"),
    ],
)
def test_flags_that_disagree_are_refused(settings, words):
    with pytest.raises(TreadleError, match=words):
        planned(SMOL, GIB, **settings)


@pytest.mark.parametrize(
    ("model", "threads", "slots_batch_busy"),
    [
        (SMOL, 1, (16, 256, 64)),
        (SMOL, 2, (16, 256, 64)),
        (LLAMA_8B, 2, (16, 256, 64)),
        (SMOL, 4, (32, 512, 128)),
        (SMOL, 128, (64, 2048, 512)),
        (LLAMA_8B, 16, (16, 256, 64)),
        (LLAMA_8B, 32, (32, 512, 128)),
    ],
)
def test_more_threads_take_larger_steps_and_sooner_with_a_small_model(model, threads, slots_batch_busy):
    sizes = planned(model, threads=threads).sizes
    assert (sizes.slots, sizes.batch_tokens, sizes.busy_tokens) == slots_batch_busy


def test_drafts_grow_only_once_threads_outrun_the_memory():
    assert [cpu_free_rows(threads) for threads in (1, 2, 8, 32, 128)] == [5, 5, 5, 10, 20]


def test_only_the_experts_that_a_token_uses_count_as_active():
    mixtral = header(32, 4096, 14336, 32, 8, 32000, 32768, "Q4_K", tied=False, experts=8)
    assert mixtral.active_parameters == pytest.approx(12.9e9 - 2 * 32000 * 4096, rel=0.01)


def test_flags_beat_the_threads_and_a_small_pool_gets_no_more_slots():
    sizes = planned(SMOL, threads=64, slots=3, batch_tokens=100).sizes
    assert (sizes.slots, sizes.batch_tokens, sizes.busy_tokens) == (3, 100, 100)
    assert planned(SMOL, threads=64, pool_tokens=4096).sizes.slots == 16


@pytest.mark.parametrize("model", [SMOL, LLAMA_8B])
@pytest.mark.parametrize("ram_gib", [1, 6, 16, 256])
@pytest.mark.parametrize("gpus", [(), (600 * MIB,), (4 * GIB,)])
def test_threads_change_no_layer_or_context_and_add_little_memory(model, ram_gib, gpus):
    few, many = (planned(model, *gpus, threads=threads, free_ram_bytes=ram_gib * GIB) for threads in (2, 128))
    assert [run.layers for run in many.runs] == [run.layers for run in few.runs]
    assert (many.sizes.pool_tokens, many.sizes.request_tokens) == (few.sizes.pool_tokens, few.sizes.request_tokens)
    assert many.runs[0].footprint.total_bytes - few.runs[0].footprint.total_bytes <= ram_gib * GIB / 20


@pytest.mark.parametrize(("settings", "tokens"), [({}, 16384), ({"pool_tokens": 50000}, 50000)])
def test_the_ram_that_is_called_useful_gives_an_ample_context(settings, tokens):
    ram_bytes = useful_ram_bytes(WorkerConfig("unused", **settings), LLAMA_8B)
    chosen = planned(LLAMA_8B, free_ram_bytes=ram_bytes, **settings)
    assert tokens <= chosen.sizes.request_tokens < 1.1 * tokens
    assert chosen.runs[0].footprint.total_bytes < ram_bytes


def following(advice, settings):
    """The settings once the advised flags are added to the command line."""
    names = {"--ctx-size": "pool_tokens", "--request-ctx": "request_tokens", "-ctk": "key_type", "-ctv": "value_type"}
    changed = dict(settings)
    words = advice.split()
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if (flag, value) == ("-ngl", "auto"):
            changed["gpu_layers"] = None
        elif flag == "--gpu-reserve":
            changed["gpu_reserve_bytes"] = int(value.removesuffix("MB")) * 10**6
        else:
            changed[names[flag]] = int(value) if value.isdigit() else value
    return changed


@pytest.mark.tier2
def test_every_piece_of_advice_gives_a_plan_that_fits():
    rng = random.Random(0)
    followed = Counter()
    for _ in range(120):
        model = rng.choice([SMOL, LLAMA_8B])
        free = [rng.choice([600 * MIB, GIB, 2 * GIB, 6 * GIB, 8 * GIB]) for _ in range(rng.randint(0, 2))]
        request_tokens = rng.choice([0, 1000, model.context_tokens])
        settings = {
            "request_tokens": request_tokens,
            "pool_tokens": rng.choice([0, request_tokens, 2**17, 2**23]),
            "slots": rng.choice([0, 4, 64]),
            "gpu_layers": rng.choice([None, 8, 99, 99]),
            "gpu_reserve_bytes": rng.choice([0, 500 * 10**6, 2 * GIB]),
            "total_ram_bytes": rng.choice([6 * GIB, 128 * GIB]),
            "free_ram_bytes": 5 * GIB,
            "needs_gpu": bool(free) and rng.random() < 0.3,
        }
        problem = planned(model, *free, **settings).problem
        problem, _, stages = problem.partition(". Pipeline stages")[0].partition(". --pipeline-parallel-size ")
        if stages:
            assert not free, "stages would take the GPUs"
            config = WorkerConfig("unused", **settings)
            nodes = [StageDevice("", settings["free_ram_bytes"])] * int(stages.split()[0])
            assert not PipelinePlanner(config, model).plan(nodes).problem, (settings, free)
            followed["--pipeline-parallel-size"] += 1
        if not problem or "a smaller file" in problem:
            continue
        for advice in problem.rpartition(": use ")[2].split(", or "):
            chosen = planned(model, *free, **following(advice, settings))
            assert not chosen.problem and (chosen.gpu_layers or not settings["needs_gpu"]), (settings, free, advice)
            followed.update(advice.split()[::2])
    flags = {"-ngl", "--ctx-size", "--request-ctx", "-ctk", "-ctv", "--gpu-reserve", "--pipeline-parallel-size"}
    assert followed.keys() == flags


def test_the_advised_context_is_the_largest_that_fits():
    settings = {"request_tokens": 131072, "slots": 4, "gpu_layers": 99}
    tokens = int(re.search(r"--request-ctx (\d+)", planned(LLAMA_8B, 8 * GIB, **settings).problem)[1])
    assert not planned(LLAMA_8B, 8 * GIB, **settings | {"request_tokens": tokens}).problem
    assert planned(LLAMA_8B, 8 * GIB, **settings | {"request_tokens": tokens + 16}).problem


@pytest.mark.parametrize("pool_tokens", [512, 3000, 7777, 50_000, 99_000, 131_072])
def test_the_memory_that_is_said_to_hold_every_layer_does(pool_tokens):
    reason = planned(LLAMA_8B, GIB, pool_tokens=pool_tokens).reasons[0]
    amount, unit = re.search(r"All would fit on one GPU with ([\d,.]+) (\w+)", reason).groups()
    free_bytes = int(float(amount.replace(",", "")) * {"MiB": MIB, "GiB": GIB}[unit])
    assert planned(LLAMA_8B, free_bytes, pool_tokens=pool_tokens).gpu_layers == 32


def test_weights_and_a_pool_that_fit_only_apart_are_refused_together():
    """The weights take 4.2 GiB, and 32,768 tokens take 4."""
    problem = planned(LLAMA_8B, pool_tokens=32768, total_ram_bytes=6 * GIB).problem
    assert "needs 4,096 MiB of RAM, beside" in problem
    assert "--ctx-size" in problem
    assert not planned(LLAMA_8B, pool_tokens=32768, total_ram_bytes=9 * GIB).problem
    assert not planned(LLAMA_8B, free_ram_bytes=6 * GIB, total_ram_bytes=6 * GIB).problem


def in_format(name):
    return lambda _: name


MIXTURE = ModelSpec.from_file(qwen35_header(40, 2048, 16, 2, 32, 1024, in_format("Q4_K"), inner=512, experts=256))
GEMMA_31B = ModelSpec.from_file(gemma4_header(60, 6, 5376, 21504, 32, (16, 4), 1024, 1024, in_format("Q4_K")))
GEMMA_E2B = ModelSpec.from_file(
    gemma4_header(35, 5, 1536, 6144, 8, (1, 1), 512, 1024, in_format("Q4_K"), shared_layers=20, per_layer_size=256)
)


def test_experts_leave_the_gpu_before_layers_do_and_no_more_than_must():
    plans = [planned(MIXTURE, free_mib * MIB) for free_mib in (1500, 4096, 8192, 16384, 32768)]
    assert [plan.gpu_layers == 40 for plan in plans] == [False, True, True, True, True]
    counts = [len(plan.cpu_expert_layers) for plan in plans]
    assert counts[0] == plans[0].gpu_layers > 0
    assert counts[1] > counts[2] > counts[3] > counts[4] == 0
    assert not any(plan.problem for plan in plans)

    plan = plans[2]
    assert plan.cpu_expert_layers == list(range(counts[2]))
    assert plan.gpu_bytes <= 8 * GIB - 500_000_000
    on_cpu = plan.runs[0]
    assert (on_cpu.gpu, len(on_cpu.layers), on_cpu.footprint.pool_bytes) == (None, 0, 0)
    assert on_cpu.footprint.weight_bytes == pytest.approx(counts[2] * 256 * 3 * 2048 * 512 * 4.5 / 8, rel=0.06)
    assert plan.sizes.request_tokens >= 16384
    one_fewer = planned(MIXTURE, 8 * GIB, gpu_layers=99, pool_tokens=16384, cpu_experts=CpuExperts(counts[2] - 1))
    assert "--cpu-moe" in one_fewer.problem


def test_a_flag_that_cannot_apply_to_the_model_is_named():
    plan = planned(SMOL, 8 * GIB, cpu_experts=CpuExperts(3), state_checkpoints=5)
    assert [warning.split()[0] for warning in plan.warnings] == ["--cpu-moe", "--state-checkpoints"]


def test_unified_memory_is_not_spent_twice():
    shared = {"free_ram_bytes": 3 * GIB, "total_ram_bytes": 4 * GIB}
    assert not planned(LLAMA_8B, 3 * GIB, **shared).problem
    assert "the GPU and the CPU share" in planned(LLAMA_8B, 3 * GIB, has_unified_memory=True, **shared).problem


def test_a_model_with_a_window_on_every_layer_fills_a_gpu_as_a_plain_one_does():
    file = llama_header(32, 3072, 8192, 32, 32, 32064, 4096, lambda _: "Q4_K", tied=False)
    plain = planned(ModelSpec.from_file(file), 80 * GIB)
    file.metadata.update({"llama.attention.sliding_window": 2047, "llama.attention.sliding_window_pattern": 0})
    windowed = planned(ModelSpec.from_file(file), 80 * GIB)
    assert windowed.sizes.window_pool_tokens == windowed.sizes.pool_tokens
    assert windowed.sizes.pool_tokens == pytest.approx(plain.sizes.pool_tokens, rel=0.01)
    assert windowed.runs[0].footprint.state_bytes > 70 * GIB


@pytest.mark.parametrize(
    ("first_layers", "overrides", "expected"),
    [
        (99, [], range(40)),
        (3, [], range(3)),
        (None, [("exps", "CPU")], range(40)),
        (1, [(r"\.3[0-9]\.ffn_(up|down)_exps", "CPU")], [0, *range(30, 40)]),
        (None, [(r"blk\.[0-9]\.", "CUDA0"), ("exps", "CPU")], range(10, 40)),
        (None, [("token_embd", "CPU")], []),
    ],
)
def test_flags_choose_the_layers_whose_experts_are_on_the_cpu(first_layers, overrides, expected):
    cpu_experts = CpuExperts(first_layers, tuple(TensorOverride(*entry) for entry in overrides))
    plan = planned(MIXTURE, 80 * GIB, cpu_experts=cpu_experts)
    assert (plan.gpu_layers, plan.cpu_expert_layers) == (40, list(expected))
    assert [warning.split(" has no effect")[0] for warning in plan.warnings] == ["-ot token_embd=CPU"][: not expected]


@pytest.mark.parametrize("free_bytes", [(), (80 * GIB,)])
def test_gemma_4_31b_needs_whole_pools_for_only_its_global_layers(free_bytes):
    global_bytes = 10 * 32768 * 4 * 512 * 2 * 2
    window_bytes = 50 * 1024 * 16 * 256 * 2 * 2
    plan = planned(GEMMA_31B, *free_bytes, slots=1, pool_tokens=32768)
    [run] = plan.runs
    assert 1 <= run.footprint.pool_bytes / (global_bytes + window_bytes) < 1.15
    assert (plan.checkpoints, plan.checkpoint_bytes) == (0, 0)
    with_two = planned(GEMMA_31B, *free_bytes, slots=1, pool_tokens=32768, state_checkpoints=2)
    assert with_two.checkpoint_bytes == with_two.runs[0].footprint.pool_bytes - run.footprint.pool_bytes
    assert with_two.checkpoint_bytes == pytest.approx(2 * window_bytes, rel=0.1)


@pytest.mark.parametrize(("model", "fewest_slots"), [(MIXTURE, 4), (GEMMA_31B, 16)], ids=["states", "windows"])
def test_states_and_windows_leave_most_of_scarce_memory_to_the_pool(model, fewest_slots):
    for gpu_gib, ram_gib in [(24, 64), (80, 64), (0, 24), (0, 64)]:
        plan = planned(model, *[gpu_gib * GIB][:gpu_gib], free_ram_bytes=ram_gib * GIB)
        [run] = plan.runs
        spare_bytes = (gpu_gib or ram_gib) * GIB - run.footprint.weight_bytes
        assert 0.05 < run.footprint.state_bytes / spare_bytes <= 0.25
        assert run.footprint.pool_bytes <= spare_bytes * (1 if gpu_gib else 0.5)
        assert plan.sizes.request_tokens >= 16384
        assert plan.sizes.slots >= fewest_slots


def test_layers_that_share_a_cache_stay_on_one_device():
    plans = [
        planned(GEMMA_E2B, 8 * GIB, gpu_layers=5),
        planned(GEMMA_E2B, 8 * GIB, 8 * GIB, tensor_split=(1, 1)),
        *(planned(GEMMA_E2B, free_mib * MIB, free_mib * MIB) for free_mib in range(700, 1900, 200)),
    ]
    starts = {run.layers.start for plan in plans for run in plan.runs}
    assert max(starts) == 13  # the last layer with a window that has a cache of its own
    assert plans[0].gpu_layers == 22

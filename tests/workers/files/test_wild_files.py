"""Seeded damage to a file of each architecture: it is refused in one line, or else it loads and runs."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tests.support.architectures import CONFIGS, TOKENS, converted, write_without_torch
from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.batch_defaults import CPU_BATCH_DEFAULTS
from treadle.workers.memory.planner import sizes_for
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.runtime.loading import build_engine
from treadle.workers.text.tokenizer import Tokenizer

NAMES = ["llama", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "smollm3", "qwen3_vl"]
NAMES += ["qwen3_5_moe", "gemma4_text", "gpt_oss", "deepseek_v3", "lfm2"]
NUMBERS = [0, -1, 1, 2, 3, 7, 2**31, 2**64 - 1, 1.0, 0.5, -1.0, 1e-45, 3e38, 1e308, 5e-324, float("inf"), float("nan")]
OTHERS = [
    True,
    "",
    "a\nb",
    "llama",
    "gemma3",
    "yarn",
    [],
    ["a"],
    [np.ones(1)],
    np.ones(0),
    np.ones(2, bool),
    np.ones(390),
]
UNWRITTEN = (
    "expert_count expert_used_count attention.sliding_window attention.sliding_window_pattern attention.scale "
    "rope.freq_base_swa rope.scaling.factor rope.scaling.type rope.scaling.yarn_ext_factor final_logit_softcapping"
)


def damage_keys(file, rng):
    metadata, own = dict(file.metadata), file.text("general.architecture")
    for _ in range(rng.randint(1, 2)):
        key = rng.choice([*metadata, *(f"{own}.{suffix}" for suffix in UNWRITTEN.split())])
        metadata[key] = rng.choice(rng.choice([NUMBERS, NUMBERS, OTHERS]))
        if rng.random() < 0.15:
            del metadata[key]
    return replace(file, metadata=metadata)


def damage_bytes(file, rng):
    data = bytearray(file.path.read_bytes())
    end = min(tensor.offset_bytes for tensor in file.tensors.values())
    at = rng.choice([rng.randrange(1000), end - rng.randrange(1500)])  # the model's keys, and the tensors' directory
    data[at] = rng.choice([0, 1, 255, data[at] ^ 1, rng.randrange(256)])
    (path := file.path.with_name("damaged.gguf")).write_bytes(data)
    return open_gguf(path)


def load_and_run(file, backend):
    spec = ModelSpec.from_file(file)
    Tokenizer.from_file(file).encode("Hello <|im_end|>\n", add_special=True, parse_special=True)
    sizes = sizes_for(WorkerConfig(str(file.path), 1, 32, 32, 1, batch_tokens=8), spec, 32, CPU_BATCH_DEFAULTS)
    model = build_engine(file, spec, sizes, [backend] * spec.num_layers, lambda _: None).model
    model.add_lone_sequence(TOKENS[:4], 0, outputs=1)
    model.forward()


@pytest.mark.tier2
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Absurd numbers overflow.
@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_refused_or_runs_without_large_allocations(tmp_path, name):
    write_without_torch(tmp_path, CONFIGS[name])
    whole, backend = open_gguf(converted(tmp_path, "Q8_0")), open_backend("auto", 1)
    rng, refused, rounds = random.Random(name), 0, 60
    load_and_run(whole, backend)
    tracemalloc.start()
    try:
        for _ in range(rounds):
            try:
                load_and_run(rng.choice([damage_keys, damage_keys, damage_bytes])(whole, rng), backend)
            except ModelError as error:
                assert str(tmp_path) in str(error) and "\n" not in str(error)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert 0 < refused < rounds

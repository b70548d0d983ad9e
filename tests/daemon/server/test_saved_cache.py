"""A daemon with a folder for KV pages, as its operator and its clients see it."""

import fcntl
import random
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.cards import Cards
from tests.support.models import write_tiny_model
from tests.support.page_store import entry_files
from tests.support.server import TREADLE, eventually, serving
from treadle.workers.page_store.disk_store import FOLDER_NAME

KEYS = "--api-key", "ann-key,bob-key", "--admin-key", "root-key"


def prompt(seed):
    return random.Random(seed).choices(range(3, 384), k=100)


def complete(server, seed, **fields):
    """The answer's bits, and how many of its prompt's tokens were cached."""
    body = {"prompt": prompt(seed), "n_predict": 8, "seed": 1, "n_probs": 2, "ignore_eos": True} | fields
    reply = server.ask("/completion", body)
    return reply["completion_probabilities"], reply["timings"]["cache_n"]


def slot(server, action, number=0, **body):
    return server.post(f"/slots/{number}?action={action}", body)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "new"


@pytest.fixture(scope="module")
def earlier(model, folder):
    """What a daemon answered that has since been stopped. Its keys were in the other order."""
    keys = "--api-key", "bob-key,ann-key"
    with serving(
        "-m", model, "--in-process", "-t", 1, "--slot-save-path", folder, "--cache-ram", 8192, *keys
    ) as server:
        ann = server.with_key("ann-key")
        answers = {seed: complete(ann, seed, id_slot=seed)[0] for seed in (1, 2)}
        saved = slot(ann, "save", 2, filename="chat.bin").json
        assert "--cache-ram has no effect on the CPU" in server.log
        assert server.stop() == 0
    return answers, saved


@pytest.fixture(scope="module")
def server(model, folder, earlier):
    with serving("-m", model, "--in-process", "-t", 1, "--kv-cache-dir", folder, *KEYS) as server:
        yield server


def test_after_a_restart_a_key_finds_its_own_prompt_and_no_other_key_does(server, earlier):
    answers, _ = earlier
    assert complete(server.with_key("bob-key"), 1) == (answers[1], 0)
    assert complete(server.with_key("ann-key"), 1) == (answers[1], 96)
    eventually(lambda: re.search(r"restored_tokens\W+96", server.log))
    metrics = server.with_key("root-key").get("/metrics").raw.decode()
    assert float(re.search(r"^treadle_kv_store_restored_tokens_total (.*)", metrics, re.MULTILINE)[1]) >= 96


def test_a_slot_that_was_saved_before_a_restart_is_restored_for_its_owner_only(server, earlier):
    answers, saved = earlier
    assert (saved["id_slot"], saved["filename"], saved["n_saved"]) == (2, "chat.bin", 96)
    assert slot(server.with_key("bob-key"), "restore", filename="chat.bin").status == 400
    ann = server.with_key("ann-key")
    restored = slot(ann, "restore", 1, filename="chat.bin").json
    assert (restored["id_slot"], restored["n_restored"], restored["n_read"]) == (1, 96, saved["n_written"])
    assert slot(ann, "erase", 1).json == {"id_slot": 1, "n_erased": 108}
    assert slot(ann, "restore", filename="chat.bin").json["n_restored"] == 96
    assert complete(ann, 2) == (answers[2], 96)


def test_erasing_a_slot_forgets_its_prompt_in_memory_and_on_disk(server):
    ann, bob = server.with_key("ann-key"), server.with_key("bob-key")
    number = ann.ask("/completion", {"prompt": prompt(3), "n_predict": 1})["id_slot"]
    assert slot(bob, "erase", 77).json["n_erased"] == 0
    slot(bob, "erase", number)
    assert complete(ann, 3, id_slot=77)[1] == 96
    assert slot(ann, "erase", number).json["n_erased"] == 101
    assert complete(ann, 3)[1] == 0


def test_saving_waits_for_a_busy_slot(server):
    ann = server.with_key("ann-key")
    with ann.stream("/completion", {"prompt": prompt(4), "n_predict": 301, "ignore_eos": True, "id_slot": 9}) as stream:
        next(stream)
        assert slot(ann, "save", 9, filename="busy").json["n_saved"] == 400


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/slots/0?action=save", {"filename": "../x"}, "filename"),
        ("/slots/0?action=save", {"filename": "x" * 256}, "filename"),
        ("/slots/0?action=save", {}, "filename"),
        ("/slots/0?action=restore", {"filename": "never saved"}, "filename"),
        ("/slots/0?action=copy", {"filename": "x"}, "action"),
        ("/slots/first?action=erase", {}, "id_slot"),
    ],
)
def test_a_bad_call_is_refused_by_its_field(server, path, body, field):
    answer = server.with_key("ann-key").post(path, body)
    assert (answer.status, answer.json["error"]["param"]) == (400, field)


def test_a_drain_waits_for_what_is_unsaved_and_the_next_worker_resumes_from_it(server, folder):
    ann, admin = server.with_key("ann-key"), server.with_key("root-key")
    with ThreadPoolExecutor(1) as operator:
        with (folder / FOLDER_NAME / "usage").open() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)  # as another writer would
            expected, _ = complete(ann, 5)
            replaced = operator.submit(admin.ask, "/workers/0/replace", {})
            assert not wait([replaced], 0.5).done
            assert admin.workers()[0]["state"] == "draining"
        replaced.result()
    assert complete(ann, 5) == (expected, 96)


def test_saving_a_slot_writes_again_the_pages_that_the_folder_has_lost(server, folder):
    ann = server.with_key("ann-key")
    complete(ann, 6, id_slot=6)
    slot(ann, "save", 6, filename="first")
    lost = folder / "lost"
    (folder / FOLDER_NAME).rename(lost)
    try:
        assert slot(ann, "save", 6, filename="second").json["n_saved"] == 96
        assert slot(ann, "restore", 6, filename="second").json["n_restored"] == 96
    finally:
        shutil.rmtree(folder / FOLDER_NAME, ignore_errors=True)
        lost.rename(folder / FOLDER_NAME)


@pytest.mark.tier2
def test_a_read_only_folder_gives_its_pages_and_refuses_to_save_a_slot(model, folder, earlier):
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    command = "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, str(folder), *TREADLE
    with serving("-m", model, "--in-process", "-t", 1, "--kv-cache-dir", folder, *KEYS, command=command) as server:
        ann = server.with_key("ann-key")
        assert complete(ann, 1, id_slot=0) == (earlier[0][1], 96)
        assert [slot(ann, "save", filename=name).status for name in ("chat.bin", "new.bin")] == [503, 503]
        eventually(lambda: "Read-only file system" in server.log)


@pytest.mark.tier2
@pytest.mark.parametrize("flags", [("-ctk", "q8_0"), ("--rope-freq-base", 5000), ("--kernels", "reference"), ()])
def test_other_settings_or_other_weights_find_nothing(model, folder, earlier, flags, tmp_path):
    path = model if flags else write_tiny_model(tmp_path / "tiny.gguf", seed=1)
    with serving("-m", path, "--in-process", "-t", 1, "--kv-cache-dir", folder, *KEYS, *flags) as other:
        assert complete(other.with_key("ann-key"), 1)[1] == 0


@pytest.mark.tier2
def test_a_folder_that_cannot_be_made_costs_only_a_warning(model):
    with serving("-m", model, "--in-process", "-t", 1, "--slot-save-path", model / "under-a-file") as server:
        assert complete(server, 1)[1] == 0
        assert "it saves no KV pages" in server.log
        assert slot(server, "save", filename="x").status == 503


@pytest.mark.tier2
def test_a_killed_workers_prompt_is_found_by_the_next_and_an_unloaded_models_too(model, tmp_path):
    flags = "--workers", "0:1", "--sleep-idle-seconds", 2, "--kv-cache-dir", tmp_path
    with serving("-m", model, "-t", 1, *flags) as server:
        expected, _ = complete(server, 1)
        eventually(lambda: len(entry_files(tmp_path)) == 6)
        pid = server.workers()[0]["pid"]
        next(process for process in server.processes() if process.pid == pid).send_signal(signal.SIGKILL)
        assert complete(server, 1) == (expected, 96)
        expected, _ = complete(server, 2)
        eventually(lambda: not server.workers())
        assert complete(server, 2) == (expected, 96)


@pytest.mark.tier2
def test_a_worker_on_a_gpu_gets_an_evicted_prompt_back_from_host_memory(model, tmp_path):
    flags = "--in-process", "--device", "cuda", "--gpu-reserve", 0, "-c", 128, "-np", 1, "-b", 64, "--cache-ram", 16
    with serving("-m", model, *flags, command=Cards([256 << 20]).command(tmp_path)) as server:
        expected, _ = complete(server, 1)
        complete(server, 2)
        assert complete(server, 1) == (expected, 96)
        assert re.search(r'treadle_kv_store_bytes{tier="ram"} [1-9]', server.get("/metrics").raw.decode())

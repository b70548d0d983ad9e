"""Several models on Ray: under chaos, on emulated GPUs, and as the manual's retrieval pipeline."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.cards import Cards
from tests.support.catalogues import GREEDY, loaded_names, statuses, tokens_from, write_config
from tests.support.server import TREADLE, eventually, serving

pytestmark = pytest.mark.tier2

MIB = 2**20
MANUAL = Path(__file__).parents[3] / "docs/several-models.md"
SMALL = {"parallel": 2, "batch-size": 16, "threads": 1, "ctx-size": 256, "gpu-reserve": "24MiB"}


def mixed_call(name, number):
    """Greedy and seeded completions, whole and streamed, with their probabilities, and embeddings."""
    prompt = [5 + number % 7] * (3 + 9 * (number % 4))
    if number % 5 == 4:
        return "/v1/embeddings", {"model": name, "input": prompt}
    sampling = {"temperature": number % 2, "seed": number, "n_predict": 40 * (1 + number % 3), "n_probs": 1}
    return "/completion", GREEDY | {"model": name, "prompt": prompt, "stream": number % 3 == 0} | sampling


def answer_of(server, path, body):
    answer = server.post(path, body)
    assert answer.status == 200, answer.raw
    if path == "/v1/embeddings":
        return answer.json["data"]
    parts = answer.events if body["stream"] else [answer.json]
    assert parts[-1].get("stop"), parts[-1]
    return [(token["id"], token["logprob"]) for part in parts for token in part.get("completion_probabilities", ())]


def test_500_requests_get_their_bytes_in_two_places_through_a_replacement_and_kills(model_files, tmp_path):
    tables = {f"m{index}": {"model": model_files[index]} for index in range(4)}
    top = {"models-max": 2, "threads": 1, "embeddings": True}
    config = write_config(tmp_path / "c.toml", tables | {"next": {"model": model_files[4]}}, **top)
    with serving("--config", config) as server:
        undisturbed = {
            (name, number): answer_of(server, *mixed_call(name, number))
            for name in (*tables, "next")
            for number in range(10)
        }
        rng = random.Random(1)
        calls = [(rng.choice(list(tables)), rng.randrange(10)) for _ in range(500)]
        versions_seen = Counter()
        kills = []
        done = []
        is_over = threading.Event()

        def call(name, number):
            answer = answer_of(server, *mixed_call(name, number))
            version = next(v for v in (name, "next" if name == "m0" else name) if undisturbed[v, number] == answer)
            versions_seen[version] += 1
            done.append(name)

        def disturb():
            kills_due = [60, 140, 220, 300, 380]
            while not is_over.wait(0.02):
                workers = [worker for worker in server.workers() if worker["pid"]]
                assert len({worker["model"] for worker in workers}) <= 2
                if kills_due and len(done) >= kills_due[0] and workers:
                    if kills_due.pop(0) == 140:
                        write_config(config, tables | {"m0": {"model": model_files[4]}}, **top)
                    kills.append(max(workers, key=lambda worker: worker["busy_slots"]))
                    with suppress(ProcessLookupError):
                        os.kill(kills[-1]["pid"], signal.SIGKILL)

        with ThreadPoolExecutor(49) as pool:
            disturbing = pool.submit(disturb)
            try:
                list(pool.map(call, *zip(*calls, strict=True)))
            finally:
                is_over.set()
            disturbing.result()
        assert (len(done), len(kills)) == (500, 5)
        assert versions_seen["m0"] and versions_seen["next"]

        pids = [worker["pid"] for worker in server.workers()]
        for name in loaded_names(server):
            server.ask("/models/unload", {"model": name})
        assert server.workers() == []
        eventually(lambda: not any(map(psutil.pid_exists, pids)), 5)
        # The templates' sandboxes end only once nothing refers to their models.
        eventually(lambda: not any("sandbox" in " ".join(process.cmdline()) for process in server.processes()), 5)


@pytest.fixture(scope="module")
def worker_bytes(model_files):
    """What one worker takes of a card, with its reserve."""
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    report = json.loads(
        subprocess.check_output([*TREADLE, "plan", "-m", model_files[0], "--gpu-memory=1GiB", "--json", *flags])
    )
    return report["gpu_bytes"] + report["reserve_bytes"]


@contextmanager
def under_load(server, name):
    """Call a model over and over, and check meanwhile that no card has two workers and nothing is on the CPU.

    It yields the set of the answers.
    """
    answers = set()
    is_over = threading.Event()

    def keep_calling():
        while not is_over.is_set():
            answers.add(tuple(tokens_from(server, name, n_predict=3)))

    def keep_looking():
        while not is_over.wait(0.02):
            runs = [run for worker in server.workers() for run in worker["placement"]]
            assert {run["device"] for run in runs} <= {"cuda"}
            assert max(Counter(run["name"] for run in runs).values(), default=0) <= 1

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(keep_calling), pool.submit(keep_looking)]
        try:
            yield answers
        finally:
            is_over.set()
        for job in jobs:
            job.result()


def test_two_models_share_a_card_that_has_no_room_for_a_third(model_files, worker_bytes, tmp_path):
    config = write_config(
        tmp_path / "c.toml", {name: {"model": model_files[i]} for i, name in enumerate("abc")}, **SMALL
    )
    with serving("--config", config, command=Cards([0, int(2.5 * worker_bytes)]).command(tmp_path, "1")) as server:
        answers = [tokens_from(server, name, n_predict=3) for name in "abca"]
        assert answers[0] == answers[3] != answers[1]
        workers = server.workers()
        assert sorted((worker["model"], worker["placement"][0]["name"]) for worker in workers) == [
            ("a", "Card 1"),
            ("c", "Card 1"),
        ]


@pytest.mark.parametrize("has_catalogue", [True, False])
def test_on_cards_that_one_copy_fills_a_model_is_replaced_worker_by_worker_or_refused(
    model_files, worker_bytes, tmp_path, has_catalogue
):
    def table(index, workers):
        return {"model": str(model_files[index]), "workers": workers}

    config = tmp_path / "c.toml"
    if has_catalogue:
        write_config(config, {"a": table(0, 2)}, **SMALL)
    else:
        write_config(config, {}, alias="a", **table(0, 2), **SMALL)
    with serving("--config", config, command=Cards([int(1.2 * worker_bytes)] * 2).command(tmp_path)) as server:
        old = tokens_from(server, "a", n_predict=3)
        with under_load(server, "a") as answers:
            assert server.request("PUT", "/models/a", table(1, 2)).status == 200
            eventually(lambda: [(w["state"], w["is_retired"]) for w in server.workers()] == [("ready", False)] * 2)
        new = tokens_from(server, "a", n_predict=3)
        assert new != old
        assert answers <= {tuple(old), tuple(new)}
        assert "gives up a worker" in server.log

        both_cards = table(2, 1) | {"gpus-per-worker": 2}
        with under_load(server, "a") as answers:
            refusal = server.request("PUT", "/models/a", both_cards)
        assert (refusal.status, answers) == (409, {tuple(new)})
        assert "no room for a second copy of a" in refusal.json["error"]["message"]
        assert statuses(server) == {"a": {"value": "loaded"}}

        with under_load(server, "a") as answers:
            assert server.request("PUT", "/models/a", both_cards | {"unload-to-replace": True}).status == 200
        newest = tokens_from(server, "a", n_predict=3)
        assert newest != new
        assert answers <= {tuple(new), tuple(newest)}


def test_the_manuals_retrieval_pipeline_runs_through_langchain(tmp_path):
    config, program = (
        re.search(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1] for language in ("toml", "python")
    )
    (tmp_path / "models.toml").write_text(config)
    with serving("--config", tmp_path / "models.toml") as server:
        assert loaded_names(server) == {"chat"}
        program = program.replace("http://127.0.0.1:8080", server.url) + "print(best.page_content)"
        printed = subprocess.check_output([sys.executable, "-c", program], text=True)
        assert printed.splitlines()[-1] == "The office printer is on the third floor."
        assert printed.lower().count("third floor") >= 2
        assert loaded_names(server) == {"chat", "embed", "rerank"}

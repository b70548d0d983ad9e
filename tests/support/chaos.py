"""Streams with mixed samplers, while a daemon's workers are killed, stopped and drained at random."""

import asyncio
import json
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from tests.support.server import eventually

SETTINGS = [
    {},
    {"temperature": 0},
    {"top_k": 0, "min_p": 0.01, "repeat_penalty": 1.3, "repeat_last_n": -1, "dry_multiplier": 0.8},
    {"samplers": "edkpt", "frequency_penalty": 0.3, "dry_multiplier": 0.5, "n_probs": 2},
    {"mirostat": 2, "mirostat_tau": 4},
    {"adaptive_target": 0.3, "xtc_probability": 0.5},
    {"regex": "([a-z]{1,9}[ ,.]){999}"},
    {"cfg_scale": 1.5, "negative_prompt": "The sea"},
    {"banned_strings": ["e t", "an", " o"]},
    {"stop": ["the QQQ", "e é"]},
    {"seed": None},  # The daemon's choice comes back with the answer.
]
FAULTS = ("kill", "freeze", "pause", "drain")
# For how long a stage's node is cut off: briefly, until the stage is given up, or until Ray gives up the node too.
PARTITION_SECONDS = {"brief partition": (0.5, 4), "partition": (10, 12), "long partition": (30, 35)}


@dataclass
class StreamOutcome:
    """What one stream's client saw."""

    answer: list = field(default_factory=list)  # its text, tokens and logprobs
    seed: int | None = None
    error: str = ""
    pause: tuple[float, float] = (0, 0)  # its longest between tokens, and when that began


@dataclass
class ChaosRun:
    """A run's streams, the same requests undisturbed, and the faults that were injected."""

    outcomes: list[StreamOutcome]
    expected: list[StreamOutcome]
    faults: list[tuple[float, str]]  # when, and what

    @property
    def differing(self):
        """The indices of the requests whose answer is not the undisturbed one."""
        pairs = zip(self.outcomes, self.expected, strict=True)
        return [index for index, (outcome, expected) in enumerate(pairs) if outcome.answer != expected.answer]

    @property
    def errors(self):
        return Counter(outcome.error for outcome in self.outcomes if outcome.error)


def bodies(count, seed, most_tokens):
    rng = random.Random(seed)
    return [
        {"prompt": rng.choices(range(3, 384), k=rng.randint(1, 100)), "n_predict": rng.randint(1, most_tokens)}
        | {"seed": index, "temperature": 1.2, "ignore_eos": True, "stream": True, "return_tokens": True}
        | SETTINGS[index % len(SETTINGS)]
        for index in range(count)
    ]


async def _stream(session, body):
    outcome, text, tokens, logprobs, last = StreamOutcome(), "", [], [], None
    async with session.post("/completion", json=body) as response:
        if response.status != 200:
            return StreamOutcome(error=await response.text())
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event, now = json.loads(line[6:]), time.monotonic()
            if "error" in event:
                return StreamOutcome(error=event["error"]["message"])
            pause_began = last or now
            outcome.pause = max(outcome.pause, (now - pause_began, pause_began))
            last = now
            text += event["content"]
            if event["stop"]:
                outcome.answer, outcome.seed = [text, tokens, logprobs], event["generation_settings"]["seed"]
                return outcome
            tokens += event["tokens"]
            logprobs += event.get("completion_probabilities", [])
    return StreamOutcome(error="the stream broke off")


async def _streams(session, bodies, users):
    permits = asyncio.Semaphore(users)

    async def one(body):
        async with permits:
            return await _stream(session, body)

    return await asyncio.gather(*map(one, bodies))


async def _inject_faults(server, session, rng, kinds, gap_seconds, faults, machines):
    """Each fault hits a busy worker while another is ready, whether or not the last has been got over.

    Of a pipeline it hits one stage, and the others must live on.
    """
    spared = {}  # the pids of each worker's other stages, at its last fault
    while True:
        await asyncio.sleep(rng.uniform(*gap_seconds))
        async with session.get("/workers") as response:
            ready = [worker for worker in await response.json() if worker["state"] == "ready"]
        for worker in ready:
            assert spared.get(worker["id"], set()) <= {stage["pid"] for stage in worker["stages"]}, worker
        busy = [worker for worker in ready if worker["busy_slots"]]
        ready = [worker for worker in ready if all(stage["state"] == "ready" for stage in worker["stages"])]
        if len(ready) < 2 or not busy:
            continue
        worker, kind = rng.choice(busy), next(kinds)
        faults.append((time.monotonic(), kind))
        if kind == "drain":
            spared.pop(worker["id"], None)
            async with session.post(f"/workers/{worker['id']}/replace") as response:
                assert response.status == 200, await response.text()
            continue
        target = rng.choice(worker["stages"]) if worker["stages"] else worker
        spared[worker["id"]] = {stage["pid"] for stage in worker["stages"] if stage is not target}
        machine = next((machine for machine in machines if machine.ip == target["node"]), None)
        if kind in PARTITION_SECONDS:
            machine.plug(False)
            try:
                await asyncio.sleep(rng.uniform(*PARTITION_SECONDS[kind]))
            finally:
                machine.plug(True)
            continue
        with suppress(psutil.NoSuchProcess):
            victim = psutil.Process(target["pid"])
            assert victim in (machine or server).processes()
            victim.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            if kind == "pause":
                try:
                    await asyncio.sleep(rng.uniform(0.2, 2))
                finally:
                    victim.resume()


async def run_chaos(server, bodies, kinds, seed=0, users=18, gap_seconds=(0.5, 2.5), machines=()):
    """Stream the bodies under faults, and then again undisturbed. `kinds` is an endless iterator over `FAULTS`.

    If the workers are on `machines`, it may also name any of `PARTITION_SECONDS`.
    """
    faults = []
    async with aiohttp.ClientSession(server.url, read_bufsize=1 << 22, timeout=aiohttp.ClientTimeout()) as session:
        async with asyncio.TaskGroup() as tasks:
            injecting = tasks.create_task(
                _inject_faults(server, session, random.Random(seed), kinds, gap_seconds, faults, machines)
            )
            outcomes = await _streams(session, bodies, users)
            injecting.cancel()
        await asyncio.to_thread(eventually, lambda: all(worker["state"] == "ready" for worker in server.workers()))
        again = [body | {"seed": outcome.seed} for body, outcome in zip(bodies, outcomes, strict=True)]
        return ChaosRun(outcomes, await _streams(session, again, users), faults)


def is_leaking(server):
    return any(worker["busy_slots"] or worker["used_pages"] for worker in server.workers())

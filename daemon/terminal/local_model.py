"""A model loaded in this process, for the commands that measure it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.daemon.placement.policy import place_workers
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.daemon.system.gpus import allot
from treadle.daemon.system.machine import inspect_machine
from treadle.daemon.system.text_files import read_text
from treadle.daemon.terminal.progress import Display
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import idle_overrides
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import InputError
from treadle.workers.runtime.startup import started
from treadle.workers.text.tokenizer import Tokenizer

SLOTS = 64  # for their rows of logits, twice as many, since every token of a step is scored
PIECE_CHARACTERS = 1 << 20


def text_tokens(path: str, tokenizer: Tokenizer, least: int, most: int | None) -> list[int]:
    """At least `least`, and not many more than `most`. A large file goes in pieces, to bound the memory."""
    text = read_text(path)
    tokens, start = list(tokenizer.opening), 0
    while start < len(text) and (most is None or len(tokens) < most):
        end = start + PIECE_CHARACTERS
        end = len(text) if end >= len(text) else max(text.rfind("\n", start + 1, end), 0) or end
        tokens += tokenizer.encode(text[start:end], add_special=False, parse_special=False)
        start = end
    if len(tokens) < least:
        raise InputError(f"{path} has {len(tokens):,} tokens, and a context of {least:,} needs as many")
    return tokens


@contextmanager
def loaded(options: ServeSettings, file: ModelFile, tokens: int, display: Display) -> Iterator[Engine]:
    options = replace(options, slots=SLOTS, pool_tokens=tokens, request_tokens=tokens, workers=1, in_process=True)
    gpus = allot(options).gpus_per_worker
    spec = ModelSpec.from_file(file, options.rope, tokens)  # reads the keys that the engine will
    request = replace(placement_request(options, file, spec), uses_gpus=bool(gpus))
    [placement] = place_workers(inspect_machine(), request).placements
    config = placement.applied_to(worker_config(options, str(file.path), gpus))
    display.say(*idle_overrides(file))
    with started(config, lambda done: display.progress(f"Loading {file.path.name}", round(100 * done), 100)) as ready:
        if ready.warning:
            display.say(ready.warning)
        yield ready.engine


def advancing(display: Display, label: str, total: int) -> Callable[[int], None]:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        display.progress(label, min(done, total), total)

    return advance

"""A model loaded in this process, for the commands that measure it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.daemon.placement.policy import place_workers
from treadle.daemon.settings.gpu_allotment import allot_gpus
from treadle.daemon.settings.serve import ServeSettings, placement_request, worker_config
from treadle.daemon.system.machine import inspect_machine
from treadle.daemon.system.text_files import read_text
from treadle.daemon.terminal.progress import ProgressDisplay
from treadle.workers.engine.engine import Engine
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import unused_override_warnings
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import InputError, TreadleError
from treadle.workers.runtime.startup import open_engine
from treadle.workers.text.tokenizer import Tokenizer

SLOTS = 64  # Each slot adds two rows of logits, and many rows are needed because every token of a step is scored.
PIECE_CHARACTERS = 1 << 20


def tokenize_file(path: str, tokenizer: Tokenizer, min_tokens: int, max_tokens: int | None) -> list[int]:
    """The tokens of a text file: at least `min_tokens`, and not many more than `max_tokens`.

    A large file is tokenized in pieces, to bound the memory.
    """
    text = read_text(path)
    tokens = list(tokenizer.prefix_tokens)
    start = 0
    while start < len(text) and (max_tokens is None or len(tokens) < max_tokens):
        end = _piece_end(text, start)
        tokens += tokenizer.encode(text[start:end], add_special=False, parse_special=False)
        start = end
    if len(tokens) < min_tokens:
        raise InputError(f"{path} has {len(tokens):,} tokens, and a context of {min_tokens:,} needs as many")
    return tokens


def _piece_end(text: str, start: int) -> int:
    """Where the piece that begins at `start` ends: before a line break, if it has one."""
    limit = start + PIECE_CHARACTERS
    if limit >= len(text):
        return len(text)
    line_break = text.rfind("\n", start + 1, limit)
    return limit if line_break == -1 else line_break


@contextmanager
def local_engine(
    settings: ServeSettings, file: ModelFile, context_tokens: int, display: ProgressDisplay
) -> Iterator[Engine]:
    """An engine with room for one context, placed and planned as a single worker of `treadle serve` would be."""
    settings = replace(
        settings, slots=SLOTS, pool_tokens=context_tokens, request_tokens=context_tokens, workers=1, in_process=True
    )
    gpus = allot_gpus(settings).gpus_per_worker
    spec = ModelSpec.from_file(file, settings.rope, context_tokens)  # also marks the overrides that are used
    if spec.is_encoder:
        raise TreadleError(f"{file.path.name} is an encoder, which predicts no tokens")
    request = replace(placement_request(settings, file, spec), uses_gpus=gpus > 0)
    [placement] = place_workers(inspect_machine(), request).placements
    config = placement.applied_to(worker_config(replace(settings, speculation=False), str(file.path), gpus))
    display.say(*unused_override_warnings(file))

    def show_progress(fraction: float) -> None:
        display.progress(f"Loading {file.path.name}", round(100 * fraction), 100)

    with open_engine(config, show_progress) as ready:
        if ready.warning:
            display.say(ready.warning)
        assert isinstance(ready.engine, Engine)
        yield ready.engine


def progress_counter(display: ProgressDisplay, label: str, total: int) -> Callable[[int], None]:
    """Returns a function that advances a progress bar by a given count, out of `total`."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        display.progress(label, min(done, total), total)

    return advance

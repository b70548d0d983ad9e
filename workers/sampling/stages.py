"""The table of stages, and the order in which a batch goes through them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from treadle.workers.sampling import narrow, wide
from treadle.workers.sampling.narrow import Candidates
from treadle.workers.sampling.row import Row
from treadle.workers.sampling.wide import WideRows


@dataclass(frozen=True, slots=True)
class Stage:
    on_candidates: Callable[[Candidates], None] | None
    on_backend: Callable[[WideRows], None] | None
    reorders: bool = False  # its candidates must be sorted before a stage that minds
    minds_order: bool = True


STAGES = {
    "top_k": Stage(narrow.top_k, wide.top_k),
    "penalties": Stage(narrow.penalties, wide.penalties, reorders=True, minds_order=False),
    "dry": Stage(narrow.dry, wide.dry, reorders=True, minds_order=False),
    "top_n_sigma": Stage(narrow.top_n_sigma, wide.top_n_sigma),
    "top_a": Stage(narrow.top_a, wide.top_a),
    "tfs_z": Stage(narrow.tail_free, None),
    "typ_p": Stage(narrow.typical, None, reorders=True),
    "top_p": Stage(narrow.top_p, wide.top_p),
    "min_p": Stage(narrow.min_p, wide.min_p),
    "xtc": Stage(narrow.xtc, wide.xtc, reorders=True),
    "temperature": Stage(narrow.temperature, wide.temperature),
    "shaped_temperature": Stage(narrow.shaped_temperature, None, reorders=True),
    "greedy": Stage(narrow.greedy, None),
    "adaptive_p": Stage(narrow.adaptive_p, None, reorders=True),
    "mirostat_1": Stage(None, wide.mirostat_1),  # Under mirostat nothing ever takes a row off the backend.
    "mirostat_2": Stage(None, wide.mirostat_2),
}


def turns(rows: list[Row], places: list[int], ends: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Yield each stage with the rows that are due for it, and move them on, until all reach their `ends`.

    The table's first goes first, so rows whose chains differ only by what is switched off stay together.
    """
    due: dict[str, list[int]] = {}
    moved: range | list[int] = range(len(rows))
    while True:
        for index in moved:
            if places[index] < ends[index]:
                due.setdefault(rows[index].chain[places[index]], []).append(index)
        if not due:
            return
        name = next(name for name in STAGES if name in due)
        moved = sorted(due.pop(name))
        yield name, moved
        for index in moved:
            places[index] += 1

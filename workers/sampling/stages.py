"""The table of stages that run on whole rows, and the order in which a batch goes through them."""

from collections.abc import Callable, Iterator

from treadle.workers.sampling import full_vocabulary as wide
from treadle.workers.sampling.full_vocabulary import WideRows
from treadle.workers.sampling.state import SamplingState

# kernels/cpu/sampling/candidates.c has the versions for top-k candidates, and the stages that exist only for those.
STAGES: dict[str, Callable[[WideRows], None]] = {
    "top_k": wide.top_k,
    "penalties": wide.penalties,
    "dry": wide.dry,
    "top_n_sigma": wide.top_n_sigma,
    "top_a": wide.top_a,
    "top_p": wide.top_p,
    "min_p": wide.min_p,
    "xtc": wide.xtc,
    "temperature": wide.temperature,
    "mirostat_1": wide.mirostat_1,  # Under mirostat nothing ever takes a row off the backend.
    "mirostat_2": wide.mirostat_2,
}


def turns(rows: list[SamplingState], places: list[int], ends: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Yield each stage with the rows that are due for it, and move them on, until all reach their `ends`.

    Waiting stages run in the table's order, so rows whose chains differ only by what is switched off stay together.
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

"""What the operator sees on stderr: progress, a summary and the log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from treadle import __version__
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.models.rope import RopeSettings
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.protocol.status import WorkerStatus
from treadle.workers.sampling.order import describe_order

PLAIN_STEP_PERCENT = 25


class Display:
    """A bar on a terminal, and a few plain lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._bar = Progress(*columns, TimeElapsedColumn(), console=self._console, transient=True)
        self._task = self._bar.add_task("")
        self._steps: dict[str, int] = {}

    def progress(self, label: str, done: int, total: int) -> None:
        """Safe from any thread. A total of 0 is unknown."""
        if self._console.is_interactive:
            self._bar.update(self._task, description=label, completed=done, total=total or None)
            self._bar.start()
            return
        step = 100 * done // total // PLAIN_STEP_PERCENT if total else 0
        if step > self._steps.get(label, -1):
            self._steps[label] = step
            self._console.print(f"{label}: {100 * done // total}%" if step else label)

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line)

    def ready(self, model: ServedModel, fleet: WorkerPool, sampling: SamplingParams, url: str) -> None:
        self.close()
        spec, config, statuses = model.spec, fleet.config, [seat.status for seat in fleet.workers if seat.status.slots]
        pool_mib = min(status.pool_bytes for status in statuses) / 2**20
        devices = " and ".join(dict.fromkeys(f"{status.device} ({status.kernels})" for status in statuses))
        has_gpus = config.gpus or any(status.device != "cpu" for status in statuses)
        placements = dict.fromkeys(map(_placement, statuses)) if has_gpus else {}
        layers = "".join(f"  layers   {placement}\n" for placement in placements)
        threads = f" and {_count(config.threads, 'thread')}" if config.threads else ""  # or each node settles them
        self._console.print(
            f"Treadle {__version__}\n"
            f"  model    {model.name}: {spec.architecture}, {spec.parameters / 1e6:,.0f} M parameters, "
            f"{spec.quantisation}, {spec.weight_bytes / 2**20:,.0f} MiB\n"
            f"  workers  {len(statuses)} {fleet.cluster.description}, {devices}, "
            f"each with {_count(config.slots, 'slot')}{threads}\n"
            f"{layers}  context  {config.request_tokens:,} tokens a request, "
            f"from a pool of {config.pool_tokens:,} (up to {pool_mib:,.0f} MiB) for each worker\n"
            f"  rope     {_rope(spec.rope)}\n"
            f"  samplers {describe_order(sampling)}"
        )
        if spec.conversion_notice:
            self.say(spec.conversion_notice)
        self._console.print(f"Serving on {url}", style="bold")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _placement(status: WorkerStatus) -> str:
    return ", then ".join(
        f"{run.layers} on {'the CPU' if run.device == 'cpu' else run.name} ({run.size_bytes / 2**20:,.0f} MiB)"
        for run in status.placement
    )


def _rope(rope: RopeSettings) -> str:
    shown = {"freq_base": f"{rope.freq_base:.7g}", "scaling": rope.scaling}
    numbers = ["freq_scale"] * (rope.scaling != "none") + ["attn_factor"] * (rope.attn_factor != 1)
    numbers += ["orig_tokens", "ext_factor", "beta_fast", "beta_slow"] * bool(rope.ext_factor)
    shown |= {name: f"{getattr(rope, name):.7g}" for name in numbers}
    line = ", ".join(f"{name} {value} ({rope.sources[name]})" for name, value in shown.items())
    return f"{line}\n           {rope.note}" if rope.note else line


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


@contextmanager
def showing() -> Iterator[Display]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("treadle")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # aiohttp logs a traceback for every malformed request, with which anyone could fill the log.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    display = Display()
    try:
        yield display
    finally:
        display.close()

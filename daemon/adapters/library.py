"""One model's registered adapters, and which of them a call gets."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from treadle.daemon.fields.errors import FieldError
from treadle.kernels.lora import MAX_ADAPTERS, MAX_TOTAL_RANK
from treadle.workers.memory.size_text import format_size
from treadle.workers.protocol.adapters import PackedAdapter, ScaledAdapter

AdapterScales = Mapping[int, float]  # by the adapter's id


@dataclass(frozen=True, slots=True)
class RegisteredAdapter:
    """An adapter that requests may use."""

    id: int
    name: str  # by which a request's `model` chooses it, or empty
    path: str  # of its file or folder on this machine
    label: str  # what any key may be told of its source: the last part of its path
    packed: PackedAdapter
    default_scale: float = 0.0
    is_added: bool = False  # by an admin, and not by the settings
    created: int = field(default_factory=lambda: int(time.time()))


class AdapterLibrary:
    """The adapters of one version of a model, which share `memory_bytes` on each worker.

    It is changed only on the event loop. A change replaces the dictionaries whole, so any thread may read them.
    `layout` identifies the matrices that its adapters were packed for.
    """

    def __init__(self, memory_bytes: int = 0, layout: str = "", adapters: Iterable[RegisteredAdapter] = ()) -> None:
        self.memory_bytes = memory_bytes
        self.layout = layout
        self.next_id = 0
        self._publish(adapters)

    def put(self, adapter: RegisteredAdapter) -> RegisteredAdapter:
        """Add a named adapter, or replace the one that has its name. A new one keeps its `id` if none ever had that."""
        if old := self.by_name.get(adapter.name):
            adapter = replace(adapter, id=old.id, default_scale=old.default_scale)
        else:
            adapter = replace(adapter, id=max(adapter.id, self.next_id))
        adapters = self.by_id | {adapter.id: adapter}
        self.check_defaults("lora_path", adapters.values())
        self._publish(adapters.values())
        return adapter

    def remove(self, name: str) -> None:
        self._publish(adapter for adapter in self.by_id.values() if adapter.name != name)

    def set_default_scales(self, scales: AdapterScales) -> None:
        """Give these scales to requests that choose no adapter. An adapter that is not listed gets 0."""
        AdapterChoice(self).scaled("the list", scales)  # It refuses an unknown id.
        self._publish(replace(adapter, default_scale=scales.get(id, 0.0)) for id, adapter in self.by_id.items())

    def combine(self, field_name: str, scaled: Iterable[tuple[RegisteredAdapter, float]]) -> tuple[ScaledAdapter, ...]:
        """Return a request's adapters, in an order that depends only on them. Raises `FieldError` for too many."""
        adapters = [ScaledAdapter(adapter.packed, float(scale)) for adapter, scale in scaled if scale]
        if len(adapters) > MAX_ADAPTERS:
            raise FieldError(
                field_name, f"would apply {len(adapters)} adapters at once, and the limit is {MAX_ADAPTERS}"
            )
        if (rank := sum(adapter.packed.rank for adapter in adapters)) > MAX_TOTAL_RANK:
            raise FieldError(field_name, f"would apply ranks that add up to {rank}, and the limit is {MAX_TOTAL_RANK}")
        if (size_bytes := sum(adapter.packed.size_bytes for adapter in adapters)) > self.memory_bytes:
            sizes = f"{format_size(size_bytes)} of adapters, and --lora-memory is {format_size(self.memory_bytes)}"
            raise FieldError(field_name, f"would apply {sizes}")
        return tuple(sorted(adapters, key=lambda adapter: (adapter.packed.digest, adapter.scale)))

    def check_defaults(self, field_name: str, adapters: Iterable[RegisteredAdapter]) -> None:
        """Raise `FieldError` if a request could not have these adapters at their default scales."""
        self.combine(field_name, ((adapter, adapter.default_scale) for adapter in adapters))

    def _publish(self, adapters: Iterable[RegisteredAdapter]) -> None:
        listed = list(adapters)
        self.by_id = {adapter.id: adapter for adapter in listed}
        self.by_name = {adapter.name: adapter for adapter in listed if adapter.name}
        self.defaults = [adapter for adapter in listed if adapter.default_scale]
        self.next_id = max(self.next_id, max(self.by_id, default=-1) + 1)


@dataclass(frozen=True, slots=True)
class AdapterChoice:
    """A library as one call sees it. An adapter that the call's key may not use does not exist."""

    library: AdapterLibrary = field(default_factory=AdapterLibrary)
    may_use: Callable[[RegisteredAdapter], bool] = lambda _: True
    named: RegisteredAdapter | None = None  # the one that the call gave as its `model`

    @property
    def listed(self) -> list[RegisteredAdapter]:
        return list(filter(self.may_use, self.library.by_id.values()))

    def for_request(self, scales: AdapterScales) -> tuple[ScaledAdapter, ...]:
        """Return the adapters of a request with this `lora` list. Raises `FieldError`."""
        if self.named and scales:
            raise FieldError("lora", "cannot be used when model is the name of an adapter")
        if self.named:
            return (ScaledAdapter(self.named.packed),)
        if scales:
            return self.scaled("lora", scales)
        defaults = filter(self.may_use, self.library.defaults)
        return self.library.combine("lora", ((adapter, adapter.default_scale) for adapter in defaults))

    def scaled(self, field_name: str, scales: AdapterScales) -> tuple[ScaledAdapter, ...]:
        """An id with a scale of 0 asks for nothing, so it need not exist."""
        scaled = []
        for id, scale in scales.items():
            adapter = self.library.by_id.get(id)
            if adapter and self.may_use(adapter):
                scaled.append((adapter, scale))
            elif scale:
                raise FieldError(
                    field_name, f"has the id {id}, and there is no such adapter: /lora-adapters lists them"
                )
        return self.library.combine(field_name, scaled)

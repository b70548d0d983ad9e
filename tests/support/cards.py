"""Emulated GPUs in CuPy's place, in this process or in a daemon and all that it starts."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

MODULE = "treadle.kernels.cuda.runtime.cupy_device"
_AS_IF_A_CARD_WERE_FITTED = (
    "from treadle.daemon import cli; from treadle.daemon.system import machine; "
    "machine.has_nvidia_hardware = lambda: True; cli.main()"
)


@dataclass
class Cards:
    """Some emulated GPUs, one for each of `memory_bytes`, and the ways in which they misbehave."""

    memory_bytes: list[int]
    boast_bytes: int = 0  # reported as free, but not to be had
    architecture: int = 90
    is_faulty: bool = False  # kernels do nothing
    has_unified_memory: bool = False
    opened: list = field(default_factory=list, repr=False)

    def module(self):
        """Make the module that stands in for the one that imports CuPy."""
        module = ModuleType(MODULE)
        module.gpu_count = lambda: len(self._visible())
        module.CupyDevice = self._open
        return module

    def install(self, monkeypatch):
        """Give this process these cards, until the test ends."""
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setitem(sys.modules, MODULE, self.module())
        return self

    def command(self, folder, visible=None):
        """A `treadle` whose every Python process has these cards."""
        lines = "import sys", "from tests.support.cards import MODULE, Cards", f"sys.modules[MODULE] = {self}.module()"
        (folder / "sitecustomize.py").write_text("\n".join(lines))
        path = os.pathsep.join(map(str, [folder, Path(__file__).parents[2], *sys.path]))
        shown = ["-u", "CUDA_VISIBLE_DEVICES"] if visible is None else [f"CUDA_VISIBLE_DEVICES={visible}"]
        return "env", *shown, f"PYTHONPATH={path}", sys.executable, "-c", _AS_IF_A_CARD_WERE_FITTED

    def _visible(self):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return range(len(self.memory_bytes)) if visible is None else [int(card) for card in visible.split(",") if card]

    def _open(self, index):
        from tests.support.emulator import EmulatedDevice  # late, since Ray's own processes import this module too

        card = self._visible()[index]
        device = EmulatedDevice(self.memory_bytes[card], checked=False)
        device.name = f"Card {card}"
        device.architecture = self.architecture
        device.has_unified_memory = self.has_unified_memory
        if self.boast_bytes:
            allocate = device.allocate
            device.free_bytes = lambda: self.memory_bytes[card] + self.boast_bytes - device.allocated_bytes

            def allocate_what_there_is(size_bytes):
                if size_bytes > device.free_bytes() - self.boast_bytes:
                    raise MemoryError("out of memory")
                return allocate(size_bytes)

            device.allocate = allocate_what_there_is
        if self.is_faulty:
            device.launch = lambda *_: None
        self.opened.append(device)
        return device

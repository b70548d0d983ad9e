"""All the flags of `treadle serve`. Where llama-server has the same flag, it has the same spellings and meaning."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import print_note
from treadle.daemon.settings.flags.access import AccessFlags
from treadle.daemon.settings.flags.adapters import AdapterFlags
from treadle.daemon.settings.flags.catalogue import CatalogueFlags, ResidencyFlags
from treadle.daemon.settings.flags.devices import DeviceFlags, bound_to_gpus, check_gpu_flags, check_kernels_available
from treadle.daemon.settings.flags.drafts import DraftFlags
from treadle.daemon.settings.flags.images import ImageFlags
from treadle.daemon.settings.flags.keys import KeyFlags
from treadle.daemon.settings.flags.listening import ListenFlags
from treadle.daemon.settings.flags.log import LogFlags
from treadle.daemon.settings.flags.memory import MemoryFlags
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.daemon.settings.flags.page_store import PageStoreFlags
from treadle.daemon.settings.flags.records import RecordFlags
from treadle.daemon.settings.flags.replies import ReplyFlags
from treadle.daemon.settings.flags.rope import ContextShiftFlags, RopeFlags
from treadle.daemon.settings.flags.sampling import GrammarCheck, SamplingFlags
from treadle.daemon.settings.flags.workers import WorkerPoolFlags, with_stage_shares

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings


@dataclass(frozen=True, kw_only=True)
class ServeFlags:
    """The flag groups in the order of --help. Each flag is also a TREADLE_* variable and a key of the config file."""

    # `loading.py` takes --config from the flags and TREADLE_* variables, before it reads the file.
    config: Annotated[
        str | None, FlagInfo(metavar="PATH", help="A TOML file with any of these settings.", fails_closed=True)
    ] = None
    model: ModelFlags
    listening: ListenFlags
    worker_pool: WorkerPoolFlags
    catalogue: CatalogueFlags
    residency: ResidencyFlags
    access: AccessFlags
    keys: KeyFlags
    log: LogFlags
    records: RecordFlags
    memory: MemoryFlags
    page_store: PageStoreFlags
    devices: DeviceFlags
    drafts: DraftFlags
    adapters: AdapterFlags
    images: ImageFlags
    replies: ReplyFlags
    rope: RopeFlags
    context_shift: ContextShiftFlags
    sampling: SamplingFlags

    def to_settings(self, check_grammar: GrammarCheck, has_model_tables: bool = False) -> "ServeSettings":
        """Check each group in turn, and then what concerns several. Raises `InvalidSettingError` at the first fault."""
        from treadle.daemon.settings.serve import ServeSettings

        settings = self.catalogue.apply(ServeSettings(), has_model_tables)
        settings = self.model.apply(settings)
        settings = self.residency.apply(settings)
        settings = self.listening.apply(settings)
        settings = self.worker_pool.apply(settings)
        settings = self.access.apply(settings)
        settings = self.keys.apply(settings)
        settings = self.log.apply(settings)
        settings = self.records.apply(settings)
        settings = self.memory.apply(settings)
        settings = self.page_store.apply(settings)
        settings = self.devices.apply(settings)
        settings = self.drafts.apply(settings)
        settings = self.adapters.apply(settings)
        settings = self.images.apply(settings)
        settings = self.replies.apply(settings)
        settings = self.rope.apply(settings)
        settings = self.context_shift.apply(settings)
        settings = self.sampling.apply(settings, check_grammar)

        settings = with_stage_shares(settings)
        check_kernels_available(settings)
        check_gpu_flags(settings)
        if settings.access.allow_anonymous and settings.has_client_keys:
            print_note("--allow-anonymous has no effect with --api-key or --api-key-file: every client needs a key.")
        return bound_to_gpus(settings) if settings.reuses_port else settings

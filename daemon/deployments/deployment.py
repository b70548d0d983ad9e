"""What every route works with once the model is loaded."""

import asyncio
import hashlib
import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakKeyDictionary

from aiohttp import web

from treadle import __version__
from treadle.daemon.deployments.worker_pool import WorkerPool
from treadle.daemon.fields.constraints import Constraints, is_constrained
from treadle.daemon.fields.model import Table, UnknownFields
from treadle.daemon.fields.sampler_order import WholeRowNotice
from treadle.daemon.fields.sampling import server_sampling
from treadle.daemon.generation.activity import Activity
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.body import Json, decode_body, read_body
from treadle.daemon.http.request_context import CALL, RequestContext
from treadle.daemon.http.responses import dump, send_json
from treadle.daemon.preprocessing.banned_phrases import PhraseMasks
from treadle.daemon.preprocessing.defaults import request_defaults
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.tenants.keyring import Tenant
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.requests import EngineRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

BULKY_BYTES = 64 << 10
LOGGED_PROMPTS, LOGGED_TOKENS = 16, 8192  # a call's first, and each one's last


class Deployment:
    def __init__(self, model: ServedModel, fleet: WorkerPool, defaults: Json, logs_prompts: bool = False) -> None:
        self.model = model
        self.fleet = fleet
        self.defaults = request_defaults(model, defaults)  # the flags' and the file's, by their request field's name
        self.sampling = server_sampling(self.defaults, model.tokenizer)
        self.whole_rows = WholeRowNotice(model.spec.vocab_size)
        self.constraints, self.phrases = Constraints(), PhraseMasks(model.tokenizer.vocabulary)
        self.grammar = self.constraints.grammar(defaults) or ""
        self.request_ids = itertools.count(1)
        self.started = time.monotonic()
        self.replacing: asyncio.Task[str] | None = None  # every worker, one after another
        self._activities = WeakKeyDictionary[Tenant, Activity]()  # each goes when its tenant is forgotten
        self._logs_prompts = logs_prompts
        self._unknown = UnknownFields()
        # Bulky jobs queue only behind each other, and take at most one core from the model.
        self._quick = ThreadPoolExecutor(2, "quick")
        self._bulky = ThreadPoolExecutor(1, "bulky")
        self._constrained = ThreadPoolExecutor(2, "constrained")  # A small grammar can take seconds to check.
        # Start the template's sandbox and compile the template while the workers load, so that no chat waits for it.
        self._quick.submit(model.template_faults)

    def activity(self, http: web.Request) -> Activity:
        return self._activities.setdefault(http[CALL].tenant, Activity(self.started))

    def inbox(self, http: web.Request, requests: list[EngineRequest], streamed: bool, at_once: int) -> RequestGroup:
        if not self.model.can_generate and not all(request.pooling for request in requests):
            raise InputError("this model gives only embeddings: its checkpoint has no lm_head to generate with")
        if self._logs_prompts:
            prompts = [each.prompt[-LOGGED_TOKENS:] for each in requests if not each.choice][:LOGGED_PROMPTS]
            self._quick.submit(self._log_prompts, http[CALL], prompts)
        return RequestGroup(self.fleet, http[CALL], requests, streamed, at_once)

    def _log_prompts(self, call: RequestContext, prompts: list[tuple[int, ...]]) -> None:
        for prompt in prompts:
            log.info("prompt", extra={"fields": {"request_id": call.id, "text": self.model.tokenizer.decode(prompt)}})

    @property
    def system_fingerprint(self) -> str:
        """It changes with the deployment's fingerprint, the chat templates and the kinds of worker that have served."""
        fingerprint = self.fleet.config.fingerprint
        assert fingerprint
        templates = [template.source for template in (self.model.template, self.model.tool_template) if template]
        parts = "\0".join([fingerprint.digest, *sorted(self.fleet.kinds), *templates])
        return f"treadle-{__version__}-{hashlib.sha256(parts.encode(errors='surrogatepass')).hexdigest()[:12]}"

    def negative_prompt(self, values: Json) -> str:
        given: str | None = values["negative_prompt"]
        return self.defaults.get("negative_prompt", "") if given is None else given

    async def off_loop(self, size_bytes: int, job: Callable[[], T]) -> T:
        """Run a job that reads or writes about this many bytes."""
        lane = self._bulky if size_bytes > BULKY_BYTES else self._quick
        return await asyncio.get_running_loop().run_in_executor(lane, job)

    async def answer(self, request: web.Request, table: Table, build: Callable[[Json], Json]) -> web.StreamResponse:
        """For a route that needs no slot."""
        return await send_json(request, await self.prepare(request, table, lambda values: dump(build(values)).encode()))

    async def prepare(
        self, request: web.Request, table: Table, build: Callable[[Json], T], may_be_empty: bool = False
    ) -> T:
        """Parse the body by the table and hand its values to `build`, all off the event loop."""
        raw = await read_body(request)

        def job() -> tuple[Json, list[T]]:
            body = {} if may_be_empty and not raw else decode_body(raw)
            self._unknown.note(body.keys() - table.spellings)
            values = table.parse(body)
            return values, [] if is_constrained(values) else [build(values)]

        values, built = await self.off_loop(len(raw), job)
        return built[0] if built else await asyncio.get_running_loop().run_in_executor(self._constrained, build, values)

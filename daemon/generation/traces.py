"""OpenTelemetry traces, in the names of its GenAI conventions. The SDK is an extra, and is imported only if needed.

A call's spans are all made when it ends, from times that the router keeps anyway, so a token costs nothing more.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from treadle import __version__
from treadle.daemon.generation.caller import Caller
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

WARNING_SECONDS = 600
MAX_TRACED_REQUESTS = 16  # of one call
MAX_TRACED_STAYS = 64  # of one request
EXPORT_SECONDS = 2.0  # for one batch of spans, and so for the daemon's exit


class TracedCall(NamedTuple):
    """A call that has ended."""

    caller: Caller
    route: str
    model_name: str
    started_at: float
    status: int


class _Phase(NamedTuple):
    """A span below the call's own."""

    name: str
    started_at: float
    ended_at: float
    worker_id: int | None = None


class _RareWarning(logging.Filter):
    """Turns the exporter's lines, of which it writes several for each failure, into one now and then."""

    _warned_at = -inf

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and time.monotonic() - self._warned_at >= WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("WARNING: --otlp-traces-endpoint does not take the traces: %s", record.getMessage())
        return False


class CallTracer:
    """Sends each call as one trace. Spans leave on a thread of the SDK's, which drops them if it falls behind."""

    def __init__(self, exporter: "SpanExporter") -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "treadle", "service.version": __version__})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("treadle", __version__)

    @classmethod
    def sending_to(cls, endpoint: str) -> Self:
        """`endpoint` is the whole URL of a receiver of OTLP over HTTP."""
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        except ImportError:
            raise TreadleError("--otlp-traces-endpoint needs Treadle's opentelemetry extra to be installed") from None
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_RareWarning())
        return cls(OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS))

    def send(self, call: TracedCall, headers: Mapping[str, str]) -> str:
        """Make the call's spans, below the one that its `traceparent` header names. Returns the trace's id."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        now = time.monotonic()
        now_ns = time.time_ns()

        def wall_ns(moment: float) -> int:
            return now_ns - int((now - moment) * 1e9)

        attributes = _attributes(call)
        root = self._tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {call.model_name}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            attributes,
            start_time=wall_ns(call.started_at),
        )
        below_root = trace.set_span_in_context(root)
        for index, routed in enumerate(call.caller.requests[:MAX_TRACED_REQUESTS]):
            finish = call.caller.finishes.get(routed.request.id)
            ended_at = routed.first_token_at + finish.generation_seconds if finish and routed.first_token_at else now
            for phase in _phases(routed, min(ended_at, now)):
                span = self._tracer.start_span(phase.name, below_root, start_time=wall_ns(phase.started_at))
                span.set_attribute("treadle.request.index", index)
                if phase.worker_id is not None:
                    span.set_attribute("treadle.worker", phase.worker_id)
                span.end(wall_ns(phase.ended_at))
        if call.status >= 500:
            root.set_attribute("error.type", str(call.status))
            root.set_status(trace.StatusCode.ERROR)
        root.end(now_ns)
        return trace.format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        """Send the spans that are left. It blocks."""
        self._provider.shutdown()


def _attributes(call: TracedCall) -> dict[str, Any]:
    """What the call's own span says. No prompt or answer is among it."""
    caller = call.caller
    request = caller.requests[0].request
    usage = caller.usage
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": _operation_name(call),
        "gen_ai.provider.name": "treadle",
        "gen_ai.request.model": call.model_name,
        "gen_ai.response.finish_reasons": caller.finish_reasons,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.generated_tokens,
        "http.route": call.route,
        "http.response.status_code": call.status,
        "treadle.request_id": caller.request_id,
        "treadle.tenant": caller.tenant.name,
    }
    if request.max_tokens:
        attributes["gen_ai.request.max_tokens"] = request.max_tokens
        attributes["gen_ai.request.temperature"] = request.sampling.temperature
        attributes["gen_ai.request.top_p"] = request.sampling.top_p
    if caller.user:
        attributes["user.id"] = caller.user
    return attributes


def _operation_name(call: TracedCall) -> str:
    if call.caller.requests[0].request.pooling:
        return "embeddings"
    return "chat" if any(word in call.route for word in ("chat", "messages", "responses")) else "text_completion"


def _phases(routed: RoutedRequest, ended_at: float) -> Iterator[_Phase]:
    """A request's wait, prompt and generation, which follow each other, and its waits between two workers."""
    if not routed.stays:
        yield _Phase("queue", routed.submitted_at, ended_at)
        return
    first, *later = routed.stays[:MAX_TRACED_STAYS]
    began_at = min(first.leased_at + first.page_wait_seconds, routed.first_token_at or ended_at)
    yield _Phase("queue", routed.submitted_at, began_at)
    yield _Phase("prompt", began_at, routed.first_token_at or ended_at, first.worker_id)
    if routed.first_token_at:
        yield _Phase("generation", routed.first_token_at, ended_at, routed.stays[-1].worker_id)
    for stay in later:
        yield _Phase(stay.follows, stay.queued_at, stay.leased_at, stay.worker_id)

"""Where requests' time went in a run against Treadle, from its /metrics before and after, and so what limits it."""

from prometheus_client.parser import text_string_to_metric_families

from treadle.daemon.loadtest.settings import Json

_QUEUE = "treadle_queue_seconds_sum"
_PAGE_WAITS = "treadle_page_wait_seconds_total"
_PROMPTS = "llamacpp:prompt_seconds_total"
_ANSWERS = "llamacpp:tokens_predicted_seconds_total"
# Requests that wait for pages hold their slots, and so make a queue. Above this share, pages are the cause.
PAGE_WAIT_SHARE = 0.25

ADVICE = {
    "slots": "requests wait for a slot. Raise -np, or add workers",
    "pages": "requests wait for room in the KV cache. Raise -c, quantise the cache, or add workers",
    "prompts": "most time goes into prompts. Share prefixes, shorten them, or add workers",
    "decoding": "most time goes into answers. Use a smaller quantisation, a draft model, or more workers",
}

Totals = dict[str, float]


def read_totals(metrics_text: str) -> Totals | None:
    """The seconds that `find_bottleneck` goes by, over all models. None if the text is not Treadle's metrics."""
    totals: dict[str, float] = {}
    try:
        for family in text_string_to_metric_families(metrics_text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
    except ValueError:
        return None
    return totals if {_QUEUE, _PAGE_WAITS, _PROMPTS, _ANSWERS} <= totals.keys() else None


def find_bottleneck(before: Totals, after: Totals) -> Json | None:
    """The `name` of the bottleneck, and the `shares` of requests' time. None if no request has ended."""
    queue, pages, prompts, answers = (after[name] - before[name] for name in (_QUEUE, _PAGE_WAITS, _PROMPTS, _ANSWERS))
    in_slots = prompts + answers  # which include the waits for pages
    if not in_slots > 0:
        return None
    prompts = max(0.0, prompts - pages)
    seconds = {"slots": queue, "pages": pages, "prompts": prompts, "decoding": max(0.0, in_slots - pages - prompts)}
    name = "pages" if pages >= PAGE_WAIT_SHARE * in_slots else max(seconds, key=lambda name: seconds[name])
    total = sum(seconds.values())
    return {"name": name, "shares": {name: round(value / total, 3) for name, value in seconds.items()}}


def describe_bottleneck(bottleneck: Json) -> str:
    name = bottleneck["name"]
    shares = ", ".join(f"{part} {share:.0%}" for part, share in bottleneck["shares"].items())
    return f"the bottleneck is {name}, since {ADVICE[name]}. Of requests' time: {shares}."

"""Keeps finished responses in memory, so that a later call can fetch one or carry on from it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from treadle.daemon.dialects.openai.responses.input_items import InputItem, read_item
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.caller import Caller
from treadle.daemon.http.responses import dump_json
from treadle.workers.protocol.fair_cache import FairCache

MAX_STORE_BYTES = 256 << 20
MAX_IDLE_SECONDS = 24 * 60 * 60

_ITEM_OVERHEAD_BYTES = 400
_PARSED_JSON_EXPANSION = 8  # about how many bytes of memory a character of JSON takes as Python's objects


@dataclass(frozen=True, slots=True)
class StoredResponse:
    reply: bytes  # its JSON
    conversation: tuple[InputItem, ...]  # its input and then its output, without its instructions
    conversation_bytes: int
    output: dict[str, InputItem]  # by id


# By the caller's cache scope and a response's id.
ResponseCache = FairCache[tuple[str, str], StoredResponse]


def new_response_cache() -> ResponseCache:
    return FairCache(MAX_STORE_BYTES, MAX_IDLE_SECONDS)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id of an output item. It tells `ResponseStore.find_item` where the item is."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """One caller's stored responses.

    Each response holds its whole conversation, and is counted at that size. So the latest of a chain does not depend on
    the earlier ones, which may be deleted or displaced.
    """

    def __init__(self, cache: ResponseCache, caller: Caller) -> None:
        self._cache = cache
        self._tenant = caller.tenant.name
        self._scope = caller.cache_scope

    def find(self, response_id: str) -> StoredResponse | None:
        return self._cache.get(self._tenant, (self._scope, response_id))

    def find_item(self, id: str) -> InputItem | None:
        """An item of a stored response's output."""
        response_key, _, _ = id.partition("_")[2].partition("_")
        stored = self.find(f"resp_{response_key}")
        return stored.output.get(id) if stored else None

    def save(self, reply: Json, input_items: tuple[InputItem, ...], input_bytes: int) -> None:
        """Store a reply. `input_bytes` is the `size_in_memory` of the items that led to it."""
        output = {item["id"]: read_item(item) for item in reply["output"]}
        encoded = dump_json(reply).encode()
        conversation_bytes = input_bytes + size_in_memory(output.values())
        stored = StoredResponse(encoded, (*input_items, *output.values()), conversation_bytes, output)
        self._cache.drop_expired()
        self._cache.put(self._tenant, (self._scope, reply["id"]), stored, len(encoded) + conversation_bytes)

    def delete(self, response_id: str) -> None:
        self._cache.discard(self._tenant, (self._scope, response_id))


def size_in_memory(items: Iterable[InputItem]) -> int:
    """About how many bytes these items take."""
    size_bytes = 0
    for item in items:
        message = item.message
        texts = (message.content, message.reasoning, message.name, message.tool_call_id)
        size_bytes += _ITEM_OVERHEAD_BYTES + sum(map(sys.getsizeof, texts))
        size_bytes += sum(len(image.data) for image in message.images)
        if message.tool_calls or item.tools:
            size_bytes += _PARSED_JSON_EXPANSION * len(repr((message.tool_calls, item.tools)))
    return size_bytes

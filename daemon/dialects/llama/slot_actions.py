"""llama-server's POST /slots/{id}: save a slot under a name, restore it, or erase it."""

import re
import time
from typing import Annotated, cast, get_args

from aiohttp import web
from pydantic import Field

from treadle.daemon.dialects.shared_fields import MAX_SLOT_ID
from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import FieldNames, RequestFields
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.request_context import CONTEXT, engine_client_of
from treadle.daemon.http.routes import Route
from treadle.workers.protocol.page_store import SlotAction

MAX_FILENAME_CHARACTERS = 255

# The members of each action's reply that count its tokens and its bytes.
_COUNT_NAMES = {"save": ("n_saved", "n_written"), "restore": ("n_restored", "n_read")}


class SlotActionFields(RequestFields):
    filename: Annotated[str, Field(max_length=MAX_FILENAME_CHARACTERS)] = ""


async def act_on_slot(request: web.Request) -> web.StreamResponse:
    context, client = request[CONTEXT], engine_client_of(request)
    if not client.deployment.pool.config.store.folder:
        raise UnsupportedError("this server saves no slots: start it with --slot-save-path or --kv-cache-dir")
    slot_text = request.match_info["id"]
    if not re.fullmatch("[0-9]{1,18}", slot_text) or int(slot_text) > MAX_SLOT_ID:
        raise FieldError("id_slot", "must be a slot's number")
    if request.query.get("action") not in get_args(SlotAction):
        raise FieldError("action", "must be save, restore or erase, in the query")
    action = cast(SlotAction, request.query["action"])

    with context.account.preparing_call():
        name = (await parse_body(request, SlotActionFields.parse, may_be_empty=True)).filename
        if action != "erase" and (name in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]", name)):
            raise FieldError("filename", "must be a name, and not a path")
        started_at = time.monotonic()
        done = await client.saved_slots.act(client.deployment, context.caller, action, int(slot_text), name)

    reply: Json = {"id_slot": int(slot_text)}
    if action == "erase":
        return web.json_response(reply | {"n_erased": done.tokens})
    tokens_name, bytes_name = _COUNT_NAMES[action]
    timings = {f"{action}_ms": 1000 * (time.monotonic() - started_at)}
    return web.json_response(
        reply | {"filename": name, tokens_name: done.tokens, bytes_name: done.size_bytes, "timings": timings}
    )


ROUTES = (Route("POST", "/slots/{id}", act_on_slot, FieldNames.of([SlotActionFields])),)

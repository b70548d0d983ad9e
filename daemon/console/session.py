"""What the console asks about its own user: whether a key works, what it may do, and where its call is in the queue."""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from aiohttp import web
from pydantic import Field

from treadle.daemon.fields.model import RequestFields
from treadle.daemon.http.authorisation import may_control, may_watch
from treadle.daemon.http.body import parse_body
from treadle.daemon.http.errors import UnknownKeyError
from treadle.daemon.http.request_context import CONTEXT, RequestContext
from treadle.workers.protocol.errors import TreadleError

MAX_KEY_CHARACTERS = 8192
MAX_SALT_CHARACTERS = 64


class SessionForm(RequestFields):
    """The key that the user typed, which a gateway may have replaced in the header, and the browser's own salt."""

    key: Annotated[str, Field(max_length=MAX_KEY_CHARACTERS)] = ""
    salt: Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)] = ""


async def session(request: web.Request) -> web.StreamResponse:
    """Who the caller is. Having no key is no error here, since that is how every visit starts."""
    context = request[CONTEXT]
    keyring = context.server.keyring
    if not context.is_authenticated:
        if request.body_exists:  # It is not read, as no other body is from a client without a valid key.
            raise UnknownKeyError("the API key is not valid")
        return web.json_response({"needs_key": True, "has_keys": True})

    form = await parse_body(request, SessionForm.parse, may_be_empty=True)
    if form.key and keyring.has_keys and context.caller.tenant.is_address:
        raise UnknownKeyError("the API key is not valid")
    key_digest = ""
    if form.key and form.salt:
        key_digest = await context.server.threads.large.run(context.account, partial(_digest, form.key, form.salt))
    tenant = keyring.find(form.key) if form.key.isascii() else None
    return web.json_response(
        {
            "needs_key": False,
            "has_keys": keyring.has_keys,
            "name": tenant.policy.name if tenant else "",
            "key_digest": key_digest,
            "may_watch": may_watch(request),
            "may_control": may_control(request),
            "default_model": _default_model(context),
        }
    )


def _digest(key: str, salt: str) -> str:
    """What a key's conversations are filed under. It is salted and slow, as a stored password's hash is.

    The daemon computes it, since a page that came over plain HTTP has no `crypto.subtle`.
    """
    encode = partial(str.encode, errors="replace")
    return hashlib.scrypt(encode(key), salt=encode(salt), n=1 << 14, r=8, p=1, dklen=16).hex()


def _default_model(context: RequestContext) -> str | None:
    if registry := context.server.registry:
        with suppress(TreadleError):  # There are several, and none is the default.
            return registry.find(None, context.caller.tenant.policy).name
    return None


async def queue_place(request: web.Request) -> web.StreamResponse:
    """The place of the caller's own call, which it names by the X-Request-Id that it sent."""
    context = request[CONTEXT]
    place = context.server.model_calls.place_of(context.caller.tenant, request.query.get("id", ""))
    return web.json_response(asdict(place) if place else {"waits_for": None, "place": None})

"""llama-server's /tokenize and /detokenize."""

from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from treadle.daemon.dialects.peer_fields import CHAT_TO_TOKENIZE
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.fields.types import Flag, TokenIds
from treadle.daemon.http.body import answer_from_body
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route
from treadle.daemon.preprocessing.prompts import decode_tokens, encode_parts
from treadle.daemon.preprocessing.served_model import ServedModel


class TokenizeFields(RequestFields):
    unsupported = (CHAT_TO_TOKENIZE,)

    content: OnePrompt = Field(default_factory=list)
    # vLLM's name, which a client of several servers sends beside `content`. It is no alias, since vLLM adds BOS.
    prompt: Any = None
    add_special: Annotated[Flag, spelt("add_special", "add_special_tokens")] = False
    parse_special: Flag = True
    with_pieces: Flag = False


class DetokenizeFields(RequestFields):
    tokens: TokenIds = ()


async def tokenize(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        fields = TokenizeFields.parse(body)
        if fields.prompt and not fields.content:
            raise FieldError("prompt", "is not read on this route: send the text as content")
        tokens = encode_parts(
            "content", fields.content, model, add_special=fields.add_special, parse_special=fields.parse_special
        )
        return {"tokens": (_with_piece(token, model) for token in tokens) if fields.with_pieces else tuple(tokens)}

    return await answer_from_body(request, answer)


async def detokenize(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        return {"content": decode_tokens("tokens", DetokenizeFields.parse(body).tokens, model)}

    return await answer_from_body(request, answer)


def _with_piece(token: int, model: ServedModel) -> Json:
    """A token with its text, or with its bytes if they are not whole characters."""
    piece = model.token_bytes(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}


ROUTES = (
    Route("POST", "/tokenize", tokenize, TokenizeFields.spellings(), model_use="description"),
    Route("POST", "/detokenize", detokenize, DetokenizeFields.spellings(), model_use="description"),
)

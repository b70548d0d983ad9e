"""llama-server's /tokenize and /detokenize, which take vLLM's names too, and vLLM's /tokenizer_info."""

from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from treadle.daemon.dialects.peer_fields import CHAT_TO_TOKENIZE
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.fields.types import Flag, OptionalFlag, TokenIds
from treadle.daemon.http.body import answer_from_body
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route
from treadle.daemon.preprocessing.prompts import decode_tokens, encode_parts
from treadle.daemon.preprocessing.served_model import ServedModel


class TokenizeFields(RequestFields):
    unsupported = (CHAT_TO_TOKENIZE,)

    content: OnePrompt = Field(default_factory=list)
    prompt: Any = None  # vLLM's name, which is read if there is no `content`. With it, BOS is added by default
    add_special: Annotated[OptionalFlag, spelt("add_special", "add_special_tokens")] = None
    parse_special: Flag = True
    with_pieces: Flag = False


class DetokenizeFields(RequestFields):
    tokens: TokenIds = ()


async def tokenize(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        fields = TokenizeFields.parse(body)
        field, parts, add_special = "content", fields.content, bool(fields.add_special)
        if fields.prompt and not fields.content:
            if not isinstance(fields.prompt, str):
                raise FieldError("prompt", "must be a string")
            field, parts, add_special = "prompt", [fields.prompt], fields.add_special is not False
        tokens = encode_parts(field, parts, model, add_special=add_special, parse_special=fields.parse_special)
        return {"tokens": (_with_piece(token, model) for token in tokens) if fields.with_pieces else tuple(tokens)}

    return await answer_from_body(request, answer)


async def detokenize(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        text = decode_tokens("tokens", DetokenizeFields.parse(body).tokens, model)
        return {"content": text, "prompt": text}

    return await answer_from_body(request, answer)


async def tokenizer_info(request: web.Request) -> web.StreamResponse:
    """What lm-evaluation-harness needs in order to do without a tokenizer of its own."""
    model = deployment_of(request).model
    vocabulary = model.tokenizer.vocabulary
    token_ids = {"bos_token": vocabulary.bos_id, "eos_token": vocabulary.eos_id}
    texts = {name: None if token is None else model.tokenizer.decode([token]) for name, token in token_ids.items()}
    template = model.template.source if model.template else None
    return web.json_response({**texts, "chat_template": template, "model_max_length": model.request_tokens})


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
    Route("GET", "/tokenizer_info", tokenizer_info, model_use="description"),
)

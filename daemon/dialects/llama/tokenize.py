"""llama-server's routes between text and tokens. They need no slot."""

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.model import Field, Table, anything, flag, token_ids
from treadle.daemon.fields.unsupported import lacking
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.text.vocabulary import Vocabulary

CHAT_TO_TOKENIZE = lacking("messages", "the tokens of a chat that /apply-template has not rendered")
TOKENIZE = Table(
    Field("content", prompts.parts, ()),
    Field("prompt", anything),  # vLLM's, which a client of several servers sends beside `content`
    CHAT_TO_TOKENIZE,
    Field("add_special", flag, False, ("add_special_tokens",)),
    Field("parse_special", flag, True),
    Field("with_pieces", flag, False),
)
DETOKENIZE = Table(Field("tokens", token_ids, ()))


async def tokenize(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await service.answer(request, TOKENIZE, lambda values: _tokens(values, service.model))


async def detokenize(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await service.answer(request, DETOKENIZE, lambda values: _content(values, service.model))


def _tokens(values: Json, model: ServedModel) -> Json:
    if values["prompt"] and not values["content"]:  # not an alias, since vLLM adds BOS by default and we do not
        raise FieldError("prompt", "is not read on this route: send the text as content")
    ids = prompts.encode_parts("content", values["content"], model, values["add_special"], values["parse_special"])
    vocabulary = model.tokenizer.vocabulary
    return {"tokens": (_with_piece(id, vocabulary) for id in ids) if values["with_pieces"] else tuple(ids)}


def _with_piece(id: int, vocabulary: Vocabulary) -> Json:
    piece = vocabulary.piece(id, True)
    try:
        return {"id": id, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": id, "piece": list(piece)}


def _content(values: Json, model: ServedModel) -> Json:
    return {"content": prompts.decode_tokens("tokens", values["tokens"], model)}


ROUTES = (("POST", "/tokenize", tokenize), ("POST", "/detokenize", detokenize))

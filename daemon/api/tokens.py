"""llama-server's routes between text and tokens. They need no slot."""

from aiohttp import web

from treadle.daemon.api import prompts
from treadle.daemon.api.body import Json
from treadle.daemon.api.fields import Field, Table, flag, token_ids
from treadle.daemon.api.service import Service
from treadle.daemon.served import ServedModel
from treadle.workers.text.vocabulary import Vocabulary

TOKENIZE = Table(
    Field("content", prompts.parts, ()),
    Field("add_special", flag, False),
    Field("parse_special", flag, True),
    Field("with_pieces", flag, False),
)
DETOKENIZE = Table(Field("tokens", token_ids, ()))


async def tokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await service.answer(request, TOKENIZE, lambda values: _tokens(values, service.model))


async def detokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await service.answer(request, DETOKENIZE, lambda values: _content(values, service.model))


def _tokens(values: Json, model: ServedModel) -> Json:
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

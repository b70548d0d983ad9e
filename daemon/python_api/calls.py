"""Turns the arguments of each method of `treadle.LLM` into calls of a route, and says how their replies are read."""

import base64
import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import BaseModel

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.offline.routes import CHAT, CHOICES, COMPLETIONS, EMBEDDINGS, OFFLINE_ROUTES, RERANK
from treadle.daemon.python_api.results import (
    Classification,
    Generation,
    RankedDocument,
    classification_in,
    generations_in,
)
from treadle.workers.protocol.errors import InputError

T = TypeVar("T")

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")

Prompt = str | Sequence[int]  # a text, or token ids
Conversation = Sequence[Mapping[str, Any]]  # messages, as OpenAI's API has them
AnswerFormat = type[BaseModel] | None

INPUTS_PER_EMBEDDING_CALL = 64  # enough to fill an encoder's step, and few enough for the progress bar to move


@dataclass(frozen=True, slots=True)
class RouteCalls(Generic[T]):
    """The calls of one route that a method makes."""

    label: str  # for the progress bar
    path: str
    bodies: list[Json]
    read: Callable[[list[Json]], T]  # makes the method's result of the replies, which are in the order of the bodies


def generate_calls(
    prompts: Prompt | Iterable[Prompt], answer_format: AnswerFormat, fields: Json
) -> RouteCalls[list[Generation]]:
    bodies = [{"prompt": prompt} for prompt in _as_list(prompts, first_item_type=Integral)]
    return _generation_calls(COMPLETIONS, bodies, answer_format, fields)


def chat_calls(
    conversations: Conversation | Iterable[Conversation], answer_format: AnswerFormat, fields: Json
) -> RouteCalls[list[Generation]]:
    bodies = [{"messages": messages} for messages in _as_list(conversations, first_item_type=Mapping)]
    return _generation_calls(CHAT, bodies, answer_format, fields)


def embed_calls(texts: Prompt | Iterable[Prompt], fields: Json) -> RouteCalls[NDArray[np.float32]]:
    _check_names(EMBEDDINGS, fields, reserved=("input", "content", "encoding_format"))
    inputs = _as_list(texts, first_item_type=Integral)
    bodies = [
        fields | {"input": inputs[start : start + INPUTS_PER_EMBEDDING_CALL], "encoding_format": "base64"}
        for start in range(0, len(inputs), INPUTS_PER_EMBEDDING_CALL)
    ]

    def read(replies: list[Json]) -> NDArray[np.float32]:
        rows = [
            np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for reply in replies for item in reply["data"]
        ]
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)

    return RouteCalls("Embedding", EMBEDDINGS, bodies, read)


def rerank_calls(query: str, documents: Iterable[str], fields: Json) -> RouteCalls[list[RankedDocument]]:
    _check_names(RERANK, fields, reserved=("texts", "return_documents", "return_text"))
    texts = _as_list(documents)

    def read(replies: list[Json]) -> list[RankedDocument]:
        results = (result for reply in replies for result in reply["results"])
        return [RankedDocument(item["index"], texts[item["index"]], item["relevance_score"]) for item in results]

    return RouteCalls("Reranking", RERANK, [fields | {"query": query, "documents": texts}] if texts else [], read)


def classify_calls(
    prompts: Prompt | Conversation | Iterable[Prompt | Conversation], choices: Iterable[str], fields: Json
) -> RouteCalls[list[Classification]]:
    _check_names(CHOICES, fields, reserved=("prompt", "messages"))
    shared = fields | {"choices": _as_list(choices)}
    bodies = [
        shared | {"messages" if _begins_with(prompt, Mapping) else "prompt": prompt}
        for prompt in _as_list(prompts, first_item_type=(Integral, Mapping))
    ]
    return RouteCalls("Classifying", CHOICES, bodies, lambda replies: list(map(classification_in, replies)))


def streamed_body(calls: RouteCalls[list[Generation]]) -> Json:
    if len(calls.bodies) != 1:
        raise InputError(f"a stream takes one prompt or one conversation, not {len(calls.bodies)}")
    return calls.bodies[0] | {"stream": True}


def encode_body(body: Json) -> bytes:
    """The body as a client would send it, so that it passes through the same checks."""
    return json.dumps(_with_images_encoded(body), default=_as_json).encode()


def _generation_calls(
    path: str, bodies: list[Json], answer_format: AnswerFormat, fields: Json
) -> RouteCalls[list[Generation]]:
    _check_names(path, fields, reserved=("prompt", "messages", "stream"))
    if answer_format is not None:
        if not (isinstance(answer_format, type) and issubclass(answer_format, BaseModel)):
            raise FieldError("format", "must be a Pydantic class. Give a schema as json_schema")
        if "json_schema" in fields:
            raise FieldError("format", "cannot be used together with json_schema")
        fields = fields | {"json_schema": answer_format.model_json_schema()}

    def read(replies: list[Json]) -> list[Generation]:
        return [generation for reply in replies for generation in generations_in(reply, answer_format)]

    return RouteCalls("Generating", path, [fields | body for body in bodies], read)


def _as_list(given: Any, first_item_type: type | tuple[type, ...] = ()) -> list[Any]:
    """One input or several, as several. A list is one input if it begins with an item of `first_item_type`."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if _begins_with(items, first_item_type) else items


def _begins_with(given: Any, item_type: type | tuple[type, ...]) -> bool:
    return isinstance(given, Iterable) and isinstance(next(iter(given), None), item_type)


def _check_names(path: str, fields: Json, reserved: Sequence[str]) -> None:
    """Refuse the keywords that the route would ignore, and those that the method sets itself."""
    known = OFFLINE_ROUTES[path].field_names.difference(reserved)
    for name in sorted(fields.keys() - known):
        matches = get_close_matches(name, known, n=1, cutoff=0.75)
        raise FieldError(name, "is not a keyword of this method" + (f". Did you mean {matches[0]}?" if matches else ""))


def _with_images_encoded(body: Json) -> Json:
    """The body with base64 for each `Path`, bytes or Pillow image among its messages' `images`."""

    def encoded(message: Any) -> Any:
        images = message.get("images") if isinstance(message, Mapping) else None
        return {**message, "images": list(map(_encode_image, images))} if isinstance(images, list | tuple) else message

    messages = body.get("messages")
    return body | {"messages": list(map(encoded, messages))} if isinstance(messages, list | tuple) else body


def _encode_image(image: Any) -> Any:
    if isinstance(image, os.PathLike):
        image = Path(image).read_bytes()
    elif isinstance(image, Image.Image):
        file = io.BytesIO()
        try:
            upright = ImageOps.exif_transpose(image)
            in_png_mode = upright if upright.mode in _PNG_MODES else upright.convert("RGBA")
            in_png_mode.save(file, "PNG", compress_level=1)
        except (OSError, ValueError) as error:
            raise FieldError("images", f"has an image that cannot be read: {error}") from None
        image = file.getvalue()
    return base64.b64encode(image).decode() if isinstance(image, bytes) else image


def _as_json(value: Any) -> Any:
    """The JSON for a value that has none of its own."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    hint = ". An image goes in a message's `images`" if isinstance(value, bytes | os.PathLike | Image.Image) else ""
    raise InputError(f"a request cannot hold a value of the type {type(value).__name__} there{hint}")

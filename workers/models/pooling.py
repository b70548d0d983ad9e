"""Reads what a model's file says that it is made for: a kind of pooling, or reranking."""

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.requests import Pooling

# By the number of a GGUF file's pooling_type. A model that is made to generate has 0, or no such key.
_FILE_POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "cls", 3: "last", 4: "rank"}


def read_pooling(file: ModelFile, spec: ModelSpec) -> Pooling | None:
    """The file's pooling. Many rerankers' files name none, and are known by their head or by their name."""
    key = f"{spec.architecture}.pooling_type"
    number = file.integer(key, 0)
    if number not in _FILE_POOLINGS:
        raise ModelError(f"{file.path}: {key} is {number}, but must be from 0 to {max(_FILE_POOLINGS)}")
    is_reranker = "cls.output.weight" in file.tensors or "rerank" in file.text("general.name", "").lower()
    return "rank" if is_reranker and spec.can_rank and not number else _FILE_POOLINGS[number]

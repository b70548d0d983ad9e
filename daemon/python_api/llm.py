"""`treadle.LLM`."""

import weakref
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.python_api import calls
from treadle.daemon.python_api.calls import AnswerFormat, Conversation, Prompt, RouteCalls
from treadle.daemon.python_api.engine_thread import EngineThread
from treadle.daemon.python_api.keywords import ModelSource
from treadle.daemon.python_api.results import Classification, Generation, RankedDocument, StreamChunk, chunks_in

T = TypeVar("T")


class LLM:
    """A model that runs in this process, with no server. Any number of threads may call it at once.

        with treadle.LLM("model.gguf", ctx_size=8192) as llm:
            print(llm.generate("Once upon a time", max_tokens=16)[0].text)

    Each method's further keywords are the fields of its HTTP route, such as `temperature` and `seed`. A request that
    is at fault raises `treadle.InputError`, and any other failure `treadle.TreadleError`.
    """

    def __init__(self, model: ModelSource | None = None, /, *, progress: bool = True, **settings: Any) -> None:
        """Load a GGUF file, a folder of safetensors, or OWNER/REPO[:QUANT] from Hugging Face.

        `settings` are the flags of `treadle serve`, with underscores. `progress` shows progress on stderr.
        """
        self._engine = EngineThread(model, settings, progress)
        weakref.finalize(self, self._engine.request_stop)
        try:
            self._engine.loaded.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Unload the model, and end its threads and processes. Calls under way raise `TreadleError`."""
        self._engine.close()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], *, format: AnswerFormat = None, **fields: Any
    ) -> list[Generation]:
        """Continue one text or many, as /v1/completions does. The answers come in order, `n` for each prompt.

        With a Pydantic class as the `format`, an answer follows its schema, and is an instance of it in `parsed`.
        """
        return self._run(calls.generate_calls(prompts, format, fields))

    def chat(
        self, conversations: Conversation | Iterable[Conversation], *, format: AnswerFormat = None, **fields: Any
    ) -> list[Generation]:
        """Answer one list of messages or many, as /v1/chat/completions does.

        A message's `images` may hold `pathlib.Path`s, the bytes of files, and Pillow images.
        """
        return self._run(calls.chat_calls(conversations, format, fields))

    def stream(
        self, prompt: Prompt, *, format: AnswerFormat = None, **fields: Any
    ) -> Generator[StreamChunk, None, None]:
        """Continue one text, and yield the answer as it is written. Closing the generator cancels the request."""
        return self._stream(calls.generate_calls(prompt, format, fields))

    def stream_chat(
        self, messages: Conversation, *, format: AnswerFormat = None, **fields: Any
    ) -> Generator[StreamChunk, None, None]:
        """Answer one list of messages, as `stream` does a text."""
        return self._stream(calls.chat_calls(messages, format, fields))

    def embed(self, texts: Prompt | Iterable[Prompt], **fields: Any) -> NDArray[np.float32]:
        """The embeddings [texts, width] of one text or many, as /v1/embeddings gives them."""
        return self._run(calls.embed_calls(texts, fields))

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> list[RankedDocument]:
        """The documents with their scores, best first, as /v1/rerank gives them."""
        return self._run(calls.rerank_calls(query, documents, fields))

    def classify(
        self, prompts: Prompt | Conversation | Iterable[Prompt | Conversation], choices: Iterable[str], **fields: Any
    ) -> list[Classification]:
        """The probability of each choice after each prompt or chat, as /v1/choices gives it."""
        return self._run(calls.classify_calls(prompts, choices, fields))

    def _run(self, route_calls: RouteCalls[T]) -> T:
        replies = self._engine.submit(route_calls)
        try:
            return route_calls.read(replies.result())
        finally:
            replies.cancel()  # for Ctrl-C

    def _stream(self, route_calls: RouteCalls[list[Generation]]) -> Generator[StreamChunk, None, None]:
        arrivals: SimpleQueue[str | None] = SimpleQueue()
        outcome = self._engine.stream(route_calls.path, calls.streamed_body(route_calls), arrivals.put)
        outcome.add_done_callback(lambda _: arrivals.put(None))
        try:
            while (events := arrivals.get()) is not None:
                yield from chunks_in(events)
            outcome.result()
        finally:
            outcome.cancel()

"""`treadle.AsyncLLM`."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.daemon.python_api import calls
from treadle.daemon.python_api.calls import AnswerFormat, Conversation, Prompt, RouteCalls
from treadle.daemon.python_api.engine_thread import EngineThread
from treadle.daemon.python_api.keywords import ModelSource
from treadle.daemon.python_api.results import Classification, Generation, RankedDocument, StreamChunk, chunks_in

T = TypeVar("T")


class AsyncLLM:
    """`LLM` for asyncio, with the same arguments and results. Cancelling a call ends its requests.

        async with treadle.AsyncLLM("model.gguf") as llm:
            [answer] = await llm.generate("Once upon a time", max_tokens=16)

    The model loads in the background. `async with` waits for that, and so does any call.
    """

    def __init__(self, model: ModelSource | None = None, /, *, progress: bool = True, **settings: Any) -> None:
        self._engine = EngineThread(model, settings, progress)
        weakref.finalize(self, self._engine.request_stop)

    async def __aenter__(self) -> Self:
        try:
            await self._wait_until_loaded()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """See `LLM.close`."""
        await asyncio.to_thread(self._engine.close)

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], *, format: AnswerFormat = None, **fields: Any
    ) -> list[Generation]:
        """See `LLM.generate`."""
        return await self._run(calls.generate_calls(prompts, format, fields))

    async def chat(
        self, conversations: Conversation | Iterable[Conversation], *, format: AnswerFormat = None, **fields: Any
    ) -> list[Generation]:
        """See `LLM.chat`."""
        return await self._run(calls.chat_calls(conversations, format, fields))

    def stream(
        self, prompt: Prompt, *, format: AnswerFormat = None, **fields: Any
    ) -> AsyncGenerator[StreamChunk, None]:
        """See `LLM.stream`."""
        return self._stream(calls.generate_calls(prompt, format, fields))

    def stream_chat(
        self, messages: Conversation, *, format: AnswerFormat = None, **fields: Any
    ) -> AsyncGenerator[StreamChunk, None]:
        """See `LLM.stream_chat`."""
        return self._stream(calls.chat_calls(messages, format, fields))

    async def embed(self, texts: Prompt | Iterable[Prompt], **fields: Any) -> NDArray[np.float32]:
        """See `LLM.embed`."""
        return await self._run(calls.embed_calls(texts, fields))

    async def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> list[RankedDocument]:
        """See `LLM.rerank`."""
        return await self._run(calls.rerank_calls(query, documents, fields))

    async def classify(
        self, prompts: Prompt | Conversation | Iterable[Prompt | Conversation], choices: Iterable[str], **fields: Any
    ) -> list[Classification]:
        """See `LLM.classify`."""
        return await self._run(calls.classify_calls(prompts, choices, fields))

    async def _wait_until_loaded(self) -> None:
        await asyncio.wrap_future(self._engine.loaded)

    async def _run(self, route_calls: RouteCalls[T]) -> T:
        await self._wait_until_loaded()
        return route_calls.read(await asyncio.wrap_future(self._engine.submit(route_calls)))

    async def _stream(self, route_calls: RouteCalls[list[Generation]]) -> AsyncGenerator[StreamChunk, None]:
        await self._wait_until_loaded()
        loop = asyncio.get_running_loop()
        arrivals: asyncio.Queue[str | None] = asyncio.Queue()

        def pass_on(events: str | None) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed, and nobody reads the stream.
                loop.call_soon_threadsafe(arrivals.put_nowait, events)

        outcome = self._engine.stream(route_calls.path, calls.streamed_body(route_calls), pass_on)
        outcome.add_done_callback(lambda _: pass_on(None))
        try:
            while (events := await arrivals.get()) is not None:
                for chunk in chunks_in(events):
                    yield chunk
            outcome.result()
        finally:
            outcome.cancel()

"""The public Python API: `treadle.LLM` and `treadle.AsyncLLM`.

Both are thin. `calls.py` turns a method's arguments into the bodies of routes, `EngineThread` has an `OfflineDaemon`
answer them, and `results.py` turns the replies into the objects that the caller gets.
"""

from treadle.daemon.python_api.async_llm import AsyncLLM
from treadle.daemon.python_api.llm import LLM
from treadle.daemon.python_api.results import (
    Classification,
    FunctionCall,
    Generation,
    RankedDocument,
    ScoredToken,
    StreamChunk,
)
from treadle.workers.protocol.errors import InputError, TreadleError

__all__ = [
    "LLM",
    "AsyncLLM",
    "Classification",
    "FunctionCall",
    "Generation",
    "InputError",
    "RankedDocument",
    "ScoredToken",
    "StreamChunk",
    "TreadleError",
]

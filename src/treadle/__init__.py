"""Treadle serves GGUF language models to many people at once. `treadle.LLM` runs one in your own program.

The names in `__all__` are the public API, which docs/python.md describes. Each is imported when it is first used.
"""

__version__ = "0.1.0"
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

TYPE_CHECKING = False  # Type checkers take this name for typing's, whose import would cost more than all of this file.
if TYPE_CHECKING:
    from treadle.daemon.python_api import (
        LLM,
        AsyncLLM,
        Classification,
        FunctionCall,
        Generation,
        InputError,
        RankedDocument,
        ScoredToken,
        StreamChunk,
        TreadleError,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        from treadle.daemon import python_api

        return getattr(python_api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

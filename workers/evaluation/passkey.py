"""Whether a model can fetch a number from far back in its context."""

from collections.abc import Callable

from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

KEYS = {0.9: "48213", 0.5: "90571", 0.1: "36724"}  # by depth: the deepest first, so the others find their start cached
ANSWER_TOKENS = 10
LEAST_TOKENS = 256

_OPENING = "A pass key is hidden in the text below. Remember it.\n"
_FILLER = " The river is wide. The road is long. The hills are green. The day goes on."


def retrieves(engine: Engine, tokenizer: Tokenizer, tokens: int, depth: float, advance: Callable[[int], None]) -> bool:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=False)

    key, filler = KEYS[depth], encode(_FILLER)
    opening, question = [*tokenizer.opening, *encode(_OPENING)], encode("\nWhat is the pass key? The pass key is")
    needle = encode(f" The pass key is {key}. Remember it. {key} is the pass key.")
    repeats = (tokens - ANSWER_TOKENS - len(opening) - len(needle) - len(question)) // len(filler)
    before = round(depth * repeats)
    prompt = (*opening, *filler * before, *needle, *filler * (repeats - before), *question)

    engine.submit(EngineRequest(0, prompt, ANSWER_TOKENS, SamplingParams(temperature=0)))
    answer = ""
    while engine.generations:
        computed = engine.computed_tokens
        answer += "".join(event.text for event in engine.step())
        advance(engine.computed_tokens - computed)
    return key in answer

"""The pass key test: whether a model can retrieve a number from far back in its context."""

from treadle.workers.engine.engine import Engine
from treadle.workers.evaluation.perplexity import TokenProgress
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

# The pass key for each depth. A depth is the share of the filler that comes before the key. The deepest goes first, so
# that the other prompts find their start in the prefix cache.
KEYS_BY_DEPTH = {0.9: "48213", 0.5: "90571", 0.1: "36724"}
ANSWER_TOKENS = 10
MIN_CONTEXT_TOKENS = 256  # the shortest context that the test can be made in

_INSTRUCTION = "A pass key is hidden in the text below. Remember it.\n"
_FILLER = " The river is wide. The road is long. The hills are green. The day goes on."
_QUESTION = "\nWhat is the pass key? The pass key is"


def retrieves_pass_key(
    engine: Engine, tokenizer: Tokenizer, context_tokens: int, depth: float, progress: TokenProgress
) -> bool:
    """Hide the key for `depth` in a prompt that fills the context, and return whether a greedy answer has it."""
    prompt = _prompt(tokenizer, context_tokens - ANSWER_TOKENS, depth)
    engine.submit(EngineRequest(0, prompt, ANSWER_TOKENS, SamplingParams(temperature=0)))
    answer = ""
    while engine.requests:
        computed_before = engine.computed_tokens
        answer += "".join(event.text for event in engine.step())
        progress(engine.computed_tokens - computed_before)
    return KEYS_BY_DEPTH[depth] in answer


def _prompt(tokenizer: Tokenizer, max_tokens: int, depth: float) -> tuple[int, ...]:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=False)

    key = KEYS_BY_DEPTH[depth]
    instruction = [*tokenizer.prefix_tokens, *encode(_INSTRUCTION)]
    needle = encode(f" The pass key is {key}. Remember it. {key} is the pass key.")
    question = encode(_QUESTION)
    filler = encode(_FILLER)
    repeats = (max_tokens - len(instruction) - len(needle) - len(question)) // len(filler)
    repeats_before = round(depth * repeats)
    repeats_after = repeats - repeats_before
    return (*instruction, *filler * repeats_before, *needle, *filler * repeats_after, *question)

"""Formats log-probabilities. Each entry depends only on the tokens up to it, never on how events were framed."""

import codecs
import math
from collections.abc import Iterator
from typing import Annotated

from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.types import integer
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent, TokenLogprobs
from treadle.workers.protocol.requests import MAX_LOGPROBS, EngineRequest

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

# The type of a field that says how many alternatives to report beside each token.
AlternativeCount = Annotated[int, integer(0, MAX_LOGPROBS)]


def logprob_entries(event: GenerationEvent, model: ServedModel, as_probabilities: bool = False) -> Iterator[Json]:
    """An entry for each token, as OpenAI's chats and llama-server have them.

    llama-server gives plain probabilities for `post_sampling_probs`.
    """
    name = "prob" if as_probabilities else "logprob"

    def entry(token: int, logprob: float) -> Json:
        piece = model.token_bytes(token)
        value = math.exp(finite_logprob(logprob)) if as_probabilities else finite_logprob(logprob)
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), name: value}

    for token, logprobs in zip(event.tokens, event.logprobs, strict=True):
        alternatives = [entry(other_token, logprob) for other_token, logprob in logprobs.top]
        yield entry(token, logprobs.logprob) | {f"top_{name}s": alternatives}


class LogprobColumns:
    """Formats one answer's logprobs as OpenAI's text completions have them: a list each of tokens, values and offsets.

    Give it the answer's events in order. If the prompt is being scored, its tokens come first. The first
    `hidden_characters` of the prompt's text are not echoed, and so do not count towards the offsets.
    """

    def __init__(self, model: ServedModel, request: EngineRequest, hidden_characters: int = 0) -> None:
        self._model = model
        self._prompt = request.prompt if request.scores_prompt else ()
        self._shows_controls = bool(request.shown_tokens)  # A text completion shows all or none.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = -hidden_characters
        self._echoed_tokens = 0

    @property
    def scored_tokens(self) -> int:
        """How many of the prompt's logprobs have been formatted. Its first token has none."""
        return max(0, self._echoed_tokens - 1)

    def format(self, event: GenerationEvent) -> Json:
        scores: list[TokenLogprobs | None] = []
        if self._prompt and event.progress:
            if self._echoed_tokens == 0:
                scores.append(None)
            scores += event.progress.logprobs
        echoed = self._prompt[self._echoed_tokens : self._echoed_tokens + len(scores)]
        offsets = [self._advance(self._model.token_bytes(token)) for token in echoed]
        self._echoed_tokens += len(echoed)
        if echoed and self._echoed_tokens == len(self._prompt):
            # The answer's text does not finish a character that the prompt began.
            self._offset += len(self._decoder.decode(b"", final=True))

        offsets += [self._advance(self._model.token_bytes(token, self._shows_controls)) for token in event.tokens]
        scores += event.logprobs
        tokens = echoed + event.tokens
        return {
            "tokens": tuple(map(self._token_name, tokens)),
            "token_logprobs": (None if score is None else finite_logprob(score.logprob) for score in scores),
            "top_logprobs": map(self._alternatives, tokens, scores),
            "text_offset": tuple(offsets),
        }

    def _advance(self, piece: bytes) -> int:
        """Move past a token's bytes, and return the offset at which they began."""
        start = max(0, self._offset)
        self._offset += len(self._decoder.decode(piece))
        return start

    def _alternatives(self, chosen: int, scores: TokenLogprobs | None) -> dict[str, float] | None:
        """The likeliest tokens and, as OpenAI specifies, the chosen one even if it is not among them."""
        if scores is None:
            return None
        alternatives: dict[str, float] = {}
        for token, logprob in (*scores.top, (chosen, scores.logprob)):
            alternatives.setdefault(
                self._token_name(token), finite_logprob(logprob)
            )  # if names clash, the likelier stays
        return alternatives

    def _token_name(self, token: int) -> str:
        """A token's text. Names are keys, so parts of characters are spelt out, and do not all become U+FFFD."""
        piece = self._model.token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def finite_logprob(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE  # NaN fails the comparison too.

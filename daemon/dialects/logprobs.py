"""Log-probabilities in the dialects' shapes. Each entry depends only on the tokens up to it, never on the framing."""

import codecs
import math
from collections.abc import Iterator

from treadle.daemon.http.body import Json
from treadle.workers.protocol.events import GenerationEvent, TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.vocabulary import Vocabulary

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def token_entries(event: GenerationEvent, vocabulary: Vocabulary, as_chances: bool = False) -> Iterator[Json]:
    """The shape of OpenAI's chats and of llama-server, which gives plain probabilities after sampling."""
    name, convert = ("prob", math.exp) if as_chances else ("logprob", float)

    def entry(token: int, logprob: float) -> Json:
        piece = vocabulary.piece(token, True)
        return {
            "id": token,
            "token": piece.decode(errors="replace"),
            "bytes": list(piece),
            name: convert(_finite(logprob)),
        }

    for token, logprobs in zip(event.tokens, event.logprobs, strict=True):
        yield entry(token, logprobs.logprob) | {f"top_{name}s": [entry(*each) for each in logprobs.top]}


class TokenColumns:
    """The shape of OpenAI's text completions, for one answer's events in order.

    It opens with a prompt that is being scored, as far as that has come. Its first `hidden` characters are not in the
    text.
    """

    def __init__(self, vocabulary: Vocabulary, request: EngineRequest, hidden: int = 0) -> None:
        self._vocabulary = vocabulary
        self._prompt = request.prompt if request.scores_prompt else ()
        self._shows_controls = bool(request.shown_tokens)  # a text completion shows all or none
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = -hidden
        self._echoed = 0

    @property
    def scored_tokens(self) -> int:
        return max(0, self._echoed - 1)

    def of(self, event: GenerationEvent) -> Json:
        scores: list[TokenLogprobs | None] = []
        if self._prompt and event.progress:
            scores = [*event.progress.logprobs] if self._echoed else [None, *event.progress.logprobs]
        echoed = self._prompt[self._echoed : self._echoed + len(scores)]
        offsets = [self._pass(self._vocabulary.piece(token, True)) for token in echoed]
        self._echoed += len(echoed)
        if echoed and self._echoed == len(self._prompt):  # The answer's text does not finish a character of the prompt.
            self._characters += len(self._decoder.decode(b"", final=True))
        offsets += [self._pass(self._vocabulary.piece(token, self._shows_controls)) for token in event.tokens]
        scores += event.logprobs
        tokens = echoed + event.tokens
        return {
            "tokens": tuple(map(self._name, tokens)),
            "token_logprobs": (each and _finite(each.logprob) for each in scores),
            "top_logprobs": map(self._alternatives, tokens, scores),
            "text_offset": tuple(offsets),
        }

    def _pass(self, piece: bytes) -> int:
        """Where it begins."""
        offset = max(0, self._characters)
        self._characters += len(self._decoder.decode(piece))
        return offset

    def _alternatives(self, chosen: int, scores: TokenLogprobs | None) -> dict[str, float] | None:
        """The likeliest tokens and, as OpenAI specifies, the chosen one even if it is not among them."""
        if scores is None:
            return None
        alternatives: dict[str, float] = {}
        for token, logprob in (*scores.top, (chosen, scores.logprob)):
            alternatives.setdefault(self._name(token), _finite(logprob))  # of two that read alike, the likelier
        return alternatives

    def _name(self, token: int) -> str:
        """Names are keys, so parts of characters cannot all become U+FFFD."""
        piece = self._vocabulary.piece(token, True)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE  # NaN fails the comparison too

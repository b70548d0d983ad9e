"""Follows a chat answer's grammar token by token, and reads an answer with its parser."""

import json
import re
from dataclasses import replace

import numpy as np

from tests.support.chats import write_marked_model
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import argument_rule, translate
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.chat.answer_parser import AnswerParser
from treadle.workers.text.detokenizer import Detokenizer
from treadle.workers.text.tokenizer import Tokenizer


def read_answer(answer_format, pieces):
    """The reasoning, content and calls, whether the calls are whole, and all the text that is not a call."""
    parser, texts, calls, prose = AnswerParser(answer_format), {"reasoning": "", "content": "", "markup": ""}, [], ""
    for index, piece in enumerate([*pieces, ""]):
        for part, text in parser.push(piece, last=index == len(pieces)):
            assert text
            if part == "name":
                calls.append((text, ""))
            elif part == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            else:
                texts[part] += text
                prose += text
    return texts["reasoning"], texts["content"], calls, parser.has_complete_calls, prose


def parsed_calls(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


class GrammarModel:
    """A tiny vocabulary whose last tokens are `markers`, and tools with these schemas.

    In `accepts`, a marker is its token, except within one of the `bytewise` texts.
    """

    def __init__(self, path, kind, markers, schemas, bytewise=()):
        self.tokenizer = Tokenizer.from_file(open_gguf(write_marked_model(path, kind, markers=markers)))
        self.vocabulary = self.tokenizer.vocabulary
        self._marker_ids = range(self.vocabulary.size - len(markers), self.vocabulary.size)
        self._schemas = schemas
        self._bytewise = re.compile(f"({'|'.join(map(re.escape, bytewise)) or '(?!)'})")
        self._grammars = GrammarMatcherFactory(self.vocabulary)

    def rules(self, answer_format):
        notation = answer_format.tool_format.notation
        return {name: argument_rule(self._schemas[name], notation=notation) for name in answer_format.tool_names}

    def typed(self, answer_format):
        return replace(
            answer_format, argument_types={name: rule.types for name, rule in self.rules(answer_format).items()}
        )

    def grammar(self, answer_format, content="", **options):
        rules = tuple(rule.lark for rule in self.rules(answer_format).values())
        lark = answer_grammar(answer_format, ToolCallRules(rules, **options), content)
        grammar, complaint = translate("tools", lark)
        assert not complaint, lark
        return grammar

    def accepts(self, grammar, text):
        tokens = []
        for index, part in enumerate(self._bytewise.split(text)):
            as_bytes = [3 + byte for byte in part.encode()]
            tokens += as_bytes if index % 2 else self.tokenizer.encode(part, add_special=False, parse_special=True)
        state = self._grammars.compile(grammar, ())
        for token in [*tokens, self.vocabulary.eos_id]:
            if token not in self._allowed(state):
                return False
            state.advance(token)
        return True

    def random_answer(self, grammar, rng, endings):
        """The pieces of a text that the grammar allows. It often tries one of the `endings`, so that strings end."""
        state = self._grammars.compile(grammar, ())
        stream = Detokenizer(self.vocabulary, (), list(self._marker_ids))
        keen = {*self._marker_ids, self.vocabulary.eos_id, *(3 + byte for byte in b"\"'}])")}
        pieces, planned = [], []
        while True:
            allowed = self._allowed(state)
            assert allowed, "".join(pieces)
            if not planned and rng.random() < 0.1:
                planned = [3 + byte for byte in rng.choice(endings).encode()]
            if planned and planned[0] in allowed:
                token = planned.pop(0)
            else:
                planned = []
                token = rng.choice((rng.random() < 0.3 and [choice for choice in allowed if choice in keen]) or allowed)
            if token in self.vocabulary.end_token_ids:
                return pieces
            state.advance(token)
            pieces.append(stream.push(token))

    def _allowed(self, state):
        bits = np.zeros(self.vocabulary.size // 32, np.int32)
        state.fill_mask(bits)
        return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()

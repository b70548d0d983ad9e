import numpy as np
import pytest

from tests.support.models import TINY_VOCABULARY_SIZE, write_tiny_model
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.vocabulary import Vocabulary

END = 2


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return GrammarMatcherFactory(
        Vocabulary.from_file(open_gguf(write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf")))
    )


def accepts(grammar, tokens):
    allowed = np.zeros(TINY_VOCABULARY_SIZE // 32, np.int32)
    for token in tokens:
        grammar.fill_mask(allowed)
        if not allowed[token // 32] >> token % 32 & 1:
            return False
        grammar.advance(token)
    return True


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= .* "!"', "a\nb!", "a\nb"),
        ('root ::= line "."\nline ::= [^\\n]+', "One. Two.", "One. Two"),
        ('# start here /./\nroot ::= "/./" "start" [/.]', "/./start/", "/x/start/"),
        ('root ::= "(" root ")" | word\nword ::= [a-zé]+', "((é))", "((a)"),
        ('root ::= ("a" | "b"){2,3}', "aba", "abab"),
        ('root ::= start a A a-b a_b\nstart ::= "s"\na ::= "1"\nA ::= "2"\na-b ::= "3"\na_b ::= "4"', "s1234", "s1133"),
        ('root ::= "\\U0001F600" [\\U0001F600-\\U0001F602] "\\\\U"', "😀😁\\U", "😀😃\\U"),
        ('root ::= "a"?', "", "aa"),
    ],
)
def test_a_gbnf_grammar_means_what_gbnf_says(grammars, gbnf, good, bad):
    grammar, _ = translate("gbnf", gbnf)
    verdicts = [
        accepts(grammars.compile(grammar, []), [*(3 + byte for byte in text.encode()), END]) for text in (good, bad)
    ]
    assert verdicts == [True, False]


def test_text_in_a_grammar_never_allows_a_control_token(grammars):
    assert not accepts(grammars.compile(translate("gbnf", 'root ::= "<|im_start|>" | .+')[0], []), [1])

import itertools
import random

import numpy as np
import pytest

from tests.support.gbnf import LETTERS, MARKERS, matches, random_grammar, random_text, write_gbnf
from tests.support.models import shared_data
from treadle.workers.constraints.answer_grammar import ToolCallRules, answer_grammar
from treadle.workers.constraints.gbnf import lexemes
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import grammar_from_lark, translate
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.vocabulary import Vocabulary

# Three control tokens, then each byte, two tags, and every word of three letters.
START, END = 1, 2
THINK, END_THINK = 259, 260
WORDS = ["".join(letters) for letters in itertools.product("abcdefghijklmnopqrstuvwxyz( ", repeat=3)]
PIECES = [b"", b"", b"", *(bytes([byte]) for byte in range(256)), b"<think>", b"</think>"]
VOCABULARY_SIZE = len(PIECES)
CONTROLS = {0: "<|pad|>", START: "<|im_start|>", END: "<|im_end|>"}
NESTED = ' | "(" root ")"'  # Added to a root, this makes it recursive, so that it is not a single lexeme.


@pytest.fixture(scope="module")
def grammars():
    return GrammarMatcherFactory(Vocabulary(PIECES, None, END, frozenset({END}), CONTROLS))


def translated(gbnf):
    grammar, error = translate("gbnf", gbnf)
    assert not error, gbnf
    return grammar


def tokens_of(*parts):
    """Token ids as they are, and texts byte by byte."""
    return [token for part in parts for token in ([part] if isinstance(part, int) else (3 + b for b in part.encode()))]


def accepts(grammars, grammar, *parts, vocabulary_size=VOCABULARY_SIZE):
    """Whether the masks let an answer be these texts and tokens, and then end."""
    matcher = grammars.compile(grammar, [])
    allowed = np.zeros(-(-vocabulary_size // 32), np.int32)
    for token in tokens_of(*parts, END):
        matcher.fill_mask(allowed)
        if not allowed[token // 32] >> token % 32 & 1:
            return False
        matcher.advance(token)
    return True


def compare_with_the_plain_matcher(grammars, seeds):
    """Check some random grammars, and return how many texts were matched and how many were not."""
    verdicts = []
    for seed in seeds:
        rng = random.Random(seed)
        trees = random_grammar(rng)
        gbnf = write_gbnf(trees, rng)
        grammar, error = translate("gbnf", gbnf)
        assert error in ("", "matches no text at all"), gbnf
        texts = {random_text(trees, rng) for _ in range(8)}
        for text in sorted(texts):
            cut = rng.randint(0, len(text))
            texts.add(text[:cut] + rng.choice(["", *LETTERS]) + text[cut + rng.randint(0, 1) :])
        for text in sorted(texts):
            verdicts.append(matches(trees, text))
            parts = [MARKERS.get(letter, letter) for letter in text]
            assert (not error and accepts(grammars, grammar, *parts)) == verdicts[-1], (seed, gbnf, text)
    return verdicts.count(True), verdicts.count(False)


def test_generated_grammars_agree_with_a_plain_matcher(grammars):
    assert min(compare_with_the_plain_matcher(grammars, range(160))) > 250


def test_a_grammar_too_large_to_analyse_keeps_its_meaning(grammars, monkeypatch):
    monkeypatch.setattr(lexemes, "MAX_WORK_UNITS", 0)
    assert min(compare_with_the_plain_matcher(grammars, range(250, 280))) > 30


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        (r'"\u00e9e1"', ["ée1"], ["\ue9e1"]),
        (r'"\x41B\xe9\[\]\-\"\\\t\x7f"', ['ABé[]-"\\\t\x7f'], ["Л"]),
        (r"[a\-z]", ["a", "-", "z"], ["b"]),
        ("[-a-c-]", ["-", "b"], ["d"]),
        ("[+--/]", [",", "-", "/"], ["."]),
        ("[a^&&~~[]", ["^", "&", "~", "["], ["b"]),
        (r"[^\x00-`b-\uFFFF]", ["a", "😀"], ["b", "é"]),
        (r"[\uD7FF-\uE000\U00110000]", ["\ud7ff", "\ue000"], ["a"]),
        (r'[z-ab] | "c" [z-a] | "d\uD800"', ["b"], ["z", "a", "c", "d"]),
        ('"a" [] [^] "b"', ["ab"], ["axb"]),
        ('"yes"\n  | "no"', ["yes", "no"], ["yesno"]),
        ('\n "yes" # or\r\n\r\n # else\r | \n "no"', ["yes", "no"], [""]),
        ('"a\n#b" [#] |', ["a\n#b#"], ["a"]),
        ('"ab"{ 2 , 3 } "c" {2}{2}', ["ababcccc"], ["abbcccc", "ababcc"]),
        ('"a"+? "b"{0}', ["", "aa"], ["ab"]),
        ('"a"{2,99999999999}', ["aaaaa"], ["a"]),
        ('"old"\nroot ::= "new"', ["new"], ["old"]),
        ('1st\n1st ::= "a" 1st | "b"', ["aab"], ["aa"]),
        ('([bèé] | "è") | "bb" | [aèé]', ["è", "bb", "a"], ["ab"]),  # As one lexeme, this makes llguidance panic.
        # Each of these would fail with a greedy lexer.
        ('word "s" root?\nword ::= [a-z]+', ["cats", "ss"], ["cat"]),
        ('"a" root | "abc" | "b"', ["ab", "abc"], ["abb"]),
        ('"é"* root "x" | "è"', ["éèx"], ["éx"]),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_construct_means_what_it_does_on_llama_server(grammars, body, good, bad, is_nested):
    gbnf = f"root ::= {body}"
    if is_nested:
        gbnf = f"root ::= inner{NESTED}\n{gbnf.replace('root', 'inner')}"
    grammar = translated(gbnf)
    assert [text for text in good + bad if accepts(grammars, grammar, text)] == good


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ('"a" <[259]> "b"', [("a", THINK, "b")], [("a<think>b",), ("ab",)]),
        ("<|im_start|> <think>", [(START, THINK)], [(START, END_THINK)]),
        ("!<think> !<[1]>", [(START, THINK), ("ab",)], [(THINK, "a"), ("a", START), ("a",), ("abc",)]),
        (
            '<think> !</think>* </think> "a"',
            [(THINK, "x", THINK, END_THINK, "a")],
            [(THINK, END_THINK, END_THINK, "a")],
        ),
        ('!<think> "a" | </think> "b" | !<[1]> "c"', [(END_THINK, "a"), (END_THINK, "b"), (END_THINK, "c")], [("xb",)]),
        ("[a-z]+ <[1]> [a-z]*", [("ab", START, "c")], [(START,)]),
    ],
)
def test_a_token_reference_matches_that_token_and_its_negation_any_other(grammars, body, good, bad):
    grammar = translated(f"root ::= {body}")
    assert [parts for parts in good + bad if accepts(grammars, grammar, *parts)] == good


def test_a_negated_token_does_not_let_the_answer_end_early(grammars):
    allowed = np.zeros(-(-VOCABULARY_SIZE // 32), np.int32)
    grammars.compile(translated("root ::= !<think>* <think>"), []).fill_mask(allowed)
    assert allowed[0] & 0b111 == 1 << 0 | 1 << START


@pytest.mark.parametrize(("token", "fault"), [("<[261]>", "token id 261 is outside"), ("!<no>", "'<no>' is not one")])
def test_a_token_that_the_model_lacks_is_refused_with_its_line(grammars, token, fault):
    with pytest.raises(InputError, match=f"line 2: .*{fault}"):
        grammars.compile(translated(f"\nroot ::= {token}"), [])


def test_a_grammar_keeps_its_meaning_after_a_chats_reasoning(grammars):
    content = translated(f'root ::= [a-z]+ "s" <|im_start|>{NESTED}')
    answer_format = AnswerFormat("opened", ("<think>", "</think>"), None, (), True)
    grammar = grammar_from_lark(answer_grammar(answer_format, ToolCallRules(), content))
    assert accepts(grammars, grammar, "Hm.</think>\n(cats", START, ")")
    assert not accepts(grammars, grammar, "Hm.</think>\n(cat", START, ")")


def test_a_reasoning_tag_can_be_found_in_a_translation_that_splits_it():
    assert "</think>" in translated(f'root ::= .* "</think>" root{NESTED}')


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("arithmetic", "x=1\n", "x=1"),
        ("c", "int integer(){return returned;/* a*b */intx = f(1, 2);}", "int f(){return;}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n", "1. e4 e5\n"),
        ("english", "It's [here].", "two  spaces"),
        ("japanese", "こんにちは 世界。", "hello"),
        ("json", '{"a": [1.5e3, "\\u00e9", null],\n  "b": {}}', '{"a": 01}'),
        ("json_arr", '[\n{"a": 1},\n2]', "[1]"),
        ("list", "- one\n- two\n", "- one"),
    ],
)
def test_the_public_grammars_are_served(grammars, name, good, bad):
    grammar = translated((shared_data("grammars") / f"{name}.gbnf").read_text())
    assert [accepts(grammars, grammar, text) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        ('root ::= item+\nitem ::= text | "(" root ")"\ntext ::= [^()]+', "some words (and then some more words) end"),
        ('root ::= [^()]+ root | "(" root ")" root |', "some words (and then some more words) end"),
        (f'root ::= "[" letters "]"{NESTED}\nletters ::= ([a-z] letters)?', f"[{'a' * 2500}]"),
        (
            f"root ::= word [s] [.] root?{NESTED}\nword ::= "
            + " | ".join(f'"{word}"' for word in ["a", *WORDS[:3000]]),
            "as.abcs.",
        ),
    ],
    ids=["runs", "runs by recursion", "tail recursion", "many words"],
)
def test_an_ordinary_grammar_stays_within_the_work_that_a_mask_may_take(gbnf, text):
    pieces = PIECES + [word.encode() for word in WORDS]
    grammars = GrammarMatcherFactory(Vocabulary(pieces, None, END, frozenset({END}), CONTROLS))
    assert accepts(grammars, translated(gbnf), text, vocabulary_size=len(pieces))


@pytest.mark.parametrize(
    ("second_line", "fault"),
    [
        ('a ::= "b\n\n', "a string is never closed"),
        ("a ::= [b-", "a character class is never closed"),
        (r'a ::= "\d"', r"expected one of the escapes"),
        (r'a ::= "\u12"', r"expected one of the escapes"),
        ('a = "b"', "expected '::='"),
        ('a ::= "b")', "expected the end of the rule, but found ')'"),
        ("a ::= *", "expected the end of the rule"),
        ('a ::= ("b"', "expected ')'"),
        ('a ::= "b"{,2}', "expected a number"),
        ('a ::= "b"{3,2}', "the repeat {3,2} has its greater bound first"),
        ('a ::= !"b"', "expected a token"),
        ("a ::= <[4294967296]>", "the token id 4294967296 is too large"),
        ("a ::= b", "the rule 'b' is not defined"),
        ('a ::= "b"{100001}', "a repeat may demand at most 100000 times"),
        ('a ::= "b"{' + "9" * 5000 + "}", "a number may have at most 20 digits"),
        (f"a ::= [{''.join(chr(0x10000 + 2 * n) for n in range(10_001))}]", "a character class may hold at most 10000"),
        ("a ::= " + "(" * 101, "parentheses may be nested at most 100 deep"),
        ('a ::= "b"' + "?" * 101, "at most 100 repeat operators"),
        ("a ::= " + " ".join(f"!<[{token}]>" for token in range(65)), "at most 64 different tokens may be negated"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named_with_its_line(second_line, fault):
    assert translate("gbnf", f"root ::= a\r\n{second_line}").error.startswith(f"is not valid: line 2: {fault}")


def test_rules_may_refer_to_each_other_to_a_stated_depth():
    def chain(length):
        links = "".join(f'r{index} ::= "a" r{index + 1} "b"\n' for index in range(1, length))
        return f'root ::= "a" r1 "b"\n{links}r{length} ::= root | "c"'

    assert translated(chain(299))
    assert "line 300: rules and groups may nest at most 300 deep" in translate("gbnf", chain(300)).error


def test_free_text_stays_one_lexeme_beside_a_quoted_key_that_it_could_be_confused_with():
    grammar = translated(
        r"""
        root ::= value "," "\"key\"" gap ":"
        value ::= string | "[" value ("," value)* "]"
        string ::= ["] [^"]* ["] gap
        gap ::= " "?
        """
    )
    (free_text,) = (line for line in grammar.splitlines() if "10FFFF" in line)
    assert free_text.startswith("LEXEME")


def test_a_grammar_needs_a_root():
    assert "no rule named 'root'" in translate("gbnf", 'start ::= "a"').error


def test_nesting_up_to_the_limit_is_served(grammars):
    grammar = translated("root ::= " + '("a" ' * 100 + "root" + ")?" * 100)
    assert [accepts(grammars, grammar, text) for text in ("a" * 101, "b")] == [True, False]

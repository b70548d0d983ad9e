import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import SMOL_REPO, shared_data, smol_model, write_tiny_model
from tests.support.texts import awkward_texts
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import InputError, ModelError
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.pretokenizers import PRETOKENIZERS
from treadle.workers.text.tokenizer import Tokenizer
from treadle.workers.text.vocabulary import TokenType, byte_alphabet

COMMON_FAMILIES = (
    "gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken", "gpt-4o", "falcon", "deepseek-coder", "default",
)  # fmt: skip


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return open_gguf(write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf"))


def variant(file, **keys):
    metadata = {**file.metadata, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    return Tokenizer.from_file(replace(file, metadata={k: v for k, v in metadata.items() if v is not None}))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special=False, parse_special=False)


@pytest.mark.parametrize(
    "name", ["deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder"]
)
def test_public_vectors_encode_to_their_ids_and_decode_back(name):
    path = shared_data("vocabularies") / f"{name}.gguf"
    tokenizer = Tokenizer.from_file(open_gguf(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = [int(word) for word in line.split()]
        assert plain(tokenizer, text) == ids
        assert tokenizer.decode(ids) == (" " + text if text and name in ("llama-spm", "phi-3") else text)


@pytest.mark.tier2
def test_smollm2_tokenises_as_in_transformers():
    # AutoTokenizer picks GPT-2's class, which drops the digit splitting in the model's own tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    ours, theirs = Tokenizer.from_file(open_gguf(smol_model())), PreTrainedTokenizerFast.from_pretrained(SMOL_REPO)
    for text in [*awkward_texts(500), "In 2024 we'll\tpay  12345.60", "a<|im_end|>\n<|im_start|> b"]:
        assert ours.encode(text, add_special=True, parse_special=True) == theirs.encode(text)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("gpt-2", "I'M 12345", ["I", "'", "M", " 12345"]),
        ("smollm", "a 12", ["a", " ", "1", "2"]),
        ("llama-bpe", "I'M 12345.\n", ["I", "'M", " ", "123", "45", ".\n"]),
        ("qwen2", "(ab 12.\n/", ["(ab", " ", "1", "2", ".\n", "/"]),
        ("tekken", "camelCase I'M.\n/", ["camel", "Case", " I", "'M", ".\n/"]),
        ("gpt-4o", "camelCase I'M 1234", ["camel", "Case", " I'M", " ", "123", "4"]),
        ("glm4", "I'M 12345", ["I", "'M", " ", "123", "45"]),
        ("minicpm5", "a  1234", ["a", "  ", "123", "4"]),
        ("jais-2", "a" + " " * 4, ["a", " " * 4]),
        ("jais-2", "a" + " " * 7 + "b \n", ["a", " " * 4, "  ", " b", " \n"]),
        ("laguna", "a.\n\n b", ["a", ".", "\n\n", " b"]),
        ("seed-coder", "a.\n12", ["a", ".", "\n", "1", "2"]),
        ("ufakzeka", "Ali'den 12", ["Ali", "'den", " ", "1", "2"]),
        ("tiny_aya", "1234 1234p", ["1", "234", " ", "123", "4", "p"]),
        ("youtu", "camelCase I'M 12", ["camel", "Case", " I'M", " ", "1", "2"]),
        ("kimi-k2", "camelCase I'M.\n/", ["camel", "Case", " I'M", ".\n", "/"]),
        ("deepseek-llm", "a  12 (b)", ["a", "  ", "12", " (", "b", ")"]),
        ("deepseek-v3", "a.b 1234!\n", ["a", ".b", " ", "123", "4", "!\n"]),
        ("spark2_5", "a.b 12!\n", ["a", ".b", " ", "1", "2", "!", "\n"]),
        ("afmoe", "a.b 12345p", ["a", ".b", " ", "12", "345", "p"]),
        ("bloom", "a-b 12, c", ["a-b", " 12", ",", " c"]),
        ("viking", "a-b 12", ["a-b", " ", "1", "2"]),
        ("chameleon", "a...   b", ["a", ".", ".", ".", "  ", " b"]),
        ("exaone-moe", "a b c, d 12", ["a b c", ",", " d", " ", "1", "2"]),
        ("superbpe", "a, b 1234567", ["a, b ", "1", "234", "567"]),
    ],
)
def test_a_family_cuts_text_where_its_models_were_trained_to(tiny, name, text, words):
    # Every stretch of the text is a token and can be merged, so only the cuts between words remain.
    spelled = text.replace(" ", "Ġ").replace("\n", "Ċ")
    stretches = sorted({spelled[start:stop] for stop in range(len(text) + 1) for start in range(stop)})
    merges = [f"{stretch[:cut]} {stretch[cut:]}" for stretch in stretches for cut in range(1, len(stretch))]
    tokenizer = variant(tiny, pre=name, tokens=["<a>", "<b>", "<c>", *stretches], token_type=None, merges=merges)
    assert [tokenizer.decode([id]) for id in plain(tokenizer, text)] == words


@pytest.mark.parametrize("name", [family.names[0] for family in PRETOKENIZERS])
def test_no_family_loses_text(tiny, name):
    tokenizer = variant(tiny, pre=name)
    for text in [*awkward_texts(50), "\0\4", " " * 5000]:
        assert tokenizer.decode(plain(tokenizer, text)) == text


@pytest.mark.tier2
@pytest.mark.parametrize("name", ["deepseek-llm", "jais-2", "tiny_aya", "afmoe", "superbpe"])
def test_a_long_run_of_spaces_or_digits_is_cut_without_looking_ahead_from_each(tiny, name):
    """With the published patterns, this takes minutes."""
    text = " " * 200_000 + "1" * 200_000 + "a"
    assert len(plain(variant(tiny, pre=name), text)) == len(text)


def test_a_missing_family_is_refused_as_an_unknown_one_is(tiny):
    with pytest.raises(ModelError, match=r"pre is missing.* --override-kv tokenizer\.ggml\.pre=str:NAME"):
        variant(tiny, pre=None)
    assert plain(variant(tiny, pre="default"), "!") == [3 + ord("!")]
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.pre is 'madeup'"):
        variant(tiny, pre="madeup")


def test_bos_is_added_only_where_wanted_and_never_twice(tiny):
    adding, a = variant(tiny, add_bos_token=True), 3 + ord("a")
    assert variant(tiny).encode("a", add_special=True, parse_special=True) == [a]
    assert adding.encode("a", add_special=False, parse_special=True) == [a]
    assert adding.encode("a", add_special=True, parse_special=True) == [1, a]
    assert adding.encode("<|im_start|>a", add_special=True, parse_special=True) == [1, a]
    assert adding.encode("", add_special=True, parse_special=True) == [1]


def test_eos_is_added_only_where_wanted_and_never_twice(tiny):
    adding, a = variant(tiny, add_eos_token=True), 3 + ord("a")
    assert adding.encode("a", add_special=False, parse_special=True) == [a]
    assert adding.encode("a", add_special=True, parse_special=True) == [a, 2]
    assert adding.encode("a<|im_end|>", add_special=True, parse_special=True) == [a, 2]
    assert ChatTemplate("{{ messages[0].content }}", adding).encode([{"role": "user", "content": "a"}]) == [a]


def test_the_families_that_the_docs_promise_are_known(tiny):
    for name in ("gpt-2", "mpt", "falcon", "starcoder", "refact", "command-r", "deepseek-coder", "smaug-bpe"):
        assert plain(variant(tiny, pre=name), "!") == [3 + ord("!")]


def test_plain_text_cannot_merge_into_a_control_token(tiny):
    tokens = ["<unk>", "<s>", "</s>", "▁", "<", "s", ">", "<s"]
    kinds = np.array([2, 3, 3, 1, 1, 1, 1, 1])
    tokenizer = variant(tiny, model="llama", tokens=tokens, token_type=kinds)
    assert plain(tokenizer, "<s>?") == [3, 7, 6, 0]
    assert tokenizer.encode("<s>s", add_special=False, parse_special=True) == [1, 3, 5]


def test_the_longest_control_token_wins(tiny):
    rng = random.Random(0)
    for _ in range(30):
        names = sorted(
            {"".join(rng.choices("<|.", k=rng.randint(1, 5))) for _ in range(20)} | {"<" * n for n in range(1, 60)}
        )
        tokenizer = variant(tiny, tokens=names, token_type=np.full(len(names), 3))
        text, ids = (rest := "".join(rng.choices("<|.", k=60)) + "<" * 100), []
        while rest:
            name = max((control for control in names if rest.startswith(control)), key=len, default="")
            ids += [names.index(name)] if name else []
            rest = rest[len(name) or 1 :]
        assert tokenizer.encode(text, add_special=False, parse_special=True) == ids


def test_a_user_defined_token_is_whole_even_in_plain_text(tiny):
    tokens, kinds = tiny.texts("tokenizer.ggml.tokens"), tiny.numbers("tokenizer.ggml.token_type")
    tokenizer = variant(tiny, tokens=[*tokens, "<think>"], token_type=np.append(kinds, 4))
    assert plain(tokenizer, "!<think>!") == [3 + ord("!"), len(tokens), 3 + ord("!")]


def test_phi3_drops_the_spaces_after_its_markup():
    tokenizer = Tokenizer.from_file(open_gguf(shared_data("vocabularies") / "phi-3.gguf"))
    assert tokenizer.encode("<|user|>\nHello<|end|>\n", add_special=True, parse_special=True) == [
        1,
        32010,
        15043,
        32007,
    ]


def test_a_phi3_that_is_rearranged_as_a_llama_is_known_by_its_name():
    file = open_gguf(shared_data("vocabularies") / "phi-3.gguf")
    for name, ids in (("Phi-3.5 Mini", [2, 15043]), ("other", [2, 29871, 13, 10994])):
        renamed = replace(file, metadata={**file.metadata, "general.architecture": "llama", "general.name": name})
        assert Tokenizer.from_file(renamed).encode("</s>\nHello", add_special=False, parse_special=True) == ids


def test_bad_text_and_ids_are_input_errors(tiny):
    tokenizer = variant(tiny)
    with pytest.raises(InputError, match="U\\+D83E"):
        plain(tokenizer, "a\ud83e")
    with pytest.raises(InputError, match="384"):
        tokenizer.decode([5, 384])
    assert (tokenizer.decode([1, 3 + 0xE2]), tokenizer.decode([1], special=False)) == ("<|im_start|>\ufffd", "")


def test_threads_share_a_tokenizer(tiny):
    tokenizer, texts = variant(tiny), [text * 40 for text in awkward_texts(60)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(plain(tokenizer, text)), texts)) == texts


def test_other_threads_run_while_a_long_text_is_encoded(tiny):
    tokenizer, order = variant(tiny), []
    thread = threading.Thread(target=lambda: (plain(tokenizer, "one two " * 200_000), order.append("encoded")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread resumes only when the other lets go of the GIL
    try:
        thread.start()
        order.append("ran")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["ran", "encoded"]


def pairwise_tokenizer(tiny, family, *literals):
    """Any two neighbouring bytes can merge, so a cut that the family would not make changes the tokens."""
    letters = byte_alphabet()
    merges = [f"{left} {right}" for left in letters for right in letters]
    tokens = ["<a>", "<b>", "<c>", *letters, *(merge.replace(" ", "") for merge in merges)]
    kinds = np.array([TokenType.NORMAL] * len(tokens) + [TokenType.USER_DEFINED] * len(literals))
    return variant(tiny, pre=family, tokens=[*tokens, *literals], token_type=kinds, merges=merges)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family.names[0], marks=() if family.names[0] in COMMON_FAMILIES else pytest.mark.tier2)
        for family in PRETOKENIZERS
    ],
)
def test_a_long_text_gives_the_same_tokens_in_chunks_as_whole(tiny, family, monkeypatch):
    tokenizer, text = pairwise_tokenizer(tiny, family, "<think>", " world"), " ".join(awkward_texts(600))
    monkeypatch.setattr("treadle.workers.text.tokenizer._CHUNK_CHARACTERS", len(text))
    whole = plain(tokenizer, text)
    monkeypatch.setattr("treadle.workers.text.tokenizer._CHUNK_CHARACTERS", 1)
    assert plain(tokenizer, text) == whole


def test_a_user_defined_token_of_two_words_stays_whole_in_a_long_text(tiny):
    tokenizer = pairwise_tokenizer(tiny, "gpt-2", "New York")
    (city,) = plain(tokenizer, "New York")
    assert plain(tokenizer, "New York" * 2000) == [city] * 2000


def test_a_negative_id_is_not_counted_from_the_end_of_the_vocabulary(tiny):
    with pytest.raises(InputError, match="token id -1 "):
        variant(tiny).decode([5, -1])


def test_kimis_vocabulary_without_merges_joins_the_pair_with_the_lowest_id_first(tiny):
    keys = {
        "tokens": ["a", "b", "c", "bc", "ab", "aab"],
        "token_type": np.ones(6, int),
    }
    tokenizer = variant(tiny, pre="kimi-k2", merges=None, bos_token_id=None, eos_token_id=None, **keys)
    assert [plain(tokenizer, text) for text in ("abc", "aab", "aabc")] == [[0, 3], [5], [0, 0, 3]]


def test_gemma_4_merges_across_words_adds_no_space_and_always_begins_with_bos(tiny):
    tokens = ["<pad>", "<bos>", "<eos>", "a", "b", "▁", "a▁", "▁b", "<0x21>"]
    keys = {"tokens": tokens, "token_type": np.array([3, 3, 3, 1, 1, 1, 1, 1, 6]), "merges": ["a ▁", "▁ b"]}
    tokenizer = variant(tiny, model="gemma4", pre=None, add_bos_token=False, **keys)
    assert tokenizer.encode("a b b!", add_special=True, parse_special=False) == [1, 6, 4, 7, 8]
    assert tokenizer.decode([6, 4, 7, 8]) == "a b b!"

"""WordPiece and Unigram through a converted file, against the checkpoint's own tokenizer.json."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from tests.support.architectures import converted
from tests.support.encoders import WORDS, write_encoder
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.tokenizer import Tokenizer

FRAGMENTS = [*WORDS, "house", "ing", "Café", "THE", "灯", "台", "🙂", "##", "x" * 101, *" \t\n\0.,!▁", "   ", "\u0301"]


@pytest.mark.parametrize(("model_type", "separator"), [("bert", "[SEP]"), ("xlm-roberta", "</s>")])
def test_any_text_gets_the_checkpoints_own_tokens(tmp_path, model_type, separator):
    folder = write_encoder(tmp_path / "model", model_type)
    tokenizer = Tokenizer(open_gguf(converted(folder)))
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(0)
    for length in [*range(60), 3000]:
        text = "".join(rng.choices([*FRAGMENTS, separator], k=length))
        assert tokenizer.encode(f"a{text}a", add_special=True, parse_special=True) == original.encode(f"a{text}a").ids
    assert tokenizer.vocabulary.eos_id not in tokenizer.encode(separator, add_special=False, parse_special=False)
    assert (
        tokenizer.decode(tokenizer.encode("the old keeper", add_special=False, parse_special=False))
        == " the old keeper"
    )


@pytest.mark.parametrize(
    ("key", "value"), [("precompiled_charsmap", np.array([4, 0, 0, 0, 9, 9, 9, 9], np.uint8)), ("scores", np.ones(2))]
)
def test_a_damaged_unigram_vocabulary_is_refused_by_its_key(tmp_path, key, value):
    file = open_gguf(converted(write_encoder(tmp_path / "model", "xlm-roberta")))
    with pytest.raises(ModelError, match=key):
        Tokenizer(replace(file, metadata={**file.metadata, f"tokenizer.ggml.{key}": value}))

import subprocess
import sys

import pytest

from tests.support.models import shared_data, tiny_vocabulary, write_tiny_model
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import InputError, ModelError
from treadle.workers.text.vocabulary import Vocabulary


def vocabulary_with(tmp_path, added=(), **keys):
    tokens = tiny_vocabulary()[0]
    metadata = {
        "tokens": tokens + [text for text, _ in added],
        "token_type": [3] * 3 + [1] * (len(tokens) - 3) + [kind for _, kind in added],
        **keys,
    }
    path = write_tiny_model(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{k}": v for k, v in metadata.items()})
    return Vocabulary.from_file(open_gguf(path))


def test_each_byte_token_stands_for_its_byte(tmp_path):
    assert vocabulary_with(tmp_path).pieces[3:259] == [bytes([byte]) for byte in range(256)]


def test_control_tokens_are_written_only_on_request(tmp_path):
    vocabulary = vocabulary_with(tmp_path, [("<é think>", 4), ("[PAD]", 5)])
    assert (vocabulary.size, vocabulary.bos_id, vocabulary.eos_id) == (386, 1, 2)
    assert [vocabulary.piece(id, False) for id in (2, 384, 385)] == [b"", "<é think>".encode(), b""]
    assert vocabulary.piece(2, True) == b"<|im_end|>"
    for id in (-1, 386):
        with pytest.raises(InputError, match=str(id)):
            vocabulary.piece(id, True)


def test_every_end_of_turn_ends_a_generation_but_an_html_tag_does_not(tmp_path):
    added = [("<|eot_id|>", 3), ("<end_of_turn>", 1), ("</s>", 4), ("<|stop|>", 3), ("<|other|>", 3)]
    vocabulary = vocabulary_with(tmp_path, added, eot_token_id=387)
    assert vocabulary.end_token_ids == {0, 2, 384, 385, 387}
    assert vocabulary.pieces[384:387] == [b"", b"", b"</s>"]


def test_an_end_of_turn_outside_the_vocabulary_is_passed_over(tmp_path):
    assert vocabulary_with(tmp_path, eot_token_id=32010, eom_token_id=2**32 - 1).end_token_ids == {0, 2}


def test_gemmas_and_phi3s_turn_markup_is_control_however_the_file_types_it(tmp_path):
    names = ["<start_of_turn>", "<|user|>", "<|assistant|>", "<|system|>", "<end_of_turn>", "<|end|>"]
    vocabulary = vocabulary_with(tmp_path, [(name, 4) for name in names])
    assert [vocabulary.control_tokens[id] for id in range(384, 390)] == names
    assert vocabulary.end_token_ids == {0, 2, 388, 389}


def test_sentencepiece_tokens_stand_for_spaces_and_bytes():
    vocabulary = Vocabulary.from_file(open_gguf(shared_data("vocabularies") / "llama-spm.gguf"))
    assert [vocabulary.pieces[id] for id in (0, 1, 13, 258, 15043)] == [b"", b"", b"\n", b"\xff", b" Hello"]


@pytest.mark.parametrize(
    ("key", "value"), [("model", "rwkv"), ("model", None), ("tokens", None), ("token_type", [1]), ("eos_token_id", 384)]
)
def test_a_bad_key_is_named(tmp_path, key, value):
    with pytest.raises(ModelError, match=f"tokenizer.ggml.{key}"):
        vocabulary_with(tmp_path, **{key: value})


def test_what_workers_and_the_command_line_import_stays_light():
    code = (
        "import sys, treadle.workers.text.detokenizer, treadle.workers.files.sources.resolve;"
        "print({'tokenizers', 'jinja2', 'gguf', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_token_of_several_bytes_is_spelled_alike_with_and_without_bytes_outside_ascii(tmp_path):
    added = [("ĠĠcat", 1), ("ĠcafÃ©", 1), ("ĠĊ", 1), ("Ġ你", 1), ("Ġcat", 4)]
    texts = ["  cat", " café", " \n", "Ġ你", "Ġcat"]  # the last two are plain text, added after training
    assert vocabulary_with(tmp_path, added).pieces[384:] == [text.encode() for text in texts]


def test_in_gpt_osss_vocabulary_the_end_of_one_message_does_not_end_the_generation(tmp_path):
    assert 384 in vocabulary_with(tmp_path, [("<|end|>", 3)]).end_token_ids
    harmony = vocabulary_with(tmp_path, [("<|end|>", 3), ("<|return|>", 3), ("<|call|>", 3)])
    assert harmony.end_token_ids == {0, 2, 385, 386}

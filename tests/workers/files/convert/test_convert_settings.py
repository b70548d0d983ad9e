"""What a checkpoint says about itself is honoured or refused by name. test_convert_oracle.py asks transformers."""

import json

import pytest
import tokenizers

from tests.support.architectures import converted
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.models import write_tiny_model
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.gguf.sampling_defaults import sampling_defaults
from treadle.workers.models.description import describe_model
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.tokenizer import Tokenizer

POOLING = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path)
    return tmp_path


def amend(path, changes):
    path.parent.mkdir(exist_ok=True)
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "is_causal", False),
        ("config.json", "per_layer_config", {"0": {"rms_norm_eps": 1}}),
        ("config.json", "transformers_weights", "other.safetensors"),
        ("config.json", "num_beams", 4),
        ("generation_config.json", "num_beams", 4),
        ("generation_config.json", "no_repeat_ngram_size", 3),
        ("generation_config.json", "bad_words_ids", [[5, 6]]),
        ("generation_config.json", "forced_eos_token_id", 0),
        ("generation_config.json", "stop_strings", ["x"]),
        ("generation_config.json", "temperature", "hot"),
        ("tokenizer.json", "normalizer", {"type": "Lowercase"}),
        ("tokenizer.json", "normalizer", {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "NFKC"}]}),
        ("tokenizer.json", "post_processor", {"type": "OtherProcessing"}),
        ("tokenizer_config.json", "split_special_tokens", True),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(folder, name, key, value):
    amend(folder / name, {key: value})
    with pytest.raises(ModelError, match=f"{key}[ :]"):
        converted(folder)


@pytest.mark.parametrize(
    ("modules", "settings", "cause"),
    [
        ([POOLING], {"pooling_mode_cls_token": True}, "cls_token"),
        ([POOLING], {"pooling_mode": ["mean", "max"]}, "max"),
        ([POOLING], {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        (
            [POOLING, {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}],
            {"pooling_mode": "mean"},
            "Dense",
        ),
    ],
)
def test_an_embedders_step_that_we_lack_is_refused_by_name(folder, modules, settings, cause):
    write_json(folder / "modules.json", modules)
    amend(folder / "1_Pooling" / "config.json", settings)
    with pytest.raises(ModelError, match=cause):
        converted(folder)


def test_every_listed_end_token_ends_an_answer_and_one_of_plain_text_stays_text(folder):
    newline, think = 3 + ord("\n"), 384
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 0, newline, 1, think]})
    tokenizer = Tokenizer.from_file(open_gguf(converted(folder)))
    assert tokenizer.vocabulary.end_token_ids == {2, 0, newline, 1, think}
    assert tokenizer.encode("\n<think>", add_special=False, parse_special=False) == [newline, think]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        (
            "generation_config.json",
            {"do_sample": True, "temperature": 0.6, "top_k": 20},
            {"temperature": 0.6, "top_k": 20},
        ),
        ("generation_config.json", {"do_sample": False, "temperature": 0.6, "num_beams": 1}, {"temperature": 0}),
        (
            "generation_config.json",
            {"top_p": 1, "min_p": 0, "typical_p": 0.5},
            {"top_p": 1, "min_p": 0, "typical_p": 0.5},
        ),
        ("generation_config.json", {"repetition_penalty": 1.05}, {"repeat_penalty": 1.05, "repeat_last_n": 256}),
        ("generation_config.json", {"max_new_tokens": 9}, {"max_tokens": 9}),
        ("config.json", {"do_sample": False, "top_k": 50, "top_p": 0.9}, {"top_p": 0.9}),
    ],
)
def test_generation_settings_become_sampling_defaults(folder, name, settings, expected):
    amend(folder / name, settings)
    assert sampling_defaults(open_gguf(converted(folder))) == expected


def test_metaspace_first_puts_no_space_after_a_control_token(folder):
    tokens = ["<unk>", "<s>", "</s>", "<turn>", "▁", "g", "o", "go", "▁go"]
    ids = {text: id for id, text in enumerate(tokens)}
    merges = [("g", "o"), ("▁", "go")]
    original = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    original.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    original.add_special_tokens(tokens[:4])
    original.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"add_bos_token": True})
    tokenizer = Tokenizer.from_file(open_gguf(converted(folder)))
    assert tokenizer.encode("<turn>go", add_special=True, parse_special=True) == [ids["<turn>"], ids["go"]]
    for text in ("go<turn> go", " go", "  go</s>go"):
        assert tokenizer.encode(text, add_special=True, parse_special=True) == original.encode(text).ids


def test_named_templates_in_the_tokenizers_settings_are_kept(folder):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]
    amend(folder / "tokenizer_config.json", {"chat_template": templates})
    file = open_gguf(converted(folder))
    assert [file.text(f"tokenizer.chat_template{suffix}") for suffix in ("", ".tool_use")] == ["plain", "with tools"]


@pytest.mark.parametrize(
    ("key", "wrong", "right"), [("tokenizer.ggml.pre", None, "smollm"), ("general.sampling.top_p", 7.0, 0.5)]
)
def test_inspect_names_a_key_that_stops_the_start_and_an_override_mends_it(tmp_path, key, wrong, right):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={key: wrong})
    (problem,) = describe_model(path)["problems"]
    assert key in problem
    assert "--override-kv" in problem
    mended = describe_model(path, ((key, right),))
    assert (mended["servable"], mended["warnings"]) == (True, [])

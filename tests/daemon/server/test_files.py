"""Model files as people really have them, given to `treadle serve`."""

import struct

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.daemon.calls import CHAT, COMP, COUNT, FRUIT, whole_text
from tests.daemon.cli.test_start import refusal
from tests.support.models import SMOL_REPO, write_tiny_model
from tests.support.server import serving

SMALL = "--in-process", "-np", 1, "-t", 1


def split(folder, **metadata):
    write_tiny_model(folder / "m.gguf", tensors_per_part=7, metadata=metadata)
    return [folder / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_a_split_model_without_its_optional_keys_answers_as_the_whole_one(tiny_server, tmp_path):
    first, _, _ = split(tmp_path, **{"llama.vocab_size": None, "general.name": None})
    with serving("-m", first, *SMALL) as server:
        assert whole_text(server, COMP, COUNT) == whole_text(tiny_server, COMP, COUNT) != ""


def test_the_second_part_serves_too_and_a_missing_pre_tokenizer_must_be_named(tiny_server, tmp_path):
    _, second, _ = split(tmp_path, **{"tokenizer.ggml.pre": None})
    assert "--override-kv tokenizer.ggml.pre" in refusal("-m", second, *SMALL)
    with serving("-m", second, *SMALL, "--override-kv", "tokenizer.ggml.pre=str:smollm") as server:
        assert whole_text(server, COMP, COUNT) == whole_text(tiny_server, COMP, COUNT)


def test_a_missing_part_is_named_and_so_is_the_one_after_joined_parts(tmp_path):
    parts = split(tmp_path)
    (tmp_path / "joined.gguf").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert "00002-of-00003.gguf" in refusal("-m", tmp_path / "joined.gguf")
    parts[2].unlink()
    assert f"{parts[2]} is missing" in refusal("-m", parts[0])


@pytest.mark.tier2
@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"general.type": "adapter"}, "adapter"),
        ({"general.architecture": "clip"}, "projector"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.feed_forward_length": 64}, "has shape (128, 64), not (64, 64)"),
        ({"tokenizer.ggml.pre": "madeup"}, "--override-kv tokenizer.ggml.pre=str:"),
    ],
)
def test_a_file_with_the_wrong_keys_is_refused_naming_the_cause(tmp_path, metadata, words):
    assert words in refusal("-m", write_tiny_model(tmp_path / "m.gguf", metadata=metadata), *SMALL)


def with_unknown_type(data):
    at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 20  # past its rank and two sizes
    return data[:at] + struct.pack("<I", 99) + data[at + 4 :]


@pytest.mark.tier2
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) * 6 // 10], "should have {whole:,} bytes and has {left:,}"),
        (lambda data: data[:-4096], "should have {whole:,} bytes and has {left:,}"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (lambda data: b"tjgg" + data[4:], "old GGML"),
        (lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:], "1,099,511,627,776 tensors"),
        (with_unknown_type, "unknown type 99"),
    ],
)
def test_a_damaged_file_is_refused_with_its_path_and_the_cause(tiny_file, tmp_path, damage, words):
    (path := tmp_path / "m.gguf").write_bytes(damage(tiny_file.read_bytes()))
    line = refusal("-m", path)
    assert str(path) in line
    assert words.format(whole=tiny_file.stat().st_size, left=path.stat().st_size) in line


def test_a_real_model_tokenises_as_its_own_tokenizer_does(cramped_server):
    reference = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL_REPO, "tokenizer.json"))
    for text in ("In 2024 we'll pay 12345.60", "In\t2024  we'll\t\tpay  12345.60"):
        assert cramped_server.ask("/tokenize", {"content": text})["tokens"] == reference.encode(text).ids


def test_bos_comes_once_though_both_template_and_tokenizer_want_it(tiny_server, tmp_path):
    def prompt_tokens(server, path, body):
        return server.ask(path, body)["usage"]["prompt_tokens"]

    path = write_tiny_model(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    with serving("-m", path, *SMALL) as server:
        assert prompt_tokens(server, CHAT, FRUIT) == prompt_tokens(tiny_server, CHAT, FRUIT)
        own = server.ask("/tokenize", {"content": COUNT["prompt"]})["tokens"]
        assert prompt_tokens(server, COMP, COUNT) == len(own) + 1

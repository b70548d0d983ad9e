import random
import struct
import tracemalloc

import gguf
import numpy as np
import psutil
import pytest

from tests.support.models import write_tiny_model
from treadle.workers.files.gguf.header import TENSOR_TYPES
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.tokenizer import Tokenizer


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name, columns=8, kind=0, offset=0):
    return string(name) + struct.pack("<IQIQ", 1, columns, kind, offset)


def handmade(keys=(), tensors=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(256)


def refusal(path):
    with pytest.raises(ModelError) as caught:
        open_gguf(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("quant", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0"])
def test_a_file_reads_as_the_gguf_package_reads_it(tmp_path, quant):
    path = write_tiny_model(tmp_path / "m.gguf", quant=quant, tied=False)
    file, reference = open_gguf(path), gguf.GGUFReader(path)
    assert file.size_bytes == path.stat().st_size
    assert {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in file.metadata.items()
    } == {name: field.contents() for name, field in reference.fields.items() if not name.startswith("GGUF.")}
    assert list(file.tensors) == [expected.name for expected in reference.tensors]
    for expected in reference.tensors:
        info, data = file.tensors[expected.name], file.read(expected.name)
        assert (info.type, info.shape, info.size_bytes) == (
            expected.tensor_type.name,
            tuple(expected.shape[::-1]),
            expected.n_bytes,
        )
        assert data.tobytes() == expected.data.tobytes()
        assert (data.dtype, data.ndim, data.flags.writeable) == (np.uint8, 1, False)


def test_block_sizes_agree_with_the_gguf_package():
    for number, (name, *block) in TENSOR_TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (name, tuple(block)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])


def test_dropping_a_tensor_unmaps_it(tmp_path):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf"))

    def mapped():
        return str(file.path) in {mapping.path for mapping in psutil.Process().memory_maps()}

    data = file.read("token_embd.weight")
    assert mapped()
    del data
    assert not mapped()


def test_a_file_that_shrinks_after_opening_is_an_error_and_not_a_crash(tmp_path):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf"))
    file.path.write_bytes(b"GGUF")
    with pytest.raises(ModelError, match="can no longer be read"):
        file.read("output_norm.weight")


def test_accessors_check_presence_and_type(tmp_path):
    file = open_gguf(write_tiny_model(tmp_path / "m.gguf", layers=3))
    assert file.integer("llama.block_count") == 3
    assert isinstance(file.number("llama.block_count"), float)
    assert file.flag("tokenizer.ggml.add_bos_token", True) is False
    assert file.text("absent", default=None) is None
    for read, name in [
        (file.integer, "absent"),
        (file.integer, "llama.rope.freq_base"),
        (file.integer, "tokenizer.ggml.add_bos_token"),
        (file.number, "general.name"),
        (file.text, "llama.block_count"),
        (file.flag, "llama.block_count"),
        (file.texts, "tokenizer.ggml.token_type"),
        (file.numbers, "tokenizer.ggml.tokens"),
        (file.read, "output.weight"),
    ]:
        with pytest.raises(ModelError, match=rf"m\.gguf.* {name}"):
            read(name)


@pytest.mark.parametrize("value", [1e308, -5e-324])
def test_a_number_that_float32_cannot_hold_is_refused(tmp_path, value):
    (path := tmp_path / "m.gguf").write_bytes(handmade([key("a", 12, struct.pack("<d", value))]))
    with pytest.raises(ModelError, match="the key a is beyond"):
        open_gguf(path).number("a")


BAD_FILES = {
    "is empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "old GGML": b"tjgg" + bytes(100),
    "web page": b"<!DOCTYPE html>",
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
    "not a GGUF": b"PK\x03\x04",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1": handmade(version=1),
    "version 4": handmade(version=4),
    "adapter": handmade([key("general.type", 8, string("adapter"))]),
    "projector": handmade([key("general.architecture", 8, string("clip"))]),
    "unknown type 999": handmade(tensors=[tensor("w", kind=999)]),
    "withdrawn type Q4_0_4_8": handmade(tensors=[tensor("w", kind=32)]),
    "unknown type 13": handmade([key("a", 13, b"")]),
    "1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "1,099,511,627,776 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40),
    "1,099,511,627,776 strings": handmade([key("a", 9, struct.pack("<IQ", 8, 2**40))]),
    "1,099,511,627,776 numbers": handmade([key("a", 9, struct.pack("<IQ", 6, 2**40))]),
    "claims to take": handmade([key("a", 8, struct.pack("<Q", 2**63))]),
    "nested": handmade([key("a", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "'a' occurs twice": handmade([key("a", 7, b"\1")] * 2),
    "w occurs twice": handmade(tensors=[tensor("w"), tensor("w", offset=32)]),
    "overlaps": handmade(tensors=[tensor("v"), tensor("w")]),
    "Q8_0 cannot hold": handmade(tensors=[tensor("w", 33, kind=8)]),
    "general.alignment": handmade([key("general.alignment", 4, bytes(4))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(BAD_FILES[cause])
    message = refusal(path)
    assert message.startswith(str(path))
    assert cause in message.removeprefix(str(path))


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "m.gguf does not exist" in refusal(tmp_path / "m.gguf")
    assert "is a folder" in refusal(tmp_path)


def test_a_cut_file_is_refused_with_both_sizes(tmp_path):
    whole = (path := write_tiny_model(tmp_path / "m.gguf")).read_bytes()
    for size in (len(whole) * 6 // 10, len(whole) - 4096, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert f"should have {len(whole):,} bytes and has {size:,}" in refusal(path)
    for size in range(4, 10_000, 37):
        path.write_bytes(whole[:size])
        assert "cut short" in refusal(path)


def test_a_wild_count_that_fits_in_a_huge_file_is_refused(tmp_path):
    with (path := tmp_path / "m.gguf").open("wb") as sparse:
        sparse.write(handmade([key("a", 9, struct.pack("<IQ", 8, 2**27))]))
        sparse.truncate(2**31)
    assert "more than any model has" in refusal(path)


@pytest.fixture
def parts(tmp_path):
    write_tiny_model(tmp_path / "m.gguf", tensors_per_part=7)
    return [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_a_split_model_loads_from_any_part(tmp_path, parts):
    whole = open_gguf(write_tiny_model(tmp_path / "whole.gguf"))
    for part in parts:
        file = open_gguf(part)
        assert (file.path, file.integer("llama.block_count")) == (parts[0], 2)
        assert file.size_bytes == sum(part.stat().st_size for part in parts)
        assert all(np.array_equal(file.read(name), whole.read(name)) for name in whole.tensors)


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    assert refusal(parts[0]).startswith(f"{parts[2]} is missing")


def test_a_part_under_another_parts_name_is_refused(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert refusal(parts[0]).startswith(f"{parts[2]} is not part 3")


def test_joined_parts_are_refused_naming_the_next_part(tmp_path, parts):
    (path := tmp_path / "joined.gguf").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert "00002-of-00003.gguf" in refusal(path)


def test_damaged_headers_load_or_are_refused_without_large_allocations(tmp_path):
    whole = (path := write_tiny_model(tmp_path / "m.gguf", layers=1, width=32, inner=32)).read_bytes()
    header_bytes = min(info.offset_bytes for info in open_gguf(path).tensors.values())
    rng, refused = random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(600):
            data = bytearray(whole)
            for _ in range(rng.randint(1, 3)):
                # Most of a header is token text, so the structure at its two ends gets extra attention.
                at = rng.choice([rng.randrange(700), rng.randrange(header_bytes), header_bytes - rng.randrange(1200)])
                wild = rng.choice([0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).to_bytes(8, "little")
                patch = rng.choice([rng.randbytes(1), wild[:4], wild])
                data[at : at + len(patch)] = patch
            path.write_bytes(data)
            try:
                file = open_gguf(path)
                assert all(len(file.read(name)) == info.size_bytes for name, info in file.tensors.items())
                Tokenizer.from_file(file).encode("Hello<|im_end|>", add_special=True, parse_special=True)
            except ModelError as error:
                assert str(path) in str(error) and "\n" not in str(error)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert 0 < refused < 600

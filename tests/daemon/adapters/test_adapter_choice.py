"""The daemon's parts for adapters, with no server."""

import gc
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.adapters import random_pairs, write_gguf_adapter
from tests.support.models import write_tiny_model
from tests.support.routing import RouterHarness
from treadle.daemon.adapters.library import AdapterChoice, AdapterLibrary, RegisteredAdapter
from treadle.daemon.adapters.store import AdapterStore
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.adapters import AdapterFlags
from treadle.daemon.settings.serve import ServeSettings
from treadle.workers.adapters.packing import AdapterFitter
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.adapters import PackedAdapter, ScaledAdapter


def packed(digest, size_bytes=32, rank=16):
    return PackedAdapter(digest, "", size_bytes, rank)


def test_flags_give_ids_and_default_scales_in_order():
    modules = ["n=o/r@main:f.gguf", '{"name": "j", "path": "p", "base_model_name": "m"}']
    flags = AdapterFlags(lora=["a,b", "c"], lora_scaled=["o/r:f.gguf:-0.5"], lora_modules=modules)
    sources = [source[:3] for source in flags.apply(ServeSettings()).adapters.sources]
    assert sources[:4] == [("a", "", 1), ("b", "", 1), ("c", "", 1), ("o/r:f.gguf", "", -0.5)]
    assert sources[4:] == [("o/r@main:f.gguf", "n", 0), ("p", "j", 0)]
    unapplied = replace(flags, lora_init_without_apply=True).apply(ServeSettings())
    assert {source.default_scale for source in unapplied.adapters.sources} == {0}


@pytest.mark.parametrize(
    "flags",
    [
        {"lora": ["a,,b"]},
        {"lora_scaled": ["a"]},
        {"lora_scaled": ["a:nan"]},
        {"lora_modules": ["a"]},
        {"lora_modules": ["=a"]},
        {"lora_modules": ['{"name": 1}']},
        {"lora_modules": ["a=b", "a=c"]},
        {"lora_memory": "0"},
    ],
)
def test_a_faulty_flag_is_refused_by_name(flags):
    with pytest.raises(InvalidSettingError, match=f"--{next(iter(flags)).replace('_', '-')}"):
        AdapterFlags(**flags).apply(ServeSettings())


@pytest.mark.parametrize(
    ("count", "fields", "words"),
    [(9, {}, "9 adapters at once"), (3, {"rank": 256}, "add up to 768"), (2, {"size_bytes": 600}, "--lora-memory")],
)
def test_a_request_for_more_than_a_worker_can_apply_is_refused(count, fields, words):
    adapters = [RegisteredAdapter(id, "", "", "", packed(str(id), **fields)) for id in range(count)]
    choice = AdapterChoice(AdapterLibrary(1000, "", adapters))
    assert len(choice.for_request(dict.fromkeys(range(count - 1), 1.0))) == count - 1
    with pytest.raises(FieldError, match=words):
        choice.for_request(dict.fromkeys(range(count), 1.0))


def test_a_packed_copy_lasts_while_anything_refers_to_it_and_a_killed_daemons_copies_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    abandoned = tmp_path / "cache" / "adapters-in-use" / "old"
    abandoned.mkdir(parents=True)
    model = write_tiny_model(tmp_path / "m.gguf")
    fitter = AdapterFitter(open_gguf(model), ModelSpec.from_file(open_gguf(model)))
    fitted = fitter.fit(write_gguf_adapter(tmp_path / "a.gguf", random_pairs(model, 0)))
    store, other_store = AdapterStore(), AdapterStore()
    held = store.add(fitted)
    path = Path(held.path)
    assert store.add(fitted) is held and other_store.add(fitted).digest == held.digest
    assert (path.stat().st_size, abandoned.exists()) == (fitted.size_bytes, False)
    del held
    gc.collect()
    assert not path.exists()


def test_the_router_prefers_a_worker_that_holds_the_adapter_or_is_loading_it():
    harness = RouterHarness(workers=3, slots=16)
    harness.router.record_adapters(2, ("a",))

    def worker_for(id, digest):
        return harness.submit(id, adapters=(ScaledAdapter(packed(digest)),)).lease.worker_id

    assert [worker_for(id, digest) for id, digest in enumerate("abcabc")] == [2, 0, 1, 2, 0, 1]
    assert len({worker_for(id, "a") for id in range(6, 18)}) > 1  # Load outweighs it in the end.

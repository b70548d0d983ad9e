"""Where a model's projector comes from, and what happens to one that cannot be used."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from tests.support.command_lines import refusal_of, settings_of
from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from tests.support.vision import FIRST_ADDED_TOKEN, IDEFICS3_TOKENS, TILE_TOKENS, SeeingModel, add_control_tokens, noise
from tests.workers.files.test_source import hub  # noqa: F401 (a fixture)
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.registry.version import fetch_files
from treadle.daemon.settings.projector_files import resolve_with_projector
from treadle.daemon.settings.serve import read_spec, worker_config
from treadle.workers.config.fingerprint import take_fingerprint
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.sources.preview import previewing
from treadle.workers.memory.planner import plan_memory
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.protocol.errors import InputError, ModelError, TreadleError
from treadle.workers.runtime.startup import open_engine


@pytest.fixture
def model(checkpoint):
    return SeeingModel(f"-m {checkpoint}")


@pytest.fixture
def files(model):
    """As a repository of GGUF files would name them."""
    return {"m-F32.gguf": model.path.read_bytes(), "mmproj-m-F16.gguf": Path(model.settings.vision.path).read_bytes()}


def test_a_repository_brings_its_best_projector_unless_a_flag_opts_out(files, hub, caplog):  # noqa: F811
    hub.files = files | {"mmproj-m-Q8_0.gguf": b"other"}
    assert SeeingModel("-hf owner/tiny --no-mmproj").served.spec.vision is None
    assert "mmproj-m-F16.gguf" not in hub.downloads
    assert SeeingModel("-hf owner/tiny").settings.vision.path.endswith("/mmproj-m-F16.gguf")

    hub.files = files | {"mmproj-m-F16.gguf": files["mmproj-m-F16.gguf"].replace(b"idefics3", b"internvl")}
    blind = SeeingModel("-hf owner/tiny")
    assert "serving text only" in caplog.text
    assert "'internvl' is not supported" in caplog.text
    with pytest.raises(FieldError, match="this model takes only text"):
        blind.request(noise(9, 9))


def test_a_projector_beside_a_file_is_used_only_in_a_folder_of_its_own(files, tmp_path):
    folder = tmp_path / "models" / "seer"
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    settings = settings_of(f"-m {folder}/m-F32.gguf")
    assert not fetch_files(settings, lambda *_: None).vision.path
    listed = replace(settings, models_dir=str(folder.parent))
    assert fetch_files(listed, lambda *_: None).vision.path == str(folder / "mmproj-m-F16.gguf")


def test_a_projector_that_a_flag_names_must_fit_its_model(model, tmp_path):
    other = write_tiny_model(tmp_path / "other.gguf")
    with pytest.raises(ModelError, match=r"another model's projector|has no token <fake_token_around_image>"):
        SeeingModel(f"-m {other} --mmproj {model.settings.vision.path}")
    with pytest.raises(ModelError, match="is not a projector for images"):
        SeeingModel(f"-m {model.path} --mmproj {other}")
    assert "more than --image-max-tokens" in refusal_of("-m m --image-min-tokens 9 --image-max-tokens 8")


@pytest.mark.parametrize(("limit", "tiles"), [(0, 5), (5 * TILE_TOKENS, 5), (5 * TILE_TOKENS - 1, 1), (1, 1)])
def test_a_limit_on_tokens_lowers_the_number_of_tiles(checkpoint, limit, tiles):
    assert len(SeeingModel(f"-m {checkpoint} --image-max-tokens {limit}").request(noise(90, 90)).images) == tiles


def test_an_images_tokens_are_its_own_familys_placeholder_though_the_vocabulary_has_anothers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "tiny")
    add_control_tokens(folder, ["<|image|>"])
    request = SeeingModel(f"-m {folder}").request(noise(9, 9))
    span = request.images[0]
    assert set(request.prompt[span.start : span.end]) == {FIRST_ADDED_TOKEN + IDEFICS3_TOKENS.index("<image>")}


def test_the_planner_counts_the_tower_and_a_worker_with_no_room_for_it_serves_text(model):
    config = WorkerConfig(str(model.path), slots=1, pool_tokens=256, vision=model.settings.vision)
    blind = replace(config, vision=VisionOptions())
    with_tower, without = (
        plan_memory(each, each.read_spec(model.served.file), []).runs[0].footprint for each in (config, blind)
    )
    assert with_tower.weight_bytes - without.weight_bytes >= model.served.spec.vision.weight_bytes

    assert with_tower.compute_bytes - without.compute_bytes > model.served.spec.vision.embedding_bytes > 64 << 20

    cramped = replace(config, total_ram_bytes=without.total_bytes)
    with open_engine(cramped, lambda _: None) as loaded:
        assert "it takes no images" in loaded.warning
        assert run(loaded.engine, model.request("Hello"))[0].tokens
        with pytest.raises(InputError, match="no room for the model's projector"):
            loaded.engine.submit(model.request(noise(9, 9)))
    named = replace(cramped, vision=replace(config.vision, is_optional=False))
    with pytest.raises(TreadleError, match="The projector takes memory too"), open_engine(named, lambda _: None):
        pass


def test_a_preview_has_the_projector_of_a_repository_or_a_checkpoint(model, checkpoint, files, hub):  # noqa: F811
    hub.files = files
    for line in ("-hf owner/tiny", f"-m {checkpoint}"):
        settings = settings_of(line)
        with previewing() as preview:
            resolve = partial(preview.resolve, settings.model, settings.hf_repo, lambda *_: None)
            path, settings = resolve_with_projector(settings, resolve)
            assert Path(settings.vision.path).is_relative_to(preview.folder)
            assert read_spec(settings, open_gguf(path)).vision.file.size_bytes == len(files["mmproj-m-F16.gguf"])


def test_a_node_finds_the_projector_where_it_was_sent_and_checks_it(model, tmp_path):
    config = worker_config(model.settings, str(model.path), gpus=0)
    folders = [tmp_path / "model", tmp_path / "projector"]
    for folder, path in zip(folders, config.file_paths, strict=True):
        folder.mkdir()
        shutil.copy(path, folder)
    moved = config.moved_to(folders)

    def digest(config):
        return take_fingerprint(model.served.file, config.read_spec(model.served.file), config).digest

    assert digest(moved) == digest(config)
    copy = Path(moved.vision.path)
    copy.write_bytes(copy.read_bytes()[:-64] + bytes(64))
    assert digest(moved) != digest(config)


def test_streams_go_on_while_an_image_is_encoded_and_no_bit_depends_on_that(model):
    image_request = model.request(noise(90, 90), "Is it red", id=1, max_tokens=12)
    [alone] = run(start_engine(model.path, vision=model.settings.vision), image_request)

    engine = start_engine(model.path, vision=model.settings.vision, batch_tokens=4, speculation=False)
    engine.submit(model.request("The", max_tokens=400, min_tokens=400))
    while not engine.step():
        pass
    engine.submit(image_request)
    steps = 0
    while not engine.image_encoder.encoded_tokens:
        assert [len(event.tokens) for event in engine.step()] == [1]
        steps += 1
    assert steps > 8  # The text before the first tile takes at most half of these.
    engine.step()
    engine.cancel(1)  # in the midst of the next tile
    assert run(engine, replace(image_request, id=2))[0].logprobs == alone.logprobs

    # Another worker takes a request over from its tokens and its pixels alone.
    resumed = replace(image_request, resume_tokens=alone.tokens[:5])
    [rest] = run(start_engine(model.path, vision=model.settings.vision), resumed)
    assert rest.logprobs == alone.logprobs[5:]

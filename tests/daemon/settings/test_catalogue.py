"""The catalogue: models from tables, a preset and a folder, and the settings that each gets."""

import pytest

from treadle.daemon.settings.catalogue import Catalogue
from treadle.daemon.settings.declaration import declared_settings
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.settings.flags.serve import ServeFlags
from treadle.daemon.settings.loading import check_settings, gather_settings
from treadle.daemon.settings.sources.command_line import FlagReader


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*flags, config=None, preset=None, environment=None):
        reader = FlagReader(declared_settings(ServeFlags))
        reader.read_arguments(flags)
        for flag, name, text in (("--config", "c.toml", config), ("--models-preset", "p.ini", preset)):
            if text is not None:
                (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
                reader.read_flag(flag, name)
        given = gather_settings(reader, environment or {})
        catalogue = Catalogue(given, check_settings(given, lambda _: None), lambda _: None)
        return {definition.name: definition for definition in catalogue.definitions}

    return read


def test_flags_beat_a_models_table_which_beats_the_preset_and_the_top_of_the_file(read):
    config = "parallel = 1\nctx-size = 100\nthreads = 1\nbatch-size = 1\n[models.a]\nparallel = 2\nctx-size = 200\n"
    preset = "[*]\nc = 300\nt = 3\nb = 3\n[a]\nm = a.gguf\nc = 400\nLLAMA_ARG_THREADS = 4\n"
    settings = read("-np", "5", config=config, preset=preset)["a"].settings
    assert (settings.slots, settings.pool_tokens, settings.threads, settings.batch_tokens) == (5, 200, 4, 3)


def test_the_model_of_m_is_one_more_and_lends_no_other_its_name(read):
    models = read("-m", "x.gguf", "-a", "x", config='[models.a]\nhf-repo = "o/r"')
    assert [(model.names, model.settings.model) for model in models.values()] == [(("x",), "x.gguf"), (("a",), None)]


def test_a_model_in_llama_servers_variables_gives_way_to_a_catalogue(read):
    assert list(read(config='[models.a]\nmodel = "a"', environment={"LLAMA_ARG_HF_REPO": "o/r"})) == ["a"]


def test_only_a_range_of_workers_from_1_without_sleep_keeps_a_model_loaded(read):
    tables = {"a": "", "b": "workers = 1", "c": 'workers = "0:2"', "d": "workers = 1\nsleep-idle-seconds = 9"}
    models = read(config="\n".join(f'[models.{name}]\nmodel = "m"\n{keys}' for name, keys in tables.items()))
    assert [name for name, model in models.items() if model.stays_loaded] == ["b"]


def test_a_folder_gives_whole_models_and_no_side_files(read, tmp_path):
    names = "a.gguf B.GGUF s-00001-of-00002.gguf s-00002-of-00002.gguf mmproj-a.gguf .hidden.gguf notes.txt"
    inner_names = "v/mmproj-F16.gguf v/v-Q8_0.gguf hf/config.json empty/readme"
    for name in (*names.split(), *inner_names.split()):
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).touch()
    paths = {name: model.settings.model for name, model in read("--models-dir", "d").items()}
    assert paths == {
        "a": "d/a.gguf",
        "B": "d/B.GGUF",
        "s": "d/s-00001-of-00002.gguf",
        "v": "d/v/v-Q8_0.gguf",
        "hf": "d/hf",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_preset_reads_as_llama_server_reads_it_however_it_was_saved(read, encoding, capsys):
    text = "version = 1\n; note\n[o/r-GGUF:Q8_0]\n  c = 512 ; why\n  jinja = true\n  port = 9\n  speculation = false\n"
    (model,) = read(preset=text.replace("\n", "\r\n").encode(encoding)).values()
    settings = model.settings
    assert (settings.hf_repo, settings.pool_tokens, settings.speculation) == ("o/r-GGUF:Q8_0", 512, False)


@pytest.mark.parametrize(
    ("sources", "complaint"),
    [
        ({"config": "[models.a]"}, "the model 'a' needs `model`"),
        ({"config": '[models.qwen3.5]\nmodel = "m"'}, "a name with a dot needs quotes"),
        ({"config": '[[models]]\nmodel = "m"'}, "a table for each model"),
        ({"config": '[models.a]\nmodel = "m"\nport = 1'}, r"port in \[models.a\] of c.toml is a setting of the whole"),
        ({"config": '[models.a]\nmodel = "m"\ntemp = "hot"'}, r"temp in \[models.a\] of c.toml"),
        ({"config": 'alias = "x"\n[models.a]\nmodel = "m"'}, "alias in c.toml is for one model"),
        ({"config": '[models.a]\nmodel = "m"\nalias = "b"\n[models.b]\nmodel = "m"'}, "two models have the name 'b'"),
        ({"config": '[models."a\\n"]\nmodel = "m"'}, "printable characters"),
        ({"config": 'default-model = "z"\n[models.a]\nmodel = "m"'}, "no model has that name"),
        ({"config": 'model = "m"\nmodels-ram = "1GB"'}, "it needs"),
        ({"config": 'models-dir = "absent"'}, "cannot read"),
        ({"preset": "[a]\nm = m\napi-key = k"}, "whole daemon"),
        ({"preset": "[*]\napi-key = k\n[a]\nm = m"}, "whole daemon"),
        ({"preset": "[a]\nm = m\nctx-siz = 1"}, r"ctx-siz in \[a\] of p.ini"),
        ({"preset": "[a]\nm = m\nc = 1\nctx-size = 2"}, "are the same setting"),
        ({"preset": "[a]\nm = m\n[a]"}, "line 3 of p.ini repeats"),
        ({"preset": "[a]\nwords"}, "line 2 of p.ini is neither"),
        ({"preset": "c = 1"}, "under no heading"),
        ({"preset": "version = 2"}, "has version '2'"),
    ],
)
def test_a_fault_is_named_with_its_place(read, sources, complaint):
    with pytest.raises(SettingError, match=complaint):
        read(**sources)

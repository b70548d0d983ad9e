"""The flags for drafts, from the command line to a worker."""

import pytest

from tests.support.architectures import converted
from tests.support.command_lines import refusal_of, settings_of
from tests.support.drafts import write_part, write_with_mtp_head
from tests.support.models import write_tiny_model
from tests.support.server import serving
from tests.workers.files.test_source import hub  # noqa: F401 (a fixture)
from treadle.daemon.cli.serve_command import read_catalogue
from treadle.daemon.registry.version import fetch_files
from treadle.daemon.settings.serve import worker_config
from treadle.workers.models.drafts.options import DraftOptions
from treadle.workers.protocol.errors import ModelError


def fetched(line):
    return fetch_files(settings_of(line), lambda *_: None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", DraftOptions()),
        ("-md d --draft-max 4 -ctkd q8_0", DraftOptions("d", max_tokens=4, key_type="q8_0")),
        ("--spec-type draft-mtp --spec-draft-type-v q8_0", DraftOptions(uses_ngrams=False, value_type="q8_0")),
        ("--spec-type ngram-mod,draft-eagle3", DraftOptions(uses_own_head=False)),
        ("--spec-type draft-simple -md d", DraftOptions("d", uses_own_head=False, uses_ngrams=False)),
        ("--spec-type none", None),
        ("--spec-draft-n-max 0", None),
        ("--no-speculation -md d", None),
    ],
)
def test_a_worker_is_told_what_may_draft(flags, expected):
    config = worker_config(settings_of(f"-m m {flags}"), "m", gpus=0)
    assert (config.drafts if config.speculation else None) == expected


def test_llama_servers_variable_and_koboldcpps_flag_name_a_draft_too():
    assert settings_of("-m m", LLAMA_ARG_SPEC_DRAFT_HF_REPO="me/small").draft_hf_repo == "me/small"
    assert settings_of("-m m --draftmodel d").draft_model == "d"


def test_each_of_several_models_has_its_own_draft(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        'draft-max = 3\n[models.a]\nmodel = "a.gguf"\nmodel-draft = "small.gguf"\n[models.b]\nmodel = "b.gguf"'
    )
    drafts = [worker_config(model.settings, "m", gpus=0).drafts for model in read_catalogue(str(config)).definitions]
    assert drafts == [DraftOptions(str(tmp_path / "small.gguf"), max_tokens=3), DraftOptions(max_tokens=3)]


def test_flags_that_cannot_be_met_are_refused_or_noted_by_name(capsys):
    assert "either -md PATH or -hfd REPO" in refusal_of("-m m -md a -hfd b")
    assert "--cache-type-k-draft" in refusal_of("-m m -md d -ctkd q4_1")
    settings_of("-m m -ctvd q4_1")
    settings_of("-m m -md d -ngld 9 --spec-draft-p-min 0.5 --spec-type draft-dflash --no-speculation")
    notes = capsys.readouterr().err
    assert all(
        name in notes
        for name in ("--cache-type-v-draft", "-ngld", "--spec-draft-p-min", "draft-dflash", "-md and -hfd")
    )
    with pytest.raises(ModelError, match=r"-md: .*missing\.gguf does not exist"):
        fetched("-m m -md missing.gguf")


def test_a_head_is_found_beside_its_model_or_in_its_repository_unless_it_does_not_fit(tmp_path, hub, caplog):  # noqa: F811
    write_with_mtp_head(tmp_path, "glm4_moe")
    whole = converted(tmp_path)
    model = write_part(whole, tmp_path / "m-Q8_0.gguf", lambda name: "blk.3." not in name)
    assert fetched(f"-m {model}").draft_model is None
    head = write_part(whole, tmp_path / "mtp-m-F32.gguf", lambda name: "blk.3." in name or "blk." not in name)
    assert fetched(f"-m {model}").draft_model == str(head)
    assert fetched(f"-m {model} --spec-type ngram-mod").draft_model is None

    hub.files = {path.name: path.read_bytes() for path in (model, head)}
    for line in ("-hf owner/tiny", f"-m {model} -hfd owner/tiny:{head.name}"):
        assert fetched(line).draft_model.endswith(f"{hub.commit}/{head.name}")

    head.write_bytes(b"not a model")
    assert fetched(f"-m {model}").draft_model is None
    assert "No MTP head beside m-Q8_0.gguf is used" in caplog.text


def test_a_server_drafts_with_the_model_that_it_is_given(tmp_path):
    model, draft = (write_tiny_model(tmp_path / f"{layers}.gguf", layers=layers) for layers in (24, 1))
    with serving("-m", model, "-md", draft, "--spec-type", "draft-simple", "--in-process") as server:
        server.ask("/v1/completions", {"prompt": "a", "max_tokens": 60, "logit_bias": {"260": 100}})
        assert server.workers()[0]["accepted_tokens"] > 0

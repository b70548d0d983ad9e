"""`treadle pull`, `list` and `rm`, against a stand-in hub."""

import json
import os
import subprocess

import pytest
from huggingface_hub import scan_cache_dir

from tests.support.checkpoints import write_checkpoint
from tests.support.hub import REPO, serve_hub
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE

pytestmark = pytest.mark.tier2


@pytest.fixture
def hub():
    with serve_hub() as hub:
        yield hub


@pytest.fixture
def treadle(hub, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    environment.pop("HF_HUB_OFFLINE", None)

    def run(*words, cache="cache", status=0):
        own_cache = {"TREADLE_CACHE": str(tmp_path / cache)}
        done = subprocess.run([*TREADLE, *map(str, words)], env=environment | own_cache, capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stdout + done.stderr

    return run


def listed(treadle):
    return {(model["name"], model["kind"]): model["bytes"] for model in json.loads(treadle("list", "--json"))["models"]}


def test_rm_removes_what_treadle_downloaded_and_leaves_what_it_found_in_the_cache(treadle, hub, tmp_path):
    for quant in ("F16", "Q8_0"):
        hub.files[f"tiny-{quant}.gguf"] = write_tiny_model(tmp_path / "m.gguf", quant=quant).read_bytes()
    treadle("pull", f"{REPO}:F16", cache="somebody-else")
    assert "Downloading tiny-Q8_0.gguf" in treadle("pull", f"{REPO}:F16", f"{REPO}:Q8_0")
    assert listed(treadle) == {(f"{REPO}:Q8_0", "download"): len(hub.files["tiny-Q8_0.gguf"])}

    assert "nothing was removed" in treadle("rm", REPO, f"{REPO}:F16", status=1)
    assert f"Removed {REPO}:Q8_0" in treadle("rm", REPO)
    (repo,) = scan_cache_dir(tmp_path / "hub").repos
    assert [file.file_name for revision in repo.revisions for file in revision.files] == ["tiny-F16.gguf"]
    assert [blob.read_bytes() for blob in (repo.repo_path / "blobs").iterdir()] == [hub.files["tiny-F16.gguf"]]


def test_a_checkpoint_and_its_conversions_go_together_and_a_users_own_folder_stays(treadle, hub, tmp_path):
    folder = tmp_path / "mine"
    write_checkpoint(folder)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "c.toml").write_text(f'[models.a]\nhf-repo = "{REPO}:Q8_0"\n[models.b]\nmodel = "mine:F16"')
    treadle("pull", "--config", tmp_path / "c.toml")
    assert set(listed(treadle)) == {(REPO, "checkpoint"), (f"{REPO}:Q8_0", "conversion"), ("mine:F16", "conversion")}

    treadle("rm", REPO, "mine")
    assert "stored no model" in treadle("list")
    assert [*(tmp_path / "hub").glob("models--*"), *(tmp_path / "cache").rglob("*.gguf")] == []
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files

import fcntl
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants, scan_cache_dir

from tests.support.checkpoints import write_checkpoint, write_safetensors
from tests.support.hub import REPO, commit_of, serve_hub
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE
from treadle.workers.files.convert.checkpoint import SETTINGS_FILES
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.sources import checkpoint_keys, conversion_cache
from treadle.workers.files.sources.conversion_cache import cache_folder
from treadle.workers.files.sources.repo_files import choose_parts
from treadle.workers.files.sources.resolve import resolve_model
from treadle.workers.protocol.errors import ModelError


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request for the stand-in hub was about to go to {host}")
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with serve_hub() as hub:
        # The library reads its environment variables once, at import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def resolve(model=None, hf=None, reports=None):
    return resolve_model(model and str(model), hf, lambda *report: reports is None or reports.append(report))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_gguf_file_is_used_where_it_is(tmp_path):
    path = write_tiny_model(tmp_path / "a:b.gguf")
    assert resolve(path) == path


@pytest.mark.parametrize(
    ("model", "hf", "cause"),
    [
        (None, None, "no model"),
        ("a", "b/c", "not both"),
        ("absent.gguf", None, "absent.gguf does not exist"),
        (".", None, "has no config.json"),
        (None, "a/b/c", "OWNER/NAME"),
        (None, "owner/absent", "no such repository"),
        (None, REPO, "neither a GGUF"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused(tmp_path, monkeypatch, model, hf, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=cause):
        resolve(model, hf)


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    write_checkpoint(folder := tmp_path / "mine")
    first, second = [], []
    path = resolve(folder, reports=first)
    assert (path.name, path.is_relative_to(tmp_path / "cache")) == ("mine-F32.gguf", True)
    assert first[-1][1] == first[-1][2] > first[0][1]
    assert (resolve(folder, reports=second), second) == (path, [])
    assert open_gguf(resolve(f"{folder}:f16")).tensors["output.weight"].type == "F16"
    write_checkpoint(folder, max_position_embeddings=1024)
    assert open_gguf(resolve(folder)).integer("llama.context_length") == 1024


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_a_checkpoint_keeps_its_precision_unless_a_quantisation_is_named(tmp_path, dtype):
    write_checkpoint(tmp_path / "mine", dtype=dtype)
    for suffix, expected in (("", dtype), (":Q8_0", "Q8_0")):
        tensors = open_gguf(resolve(f"{tmp_path}/mine{suffix}")).tensors.values()
        assert {tensor.type for tensor in tensors if len(tensor.shape) > 1} == {expected}


def test_a_checkpoint_of_two_precisions_loses_neither(tmp_path):
    weights = write_checkpoint(tmp_path / "mine", dtype="BF16", shards=2)
    shard = {name: weights[name] for name in list(weights)[::2]}
    write_safetensors(tmp_path / "mine" / "model-00001-of-00002.safetensors", shard, "F16")
    assert {tensor.type for tensor in open_gguf(resolve(tmp_path / "mine")).tensors.values()} == {"F32"}


def modes_under(folder):
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in (folder, *folder.rglob("*"))}


def test_only_its_owner_can_read_a_conversion_even_while_it_is_written(tmp_path):
    write_checkpoint(tmp_path / "mine")
    seen, umask = set(), os.umask(0)
    try:
        resolve_model(str(tmp_path / "mine"), None, lambda *_: seen.update(modes_under(tmp_path / "cache")))
    finally:
        os.umask(umask)
    assert seen | modes_under(tmp_path / "cache") == {(True, 0o700), (False, 0o600)}


def test_an_older_releases_conversion_stays_and_opens_but_is_made_private_and_not_reused(tmp_path):
    write_checkpoint(tmp_path / "mine")
    new = resolve(f"{tmp_path}/mine:Q8_0")
    old_cache = new.parents[1].rename(tmp_path / "cache" / "converted-v2")
    old = write_tiny_model(old_cache / new.parent.name / new.name, quant="Q8_0")
    before = old.read_bytes()
    for path in (old_cache, *old_cache.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    users_folder = tmp_path / "cache" / "converted-vicuna"
    users_folder.mkdir()
    users_folder.chmod(0o755)

    assert resolve(f"{tmp_path}/mine:Q8_0") == new
    assert users_folder.stat().st_mode & 0o777 == 0o755
    assert (new.parents[1].name, old.read_bytes()) == ("converted-v4", before)
    assert modes_under(old_cache) == {(True, 0o700), (False, 0o600)}
    assert open_gguf(resolve(old)).text("general.name") == "tiny"


def test_of_two_processes_only_one_converts(tmp_path):
    write_checkpoint(tmp_path / "mine")
    code = (
        "import sys; from treadle.workers.files.sources.resolve import resolve_model;"
        "resolve_model(sys.argv[1], None, lambda label, *_: (print(label, flush=True), sys.stdin.read()))"
    )

    def start():
        command = [sys.executable, "-c", code, tmp_path / "mine"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with start() as first:
        assert first.stdout.readline().startswith("Converting")  # and it stays there until its input is closed
        with start() as second:
            assert second.stdout.readline().startswith("Waiting")
            first.communicate()
            assert second.communicate()[0] == ""
    assert (first.returncode, second.returncode) == (0, 0)


def test_what_a_killed_conversion_left_is_cleared(tmp_path):
    write_checkpoint(tmp_path / "mine")
    path = resolve(tmp_path / "mine")
    abandoned = path.rename(f"{path}.1234.partial")
    assert open_gguf(resolve(tmp_path / "mine")).path == path
    assert not abandoned.exists()


def test_the_cache_follows_xdg_and_says_when_it_cannot_be_written(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "mine")
    (tmp_path / "cache").touch()
    with pytest.raises(ModelError, match="TREADLE_CACHE"):
        resolve(tmp_path / "mine")
    monkeypatch.delenv("TREADLE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "treadle"


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        ("m-Q8_0.gguf m-Q4_K_S.gguf m-Q4_K_M.gguf", None, "m-Q4_K_M.gguf"),
        ("m-f16.gguf m.q8_0.gguf m-IQ2_XS.gguf", None, "m.q8_0.gguf"),
        ("mmproj-Q4_K_M.gguf imatrix.gguf a-long-name.gguf", None, "a-long-name.gguf"),
        ("mmproj-F16.gguf m-BF16.gguf model-name-fp16.gguf", "f16", "model-name-fp16.gguf"),
        ("m-Q4_0_4_4.gguf m-IQ4_NL.gguf long_name_q4_0.gguf", "Q4_0", "long_name_q4_0.gguf"),
        ("m-Q6_K_L.gguf qwen2-Q6_K.gguf", "q6_k", "qwen2-Q6_K.gguf"),
        ("m-UD-Q4_K_XL.gguf m-Q4_K_M.gguf", "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-Q8_0.gguf other-Q8_0.gguf", "other-Q8_0.gguf", "other-Q8_0.gguf"),
        ("m-Q4_K_M-00001-of-00002.gguf m-Q8_0.gguf", None, "m-Q8_0.gguf"),
        ("m-F16.gguf m-IQ4_XS.gguf m-IQ1_S.gguf", None, "m-IQ4_XS.gguf"),
        ("m-IQ1_S.gguf m-IQ2_M.gguf m-UD-Q4_K_XL.gguf m-BF16.gguf", None, "m-UD-Q4_K_XL.gguf"),
        ("m-Q2_K.gguf m-Q3_K_L.gguf m-F16.gguf m-Q4_0_4_4.gguf", None, "m-Q3_K_L.gguf"),
        ("m-Q4_0.gguf m-Q4_K_S.gguf m-Q6_K.gguf", None, "m-Q4_K_S.gguf"),
        ("mtp-m-Q4_K_M.gguf eagle3-m-Q4_K_M.gguf m-Q4_K_M.imatrix.gguf m-Q8_0.gguf", None, "m-Q8_0.gguf"),
        ("mtp-Q8_0.gguf m-eagle3-Q8_0.gguf a-much-longer-name-Q8_0.gguf", "Q8_0", "a-much-longer-name-Q8_0.gguf"),
        ("m-F16.gguf m-Q4_K_M-imatrix.gguf m-Q6_K-imatrix.gguf imatrix.gguf", None, "m-Q4_K_M-imatrix.gguf"),
        ("m-Q8_0.gguf m-mtp-Q4_K_M.gguf m-mtp-Q6_K.gguf", None, "m-Q8_0.gguf"),
        ("mtp-m-Q4_K_M.gguf m-MTP-Q8_0.gguf", None, "m-MTP-Q8_0.gguf"),
    ],
)
def test_the_quantisation_is_chosen_by_its_whole_name(names, quant, chosen):
    assert choose_parts(REPO, names.split(), quant) == [chosen]


def test_only_the_chosen_quantisation_is_downloaded_with_all_its_parts(tmp_path, hub):
    (tmp_path / "parts").mkdir()
    write_tiny_model(tmp_path / "parts" / "m-Q8_0.gguf", quant="Q8_0", tensors_per_part=10)
    parts = {f"Q8_0/{name}": data for name, data in files_in(tmp_path / "parts").items()}
    hub.files = {"m-Q4_K_M.gguf": b"other", "mmproj-Q8_0.gguf": b"other", "model.safetensors": b"other", **parts}
    reports = []
    assert len(open_gguf(resolve(hf=f"{REPO}:q8_0", reports=reports)).tensors) == 20
    resolve(hf=f"{REPO}:Q8_0")
    assert hub.downloads == sorted(parts)
    assert {(f"Downloading {name}", len(data), len(data)) for name, data in parts.items()} <= set(reports)


def test_an_unknown_quantisation_lists_those_that_exist(hub):
    hub.files = {"m-Q8_0.gguf": b"a", "m-f16.gguf": b"b", "m-Q4_0-00001-of-00002.gguf": b"c"}
    with pytest.raises(ModelError, match=r"'Q9'; it has F16, Q4_0, Q8_0$"):
        resolve(hf=f"{REPO}:Q9")
    with pytest.raises(ModelError, match=r"lacks m-Q4_0-00002-of-00002\.gguf"):
        resolve(hf=f"{REPO}:Q4_0")
    assert hub.downloads == []


def test_the_cache_serves_when_the_hub_is_down(hub):
    hub.files = {"m-Q4_K_M.gguf": b"old", "m-Q8_0.gguf": b"big", "m-F16.gguf": b"never fetched"}
    resolve(hf=f"{REPO}:Q8_0")
    resolve(hf=REPO)
    hub.files["m-Q4_K_M.gguf"] = b"new"
    assert resolve(hf=REPO).read_bytes() == b"new"
    hub.down = True
    assert [resolve(hf=name).read_bytes() for name in (REPO, f"{REPO}:Q8_0")] == [b"new", b"big"]
    with pytest.raises(ModelError, match=f"^{REPO} cannot be fetched: .*{hub.url}.*$"):
        resolve(hf=f"{REPO}:F16")


def test_the_cache_serves_what_is_left_after_a_file_was_deleted_by_hand(hub):
    hub.files = {"m-Q4_K_M.gguf": b"small", "m-Q8_0.gguf": b"big"}
    resolve(hf=REPO)
    resolve(hf=f"{REPO}:Q8_0").resolve().unlink()
    hub.down = True
    assert resolve(hf=REPO).read_bytes() == b"small"


def test_a_safetensors_repository_is_converted_and_then_needs_no_hub(tmp_path, hub):
    write_checkpoint(tmp_path / "upload", shards=2)
    needed = files_in(tmp_path / "upload")
    hub.files = {**needed, "consolidated.safetensors": b"a copy", "pytorch_model.bin": b"a copy"}
    path = resolve(hf=REPO)
    assert (path.name, open_gguf(path).text("general.name")) == ("tiny-F32.gguf", "tiny")
    assert sorted(hub.downloads) == sorted(needed)
    hub.down = True
    assert resolve(hf=REPO) == path
    assert resolve(hf=f"{REPO}:Q4_0").name == "tiny-Q4_0.gguf"


def test_a_repositorys_pooling_and_named_templates_are_fetched_and_a_stale_index_is_passed_over(tmp_path, hub):
    write_checkpoint(tmp_path / "upload")
    hub.files = files_in(tmp_path / "upload") | {
        "modules.json": json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]).encode(),
        "1_Pooling/config.json": b'{"pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false}',
        "additional_chat_templates/tool_use.jinja": b"with tools",
        "model.safetensors.index.json": b'{"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}',
    }
    file = open_gguf(resolve(hf=REPO))
    assert (file.integer("llama.pooling_type"), file.text("tokenizer.chat_template.tool_use")) == (3, "with tools")


def test_a_generation_setting_that_we_lack_is_refused_before_the_weights_are_downloaded(tmp_path, hub):
    write_checkpoint(tmp_path / "upload")
    hub.files = files_in(tmp_path / "upload") | {"generation_config.json": b'{"num_beams": 4}'}
    with pytest.raises(ModelError, match="num_beams"):
        resolve(hf=REPO)
    assert "model.safetensors" not in hub.downloads


def test_what_cannot_be_converted_is_refused_before_the_weights_are_downloaded(tmp_path, hub):
    write_checkpoint(tmp_path / "upload", model_type="mpnet")
    hub.files = files_in(tmp_path / "upload")
    with pytest.raises(ModelError, match="only to F32, F16, BF16, Q8_0, Q4_0, Q5_0"):
        resolve(hf=f"{REPO}:Q4_K_M")
    with pytest.raises(ModelError, match="'mpnet'"):
        resolve(hf=REPO)
    assert hub.downloads == ["config.json"]


@pytest.mark.tier2
@pytest.mark.parametrize(
    ("known", "unknown", "words"),
    [
        (b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba", "mamba"),
        (b"output_norm.weight", b"output_nrom.weight", "output_n"),
        (b"\4\0\0\0\0\0\0\0gpt2", b"\4\0\0\0\0\0\0\0rwkv", "rwkv"),
    ],
    ids=["architecture", "tensor", "tokenizer"],
)
def test_a_gguf_file_that_cannot_be_served_is_refused_from_its_header(tmp_path, hub, known, unknown, words):
    whole = write_tiny_model(tmp_path / "m.gguf").read_bytes()
    assert known in whole
    hub.files = {"m-F16.gguf": whole.replace(known, unknown, 1)}
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [*TREADLE, "serve", "-hf", REPO, "--in-process", "--port", "0"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]
    assert 0 < hub.sent_bytes["m-F16.gguf"] < len(whole) / 2


def test_the_pieces_of_killed_downloads_are_removed_and_that_of_a_live_one_stays(tmp_path, hub):
    hub.files = {"m-Q8_0.gguf": b"whole"}
    blobs = resolve(hf=REPO).resolve().parent
    for name in ("dead.0a1b2c3d.incomplete", "dead.4e5f6a7b.incomplete", "live.8c9d0e1f.incomplete"):
        (blobs / name).write_bytes(b"piece")
    with (tmp_path / "hub/.locks/models--owner--tiny/live.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        resolve(hf=REPO)
    assert [path.name for path in blobs.glob("*.incomplete")] == ["live.8c9d0e1f.incomplete"]


def test_a_download_that_is_killed_three_times_leaves_nothing_once_it_succeeds(tmp_path, hub):
    hub.files = {"m-Q8_0.gguf": b"whole"}
    for _ in range(3):
        if not (pid := os.fork()):
            try:
                resolve_model(None, REPO, lambda *_: os._exit(0))
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert len(list((tmp_path / "hub").rglob("*.incomplete"))) == 1
    assert resolve(hf=REPO).read_bytes() == b"whole"
    assert not list((tmp_path / "hub").rglob("*.incomplete"))


def test_the_cached_revision_serves_with_a_warning_while_a_new_one_cannot_be_downloaded(hub, caplog):
    hub.files = {"m-Q8_0.gguf": b"old"}
    old_commit = hub.commit
    resolve(hf=REPO)
    hub.files, hub.refuses_downloads = {"m-Q8_0.gguf": b"new"}, True
    assert resolve(hf=REPO).read_bytes() == b"old"
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert old_commit in warning
    assert "403" in warning
    hub.refuses_downloads = False
    assert resolve(hf=REPO).read_bytes() == b"new"


def test_a_pinned_revision_is_served_and_no_other_stands_in_for_it(hub):
    hub.files, hub.tags = {"m-Q8_0.gguf": b"new"}, {"v1": {"m-Q8_0.gguf": b"old"}, "v0": {"m-Q8_0.gguf": b"older"}}
    names = [REPO, f"{REPO}@v1:Q8_0", f"{REPO}@{commit_of(hub.tags['v1'])}"]
    assert [resolve(hf=name).read_bytes() for name in names] == [b"new", b"old", b"old"]
    with pytest.raises(ModelError, match="no such branch, tag or commit"):
        resolve(hf=f"{REPO}@v2")
    with pytest.raises(ModelError, match="@REVISION and then :QUANT"):
        resolve(hf=f"{REPO}:Q8_0@v1")
    hub.down = True
    assert [resolve(hf=name).read_bytes() for name in names] == [b"new", b"old", b"old"]
    with pytest.raises(ModelError, match="cannot be fetched"):
        resolve(hf=f"{REPO}@v0")


def test_pruning_the_hubs_cache_takes_only_the_copies_that_newer_ones_have_replaced(tmp_path, hub):
    paths = []
    for version, quant in [(b"1", "Q4_0"), (b"2", "Q8_0"), (b"3", "Q8_0")]:
        hub.files = {"m-Q4_0.gguf": b"small" + version, "m-Q8_0.gguf": b"big" + version}
        paths.append(resolve(hf=f"{REPO}:{quant}"))
    cache = scan_cache_dir(tmp_path / "hub")
    (repo,) = cache.repos
    cache.delete_revisions(*(revision.commit_hash for revision in repo.revisions if not revision.refs)).execute()
    assert [path.exists() for path in paths] == [True, False, True]


@pytest.mark.parametrize("large_file_bytes", [1 << 30, 0], ids=["small files", "large files"])
@pytest.mark.parametrize("source", ["folder", "hub", "hub without links"])
def test_a_warm_cache_serves_read_only_from_another_path(tmp_path, hub, monkeypatch, source, large_file_bytes):
    monkeypatch.setattr(checkpoint_keys, "LARGE_FILE_BYTES", large_file_bytes)

    def resolve_under(root):
        monkeypatch.setenv("TREADLE_CACHE", str(root / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root / "hub"))
        return (resolve(root / "mine") if source == "folder" else resolve(hf=REPO)).relative_to(root)

    (tmp_path / "warm").mkdir()
    write_checkpoint(tmp_path / "warm/mine")
    hub.files = files_in(tmp_path / "warm/mine")
    conversion = resolve_under(tmp_path / "warm")
    keeps_links = source != "hub without links"
    shutil.copytree(tmp_path / "warm", tmp_path / "moved", keeps_links, copy_function=shutil.copyfile)  # new times
    monkeypatch.setattr(conversion_cache, "make_cache_folder", lambda _: pytest.fail("the cache was written to"))
    assert resolve_under(tmp_path / "moved") == conversion


def test_another_checkpoint_with_the_same_name_sizes_and_times_gets_its_own_conversion(tmp_path):
    write_checkpoint(tmp_path / "mine")
    shutil.copytree(tmp_path / "mine", tmp_path / "tuned/mine")
    weights = tmp_path / "tuned/mine/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    shutil.copystat(tmp_path / "mine/model.safetensors", weights)
    assert resolve(tmp_path / "mine").read_bytes() != resolve(tmp_path / "tuned/mine").read_bytes()


def test_a_conversion_that_was_cached_by_its_paths_alone_is_still_used_and_can_then_be_moved(tmp_path):
    write_checkpoint(folder := tmp_path / "mine")
    key = hashlib.sha256()
    for name in (*SETTINGS_FILES, "model.safetensors"):
        if (path := folder / name).exists():
            key.update(repr((name, str(path), path.stat().st_size, path.stat().st_mtime_ns)).encode())
    cached = tmp_path / "cache/converted-v4" / key.hexdigest()[:16] / "mine-F32.gguf"
    cached.parent.mkdir(parents=True)
    cached.touch()
    assert resolve(folder) == resolve(shutil.copytree(folder, tmp_path / "elsewhere/mine")) == cached

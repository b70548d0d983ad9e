"""`treadle rope` and `treadle perplexity`."""

import json
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.engines import run, start_engine
from tests.support.models import write_tiny_model
from tests.support.server import TREADLE
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

pytestmark = pytest.mark.tier2  # Each test starts whole commands.

TEXT = "".join(np.random.default_rng(0).choice(list("#$%&*+;<=>?@"), 600))  # a token each


def treadle(*words):
    return subprocess.run([*TREADLE, *map(str, words)], capture_output=True, text=True, timeout=200)


def report(*words):
    result = treadle(*words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def test_the_calculator_needs_no_file_and_judges_a_setting():
    got = report(
        "rope", "--trained-ctx", 4096, "--base", 10000, "--head-dim", 128, "--ctx", 16384, "--ropeconfig", 0.5, 26784
    )
    assert {method["name"]: (round(method["freq_base"]), method["freq_scale"]) for method in got["methods"]} == {
        "linear": (10000, 0.25),
        "ntk": (round(10000 * 4 ** (128 / 126)), 1),
        "gradient": (71738, 1),
        "yarn": (10000, 0.25),
    }
    assert got["setting_ctx"] == pytest.approx(16384, abs=2)


def test_the_calculator_notices_a_model_that_covers_the_context_or_has_a_scale(tmp_path):
    scaled = write_tiny_model(tmp_path / "m.gguf", metadata={"llama.rope.scaling.factor": 4.0})
    assert "already covers" in treadle("rope", "-m", scaled, "--ctx", 2048).stdout
    words = treadle("rope", "-m", scaled, "--ctx", 4096).stdout
    assert "tuned with a linear scale of 0.25" in words
    assert "--contextsize 4096 --ropeconfig 0.125 10000" in words


@pytest.mark.parametrize(
    "keys",
    [{}, {"type": "yarn", "factor": 4.0}, {"factor": 2.0}, {"original_context_length": 128}],
    ids=str,
)
def test_the_printed_flags_pasted_back_cover_the_context_that_was_asked_for(tmp_path, keys):
    model = write_tiny_model(tmp_path / "m.gguf", metadata={f"llama.rope.scaling.{k}": v for k, v in keys.items()})
    for method in report("rope", "-m", model, "--ctx", 4096)["methods"][2:]:
        rope_flags, _, override = method["flags"]["llama-server"].partition(" --override-kv ")
        pasted = report("rope", "-m", model, *rope_flags.split())
        assert pasted["setting_ctx"] == pytest.approx(4096, abs=1)
        # llama-server caps a slot at the file's context unless YaRN is on.
        assert override == ("" if method["yarn"] else "llama.context_length=int:4096")


def test_perplexity_is_that_of_the_second_half_of_each_chunk(tiny_file, text):
    engine, tokens, logprobs = (
        start_engine(tiny_file, kernels="reference"),
        [3 + ord(character) for character in TEXT],
        [],
    )
    for start in (0, 40):
        for end in range(start + 21, start + 40):
            forced = SamplingParams(logit_bias=((tokens[end], 1000),))
            logprobs.append(
                run(engine, EngineRequest(1, tuple(tokens[start:end]), 1, forced, logprobs=0))[0].logprobs[0].logprob
            )
    got = report("perplexity", "-m", tiny_file, "-f", text, "-c", 40, "--chunks", 2)
    assert (got["perplexity"], got["scored_tokens"]) == (pytest.approx(np.exp(-np.mean(logprobs)), rel=1e-3), 38)


def test_the_tuner_reports_its_best_draws_it_and_admits_that_a_random_model_is_incoherent(tiny_file, text, tmp_path):
    words = "rope", "-m", tiny_file, "--ctx", 300, "--tune", text, "--seconds", 0
    got = report(*words, "--plot", tmp_path / "curves.svg")
    assert got["best"]["near"] * got["best"]["far"] == min(trial["near"] * trial["far"] for trial in got["trials"])
    assert {"freq_base", "freq_scale", "perplexity"} <= got["best"].keys()
    assert "freq_base" in "".join(ElementTree.parse(tmp_path / "curves.svg").getroot().itertext())
    assert "Nothing tried is coherent at 300 tokens" in treadle(*words).stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("rope", "--ctx", 9), "--trained-ctx"),
        (("rope", "-m", "MODEL"), "--ctx"),
        (("rope", "-m", "MODEL", "--ctx", 999, "--tune", "TEXT"), "has 600 tokens, and a context of 999"),
        (("rope", "-m", "MODEL", "--ctx", 300, "--tune", "TEXT", "--plot", "curves.bmp"), ".svg or .png"),
        (("rope", "--trained-ctx", 512, "--ctx", 999, "--base", "nan"), "--base"),
        (("rope", "-m", "MODEL", "--ctx", 300, "--tune", "TEXT", "--rope-scale", 2), "its own settings"),
        (("perplexity", "-m", "MODEL", "-f", "/absent"), "/absent"),
        (("serve", "-m", "MODEL", "--rope-scale", 2, "--rope-freq-scale", 0.25), "two different scales"),
        (("serve", "-m", "MODEL", "--rope-freq-base", "nan"), "--rope-freq-base"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tiny_file, text, words, cause):
    result = treadle(*({"MODEL": tiny_file, "TEXT": text}.get(word, word) for word in words))
    [line] = result.stderr.splitlines()
    assert result.returncode
    assert cause in line

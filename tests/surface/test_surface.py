"""The public surface, held to the snapshots in `snapshots/`: flags, reply keys, request fields, settings and metrics.

The cases are those of `benchmarks/behaviour/`. After a deliberate change, rewrite the snapshots and read their diff:

    UPDATE_SNAPSHOTS=1 pytest tests/surface && git diff tests/surface/snapshots
"""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path

import pytest

from benchmarks.behaviour.bodies import CHAT, COMPLETION, KOBOLD, TEXT
from benchmarks.behaviour.command import Treadle
from benchmarks.behaviour.compare import differences
from benchmarks.behaviour.models import ensure_models
from benchmarks.behaviour.sections import fields, help_texts, metrics, replies, settings
from tests.surface import summaries

SNAPSHOTS = Path(__file__).with_name("snapshots")


@pytest.fixture(scope="module")
def treadle(tmp_path_factory: pytest.TempPathFactory) -> Treadle:
    return Treadle(ensure_models(tmp_path_factory.mktemp("surface") / "models"))


def assert_matches_snapshot(name: str, lines: Iterable[str]) -> None:
    path, found = SNAPSHOTS / f"{name}.txt", list(lines)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text("\n".join(found) + "\n", encoding="utf-8")
    expected = path.read_text(encoding="utf-8").splitlines()
    if found != expected:
        changes = difflib.unified_diff(expected, found, path.name, "now", lineterm="")
        pytest.fail("\n".join([*changes, "If this is meant, run again with UPDATE_SNAPSHOTS=1."]), pytrace=False)


def test_every_command_keeps_its_flags(treadle: Treadle) -> None:
    assert_matches_snapshot("flags", summaries.flags(help_texts.record(treadle)))


def test_every_route_keeps_its_status_and_reply_keys(treadle: Treadle) -> None:
    assert_matches_snapshot("replies", summaries.reply_keys(replies.record(treadle)))


@pytest.mark.tier2
def test_the_smaller_routes_accept_and_refuse_the_same_values(treadle: Treadle) -> None:
    routes = [route for route in fields.ROUTES if not route.is_generation]
    assert_matches_snapshot("other_fields", summaries.field_statuses(fields.record(treadle, routes)))


@pytest.mark.parametrize(
    ("snapshot", "paths"),
    [
        pytest.param("llama_fields", [COMPLETION], marks=pytest.mark.tier2),
        pytest.param("openai_fields", [CHAT, TEXT], marks=pytest.mark.tier2),
        pytest.param("kobold_fields", [KOBOLD], marks=pytest.mark.tier2),
    ],
)
def test_routes_that_generate_accept_and_refuse_the_same_values(
    treadle: Treadle, snapshot: str, paths: list[str]
) -> None:
    routes = [route for route in fields.ROUTES if route.path in paths]
    assert_matches_snapshot(snapshot, summaries.field_statuses(fields.record(treadle, routes)))


def test_a_flag_beats_a_variable_which_beats_the_file_which_beats_a_llama_variable(treadle: Treadle) -> None:
    assert_matches_snapshot("precedence", summaries.precedence(settings.record_precedence(treadle)))


@pytest.mark.tier2
def test_a_bad_setting_keeps_its_exit_status_and_names_its_source(treadle: Treadle) -> None:
    assert_matches_snapshot("refusals", summaries.refusals(settings.record_refusals(treadle)))


def test_metrics_and_log_lines_keep_their_names(treadle: Treadle) -> None:
    assert_matches_snapshot("metrics", summaries.metric_names(metrics.record(treadle)))


@pytest.mark.parametrize(
    ("new", "different_count", "reworded_count"),
    [
        ({"case": {"value": 1, "wording": "old"}}, 0, 0),
        ({"case": {"value": 1, "wording": "new"}}, 0, 1),
        ({"case": {"value": 2, "wording": "new"}}, 1, 0),
        ({"case": {"value": 1.0, "wording": "old"}}, 1, 0),
        ({"case": {"value": True, "wording": "old"}}, 1, 0),
        ({"case": {"value": 1}}, 1, 0),
        ({}, 1, 0),
    ],
)
def test_a_comparison_allows_only_new_wording(new: dict, different_count: int, reworded_count: int) -> None:
    different, reworded = differences({"case": {"value": 1, "wording": "old"}}, new)
    assert (len(different), len(reworded)) == (different_count, reworded_count)

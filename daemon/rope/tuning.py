"""Runs the RoPE tuner on a real model, and reports what it found."""

from dataclasses import asdict, replace
from time import monotonic
from typing import Any

import numpy as np

from treadle.daemon.rope.calculator import Subject, describe_scaling
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.terminal.local_model import advancing, loaded, text_tokens
from treadle.daemon.terminal.progress import Display
from treadle.workers.evaluation import passkey
from treadle.workers.evaluation.perplexity import perplexity_of, surprises
from treadle.workers.evaluation.rope_tuner import FAMILIES, Scores, Trial, Tuner
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.rope_scaling import Stretch
from treadle.workers.text.tokenizer import Tokenizer

CURVE_POINTS = 16  # of perplexity against position


def tune(
    model: Subject,
    file: ModelFile,
    text_path: str,
    tokens: int,
    budget_seconds: float,
    settings: ServeSettings,
    display: Display,
) -> dict[str, Any]:
    """Searches for the scaling with the least perplexity over a context of `tokens`, and tests it with pass keys."""
    tokenizer = Tokenizer.from_file(file)
    sample = text_tokens(text_path, tokenizer, tokens, tokens)[:tokens]
    tuner = Tuner(model.native_scaling, model.formulas(tokens))
    native_settings = replace(settings, rope=model.choices(model.native_scaling))
    with loaded(native_settings, file, tokens, display) as engine:

        def apply_scaling(scaling: Stretch) -> None:
            engine.model.use_rope(model.settings(model.choices(scaling)))

        def measure(scaling: Stretch) -> Scores:
            apply_scaling(scaling)
            label = f"{scaling.name}: base {scaling.freq_base:,.0f}, scale {scaling.freq_scale:.4g}"
            losses = surprises(engine.model, sample, 1, advancing(display, label, tokens - 1))  # [tokens - 1]
            near, *_, far = map(perplexity_of, np.array_split(losses, 4))  # the first quarter and the last
            display.say(f"{label}: perplexity {near:,.2f} near the start, {far:,.2f} at the far end")
            curve = tuple(map(perplexity_of, np.array_split(losses, CURVE_POINTS)))
            return Scores(perplexity_of(losses), near, far, curve)

        started_at = monotonic()

        def has_time_for_another_trial() -> bool:
            spent_seconds = monotonic() - started_at
            return spent_seconds + spent_seconds / len(tuner.trials) <= budget_seconds

        tuner.run(measure, has_time_for_another_trial)
        is_coherent = tuner.is_coherent(tuner.best)
        apply_scaling(tuner.best.stretch)
        retrievals = []
        if is_coherent:
            for depth in passkey.KEYS:
                on_progress = advancing(display, f"Pass key at {depth:.0%}", tokens)
                was_found = passkey.retrieves(engine, tokenizer, tokens, depth, on_progress)
                retrievals.append({"depth": depth, "found": was_found})

    def describe_trial(trial: Trial) -> dict[str, Any]:
        families = [family for family in FAMILIES if any(member is trial for _, member in tuner.points(family))]
        return describe_scaling(model, trial.stretch, tokens) | asdict(trial.scores) | {"families": families}

    return {
        "best": describe_trial(tuner.best),
        "coherent": is_coherent,
        "passkey": retrievals[::-1],
        "trials": [describe_trial(trial) for trial in tuner.trials],
    }

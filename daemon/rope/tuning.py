"""Runs the RoPE tuner on a real model, and reports what it found."""

from dataclasses import asdict, replace
from time import monotonic
from typing import Any

import numpy as np

from treadle.daemon.rope.calculator import RopeModelInfo, describe_scaling
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.terminal.local_model import local_engine, progress_counter, tokenize_file
from treadle.daemon.terminal.progress import ProgressDisplay
from treadle.workers.evaluation import passkey
from treadle.workers.evaluation.perplexity import perplexity_of, token_losses
from treadle.workers.evaluation.rope_tuner import FAMILIES, RopeTrial, RopeTuner, TrialScores
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.rope_scaling import ContextExtension
from treadle.workers.text.tokenizer import Tokenizer

CURVE_POINTS = 16  # of perplexity against position


def tune(
    model: RopeModelInfo,
    file: ModelFile,
    text_path: str,
    tokens: int,
    budget_seconds: float,
    settings: ServeSettings,
    display: ProgressDisplay,
) -> dict[str, Any]:
    """Searches for the scaling with the least perplexity over a context of `tokens`, and tests it with pass keys."""
    tokenizer = Tokenizer.from_file(file)
    sample = tokenize_file(text_path, tokenizer, tokens, tokens)[:tokens]
    tuner = RopeTuner(model.native_scaling, model.scaling_methods(tokens))
    native_settings = replace(settings, rope=model.flags_for(model.native_scaling))
    with local_engine(native_settings, file, tokens, display) as engine:

        def apply_scaling(scaling: ContextExtension) -> None:
            engine.model.use_rope(model.settings(model.flags_for(scaling)))

        def measure(scaling: ContextExtension) -> TrialScores:
            apply_scaling(scaling)
            label = f"{scaling.name}: base {scaling.freq_base:,.0f}, scale {scaling.freq_scale:.4g}"
            losses = token_losses(engine.model, sample, 1, progress_counter(display, label, tokens - 1))  # [tokens - 1]
            near, *_, far = map(perplexity_of, np.array_split(losses, 4))  # the first quarter and the last
            display.say(f"{label}: perplexity {near:,.2f} near the start, {far:,.2f} at the far end")
            curve = tuple(map(perplexity_of, np.array_split(losses, CURVE_POINTS)))
            return TrialScores(perplexity_of(losses), near, far, curve)

        started_at = monotonic()

        def has_time_for_another_trial() -> bool:
            spent_seconds = monotonic() - started_at
            return spent_seconds + spent_seconds / len(tuner.trials) <= budget_seconds

        tuner.run(measure, has_time_for_another_trial)
        is_coherent = tuner.is_coherent(tuner.best)
        apply_scaling(tuner.best.setting)
        retrievals = []
        if is_coherent:
            for depth in passkey.KEYS_BY_DEPTH:
                on_progress = progress_counter(display, f"Pass key at {depth:.0%}", tokens)
                was_found = passkey.retrieves_pass_key(engine, tokenizer, tokens, depth, on_progress)
                retrievals.append({"depth": depth, "found": was_found})

    def describe_trial(trial: RopeTrial) -> dict[str, Any]:
        families = [family for family in FAMILIES if any(member is trial for _, member in tuner.points(family))]
        return describe_scaling(model, trial.setting, tokens) | asdict(trial.scores) | {"families": families}

    return {
        "best": describe_trial(tuner.best),
        "coherent": is_coherent,
        "passkey": retrievals[::-1],
        "trials": [describe_trial(trial) for trial in tuner.trials],
    }

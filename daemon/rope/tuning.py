"""A run of the RoPE tuner on a real model, as a report."""

from dataclasses import asdict, replace
from time import monotonic
from typing import Any

import numpy as np

from treadle.daemon.deployments.local_model import advancing, loaded, text_tokens
from treadle.daemon.rope.calculator import Subject, describe
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.terminal.progress import Display
from treadle.workers.evaluation import passkey
from treadle.workers.evaluation.perplexity import perplexity_of, surprises
from treadle.workers.evaluation.rope_tuner import FAMILIES, Scores, Trial, Tuner
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.rope_scaling import Stretch
from treadle.workers.text.tokenizer import Tokenizer

CURVE_POINTS = 16


def tune(
    subject: Subject, file: ModelFile, text: str, tokens: int, seconds: float, options: ServeSettings, display: Display
) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(file)
    sample = text_tokens(text, tokenizer, tokens, tokens)[:tokens]
    tuner = Tuner(subject.own, subject.formulas(tokens))
    with loaded(replace(options, rope=subject.choices(subject.own)), file, tokens, display) as engine:

        def use(stretch: Stretch) -> None:
            engine.model.use_rope(subject.settings(subject.choices(stretch)))

        def measure(stretch: Stretch) -> Scores:
            use(stretch)
            label = f"{stretch.name}: base {stretch.freq_base:,.0f}, scale {stretch.freq_scale:.4g}"
            values = surprises(engine.model, sample, 1, advancing(display, label, tokens - 1))
            near, *_, far = map(perplexity_of, np.array_split(values, 4))
            display.say(f"{label}: perplexity {near:,.2f} near the start, {far:,.2f} at the far end")
            return Scores(
                perplexity_of(values), near, far, tuple(map(perplexity_of, np.array_split(values, CURVE_POINTS)))
            )

        start = monotonic()
        tuner.run(measure, lambda: (monotonic() - start) * (1 + 1 / len(tuner.trials)) <= seconds)
        is_coherent, retrievals = tuner.is_coherent(tuner.best), []
        use(tuner.best.stretch)
        for depth in passkey.KEYS if is_coherent else ():
            advance = advancing(display, f"Pass key at {depth:.0%}", tokens)
            retrievals.append({"depth": depth, "found": passkey.retrieves(engine, tokenizer, tokens, depth, advance)})

    def row(trial: Trial) -> dict[str, Any]:
        families = [family for family in FAMILIES if any(each is trial for _, each in tuner.points(family))]
        return describe(subject, trial.stretch, tokens) | asdict(trial.scores) | {"families": families}

    return {
        "best": row(tuner.best),
        "coherent": is_coherent,
        "passkey": retrievals[::-1],
        "trials": [row(trial) for trial in tuner.trials],
    }

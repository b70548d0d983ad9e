"""`treadle rope`: the calculator of RoPE settings, and with --tune the search that measures them."""

import json
import os
from dataclasses import dataclass
from functools import partial
from math import isnan
from pathlib import Path
from typing import Annotated, Any

from treadle.daemon.cli.flags.typer_options import JsonFlag, with_flags
from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.devices import DeviceFlag, ThreadsFlag, parse_device
from treadle.daemon.settings.flags.memory import unless_automatic
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.daemon.settings.flags.rope import RopeFlags

DEFAULT_TUNING_SECONDS = 180
_SERVER_NAMES = {"treadle": "Treadle", "llama-server": "llama-server", "koboldcpp": "KoboldCpp"}

_number_flag = partial(FlagInfo, metavar="N", max=1 << 24)


@dataclass(frozen=True, kw_only=True)
class RopeCommandFlags:
    """The flags of `treadle rope`: the model (a file, or its numbers), the wanted context, and the --tune search."""

    model: ModelFlags
    ctx: Annotated[int | None, _number_flag("-c --ctx", min=1, help="The context that you want.")] = None
    trained_ctx: Annotated[int | None, _number_flag(min=16, help="The model's own, with no file.")] = None
    base: Annotated[float | None, _number_flag(min=2, max=1e30, help="Its RoPE base: 10000 if left out.")] = None
    head_dim: Annotated[int | None, _number_flag(min=4, help="Its values that rotate: 128 if left out.")] = None
    tune: Annotated[str | None, FlagInfo(metavar="TEXT", help="Measure settings on this text.")] = None
    seconds: Annotated[
        float | None, _number_flag(min=0, help=f"The search's time budget: {DEFAULT_TUNING_SECONDS} if left out.")
    ] = None
    plot: Annotated[Path | None, FlagInfo(metavar="FILE", help="Draw the curves, as .svg or .png.")] = None
    threads: ThreadsFlag = 0
    device: DeviceFlag = "auto"
    as_json: JsonFlag = False

    @property
    def has_model(self) -> bool:
        return self.model.names_model

    def check(self, *, has_rope_flags: bool) -> None:
        """Refuse flags that do not go together, before minutes are spent."""
        self.model.check_optional()
        if self.has_model:
            if self.trained_ctx or self.base or self.head_dim:
                raise InvalidSettingError("--trained-ctx, --base and --head-dim replace a model file")
        elif not self.trained_ctx:
            raise InvalidSettingError("name a model with -m, or describe one with --trained-ctx and --base")
        if not self.ctx and not has_rope_flags:
            raise InvalidSettingError("give the context that you want with --ctx, or a setting to judge")
        has_tuning_flags = self.plot or self.seconds is not None or self.threads > 0 or self.device != "auto"
        if has_tuning_flags and not self.tune:
            raise InvalidSettingError("--plot, --seconds, --threads and --device need --tune")
        if isnan(self.base or 0) or isnan(self.seconds or 0):
            raise InvalidSettingError("--base and --seconds take numbers")
        if self.tune and has_rope_flags:
            raise InvalidSettingError("--tune chooses its own settings: `treadle perplexity` measures yours")
        if self.tune:
            self._check_tuning()

    def _check_tuning(self) -> None:
        from treadle.workers.evaluation.passkey import MIN_CONTEXT_TOKENS

        if not self.has_model or (self.ctx or 0) < MIN_CONTEXT_TOKENS:
            raise InvalidSettingError(f"--tune needs a model, and a --ctx of at least {MIN_CONTEXT_TOKENS}")
        if not self.plot:
            return
        if self.plot.suffix.lower() not in (".svg", ".png"):
            raise InvalidSettingError("--plot draws .svg or .png")
        if self.plot.is_dir() or not os.access(self.plot.parent, os.W_OK | os.X_OK):
            raise InvalidSettingError(f"--plot cannot write {self.plot}")


@with_flags
def rope(flags: RopeCommandFlags, rope_flags: RopeFlags) -> None:
    """Work out, or measure, the RoPE setting that stretches a model's context."""
    from treadle.daemon.rope.report import rope_info_from_file, rope_info_from_numbers, rope_report
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.files.gguf.overrides import open_gguf_with_overrides, unused_override_warnings
    from treadle.workers.files.sources.resolve import resolve_model
    from treadle.workers.models.rope import RopeOptions

    choices = rope_flags.choices()
    flags.check(has_rope_flags=choices != RopeOptions())

    settings = ServeSettings(threads=unless_automatic(flags.threads), device=parse_device(flags.device))
    with progress_display() as display:
        if flags.has_model:
            settings = flags.model.apply(settings)
            path = resolve_model(settings.model, settings.hf_repo, display.progress)
            file = open_gguf_with_overrides(path, settings.overrides)
            model_info = rope_info_from_file(file)
        else:
            file = None
            model_info = rope_info_from_numbers(flags.trained_ctx or 0, flags.base, flags.head_dim)
        report = rope_report(model_info, flags.ctx, choices)
        if file and flags.tune and flags.ctx:
            from treadle.daemon.rope.tuning import tune

            budget_seconds = DEFAULT_TUNING_SECONDS if flags.seconds is None else flags.seconds
            report |= tune(model_info, file, flags.tune, flags.ctx, budget_seconds, settings, display)
        elif file:
            display.say(*unused_override_warnings(file))

    if flags.as_json:
        print(json.dumps(report, indent=2))
    elif flags.tune:
        print(_format_tuning(report))
    else:
        print(_format_calculation(report))
    if flags.plot:
        from treadle.daemon.rope.plots import save_plot

        save_plot(report, flags.plot)


def _format_calculation(report: dict[str, Any]) -> str:
    rotation = f"base {report['base']:,.0f} over {report['head_dim']} values"
    lines = [f"Trained for {report['trained_ctx']:,} tokens, with {rotation}."]
    if report["recommended"]:
        lines += ["", f"{'method':10}{'freq_base':>16}{'freq_scale':>12}"]
        for method in report["methods"]:
            lines.append(f"{method['name']:10}{method['freq_base']:16,.0f}{method['freq_scale']:12.4g}")
    lines += ["", *report["advice"]]
    for method in report["methods"]:
        if method["name"] == report["recommended"]:
            lines += _flag_lines(method)
    return "\n".join(lines)


def _format_tuning(report: dict[str, Any]) -> str:
    from treadle.daemon.rope.plots import text_plot

    best = report["best"]
    curves = text_plot(report)
    near_and_far = f"{best['near']:,.2f} near the start and {best['far']:,.2f} at the far end"
    scores = f"perplexity {best['perplexity']:,.2f}: {near_and_far}"
    if not report["coherent"]:
        verdict = f"Nothing tried is coherent at {report['ctx']:,} tokens. The least bad has {scores}."
        return f"{curves}\n{verdict} Try a smaller --ctx, or more --seconds."

    probes = report["passkey"]
    recall = ", ".join(f"{'found' if probe['found'] else 'missed'} at {probe['depth']:.0%}" for probe in probes)
    if not all(probe["found"] for probe in probes):
        recall += ". It reads fluently, but may not recall all of its context"
    scale_name = "YaRN scale" if best["yarn"] else "scale"
    setting = f"base {best['freq_base']:,.0f} and {scale_name} {best['freq_scale']:.4g}"
    verdict = f"The best of {len(report['trials'])} is {setting}, with {scores}."
    return "\n".join([curves, verdict, f"Pass key: {recall}.", *_flag_lines(best)])


def _flag_lines(setting: dict[str, Any]) -> list[str]:
    """A blank line, and then the flags that ask each server for this setting."""
    lines = [""]
    for server, flags in setting["flags"].items():
        lines.append(f"{_SERVER_NAMES[server]:14}{flags or 'has no flag for YaRN'}")
    return lines

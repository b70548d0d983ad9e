"""`treadle rope`: the calculator, and the tuner."""

import json
import os
from math import isnan
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.model import OverrideKv, parse_overrides
from treadle.daemon.cli.flags.rope import rope_choices, with_rope_flags

DEFAULT_SECONDS = 180


def _number(*names: str, help: str, least: float, most: float = 1 << 24) -> Any:
    return typer.Option(*names, metavar="N", min=least, max=most, help=help, show_default=False)


@with_rope_flags
def rope(
    model: flags.Model = None,
    hf_repo: flags.HfRepo = None,
    override_kv: OverrideKv = None,
    ctx: Annotated[int | None, _number("-c", "--ctx", help="The context that you want.", least=1)] = None,
    trained_ctx: Annotated[
        int | None, _number("--trained-ctx", help="The model's own, with no file.", least=16)
    ] = None,
    base: Annotated[
        float | None, _number("--base", help="Its RoPE base: 10000 if left out.", least=2, most=1e30)
    ] = None,
    head_dim: Annotated[
        int | None, _number("--head-dim", help="Its values that rotate: 128 if left out.", least=4)
    ] = None,
    tune: Annotated[str | None, typer.Option(metavar="TEXT", help="Measure settings on this text.")] = None,
    seconds: Annotated[
        float | None, _number("--seconds", help=f"The search's time budget: {DEFAULT_SECONDS} if left out.", least=0)
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the curves, as .svg or .png.")] = None,
    threads: flags.Threads = 0,
    device: flags.Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    **rope_flags: Any,
) -> None:
    """Work out, or measure, the RoPE setting that stretches a model's context."""
    from treadle.daemon.rope.report import described_subject, rope_report, subject_of
    from treadle.daemon.terminal.progress import showing
    from treadle.workers.files.gguf.overrides import idle_overrides, open_overridden
    from treadle.workers.files.sources.resolve import resolve_model
    from treadle.workers.models.rope import RopeChoices

    given, has_model = rope_choices(rope_flags), bool(model or hf_repo)
    overrides = parse_overrides(override_kv)
    _refuse(bool(overrides) and not has_model, "--override-kv needs a model file")
    if has_model:
        flags.check_one_model(model, hf_repo)
    _refuse(not has_model and not trained_ctx, "name a model with -m, or describe one with --trained-ctx and --base")
    _refuse(
        has_model and bool(trained_ctx or base or head_dim), "--trained-ctx, --base and --head-dim replace a model file"
    )
    _refuse(not ctx and given == RopeChoices(), "give the context that you want with --ctx, or a setting to judge")
    _refuse(
        not tune and (bool(plot) or seconds is not None or threads > 0 or device != "auto"),
        "--plot, --seconds, --threads and --device need --tune",
    )
    _refuse(isnan(base or 0) or isnan(seconds or 0), "--base and --seconds take numbers")
    _refuse(
        bool(tune) and given != RopeChoices(), "--tune chooses its own settings: `treadle perplexity` measures yours"
    )
    if tune:
        _check_tuning(has_model, ctx, plot)

    with showing() as display:
        file = open_overridden(resolve_model(model, hf_repo, display.progress), overrides) if has_model else None
        subject = subject_of(file) if file else described_subject(trained_ctx or 0, base, head_dim)
        report = rope_report(subject, ctx, given)
        if file and tune and ctx:
            from treadle.daemon.rope import tuning as rope_tuning
            from treadle.daemon.settings.serve import ServeSettings

            budget = DEFAULT_SECONDS if seconds is None else seconds
            options = ServeSettings(
                threads=flags.chosen(threads), device=flags.checked_device(device), overrides=overrides
            )
            report |= rope_tuning.tune(subject, file, tune, ctx, budget, options, display)
        elif file:
            display.say(*idle_overrides(file))
    print(json.dumps(report, indent=2) if as_json else _measured(report) if tune else _calculated(report))
    if plot:
        from treadle.daemon.rope.plots import save_plot

        save_plot(report, plot)


def _refuse(is_wrong: bool, cause: str) -> None:
    if is_wrong:
        raise typer.BadParameter(cause)


def _check_tuning(has_model: bool, ctx: int | None, plot: Path | None) -> None:
    """Before minutes are spent."""
    from treadle.workers.evaluation.passkey import LEAST_TOKENS

    _refuse(not has_model or (ctx or 0) < LEAST_TOKENS, f"--tune needs a model, and a --ctx of at least {LEAST_TOKENS}")
    if plot:
        _refuse(plot.suffix.lower() not in (".svg", ".png"), "--plot draws .svg or .png")
        _refuse(plot.is_dir() or not os.access(plot.parent, os.W_OK | os.X_OK), f"--plot cannot write {plot}")


def _calculated(report: dict[str, Any]) -> str:
    rotation = f"base {report['base']:,.0f} over {report['head_dim']} values"
    lines = [f"Trained for {report['trained_ctx']:,} tokens, with {rotation}."]
    if report["recommended"]:
        lines += ["", f"{'method':10}{'freq_base':>16}{'freq_scale':>12}"]
        lines += [
            f"{each['name']:10}{each['freq_base']:16,.0f}{each['freq_scale']:12.4g}" for each in report["methods"]
        ]
    lines += ["", *report["advice"]]
    for each in report["methods"]:
        lines += _flags(each) if each["name"] == report["recommended"] else []
    return "\n".join(lines)


def _measured(report: dict[str, Any]) -> str:
    from treadle.daemon.rope.plots import in_terminal

    best, curves = report["best"], in_terminal(report)
    ends = f"{best['near']:,.2f} near the start and {best['far']:,.2f} at the far end"
    scores = f"perplexity {best['perplexity']:,.2f}: {ends}"
    if not report["coherent"]:
        verdict = f"Nothing tried is coherent at {report['ctx']:,} tokens. The least bad has {scores}."
        return f"{curves}\n{verdict} Try a smaller --ctx, or more --seconds."
    found = ", ".join(f"{'found' if each['found'] else 'missed'} at {each['depth']:.0%}" for each in report["passkey"])
    if not all(each["found"] for each in report["passkey"]):
        found += ". It reads fluently, but may not recall all of its context"
    setting = f"base {best['freq_base']:,.0f} and {'YaRN ' * best['yarn']}scale {best['freq_scale']:.4g}"
    verdict = f"The best of {len(report['trials'])} is {setting}, with {scores}."
    return "\n".join([curves, verdict, f"Pass key: {found}.", *_flags(best)])


def _flags(setting: dict[str, Any]) -> list[str]:
    names = {"treadle": "Treadle", "llama-server": "llama-server", "koboldcpp": "KoboldCpp"}
    return ["", *(f"{names[key]:14}{each or 'has no flag for YaRN'}" for key, each in setting["flags"].items())]

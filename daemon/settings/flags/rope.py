"""llama-server's and KoboldCpp's RoPE flags, for every command that loads a model."""

from math import isfinite
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields, flag_group, keyword

if TYPE_CHECKING:
    from treadle.workers.models.rope import RopeChoices

# Each flag's help, its range, and the value that llama-server takes to mean unset.
_NUMBERS = {
    "rope_freq_base": ("The base of the frequencies.", 1.001, 1e30, 0),
    "rope_freq_scale": ("Multiplies every frequency: 0.5 doubles the context.", 1e-6, 1e3, 0),
    "rope_scale": ("The inverse of --rope-freq-scale.", 1e-3, 1e6, 0),
    "yarn_orig_ctx": ("The context that the model was trained for.", 1, 1 << 24, 0),
    "yarn_ext_factor": ("How much of YaRN's ramp to use: 0 is linear scaling.", 0, 1, -1),
    "yarn_attn_factor": ("Multiplies Q and K.", 1e-3, 1e3, -1),
    "yarn_beta_fast": ("Pairs with more turns than this are not scaled.", 1e-3, 1e6, -1),
    "yarn_beta_slow": ("Pairs with fewer turns than this are scaled in full.", 1e-3, 1e6, -1),
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(_flag(name), metavar=metavar, help=help, show_default=False, rich_help_panel="RoPE")


with_rope_flags = flag_group(
    keyword("rope_scaling", Annotated[str | None, _option("rope_scaling", "NAME", "none, linear or yarn.")]),
    *(keyword(name, Annotated[float | None, _option(name, "N", each[0])]) for name, each in _NUMBERS.items()),
    keyword(
        "ropeconfig",
        Annotated[
            tuple[float, float] | None, _option("ropeconfig", "SCALE BASE", "KoboldCpp's form; a scale of 0 is unset.")
        ],
    ),
)


@with_rope_flags
def rope_group(**flags: Any) -> Fields:
    return {"rope": rope_choices(flags)}


def rope_choices(flags: dict[str, Any]) -> "RopeChoices":
    from treadle.workers.models.rope import SCALINGS, RopeChoices

    def checked(name: str, value: float | None, flag: str) -> float | None:
        _, least, most, unset = _NUMBERS[name]
        if value in (None, unset):
            return None
        if not (value is not None and isfinite(value) and least <= value <= most):
            raise typer.BadParameter(f"{value} is not from {least:g} to {most:g}", param_hint=flag)
        return value

    given = {name: checked(name, flags[name], _flag(name)) for name in _NUMBERS}
    scales = {given["rope_freq_scale"], given["rope_scale"] and 1 / given["rope_scale"]}
    bases = {given["rope_freq_base"]}
    if flags["ropeconfig"] and flags["ropeconfig"][0]:
        scales.add(checked("rope_freq_scale", flags["ropeconfig"][0], "--ropeconfig"))
        bases.add(checked("rope_freq_base", flags["ropeconfig"][1], "--ropeconfig"))
    for kind, values in (("scale", scales), ("base", bases)):
        if len(values - {None}) > 1:
            raise typer.BadParameter(f"the flags give RoPE two different {kind}s")
    scale, base = (next(iter(values - {None}), None) for values in (scales, bases))

    scaling = flags["rope_scaling"]
    if scaling not in (None, *SCALINGS):
        raise typer.BadParameter(f"it is none, linear or yarn, not {scaling}", param_hint="--rope-scaling")
    if scaling == "none" and scale not in (None, 1):
        raise typer.BadParameter("none leaves no room for a scale", param_hint="--rope-scaling")
    return RopeChoices(
        scaling,
        base,
        scale,
        orig_tokens=int(given["yarn_orig_ctx"] or 0) or None,
        ext_factor=given["yarn_ext_factor"],
        attn_factor=given["yarn_attn_factor"],
        beta_fast=given["yarn_beta_fast"],
        beta_slow=given["yarn_beta_slow"],
    )

"""llama-server's environment variables, each as the flag that it stands for."""

from collections.abc import Iterator, Mapping

from typer.core import TyperOption

from treadle.daemon.settings.peer_flags import find_peer_flag
from treadle.daemon.settings.sources import TRUTHS, SettingError, fails_closed

PREFIX = "LLAMA_ARG_"
API_KEY_VARIABLE = "LLAMA_API_KEY"
# Any other variable is named after its flag: LLAMA_ARG_CTX_SIZE is --ctx-size.
RENAMED = {
    "BATCH": "--batch-size",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "N_PARALLEL": "--parallel",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "STATIC_PATH": "--path",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "UBATCH": "--ubatch-size",
}
_PEER_TRUTHS = TRUTHS | {"enabled": True, "disabled": False}


def peer_arguments(variables: Mapping[str, str], ours: Mapping[str, TyperOption]) -> Iterator[tuple[str, str]]:
    """Each variable that says something, and the same as one word of a command line. `ours` has our options by flag."""
    for name, text in sorted(variables.items()):
        if not name.startswith(PREFIX) and name != API_KEY_VARIABLE:
            continue
        stem = "API_KEY" if name == API_KEY_VARIABLE else name.removeprefix(PREFIX)
        text = text.removesuffix("\r")  # from an environment file that was saved on Windows
        flag = _flag_of(stem)
        if flag == "--config":
            raise SettingError(f"{name} is not a setting: it is TREADLE_CONFIG here")
        if stem.startswith("NO_"):  # llama-server turns the switch off whatever the value is
            yield name, _negated(_flag_of(stem.removeprefix("NO_")))
        elif not text and not fails_closed(ours.get(flag)):
            continue
        elif not _is_switch(flag, text, ours):
            yield name, f"{flag}={text}"
        elif f"{PREFIX}NO_{stem}" in variables:
            continue
        elif _is_on(name, text):
            yield name, flag
        elif flag in ours or find_peer_flag(_negated(flag)):
            yield name, _negated(flag)


def _flag_of(stem: str) -> str:
    return RENAMED.get(stem) or f"--{stem.lower().replace('_', '-')}"


def _negated(flag: str) -> str:
    return f"--no-{flag.removeprefix('--')}"


def _is_switch(flag: str, text: str, ours: Mapping[str, TyperOption]) -> bool:
    if flag in ours:
        return bool(ours[flag].is_flag)
    peer = find_peer_flag(flag, [text])
    return peer is not None and not peer.values


def _is_on(name: str, text: str) -> bool:
    truth = _PEER_TRUTHS.get(text.strip().lower())
    if truth is None:
        raise SettingError(f"{name} is true or false, not {text!r}")
    return truth

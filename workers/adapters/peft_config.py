"""The settings of a PEFT adapter, from its adapter_config.json."""

from dataclasses import dataclass
from math import isfinite, sqrt
from pathlib import Path
from typing import Any, Self

import re2

from treadle.workers.files.convert.checkpoint import read_settings
from treadle.workers.protocol.errors import ModelError

PEFT_CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 1 << 20
MAX_PATTERNS = 4096
_DEFAULT_ALPHA = 8

# The settings that make an adapter more than its pairs, each with what it is for.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules saved with the adapter",
    "lora_bias": "a bias on B",
    "trainable_token_indices": "retrained token embeddings",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "target_parameters": "LoRA on experts' parameters",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These ways to start training also change the base weights, so the adapter does not suit the published model.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True, slots=True)
class PeftConfig:
    """What decides each module's scale. Ranks are read from the weights, so `r` and `rank_pattern` are not needed."""

    alpha: float
    alpha_patterns: tuple[
        tuple[Any, float], ...
    ]  # each compiled pattern, with the alpha of the modules that it matches
    is_rank_stabilised: bool  # rsLoRA

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Raises ModelError for settings that are malformed or not supported."""
        path = folder / PEFT_CONFIG_FILE
        if not path.is_file():
            raise ModelError(f"it has no {PEFT_CONFIG_FILE}: give a GGUF adapter, or a folder that PEFT saved")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ModelError(f"{PEFT_CONFIG_FILE} is larger than {MAX_CONFIG_BYTES:,} bytes")
        settings = read_settings(path)
        _refuse_unsupported(settings)
        alphas = settings.get("alpha_pattern") or {}
        if not isinstance(alphas, dict) or len(alphas) > MAX_PATTERNS:
            raise ModelError(f"alpha_pattern should be an object with at most {MAX_PATTERNS} entries")
        is_rank_stabilised = settings.get("use_rslora") or False
        if not isinstance(is_rank_stabilised, bool):
            raise ModelError("use_rslora should be true or false")
        patterns = tuple((_compile(key), _number("alpha_pattern", alpha)) for key, alpha in alphas.items())
        return cls(_number("lora_alpha", settings.get("lora_alpha", _DEFAULT_ALPHA)), patterns, is_rank_stabilised)

    def factor(self, module: str, rank: int) -> float:
        """Return what a module's B · A is multiplied by. `module` is its name in the model, as in "lm_head"."""
        alpha = next((alpha for pattern, alpha in self.alpha_patterns if pattern.fullmatch(module)), self.alpha)
        return alpha / (sqrt(rank) if self.is_rank_stabilised else rank)


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    peft_type = settings.get("peft_type")
    if peft_type != "LORA":
        raise ModelError(f"its peft_type is {str(peft_type)[:40]!r}, and only LORA is supported")
    for key, meaning in _UNSUPPORTED.items():
        if settings.get(key):
            raise ModelError(f"it uses {meaning} ({key}), which is not supported: merge it into its model instead")
    if settings.get("bias") not in (None, "none"):
        raise ModelError("it trains biases (bias), which is not supported: merge it into its model instead")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower().startswith(_BASE_CHANGING_STARTS):
        raise ModelError(
            f"its init_lora_weights, {start[:40]!r}, changed the base weights: have PEFT convert it to a plain LoRA"
        )


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or abs(value) > 1e9 or not isfinite(value):
        raise ModelError(f"{key} should be a number of at most 1e9, not {repr(value)[:40]}")
    return float(value)


def _compile(key: str) -> Any:
    """PEFT matches a key against the end of a module's name. RE2 takes linear time, whatever the key."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 1 << 16
    try:
        return re2.compile(rf"(.*\.)?({key})", options)
    except (re2.error, UnicodeError):
        raise ModelError(f"alpha_pattern has {key[:80]!r}, which is not a pattern that RE2 can match") from None

"""Rewrites the header of a file that Ollama published, into the names that llama.cpp's converter writes.

Each rule changes only what such a file has, so any other file passes through as it is.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.workers.files.gguf.header import TensorInfo

_ARCHITECTURE = "general.architecture"
_PRETOKENIZER = "tokenizer.ggml.pre"
_TOKEN_LISTS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_LLAMA3_END_OF_TURN = 128_009
_GEMMA3_SCALED_CONTEXT_TOKENS = 131_072


class _Header:
    """Copies of a file's keys and tensors, to be edited. The methods take keys without the architecture's prefix."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
        self.metadata = dict(metadata)
        self.tensors = dict(tensors)

    def key(self, name: str) -> str:
        return f"{self.metadata[_ARCHITECTURE]}.{name}"

    def rename_architecture(self, new: str) -> None:
        old_prefix = self.key("")
        self.metadata = {
            f"{new}.{key.removeprefix(old_prefix)}" if key.startswith(old_prefix) else key: value
            for key, value in self.metadata.items()
        }
        self.metadata[_ARCHITECTURE] = new

    def rename_key(self, old: str, new: str) -> None:
        if self.key(old) in self.metadata:
            self.set_default(new, self.metadata.pop(self.key(old)))

    def set_default(self, name: str, value: object) -> None:
        self.metadata.setdefault(self.key(name), value)

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        """A tensor whose new name is taken keeps its old one, and is then refused."""
        for name in list(self.tensors):
            new_name = re.sub(pattern, replacement, name)
            if new_name not in self.tensors:
                self.tensors[new_name] = replace(self.tensors.pop(name), name=new_name)

    def has_text(self, key: str, *texts: str) -> bool:
        value = self.metadata.get(key, "")
        return isinstance(value, str) and value in texts


def _llama(header: _Header) -> None:
    """Early files of Llama 3 do not name their pre-tokenizer. Its end of turn, at this id, gives it away."""
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, list) and tokens[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]
    if is_llama3 and header.has_text(_PRETOKENIZER, "", "default"):
        header.metadata[_PRETOKENIZER] = "llama-bpe"


def _qwen25vl(header: _Header) -> None:
    header.rename_architecture("qwen2vl")


def _drop_unnamed_rope_scaling(header: _Header) -> None:
    """Ollama's converter writes this key even for a model that has no scaling."""
    if header.has_text(header.key("rope.scaling.type"), "", "default"):
        header.metadata.pop(header.key("rope.scaling.type"), None)


def _qwen35(header: _Header) -> None:
    header.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")


def _gemma3(header: _Header) -> None:
    bundles_vision = any(name.startswith("v.") for name in header.tensors)
    if not bundles_vision and header.key("rope.global.freq_base") not in header.metadata:
        return
    header.rename_key("rope.global.freq_base", "rope.freq_base")
    header.rename_key("rope.local.freq_base", "rope.freq_base_swa")
    header.set_default("attention.layer_norm_rms_epsilon", 1e-6)
    header.set_default("rope.freq_base", 1e6)
    context_tokens = header.metadata.get(header.key("context_length"))
    if isinstance(context_tokens, int) and context_tokens >= _GEMMA3_SCALED_CONTEXT_TOKENS:
        header.set_default("rope.scaling.type", "linear")
        header.set_default("rope.scaling.factor", 8.0)
    if embedding := header.tensors.get("token_embd.weight"):  # The image's token has no row in it.
        for key in _TOKEN_LISTS:
            if isinstance(header.metadata.get(key), list | np.ndarray):
                header.metadata[key] = header.metadata[key][: embedding.shape[0]]


def _gemma4(header: _Header) -> None:
    if header.has_text("tokenizer.ggml.model", "llama") and "tokenizer.ggml.merges" in header.metadata:
        header.metadata["tokenizer.ggml.model"] = "gemma4"
    header.rename_tensors(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _gpt_oss(header: _Header) -> None:
    header.rename_architecture("gpt-oss")
    header.set_default("rope.scaling.type", "yarn")
    header.metadata[_PRETOKENIZER] = "gpt-4o"
    header.rename_tensors(r"\.attn_out\.", ".attn_output.")
    header.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    header.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")
    down = header.tensors.get("blk.0.ffn_down_exps.weight")
    if down:
        header.set_default("expert_feed_forward_length", down.shape[-1])


def _mistral3(header: _Header) -> None:
    _drop_unnamed_rope_scaling(header)
    header.rename_key("rope.scaling_beta", "attention.temperature_scale")
    header.rename_key("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
    header.rename_key("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast")
    header.rename_key("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow")
    if header.has_text(_PRETOKENIZER, "", "default"):
        header.metadata[_PRETOKENIZER] = "tekken"


def _lfm2(header: _Header) -> None:
    if "output_norm.weight" not in header.tensors:
        return
    header.rename_tensors(r"^output_norm\.", "token_embd_norm.")
    header.metadata[_PRETOKENIZER] = "lfm2"
    if gate := header.tensors.get("blk.0.ffn_gate.weight"):
        header.metadata[header.key("feed_forward_length")] = gate.shape[0]


def _glm4_moe_lite(header: _Header) -> None:
    """Its plain lengths are those of a head, and its `_mla` lengths those of the cache: the other way round."""
    header.rename_architecture("deepseek2")
    for name in ("attention.key_length", "attention.value_length"):
        if header.key(name) in header.metadata:
            header.metadata[header.key(f"{name}_mla")] = header.metadata[header.key(name)]
    header.metadata[_PRETOKENIZER] = "glm4"


_RULES: dict[str, Callable[[_Header], None]] = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen35),
    "llama": _llama,
    "qwen25vl": _qwen25vl,
    "deepseek2": _drop_unnamed_rope_scaling,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "mistral3": _mistral3,
    "lfm2": _lfm2,
    "glm4moelite": _glm4_moe_lite,
}


def with_standard_names(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> tuple[Mapping[str, Any], Mapping[str, TensorInfo]]:
    """Return a file's keys and tensors, as llama.cpp's converter would have written them."""
    architecture = metadata.get(_ARCHITECTURE)
    if not isinstance(architecture, str) or architecture not in _RULES:
        return metadata, tensors
    header = _Header(metadata, tensors)
    _RULES[architecture](header)
    return header.metadata, header.tensors

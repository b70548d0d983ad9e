"""The keys and tensors of the encoders: BERT, RoBERTa, XLM-RoBERTa and Nomic BERT.

The tensors are those that llama.cpp's converter writes, except that a BERT reranker keeps its pooler, as `cls`.
"""

from collections.abc import Iterator
from typing import Any

from treadle.workers.files.convert.config import HfConfig, inexpressible_error, read_positive, read_size
from treadle.workers.files.convert.families.standard import Checkpoint, TensorMapping, weight
from treadle.workers.files.convert.model_types import HfModelType

RANK_POOLING_TYPE = 4


def is_reranker(config: HfConfig) -> bool:
    """Whether it has a head that scores a whole input. Any other head but a masked language model's is refused."""
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures", ()))


def unused_weights(config: HfConfig) -> tuple[str, ...]:
    """The starts of the names of weights that only pre-training uses."""
    unused = "cls.", "lm_head."
    return unused if is_reranker(config) and config["model_type"] == "bert" else (*unused, "pooler.")


def encoder_keys(config: HfConfig, model_type: HfModelType) -> dict[str, Any]:
    """The architecture's GGUF keys, named without its prefix."""
    config = {**{name: config[old] for name, old in _NOMIC_SPELLINGS.items() if old in config}, **config}
    for key, value in model_type.implied.items():
        if config.get(key, value) != value:
            raise inexpressible_error(model_type, f"{key} = {config[key]!r:.80}", f"only {value!r}")
    hidden_size, heads = read_size(config, "hidden_size"), read_size(config, "num_attention_heads")
    if config.get("head_dim", hidden_size // heads) * heads != hidden_size:
        raise inexpressible_error(model_type, "heads that do not add up to hidden_size")
    keys = {
        "context_length": read_size(config, "max_position_embeddings", 512) - _skipped_positions(config, model_type),
        "embedding_length": hidden_size,
        "feed_forward_length": read_size(config, "intermediate_size"),
        "block_count": read_size(config, "num_hidden_layers", limit=4096),
        "vocab_size": read_size(config, "vocab_size"),
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": read_positive(config, "layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    if model_type.architecture == "nomic-bert":
        keys |= _nomic_keys(config, model_type)
    if is_reranker(config):
        labels = len(config["id2label"]) if "id2label" in config else config.get("num_labels", 2)
        if labels != 1:
            raise ValueError(f"a classifier with {labels} labels is not supported, only a reranker with one score")
        keys["pooling_type"] = RANK_POOLING_TYPE
    return keys


def encoder_tensors(checkpoint: Checkpoint) -> Iterator[TensorMapping]:
    """Every tensor, in the file's order."""
    config, hidden_size = checkpoint.config, checkpoint.hidden_size
    is_nomic = checkpoint.model_type.architecture == "nomic-bert"
    yield weight("token_embd", "embeddings.word_embeddings", checkpoint.keys["vocab_size"], hidden_size)
    type_count = read_size(config, "type_vocab_size", 2)
    yield weight("token_types", "embeddings.token_type_embeddings", type_count, hidden_size, fixed_type="F32")
    if not is_nomic:
        skipped = _skipped_positions(config, checkpoint.model_type)
        positions = checkpoint.keys["context_length"]
        yield weight(
            *("position_embd", "embeddings.position_embeddings", positions, hidden_size),
            transform=lambda rows: rows[skipped:],
            stored_shape=(skipped + positions, hidden_size),
            fixed_type="F32",
        )
    yield from _with_bias("token_embd_norm", "emb_ln" if is_nomic else "embeddings.LayerNorm", hidden_size)
    for layer in range(checkpoint.keys["block_count"]):
        yield from (_nomic_layer if is_nomic else _bert_layer)(checkpoint, layer)
    if is_reranker(config):
        is_bert = config["model_type"] == "bert"
        dense, output = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        yield from _with_bias("cls", dense, hidden_size, hidden_size, fixed_type="F32")
        yield from _with_bias("cls.output", output, 1, hidden_size, fixed_type="F32")


# Nomic's own checkpoints have GPT-2's names for these settings, and some have transformers' too.
_NOMIC_SPELLINGS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
_NOMIC_TRAINED_TOKENS = 2048


def _nomic_keys(config: HfConfig, model_type: HfModelType) -> dict[str, Any]:
    """Nomic stretches RoPE by each input's length beyond its trained context. Such inputs need the RoPE flags here."""
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    if rope.get("rope_type", rope.get("type", "default")) not in ("default", "dynamic"):
        raise inexpressible_error(model_type, "RoPE scaling")
    if is_reranker(config):
        raise ValueError("a Nomic BERT with a classifier is not supported")
    return {
        "context_length": read_size(config, "max_position_embeddings", _NOMIC_TRAINED_TOKENS),
        "rope.freq_base": read_positive(rope, "rope_theta", 1000),
    }


def _skipped_positions(config: HfConfig, model_type: HfModelType) -> int:
    """RoBERTa numbers its positions from just after its padding token's id."""
    return 1 + read_size(config, "pad_token_id", 1, limit=64, minimum=0) if model_type.offsets_positions else 0


def _bert_layer(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    hidden_size, inner_size = checkpoint.hidden_size, checkpoint.keys["feed_forward_length"]
    square = hidden_size, hidden_size
    for name, source, shape in (
        ("attn_q", "attention.self.query", square),
        ("attn_k", "attention.self.key", square),
        ("attn_v", "attention.self.value", square),
        ("attn_output", "attention.output.dense", square),
        ("attn_output_norm", "attention.output.LayerNorm", (hidden_size,)),
        ("ffn_up", "intermediate.dense", (inner_size, hidden_size)),
        ("ffn_down", "output.dense", (hidden_size, inner_size)),
        ("layer_output_norm", "output.LayerNorm", (hidden_size,)),
    ):
        yield from _with_bias(f"blk.{layer}.{name}", f"encoder.layer.{layer}.{source}", *shape)


def _nomic_layer(checkpoint: Checkpoint, layer: int) -> Iterator[TensorMapping]:
    hidden_size, inner_size = checkpoint.hidden_size, checkpoint.keys["feed_forward_length"]
    block, source = f"blk.{layer}", f"encoder.layers.{layer}"
    yield weight(f"{block}.attn_qkv", f"{source}.attn.Wqkv", 3 * hidden_size, hidden_size)
    yield weight(f"{block}.attn_output", f"{source}.attn.out_proj", hidden_size, hidden_size)
    yield from _with_bias(f"{block}.attn_output_norm", f"{source}.norm1", hidden_size)
    yield weight(f"{block}.ffn_up", f"{source}.mlp.fc11", inner_size, hidden_size)
    yield weight(f"{block}.ffn_gate", f"{source}.mlp.fc12", inner_size, hidden_size)
    yield weight(f"{block}.ffn_down", f"{source}.mlp.fc2", hidden_size, inner_size)
    yield from _with_bias(f"{block}.layer_output_norm", f"{source}.norm2", hidden_size)


def _with_bias(name: str, source: str, *shape: int, **options: Any) -> Iterator[TensorMapping]:
    yield weight(name, source, *shape, **options)
    yield TensorMapping(f"{name}.bias", f"{source}.bias", shape[:1])

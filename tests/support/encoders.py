"""Tiny random encoders in transformers' layout, written without torch."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import write_json, write_safetensors

WIDTH = 64
MAX_TOKENS = 48
WORDS = ["the", "old", "light", "keeper", "one", "two", "three", "red", "green", "cat", "dog", "cafe"]
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_CLASS_NAMES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "nomic_bert": "NomicBert"}


def write_encoder(folder: Path, model_type: str = "bert", *, reranks: bool = False, pooling: str = "mean", **config):
    """Write an embedding model as sentence-transformers saves it, or a cross-encoder. Returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    is_roberta = model_type == "xlm-roberta"
    vocab_size = (_write_unigram if is_roberta else _write_wordpiece)(folder) + 3
    config = {
        "model_type": model_type,
        "architectures": [_CLASS_NAMES[model_type] + ("ForSequenceClassification" if reranks else "Model")],
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": vocab_size,
        "max_position_embeddings": 66 if is_roberta else 64,
        "type_vocab_size": 1 if is_roberta else 2,
        "pad_token_id": 1 if is_roberta else 0,
        "layer_norm_eps": 1e-5,
        **({"id2label": {"0": "LABEL_0"}} if reranks else {}),
    } | config
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", _random_weights(config, reranks), "F32")
    if not reranks:
        write_json(folder / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
        (folder / "1_Pooling").mkdir()
        write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": pooling})
    return folder


def _random_weights(config, reranks):
    model_type, inner = config["model_type"], config["intermediate_size"]
    square, norm = (WIDTH, WIDTH), (WIDTH,)
    shapes = {
        "embeddings.word_embeddings": (config["vocab_size"], WIDTH),
        "embeddings.token_type_embeddings": (config["type_vocab_size"], WIDTH),
    }
    if model_type == "nomic_bert":
        layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.out_proj": square, "norm1": norm, "norm2": norm}
        layer |= {"mlp.fc11": (inner, WIDTH), "mlp.fc12": (inner, WIDTH), "mlp.fc2": (WIDTH, inner)}
        shapes |= {"emb_ln": norm} | {f"encoder.layers.{n}.{name}": layer[name] for n in range(2) for name in layer}
    else:
        layer = {f"attention.self.{name}": square for name in ("query", "key", "value")}
        layer |= {"attention.output.dense": square, "attention.output.LayerNorm": norm, "output.LayerNorm": norm}
        layer |= {"intermediate.dense": (inner, WIDTH), "output.dense": (WIDTH, inner)}
        shapes |= {"embeddings.position_embeddings": (config["max_position_embeddings"], WIDTH)}
        shapes |= {"embeddings.LayerNorm": norm}
        shapes |= {f"encoder.layer.{n}.{name}": layer[name] for n in range(2) for name in layer}
    if reranks and model_type == "bert":
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"bert.pooler.dense": square, "classifier": (1, WIDTH)}
    elif reranks:
        shapes = {f"roberta.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.dense": square, "classifier.out_proj": (1, WIDTH)}

    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        values = rng.uniform(0.5, 1.5, shape) if shape == norm else rng.normal(0, 1.3 / shape[1] ** 0.5, shape)
        weights[f"{name}.weight"] = values.astype(np.float32)
        if shape == norm or not (name.endswith("_embeddings") or model_type == "nomic_bert"):
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    return weights


def _write_wordpiece(folder):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, *".,![]", *_LETTERS, *(f"##{piece}" for piece in (*_LETTERS, "house", "ing")), *WORDS, "灯"]
    tokenizer = Tokenizer(models.WordPiece({text: token for token, text in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return _save(folder, tokenizer, specials, "BertTokenizer")


def _write_unigram(folder):
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = ["▁", *".,!</>", *_LETTERS, "house", "ing", *(f"▁{word}" for word in WORDS), "灯"]
    scores = np.random.default_rng(0).uniform(-9, -3, len(pieces)).astype(np.float32).tolist()
    entries = [*((text, 0.0) for text in specials), *zip(pieces, scores, strict=True), ("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(entries, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return _save(folder, tokenizer, [*specials, "<mask>"], "XLMRobertaTokenizer")


def _save(folder, tokenizer, specials, class_name):
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": class_name})
    return tokenizer.get_vocab_size()

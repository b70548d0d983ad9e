"""Checkpoints that transformers saved give the same logits, tokens and endings here as when it loads them again."""

import json
import os

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, processors

from tests.support.architectures import CONFIGS, CONTEXT, TOKENS, config, converted, write_random_model
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.engines import run, start_engine
from tests.support.models import CHATML, shared_data
from tests.support.texts import awkward_texts
from treadle.workers.files.convert.generation_config import generation_metadata
from treadle.workers.files.convert.model_types import MODEL_TYPES
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.files.gguf.sampling_defaults import sampling_defaults
from treadle.workers.protocol.errors import ModelError
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.text.tokenizer import Tokenizer

pytestmark = pytest.mark.tier2

PROMPT = TOKENS[:60]
ERROR = 0.03  # Our K and V are F16 and transformers' are not, and the logits' deviation is above 1.
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def saved_model(folder, settings):
    """Returns the model. All the files but the tokenizer's are as transformers writes them."""
    model = write_random_model(folder, settings)
    model.save_pretrained(folder)
    return model


def amend(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def loaded(folder):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_multimodal = "vision_config" in json.loads((folder / "config.json").read_text())
    maker = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, report = maker.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]  # which it would fill at random
    return model.eval()


def their_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0].numpy()


def our_engine(path):
    return start_engine(path, threads=1, slots=32, pool_tokens=CONTEXT, request_tokens=96)


def our_logits(folder):
    model = our_engine(converted(folder)).model
    model.add_lone_sequence(PROMPT, 0, outputs=len(PROMPT))
    model.forward()
    return model.backend.read(model.logits)


def edit_weights(folder, change):
    from safetensors.numpy import load_file, save_file

    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def with_trained_head(weights):
    return weights | {"lm_head.weight": weights["model.embed_tokens.weight"][::-1].copy()}


def with_only_the_head(weights):
    return {name.replace("model.embed_tokens", "lm_head"): weight for name, weight in weights.items()}


@pytest.mark.parametrize("change", [with_trained_head, with_only_the_head])
@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_a_tied_checkpoint_uses_the_head_that_transformers_uses(tmp_path, name, change):
    saved_model(tmp_path, CONFIGS[name])
    edit_weights(tmp_path, change)
    np.testing.assert_allclose(our_logits(tmp_path), their_logits(loaded(tmp_path)), atol=ERROR)


def test_a_model_that_was_saved_without_its_prefix_converts(tmp_path):
    saved_model(tmp_path, CONFIGS["qwen3"]).model.save_pretrained(tmp_path)
    np.testing.assert_allclose(our_logits(tmp_path), their_logits(loaded(tmp_path)), atol=ERROR)


def test_a_stale_index_is_passed_over(tmp_path):
    saved_model(tmp_path, CONFIGS["llama"])
    stale = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    write_json(tmp_path / "model.safetensors.index.json", stale)
    np.testing.assert_allclose(our_logits(tmp_path), their_logits(loaded(tmp_path)), atol=ERROR)


def test_an_added_rope_scaling_wins_over_rope_parameters(tmp_path):
    unscaled = their_logits(saved_model(tmp_path, config("qwen2")))
    amend(tmp_path / "config.json", rope_scaling=YARN)
    expected = their_logits(loaded(tmp_path))
    assert abs(expected - unscaled).max() > 10 * ERROR
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=ERROR)


def test_an_added_rope_scaling_keeps_the_base_that_the_model_was_trained_with(tmp_path):
    expected = their_logits(saved_model(tmp_path, config("qwen2", rope_theta=1e6, rope_scaling=YARN)))
    amend(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=ERROR)


def other_values(key, value):
    """What to try in place of a value of config.json."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 or 1]
    if isinstance(value, float):
        return [value / 4 if value > 0.1 else 0.25]
    if isinstance(value, list):
        return [value[::-1] if value else [0]]
    if value is None:
        return [8, 2.0]  # transformers takes no integer for a float
    return ["relu"] if key.startswith("hidden_act") else []


def edited_configs(settings):
    """Each edit in words, and the settings after it: one key is changed or left out, at any depth."""
    for key, value in settings.items():
        if key == "vision_config":  # which has no part in a text's logits
            continue
        yield f"{key} left out", {name: kept for name, kept in settings.items() if name != key}
        for other in other_values(key, value):
            yield f"{key} = {other}", settings | {key: other}
        if isinstance(value, dict):
            for edit, inner in edited_configs(value):
                yield f"{key}.{edit}", settings | {key: inner}


def extended_configs(settings):
    """As `edited_configs`, with keys that other model types read: at the top, and among the language model's own."""
    text = settings.get("text_config")
    layers = (text or settings)["num_hidden_layers"]
    layer_types = ["full_attention" if layer % 2 else "sliding_attention" for layer in range(layers)]
    for added in (
        {"is_causal": False},
        {"tie_word_embeddings": True},
        {"sliding_window": 8},
        {"sliding_window": 8, "layer_types": layer_types},
        {"sliding_window": 8, "layer_types": layer_types, "use_sliding_window": True},
        {"rope_theta": 100.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"original_max_position_embeddings": 16},
        {"final_logit_softcapping": 2.0},
    ):
        yield f"{added} added", settings | added
        if text:
            yield f"{added} added to text_config", settings | {"text_config": text | added}


SWEPT_MODELS = ["llama-llama3", "mistral", "mixtral", "qwen2-window", "qwen3", "qwen3_moe"]
SWEPT_MODELS += ["gemma2", "gemma3_text", "phi3-short", "smollm3", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
# These take minutes more, so they are swept only when asked for.
MORE_SWEPT_MODELS = list(CONFIGS)[list(CONFIGS).index("qwen3_5_text") :]


def test_the_sweep_covers_every_model_type():
    decoders = {name for name, model_type in MODEL_TYPES.items() if not model_type.is_encoder}
    assert {CONFIGS[name]["model_type"] for name in SWEPT_MODELS + MORE_SWEPT_MODELS} == decoders


@pytest.mark.parametrize("form", ["saved", "published"])
@pytest.mark.parametrize("name", SWEPT_MODELS + (MORE_SWEPT_MODELS if os.environ.get("TREADLE_TEST_SWEEP_ALL") else []))
def test_each_key_of_config_json_is_changed_as_in_transformers_or_refused(tmp_path, name, form):
    saved_model(tmp_path, CONFIGS[name])
    # Published checkpoints have an older form, in which Qwen2-VL's keys all lie at the top.
    saved = CONFIGS[name] if form == "published" else json.loads((tmp_path / "config.json").read_text())
    agreed, differing = 0, []
    for edit, settings in (*edited_configs(saved), *extended_configs(saved)):
        write_json(tmp_path / "config.json", settings)
        try:
            ours = our_logits(tmp_path)
        except ModelError:
            continue
        try:
            theirs = their_logits(loaded(tmp_path))
        except Exception:  # transformers refuses it, each fault with a class of its own
            continue
        # Near a tie between two experts, the rounding of K and V can choose the other for a position.
        if (abs(ours - theirs).max(axis=1) > ERROR).sum() > (2 if "experts" in str(saved) else 0):
            differing.append(edit)
        agreed += 1
    assert differing == []
    assert agreed >= 8


# Keys of generation_config.json that choose no token here: they say how to compute or what to return, belong to beam
# search or encoders, or are the tokens' ids, which other tests cover. docs/models.md explains max_length.
IDLE_GENERATION_KEYS = """
    max_length early_stopping length_penalty diversity_penalty low_memory num_return_sequences decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile prefill_chunk_size
    continuous_batching_config renormalize_logits remove_invalid_values return_dict_in_generate output_attentions
    output_hidden_states output_scores output_logits pad_token_id bos_token_id eos_token_id transformers_version
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight speculation_type
"""


def test_each_key_of_generation_config_json_is_honoured_refused_or_known_to_be_idle(tmp_path):
    from transformers import GenerationConfig

    passed_over = set()
    for key in GenerationConfig().to_dict():
        write_json(tmp_path / "generation_config.json", {key: {"do_sample": False, "suppress_tokens": [3]}.get(key, 3)})
        try:
            if not generation_metadata(tmp_path, CONTEXT) and not key.startswith("_"):
                passed_over.add(key)
        except ModelError as error:
            assert key in str(error)
    assert passed_over == set(IDLE_GENERATION_KEYS.split())


@pytest.mark.parametrize("key", ["eos_token_id", "repetition_penalty", "suppress_tokens", "max_new_tokens"])
def test_a_greedy_answer_and_its_ending_follow_generation_config_json(tmp_path, key):
    import torch

    def their_answer(model):
        return model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()

    model = saved_model(tmp_path, CONFIGS["llama"])
    model.generation_config.update(do_sample=False, max_new_tokens=24, eos_token_id=[2, 0])
    plain = their_answer(model)
    changes = {"eos_token_id": [2, 0, 1, plain[9]], "repetition_penalty": 3.0, "suppress_tokens": plain[2:4]}
    model.generation_config.update(**{key: changes.get(key, 5)})
    model.save_pretrained(tmp_path)
    expected = their_answer(loaded(tmp_path))
    assert expected != plain

    path = converted(tmp_path)
    defaults = sampling_defaults(open_gguf(path))
    max_tokens = defaults.pop("max_tokens")
    (answer,) = run(our_engine(path), EngineRequest(1, tuple(PROMPT), max_tokens, SamplingParams(**defaults)))
    assert list(answer.tokens) == expected


def test_without_generation_config_json_a_multimodal_models_text_config_counts(tmp_path):
    saved_model(tmp_path, CONFIGS["gemma3"])
    (tmp_path / "generation_config.json").unlink()
    text = CONFIGS["gemma3"]["text_config"] | {"repetition_penalty": 1.5, "max_new_tokens": 5}
    amend(tmp_path / "config.json", text_config=text, max_new_tokens=9)
    theirs, ours = loaded(tmp_path).generation_config, sampling_defaults(open_gguf(converted(tmp_path)))
    assert (ours["repeat_penalty"], ours["max_tokens"]) == (theirs.repetition_penalty, theirs.max_new_tokens)


TEXTS = [
    *awkward_texts(60),
    "<turn>go",
    " go <turn>  go\u00a0<|im_end|>\u3000\n go <tool> go<tool>go </s>go",
    "Cafe\u0301 \u212b <think> the cat user w383 w382",
]


def assert_same_tokens(folder):
    from transformers import AutoTokenizer

    theirs, ours = AutoTokenizer.from_pretrained(folder), Tokenizer.from_file(open_gguf(converted(folder)))
    for text in TEXTS:
        assert ours.encode(text, add_special=True, parse_special=True) == theirs.encode(text), text


def framed(template):
    return processors.TemplateProcessing(template, special_tokens=[("B", 1), ("E", 0)])


def stripping(**sides):
    def change(backend):
        backend.add_special_tokens([AddedToken("<turn>", **sides)])
        backend.add_tokens([AddedToken("<tool>", normalized=False, **sides)])

    return change


BYTE_LEVEL_CHANGES = {
    "none": lambda backend: None,
    "NFC": lambda backend: setattr(backend, "normalizer", normalizers.NFC()),
    "ignore_merges": lambda backend: setattr(backend.model, "ignore_merges", True),
    "BOS": lambda backend: setattr(backend, "post_processor", framed("B $A")),
    "an end that is not the EOS": lambda backend: setattr(backend, "post_processor", framed("$A E")),
    "lstrip": stripping(lstrip=True),
    "rstrip": stripping(rstrip=True),
}


@pytest.fixture
def folder(tmp_path):
    saved_model(tmp_path, CONFIGS["llama"])
    return tmp_path


def save_byte_level(folder, change, **settings):
    from transformers import PreTrainedTokenizerFast

    write_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(backend)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", **settings).save_pretrained(folder)


@pytest.mark.parametrize("name", BYTE_LEVEL_CHANGES)
def test_a_byte_level_tokenizer_gives_transformers_tokens_whatever_add_bos_token_says(folder, name):
    save_byte_level(folder, BYTE_LEVEL_CHANGES[name], bos_token="<|im_start|>")
    assert_same_tokens(folder)
    amend(
        folder / "tokenizer_config.json",
        add_bos_token=name != "BOS",
        add_eos_token=True,
        pad_token="he",
        sep_token="us",
    )
    assert_same_tokens(folder)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("Lowercase", lambda backend: setattr(backend, "normalizer", normalizers.Lowercase())),
        ("dropout", lambda backend: setattr(backend.model, "dropout", 0.5)),
        ("end_of_word_suffix", lambda backend: setattr(backend.model, "end_of_word_suffix", "</w>")),
        ("single_word", stripping(single_word=True)),
        ("post_processor", lambda backend: setattr(backend, "post_processor", framed("B B $A"))),
    ],
)
def test_a_step_that_we_lack_is_refused_by_name(folder, key, change):
    save_byte_level(folder, change)
    with pytest.raises(ModelError, match=key):
        converted(folder)


def test_the_templates_that_transformers_saves_are_kept(folder):
    save_byte_level(folder, BYTE_LEVEL_CHANGES["none"], chat_template={"default": CHATML, "tool_use": "with tools"})
    file = open_gguf(converted(folder))
    assert [file.text(f"tokenizer.chat_template{suffix}") for suffix in ("", ".tool_use")] == [CHATML, "with tools"]


@pytest.fixture(scope="module")
def llama2_vocabulary():
    """Its first thousands of tokens, with their merges."""
    tokens = open_gguf(shared_data("vocabularies") / "llama-spm.gguf").texts("tokenizer.ggml.tokens")
    kept = tokens[:3000] + [token for token in tokens[3000:] if len(token) == 1]
    ids = {token: id for id, token in enumerate(kept)}
    cuts = ((token[:cut], token[cut:]) for token in kept[259:] for cut in range(1, len(token)))
    return {"vocab": ids, "merges": [(left, right) for left, right in cuts if left in ids and right in ids]}


@pytest.mark.parametrize(
    ("tokenizer_class", "model", "settings"),
    [
        ("LlamaTokenizer", "llama", {"add_bos_token": True}),
        ("LlamaTokenizer", "llama", {"legacy": True}),
        ("LlamaTokenizer", "llama", {"add_prefix_space": False, "add_eos_token": True}),
        ("LlamaTokenizer", "mistral", {}),
        ("LlamaTokenizer", "mistral", {"legacy": True}),
        ("LlamaTokenizer", "phi3", {}),
        ("GemmaTokenizer", "gemma2", {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}),
    ],
)
def test_a_sentencepiece_tokenizer_gives_transformers_tokens(
    tmp_path, llama2_vocabulary, tokenizer_class, model, settings
):
    import transformers

    saved_model(tmp_path, CONFIGS[model] | {"vocab_size": len(llama2_vocabulary["vocab"]) + 8})
    tokenizer = getattr(transformers, tokenizer_class)(**llama2_vocabulary, **settings)
    tokenizer.add_tokens(
        [AddedToken("<turn>", special=True, rstrip=model == "phi3"), AddedToken("<tool>", normalized=False)]
    )
    tokenizer.save_pretrained(tmp_path)
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_a_normalized_token_gives_transformers_tokens_or_is_refused(tmp_path, llama2_vocabulary, model, normalized):
    from transformers import PreTrainedTokenizerFast

    saved_model(tmp_path, CONFIGS[model] | {"vocab_size": len(llama2_vocabulary["vocab"]) + 8})
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**llama2_vocabulary, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<turn>", normalized=normalized)])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    amend(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    if normalized and model == "mistral":  # For Llama, transformers replaces the normalizer.
        with pytest.raises(ModelError, match="normalized = true for the token '<turn>'"):
            converted(tmp_path)
    else:
        assert_same_tokens(tmp_path)

"""Each family's tower, projector and language model against transformers', with its own image processor."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.kernels.devices import open_device, wanted_devices
from tests.support.architectures import CONFIGS, CONTEXT, config, write_random_model
from tests.support.checkpoints import write_json
from tests.support.engines import run, start_engine
from tests.support.stages import start_staged_engine
from tests.support.vision import FIRST_ADDED_TOKEN, IDEFICS3_TOKENS, SeeingModel, add_control_tokens, noise
from treadle.kernels import selftest
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.runtime import startup

pytestmark = pytest.mark.tier2

IMAGES = [noise(100, 61, seed=1), noise(45, 83, seed=2)]
MESSAGE = ("The cat", IMAGES[0], "and the dog", IMAGES[1], "is it red")
PLACEHOLDER = FIRST_ADDED_TOKEN + 1

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 36}
_QWEN_IDS = {"vision_start_token_id": 385, "image_token_id": 386, "vision_end_token_id": 387, "video_token_id": 388}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
_GEMMA4_IDS = {"boi_token_id": 385, "image_token_id": 386, "eoi_token_id": 387}
MODELS = {
    "idefics3": {
        "model_type": "idefics3",
        "text_config": config("llama", max_position_embeddings=2 * CONTEXT),
        "vision_config": _TOWER | {"image_size": 32},
        "scale_factor": 2,
        "image_token_id": PLACEHOLDER,
    },
    "qwen3_vl": CONFIGS["qwen3_vl"]
    | _QWEN_IDS
    | {"text_config": CONFIGS["qwen3_vl"]["text_config"] | {"num_hidden_layers": 3}}
    | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_5": CONFIGS["qwen3_5"] | _QWEN_IDS | {"vision_config": _QWEN_TOWER},
    "gemma3": CONFIGS["gemma3"]
    | {"vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 16, "image_token_index": PLACEHOLDER},
    "gemma4-edge": {
        "model_type": "gemma4",
        "text_config": CONFIGS["gemma4_text"],
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
        **_GEMMA4_IDS,
    },
    "gemma4-large": {
        "model_type": "gemma4",
        "text_config": CONFIGS["gemma4"]["text_config"] | {"use_bidirectional_attention": "vision"},
        "vision_config": _GEMMA4_TOWER | {"standardize": True},
        **_GEMMA4_IDS,
    },
}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
CONTROLS = {
    "idefics3": IDEFICS3_TOKENS,
    "qwen3_vl": _QWEN_TOKENS,
    "qwen3_5": _QWEN_TOKENS,
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>"],
}
MAX_TOKENS = {"qwen3_vl": 70, "qwen3_5": 70, "gemma4": 70}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def write_model(folder, name, max_tokens=0):
    """Return transformers' model and ours."""
    settings = MODELS[name]
    model_type = settings["model_type"]
    oracle = write_random_model(folder, settings)
    add_control_tokens(folder, CONTROLS[model_type])
    write_json(folder / "preprocessor_config.json", {"size": {"longest_edge": 64}})
    return oracle, SeeingModel(f"-m {folder} --image-max-tokens {max_tokens or MAX_TOKENS.get(model_type, 0)}")


def oracle_inputs(model_type, token_ids):
    import transformers

    is_image = (token_ids == PLACEHOLDER).long()
    if model_type == "idefics3":
        processor = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        return dict(processor([IMAGES], return_tensors="pt"))
    if model_type == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return {"pixel_values": processor(IMAGES, return_tensors="pt").pixel_values, "token_type_ids": is_image}
    if model_type == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)(IMAGES, return_tensors="pt")
        del inputs["num_soft_tokens_per_image"]
    else:
        size = {"shortest_edge": 64 * 64, "longest_edge": 70 * 64}
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, image_mean=0.5, image_std=0.5)
        inputs = processor(IMAGES, return_tensors="pt")
    return {**inputs, "mm_token_type_ids": is_image}


def worst_difference(event, oracle_logits):
    """The largest difference between a reported logprob and transformers'. Its logits are [tokens, vocabulary]."""
    expected = oracle_logits.log_softmax(-1).numpy()
    assert len(event.logprobs) == len(expected) > 1
    return max(
        abs(logprob - row[token])
        for reported, row in zip(event.logprobs, expected, strict=True)
        for token, logprob in reported.top
    )


@pytest.mark.parametrize("name", MODELS)
def test_two_images_with_text_between_them_give_the_logprobs_of_transformers(name, tmp_path):
    import torch

    oracle, model = write_model(tmp_path / "model", name)
    request = model.request(*MESSAGE)
    context_tokens = model.served.request_tokens
    [event] = run(start_engine(model.path, vision=model.settings.vision, request_tokens=context_tokens), request)
    staged_engine = start_staged_engine(model.path, 3, vision=model.settings.vision, request_tokens=context_tokens)
    assert run(staged_engine, request)[0].logprobs == event.logprobs  # with deepstack and spans across stages

    token_ids = torch.tensor([[*request.prompt, *event.tokens[:-1]]])
    with torch.no_grad():
        logits = oracle(input_ids=token_ids, **oracle_inputs(MODELS[name]["model_type"], token_ids)).logits
    assert worst_difference(event, logits[0, len(request.prompt) - 1 :]) < 0.02

    # Steps smaller than an image, company and a pool that forces preemptions change no bit.
    others = [model.request(IMAGES[1], "The " * id, id=id, max_tokens=40) for id in (1, 2)]
    pool_tokens = min(context_tokens, len(request.prompt) + 48)
    crowded = start_engine(
        model.path, vision=model.settings.vision, batch_tokens=7, pool_tokens=pool_tokens, request_tokens=pool_tokens
    )
    *_, again = run(crowded, *others, request)
    assert again.logprobs == event.logprobs


@pytest.mark.skipif(not {"gpu", "emulator"} & set(wanted_devices()), reason="TREADLE_TEST_DEVICES has no GPU")
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4-edge"])
def test_a_gpu_sees_as_the_cpu_does_within_the_planned_memory(name, tmp_path, monkeypatch):
    if "gpu" not in wanted_devices():
        monkeypatch.setattr(startup, "open_gpu", lambda _: open_device("shuffled"))
        for slow_check in ("check_kernels", "check_encoder_kernels"):
            monkeypatch.setattr(selftest, slow_check, lambda *_: None)
        monkeypatch.setattr(startup, "warm_up", lambda *_: None)
    _, model = write_model(tmp_path / "model", name, max_tokens=16)
    request = model.request("The", IMAGES[0], "is", max_tokens=3)
    sizes = {"slots": 1, "pool_tokens": 64, "batch_tokens": 32, "speculation": False, "vision": model.settings.vision}
    [expected] = run(start_engine(model.path, request_tokens=64, **sizes), request)
    config = WorkerConfig(str(model.path), gpus=1, gpu_layers=999, needs_gpu=True, **sizes)
    with startup.open_engine(config, lambda _: None) as loaded:
        [event] = run(loaded.engine, request)
        assert loaded.engine.model.backend.memory.used_bytes <= loaded.plan.gpu_bytes
    assert event.tokens == expected.tokens
    assert [token.logprob for token in event.logprobs] == pytest.approx(
        [token.logprob for token in expected.logprobs], abs=0.03
    )


def drawn(shape, colour):
    image = Image.new("RGB", (640, 200), "white")
    if shape == "text":
        ImageDraw.Draw(image).text((150, 50), "HELLO", colour, ImageFont.load_default(100))
    else:
        ImageDraw.Draw(image).ellipse((240, 20, 400, 180), colour)
    return image


def test_smolvlm_reads_a_drawing_with_the_tokens_and_logprobs_of_transformers():
    import torch
    import transformers

    repo = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = SeeingModel(f"-hf {repo}:F16 --image-max-tokens 192")
    engine = start_engine(model.path, threads=1, vision=model.settings.vision)
    image, question = drawn("circle", "red"), "What colour is the circle?"
    request = model.request(image, question, max_tokens=16)
    [event] = run(engine, request)
    assert "red" in event.text.lower()
    assert "hello" in run(engine, model.request("Read this.", drawn("text", "black"), max_tokens=16))[0].text.lower()

    processor = transformers.AutoProcessor.from_pretrained(repo)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], size={"longest_edge": 1024}, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == list(request.prompt)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(repo, dtype=torch.float32)
    token_ids = torch.tensor([[*request.prompt, *event.tokens[:-1]]])
    with torch.no_grad():
        logits = oracle(input_ids=token_ids, pixel_values=inputs.pixel_values).logits
    assert worst_difference(event, logits[0, len(request.prompt) - 1 :]) < 0.1

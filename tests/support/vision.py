"""Tiny random models that see, images to show them, and the path from a chat with images to an engine's request."""

import base64
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support.checkpoints import CONFIG, write_checkpoint, write_json, write_safetensors
from tests.support.command_lines import settings_of
from treadle.daemon.chat.messages import ChatMessage
from treadle.daemon.chat.prompt import ChatPrompt, chat_input, encode_chat, with_images
from treadle.daemon.fields.content_parts import join_parts
from treadle.daemon.fields.images import AttachedImage
from treadle.daemon.images.tile_cache import TileCache
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import TokenCache
from treadle.daemon.registry.version import fetch_files
from treadle.daemon.settings.serve import read_spec
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams

IDEFICS3_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>"]
FIRST_ADDED_TOKEN = 385
TILE_TOKENS = 16  # of the tiny Idefics3, whose tiles are 32 pixels a side, and at most two by two
_WIDTH = 32


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """Random colours, in blots large enough to survive resizing."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image: Image.Image, format: str = "PNG", **options) -> bytes:
    stream = BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def image_part(data: bytes) -> dict:
    """The part of a message in OpenAI's chats."""
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(data)}"}}


def add_control_tokens(folder: Path, texts: list[str]) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(texts)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_idefics3(folder: Path) -> Path:
    """Write a checkpoint without torch, and return its folder."""
    text_weights = write_checkpoint(folder)
    weights = {name.replace("model.", "model.text_model."): values for name, values in text_weights.items()}
    layer = {f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (_WIDTH,), "layer_norm2": (_WIDTH,), "mlp.fc1": (48, _WIDTH), "mlp.fc2": (_WIDTH, 48)}
    tower = {f"encoder.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    tower |= {"embeddings.patch_embedding": (_WIDTH, 3, 4, 4), "post_layernorm": (_WIDTH,)}
    shapes = {f"vision_model.{name}.weight": shape for name, shape in tower.items()}
    shapes |= {f"vision_model.{name}.bias": shape[:1] for name, shape in tower.items()}
    shapes["vision_model.embeddings.position_embedding.weight"] = 64, _WIDTH
    shapes["connector.modality_projection.proj.weight"] = CONFIG["hidden_size"], 4 * _WIDTH
    rng = np.random.default_rng(0)
    weights |= {f"model.{name}": rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", weights, "F32")

    vision = {"hidden_size": _WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "tie_word_embeddings": False,
        "scale_factor": 2,
        "text_config": CONFIG | {"max_position_embeddings": 1024},
        "vision_config": vision | {"image_size": 32, "patch_size": 4},
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"size": {"longest_edge": 64}})
    add_control_tokens(folder, IDEFICS3_TOKENS)
    return folder


class SeeingModel:
    """A model as `treadle serve` would fetch it with these flags."""

    def __init__(self, flags: str) -> None:
        self.settings = fetch_files(settings_of(flags), lambda *_: None)
        self.path = Path(self.settings.model or "")
        file = open_gguf(self.path)
        self.served = ServedModel.load(file, read_spec(self.settings, file), ("model",))

    def request(self, *parts: str | Image.Image, id: int = 0, max_tokens: int = 4, **fields) -> EngineRequest:
        """The greedy request for a user's message of these parts."""
        content = join_parts([part if isinstance(part, str) else AttachedImage(file_of(part)) for part in parts])
        chat = ChatPrompt((ChatMessage("user", content.text, images=content.images),))
        chat, encoder, images = with_images(chat, self.served, TokenCache(self.served.tokenizer).encoder("", None))
        tokens = encode_chat("messages", chat_input(chat, {}), self.served, encoder).tokens
        spans = images.spans(TileCache().source("", None)) if images else ()
        return EngineRequest(id, tokens, max_tokens, SamplingParams(temperature=0), logprobs=5, images=spans, **fields)

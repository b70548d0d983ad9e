"""Writes LoRA adapters with random weights, and merges them into models. The benchmarks use this too."""

import hashlib
import shutil
from functools import reduce
from pathlib import Path
from queue import SimpleQueue

import gguf
import numpy as np

from tests.support.checkpoints import write_json, write_safetensors
from treadle.workers.adapters.loader import read_local_adapter
from treadle.workers.adapters.packing import AdapterFitter
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.adapters import PackedAdapter
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.runtime.drivers import DecoderDriver

EMBEDDINGS = "token_embd.weight"


def layer_matrices(model: Path) -> list[str]:
    """The names of a model's matrices in its layers."""
    return [name for name, tensor in open_gguf(model).tensors.items() if len(tensor.shape) == 2 and name[:4] == "blk."]


def random_pairs(model: Path, seed: int, rank: int = 4, names=None, gain: float = 0.3) -> dict:
    """Return (A, B) by tensor, as a GGUF adapter stores them. By default they are for every matrix of the layers."""
    tensors = open_gguf(model).tensors
    rng = np.random.default_rng(seed)
    pairs = {}
    for name in names or layer_matrices(model):
        rows, columns = tensors.get(name, tensors[EMBEDDINGS]).shape
        a_shape, b_shape = ((rows, rank), (columns, rank)) if name == EMBEDDINGS else ((rank, columns), (rows, rank))
        a = rng.standard_normal(a_shape, np.float32) / np.float32(columns**0.5)
        b = rng.standard_normal(b_shape, np.float32) * np.float32(gain / rank**0.5)
        pairs[name] = a.astype(np.float16), b.astype(np.float16)
    return pairs


def write_gguf_adapter(path: Path, pairs: dict, alpha: float = 0, architecture: str = "llama", **keys) -> Path:
    """A pair's A or B may be None. `keys` are further metadata."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, pair in pairs.items():
        for letter, weights in zip("ab", pair, strict=True):
            if weights is not None:
                writer.add_tensor(f"{name}.lora_{letter}", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_peft_adapter(folder: Path, weights: dict, **settings) -> Path:
    """`weights` go by their names after "base_model.model."."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings)
    named = {f"base_model.model.{name}": np.asarray(values, np.float32) for name, values in weights.items()}
    write_safetensors(folder / "adapter_model.safetensors", named, "F32")
    return folder


def save_random_peft(base, folder: Path, deviation: float, **settings):
    """Have PEFT put an adapter with random weights on a model of transformers, and save it. Returns PEFT's model."""
    import peft
    import torch

    tuned = peft.get_peft_model(base, peft.LoraConfig(**settings))
    torch.manual_seed(0)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, deviation)
    tuned.save_pretrained(folder)
    return tuned.eval()


def write_merged_model(path: Path, model: Path, *scaled_pairs: tuple[dict, float]) -> Path:
    """Copy a model in F32, and add each adapter's scale · B · A to its weights."""
    shutil.copyfile(model, path)
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    for pairs, scale in scaled_pairs:
        for name, pair in pairs.items():
            a, b = (matrix.astype(np.float32) for matrix in pair)
            weights[name] += scale * (a @ b.T if name == EMBEDDINGS else b @ a)
            weights[name].flush()
    return path


def packed_adapter(model: Path, adapter: Path) -> PackedAdapter:
    """Pack an adapter as the daemon does, into a file beside it."""
    file = open_gguf(model)
    fitted = AdapterFitter(file, ModelSpec.from_file(file)).fit(adapter)
    content = fitted.pack().tobytes()
    path = adapter.with_name(f"{adapter.name}.lora")
    path.write_bytes(content)
    return PackedAdapter(hashlib.sha256(content).hexdigest(), str(path), fitted.size_bytes, fitted.rank)


class Harness:
    """A worker's loop, on the test's own thread."""

    def __init__(self, engine, read_adapter=read_local_adapter):
        self.jobs = SimpleQueue()
        self.driver = DecoderDriver(engine, self.jobs, read_adapter)
        self.events = []

    def send(self, *requests, **commands):
        self.events += self.driver.handle(CommandFrame(requests, **commands))

    def turn(self):
        if not self.jobs.empty() or not self.driver.engine.requests:
            self.events += self.jobs.get(timeout=10)()
        else:
            self.events += self.driver.step()

    def result(self, request):
        """Run until the request has ended, and return its events as one."""
        while not any(event.request_id == request.id and event.finish for event in self.events):
            self.turn()
        own = [event for event in self.events if event.request_id == request.id]
        self.events = [event for event in self.events if event.request_id != request.id]
        return reduce(GenerationEvent.followed_by, own)

    def run(self, *requests):
        self.send(*requests)
        return [self.result(request) for request in requests]

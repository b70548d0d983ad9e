"""The baseline of gpu_timings.py: a step of decoding in plain torch and bf16, with no compiling and no graphs."""

from collections.abc import Callable

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from benchmarks.gpu_model import matrix_shapes
from treadle.workers.models.spec import ModelSpec


def decoder(spec: ModelSpec, streams: int, context_tokens: int, device: str) -> Callable[[], object]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)

    cache = spec.caches[0]
    shapes = matrix_shapes(spec)
    embedding, output = random(*shapes.pop("token_embd")), random(*shapes.pop("output"))
    shapes["cache"] = 2, streams, cache.kv_heads, context_tokens + 1, cache.head_dim
    layers = [{name: random(*shape) for name, shape in shapes.items()} for _ in range(spec.num_layers)]
    gains, tokens = random(spec.hidden_size).fill_(1), torch.randint(spec.vocab_size, (streams,), device=device)
    angles = context_tokens * spec.rope.freq_base ** -(torch.arange(0, cache.head_dim, 2) / cache.head_dim).repeat(2)
    cosines, sines = angles.cos().to(gains), angles.sin().to(gains)

    def norm(x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, (spec.hidden_size,), gains, spec.head.norm.epsilon)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cosines + torch.cat([-second, first], dim=-1) * sines

    @torch.no_grad()
    def step() -> object:
        x = embedding[tokens]
        for layer in layers:
            normed, (keys, values) = norm(x), layer["cache"]
            q, k, v = (linear(normed, layer[f"attn_{name}"]).view(streams, -1, 1, cache.head_dim) for name in "qkv")
            keys[:, :, -1:], values[:, :, -1:] = rotate(k), v
            attended = scaled_dot_product_attention(rotate(q), keys, values, enable_gqa=True)
            x = x + linear(attended.reshape(streams, -1), layer["attn_output"])
            normed = norm(x)
            x = x + linear(silu(linear(normed, layer["ffn_gate"])) * linear(normed, layer["ffn_up"]), layer["ffn_down"])
        return linear(norm(x), output).argmax(dim=-1).tolist()

    return step

"""A projector file's tower, read from its header alone and checked against its tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt
from typing import Any

import numpy as np

from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.tensors import MAX_HEAD_DIM
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.blocks.block import declarations_of
from treadle.workers.models.blocks.declarations import Buffer, Declaration, Matrix, Norm, Scalar, Vector
from treadle.workers.models.families.architecture import Architecture
from treadle.workers.models.families.reader import ModelReader
from treadle.workers.models.keys import ArchitectureKeys
from treadle.workers.models.rope import RopeSettings
from treadle.workers.models.tensors import ModelTensor
from treadle.workers.models.vision.blocks import (
    Branch,
    Clamps,
    Linear,
    Projector,
    TowerAttention,
    TowerFeedForward,
    TowerLayer,
    TowerNorm,
)
from treadle.workers.models.vision.families import VISION_FAMILIES, VisionFamily
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.protocol.errors import ModelError

MIN_EMBEDDING_CACHE_BYTES = 64 << 20  # for the embeddings of the latest spans
MAX_HELD_SPANS = 2  # whose embeddings a worker's running prompts hold at once, with the one that is being encoded
MAX_PATCHES = 1 << 17
MAX_PATCHES_FOR_ALL_HEADS = 4096  # If an image may have more, a piece of attention is one head.
_AUDIO_PREFIXES = ("a.", "mm.a.")  # of a tower for sound in the same file, which is not loaded
_CLAMP_NAMES = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True, eq=False)
class VisionSpec:
    """All that the daemon, the planner and the tower need to know of a projector file, without its weights."""

    file: ModelFile
    projector_type: str  # a key of `VISION_FAMILIES`
    patch_pixels: int  # of a patch's side
    merge_size: int  # the patches along a token's side
    square_pixels: int  # the side of a span, if the family's spans are all alike
    longest_pixels: int  # the longer side of an image before it is cut into such squares, if the family does that
    min_tokens: int  # of one image
    max_tokens: int  # likewise; 0 is no limit but the family's own
    max_span_tokens: int
    pixel_means: tuple[float, ...]  # of each channel, on a scale of 0 to 1
    pixel_deviations: tuple[float, ...]
    patch_embeddings: tuple[Linear, ...]  # which all add to the residual
    position_table: ModelTensor  # It stays on the host, as do the next two.
    standardisation: tuple[ModelTensor, ...]  # if any: the bias and the scale of merged patches
    layers: tuple[TowerLayer, ...]
    post_norm: TowerNorm | None
    projector: Projector

    @property
    def family(self) -> VisionFamily:
        return VISION_FAMILIES[self.projector_type]

    @property
    def token_pixels(self) -> int:
        """The side of the square that one token stands for."""
        return self.patch_pixels * self.merge_size

    @property
    def residual(self) -> Buffer:
        return self.patch_embeddings[0].out

    @property
    def deepstack_count(self) -> int:
        """How many rows a token has beyond its embedding."""
        return sum(layer.deepstack is not None for layer in self.layers)

    @cached_property
    def declarations(self) -> tuple[Declaration[Any], ...]:
        parts = self.patch_embeddings, self.layers, self.post_norm, self.projector
        return tuple(dict.fromkeys(declarations_of(parts)))

    @property
    def weight_bytes(self) -> int:
        """The size of its matrices in the file."""
        return sum(declared.tensor.file_bytes for declared in self.declarations if isinstance(declared, Matrix))

    @property
    def embedding_cache_bytes(self) -> int:
        """The size of a worker's cache of embeddings. The largest span fits."""
        return max(MIN_EMBEDDING_CACHE_BYTES, self._span_embedding_bytes)

    @property
    def embedding_bytes(self) -> int:
        """The most RAM that embeddings take: those in the cache, those held, and the copy that ends an encoding."""
        return self.embedding_cache_bytes + (MAX_HELD_SPANS + 1) * self._span_embedding_bytes

    @property
    def _span_embedding_bytes(self) -> int:
        return (1 + self.deepstack_count) * self.max_span_tokens * self.projector.out.width * np.float32().itemsize

    @property
    def largest_piece_cost(self) -> int:
        """At least the multiply-adds of any one piece of an encoding."""
        patches = self.max_span_tokens * self.merge_size**2
        weights = max(declared.tensor.size for declared in self.declarations if isinstance(declared, Matrix))
        return patches * max(weights, 2 * patches * self.layers[0].attention.some_attended.width)

    def new_batch(self) -> ForwardBatch:
        """Allocate a batch for the largest span. Its rows are patches, and its outputs are tokens."""
        patches = self.max_span_tokens * self.merge_size**2
        return ForwardBatch(patches, 1, pages_for(patches), self.max_span_tokens)


def read_vision_spec(file: ModelFile, options: VisionOptions, hidden_size: int) -> VisionSpec:
    """Read a projector for a language model of this width. Raises ModelError."""
    projector_type = file.text("clip.vision.projector_type", "") or file.text("clip.projector_type", "")
    if projector_type not in VISION_FAMILIES:
        raise ModelError(
            f"{file.path}: the projector type {projector_type[:40]!r} is not supported "
            f"(only {', '.join(VISION_FAMILIES)})"
        )
    family = VISION_FAMILIES[projector_type]
    keys = ArchitectureKeys(file, "clip.vision")
    if (projected_size := keys.integer("projection_dim")) != hidden_size:
        raise ModelError(
            f"{file.path} is another model's projector: its rows have {projected_size} values, not {hidden_size}"
        )
    tensors = {
        name: ModelTensor(name, info.shape, info.type, (info,))
        for name, info in file.tensors.items()
        if not name.startswith(_AUDIO_PREFIXES)
    }
    reader = ModelReader(
        keys,
        Architecture(),
        tensors,
        num_layers=keys.integer("block_count", maximum=len(tensors)),
        hidden_size=keys.integer("embedding_length"),
        norm_epsilon=keys.positive("attention.layer_norm_epsilon"),
        rope_dims=0,
        rope=RopeSettings(),
    )
    spec = _TowerReader(reader, family, options, hidden_size).read(projector_type)
    reader.check_all_known()
    return spec


class _TowerReader:
    """The steps of one call of `read_vision_spec`."""

    def __init__(self, reader: ModelReader, family: VisionFamily, options: VisionOptions, projected_size: int) -> None:
        keys = reader.keys
        self._reader = reader
        self._family = family
        self._projected = Buffer("projected", projected_size, holds_outputs=True)
        self._width = reader.hidden_size
        self._patch_pixels = keys.integer("patch_size", maximum=64)
        self._square_pixels = keys.integer("image_size", maximum=4096)
        merge_key = "spatial_merge_size" if keys.has("spatial_merge_size") else "projector.scale_factor"
        self._merge_size = keys.integer(merge_key, default=family.merge_size, maximum=16)
        self._min_tokens, self._max_tokens = options.min_tokens, options.max_tokens
        if family.default_tokens:
            usual_min, usual_max = family.default_tokens
            self._max_span_tokens = self._max_tokens = options.max_tokens or max(usual_max, options.min_tokens)
            self._min_tokens = options.min_tokens or min(usual_min, self._max_tokens)
        else:
            side_tokens, spare_pixels = divmod(self._square_pixels, self._patch_pixels * self._merge_size)
            if spare_pixels:
                reader.refuse(f"an image of {self._square_pixels} pixels does not divide into whole tokens")
            self._max_span_tokens = side_tokens**2
        self._max_patches = self._max_span_tokens * self._merge_size**2
        if self._max_patches > MAX_PATCHES:
            reader.refuse(f"an image may have at most {MAX_PATCHES // self._merge_size**2} tokens")

    def read(self, projector_type: str) -> VisionSpec:
        reader, family = self._reader, self._family
        standardisation = []
        if reader.has("v.std_bias", ""):
            standardisation = [reader.floats(name, self._width) for name in ("v.std_bias", "v.std_scale")]
        return VisionSpec(
            file=reader.keys.file,
            projector_type=projector_type,
            patch_pixels=self._patch_pixels,
            merge_size=self._merge_size,
            square_pixels=self._square_pixels,
            longest_pixels=reader.keys.integer("preproc_image_size", default=self._square_pixels, maximum=8192),
            min_tokens=self._min_tokens,
            max_tokens=self._max_tokens,
            max_span_tokens=self._max_span_tokens,
            pixel_means=self._channel_values("image_mean"),
            pixel_deviations=self._channel_values("image_std"),
            patch_embeddings=self._patch_embeddings(),
            position_table=self._position_table(),
            standardisation=tuple(standardisation),
            layers=tuple(map(self._layer, range(reader.num_layers))),
            post_norm=None if family.has_gemma4_layout else self._norm(reader, "v.post_ln"),
            projector=self._projector(),
        )

    def _buffer(self, name: str) -> Buffer:
        return Buffer(name, self._width)

    def _channel_values(self, name: str) -> tuple[float, ...]:
        if self._family.has_gemma4_layout:  # Gemma 4's tower maps pixels to -1..1 itself, whatever its file says.
            return 0.5, 0.5, 0.5
        values = self._reader.keys.file.numbers(self._reader.keys.full_name(name))
        if values.shape != (3,) or not np.isfinite(values).all() or (name == "image_std" and not values.all()):
            self._reader.refuse(f"{self._reader.keys.full_name(name)} must have a number for each of three channels")
        return tuple(values.tolist())

    def _patch_embeddings(self) -> tuple[Linear, ...]:
        """Qwen takes a still image as two equal frames of a video, and so has a second matrix."""
        reader, side = self._reader, self._patch_pixels
        pixels = Buffer("pixels", 3 * side * side)
        names = ["v.patch_embd.weight", *(["v.patch_embd.weight.1"] if reader.has("v.patch_embd", ".weight.1") else [])]
        bias = reader.bias(**{"v.patch_embd": self._width})
        linears = []
        for name in names:
            kernel = replace(reader.floats(name, self._width, 3, side, side), shape=(self._width, pixels.width))
            own_bias = bias if name == names[0] else None
            linears.append(Linear(pixels, Matrix(kernel), own_bias, self._buffer("residual"), adds=True))
        return tuple(linears)

    def _position_table(self) -> ModelTensor:
        stated = self._reader.shape_of("v.position_embd") or (1,)
        shapes = {
            "fixed": (self._max_patches,),
            "resized": (isqrt(stated[0]) ** 2,),
            "by_axis": (2, *(stated[1:2] or (1,))),
        }
        return self._reader.floats("v.position_embd.weight", *shapes[self._family.positions], self._width)

    def _norm(self, reader: ModelReader, name: str, width: int = 0) -> TowerNorm:
        width = width or self._width
        if not reader.has(name, ".bias"):
            return TowerNorm(reader.norm(name, width), None, reader.norm_epsilon)
        weights, bias = (reader.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        return TowerNorm(weights, bias, reader.norm_epsilon)

    def _weightless_norm(self, width: int) -> TowerNorm:
        epsilon = self._reader.norm_epsilon
        return TowerNorm(Norm(None, width, epsilon), None, epsilon)

    def _linear(self, reader: ModelReader, name: str, x: Buffer, out: Buffer) -> Linear:
        clamps = None
        if reader.has(name, ".input_min"):
            low, high, out_low, out_high = (Scalar(reader.floats(f"{name}.{bound}", 1)) for bound in _CLAMP_NAMES)
            clamps = Clamps(low, high, out_low, out_high, replace(x, name="clamped"))
        return Linear(x, reader.matrix(name, out.width, x.width), reader.bias(**{name: out.width}), out, clamps=clamps)

    def _branch(self, layer: ModelReader, norm_name: str, output_name: str, x: Buffer, post_norm_name: str) -> Branch:
        residual = self._buffer("residual")
        post_norm = self._norm(layer, post_norm_name) if self._family.has_gemma4_layout else None
        output = self._linear(layer, output_name, x, self._buffer("q"))  # Q's buffer is free by then.
        if post_norm is None:
            if output.clamps:
                layer.refuse(f"{layer.prefix}{output_name} cannot have clamps")
            output = replace(output, out=residual, adds=True)
        return Branch(residual, self._norm(layer, norm_name), self._buffer("normed"), output, post_norm)

    def _layer(self, index: int) -> TowerLayer:
        layer = replace(self._reader, prefix=f"v.blk.{index}.")
        deepstack = None
        if self._reader.has(f"v.deepstack.{index}.fc1"):
            tap = replace(self._reader, prefix=f"v.deepstack.{index}.")
            deepstack = Projector(self._norm(tap, "norm", self._merged.width), self._two_linears(tap, "fc1", "fc2"))
        return TowerLayer(self._attention(layer), self._feed_forward(layer), deepstack)

    def _attention(self, layer: ModelReader) -> TowerAttention:
        width = self._width
        head_dim, spare = divmod(width, layer.keys.integer("attention.head_count", maximum=width))
        if spare or head_dim > MAX_HEAD_DIM or (self._family.rope != "none" and head_dim % 4):
            layer.refuse(f"its width of {width} does not divide into heads that are supported")
        normed = self._buffer("normed")
        if layer.has("attn_qkv"):
            matrices = layer.matrix("attn_qkv", 3 * width, width).split(width, width, width)
            biases = replace(layer.floats("attn_qkv.bias", 3 * width), shape=(3, width))
            qkv = [
                Linear(normed, matrix, Vector((biases.take_rows(index, 1, 3),)), self._buffer("qkv"[index]))
                for index, matrix in enumerate(matrices)
            ]
        else:
            qkv = [self._linear(layer, f"attn_{name}", normed, self._buffer(name)) for name in "qkv"]
        head_norms = []
        if self._family.has_gemma4_layout:
            head_norms = [self._norm(layer, f"attn_{name}_norm", head_dim) for name in "qk"]
            head_norms.append(self._weightless_norm(head_dim))
        piece_width = width if self._max_patches <= MAX_PATCHES_FOR_ALL_HEADS else head_dim
        return TowerAttention(
            self._branch(layer, "ln1", "attn_out", normed, "attn_post_norm"),
            tuple(qkv),
            tuple(head_norms),
            head_dim,
            scale=1.0 if head_norms else head_dim**-0.5,
            some_qkv=Buffer("some_qkv", 3 * piece_width),
            some_attended=Buffer("some_attended", piece_width),
        )

    def _feed_forward(self, layer: ModelReader) -> TowerFeedForward:
        up_name, down_name = "ffn_up", "ffn_down"
        if layer.shape_of(up_name)[-1:] != (self._width,):  # Older files have the two names the other way round.
            up_name, down_name = down_name, up_name
        inner = Buffer("inner", (layer.shape_of(up_name) or (1,))[0])
        normed = self._buffer("normed")
        gate = self._linear(layer, "ffn_gate", normed, replace(inner, name="gate")) if layer.has("ffn_gate") else None
        up = self._linear(layer, up_name, normed, inner)
        return TowerFeedForward(self._branch(layer, "ln2", down_name, inner, "ffn_post_norm"), up, gate)

    @property
    def _merged(self) -> Buffer:
        patches = self._merge_size**2 if self._family.merging == "join" else 1
        return Buffer("merged", patches * self._width, holds_outputs=True)

    def _two_linears(self, reader: ModelReader, first_name: str, second_name: str) -> tuple[Linear, Linear]:
        inner = replace(self._merged, name="merged_inner")
        first = self._linear(reader, first_name, self._merged, inner)
        return first, self._linear(reader, second_name, inner, self._projected)

    def _projector(self) -> Projector:
        reader, merged, projected = self._reader, self._merged, self._projected
        if reader.has("mm.model.fc"):  # Idefics3
            return Projector(None, (self._linear(reader, "mm.model.fc", merged, projected),))
        if reader.has("mm.0"):  # Qwen
            return Projector(None, self._two_linears(reader, "mm.0", "mm.2"))
        if reader.has("mm.soft_emb_norm"):  # Gemma 3, whose matrix is stored the other way round
            matrix = Matrix(reader.matrix("mm.input_projection", merged.width, projected.width).tensor.transposed())
            return Projector(self._norm(reader, "mm.soft_emb_norm"), (Linear(merged, matrix, None, projected),))
        linear = self._linear(reader, "mm.input_projection", merged, projected)
        return Projector(self._weightless_norm(self._width), (linear,))

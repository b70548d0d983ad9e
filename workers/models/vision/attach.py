"""Reads a model's projector, checks that the two go together, and adds to the model's layers what images need."""

from dataclasses import replace
from pathlib import Path

from treadle.workers.files.gguf import own_keys
from treadle.workers.files.gguf.model_file import ModelFile, open_projector
from treadle.workers.models.blocks.attention import Attention
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.blocks.ends import GatherOutputs
from treadle.workers.models.spec import LayerSpec, ModelSpec
from treadle.workers.models.vision.inputs import AddImageRows, ImageRules
from treadle.workers.models.vision.options import VisionOptions
from treadle.workers.models.vision.spec import VisionSpec, read_vision_spec
from treadle.workers.protocol.errors import ModelError


def with_vision(spec: ModelSpec, file: ModelFile, options: VisionOptions) -> ModelSpec:
    """Return the model in `file` with the projector that `options` name, if they name one. Raises ModelError."""
    if not options.path:
        return spec
    vision = read_vision_spec(open_projector(Path(options.path)), options, spec.hidden_size)
    family = vision.family
    if mismatch := _mismatch(spec, file, vision):
        raise ModelError(f"{options.path} is not a projector for {file.path.name}: {mismatch}")
    is_bidirectional = family.bidirectional_layers != "none" and vision.file.flag(
        own_keys.HAS_BIDIRECTIONAL_IMAGES, spec.hidden_size not in family.causal_hidden_sizes
    )
    padding_token = file.integer("tokenizer.ggml.padding_token_id", 0)
    padding_token = padding_token if 0 <= padding_token < spec.vocab_size else 0
    # llama.cpp's converter leaves Gemma 3's placeholder out of the vocabulary.
    tokens = file.texts("tokenizer.ggml.tokens")[: spec.vocab_size]
    has_placeholder = family.placeholder_token in tokens
    rules = ImageRules(
        is_bidirectional,
        _mrope_sections(file, spec) if family.uses_mrope else (),
        padding_token,
        tokens.index(family.placeholder_token) if has_placeholder else padding_token,
    )

    layers = [list(layer.blocks) for layer in spec.layers]
    if is_bidirectional:
        layers = [[_with_span_mask(block, vision) for block in blocks] for blocks in layers]
    residual = Buffer("residual", spec.hidden_size)
    # The first layer's first block looks up the tokens' embeddings, which the images' rows then replace.
    layers[0].insert(1, AddImageRows(residual, replace(residual, name="image_rows"), Buffer("kept_rows", 1)))
    for depth in range(vision.deepstack_count):
        rows = replace(residual, name=f"deepstack_rows_{depth}")
        layers[depth].append(AddImageRows(residual, rows, depth=1 + depth))
    return replace(spec, layers=tuple(LayerSpec(tuple(blocks)) for blocks in layers), vision=vision, image_rules=rules)


def _mismatch(spec: ModelSpec, file: ModelFile, vision: VisionSpec) -> str:
    family = vision.family
    if spec.architecture not in family.architectures:
        return f"the type {vision.projector_type} goes with {', '.join(family.architectures)}, not {spec.architecture}"
    if family.marker_token not in file.texts("tokenizer.ggml.tokens"):
        return f"that model has no token {family.marker_token}"
    tapped_layers = spec.layers[: vision.deepstack_count]
    if any(isinstance(block, GatherOutputs) for layer in tapped_layers for block in layer.blocks):
        return f"that model has too few layers for {vision.deepstack_count} deepstack outputs"
    return ""


def _mrope_sections(file: ModelFile, spec: ModelSpec) -> tuple[int, ...]:
    key = f"{spec.architecture}.rope.dimension_sections"
    sections = file.numbers(key)
    if sections.dtype.kind not in "iu" or len(sections) not in (3, 4) or sections.min() < 0 or not sections.any():
        raise ModelError(f"{file.path}: {key} must have three or four counts")
    return tuple(sections.tolist())


def _with_span_mask(block: Block, vision: VisionSpec) -> Block:
    if isinstance(block, Attention) and (block.cache.window_tokens or vision.family.bidirectional_layers == "all"):
        return replace(block, mask="spans")
    return block

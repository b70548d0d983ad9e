"""Reads an MTP head: one more layer, trained with its model to guess the token after the next.

A file counts its heads in `nextn_predict_layers`, and has them as its last blocks. Only the first is used.
"""

from dataclasses import replace
from typing import cast

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.blocks.block import Block
from treadle.workers.models.blocks.declarations import Buffer
from treadle.workers.models.blocks.ends import Embedding
from treadle.workers.models.blocks.mtp import MtpInput, store_hidden_states
from treadle.workers.models.families.reader import ModelReader
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.spec import ModelSpec, narrow_to_outputs, open_reader
from treadle.workers.models.tensors import arrange_tensors

_HIDDEN_SIZE_ALIGNMENT = 16  # Half of a hidden state is stored as heads of K.


def has_mtp_head(file: ModelFile) -> bool:
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def read_mtp_head(file: ModelFile, model: ModelSpec) -> ModelSpec:
    """Read the head in a model's own file, or in a file beside it. Raises ModelError.

    The embedding, the final norm and the output matrix are the model's, unless the head has its own.
    """
    layer = _open_head(file, model)
    read_layer = layer.family.read_mtp_layer
    if read_layer is None:
        layer.refuse(f"an MTP head is not supported in a {model.architecture} model")
    hidden_size = model.hidden_size
    embedding = cast(Embedding, model.layers[0].blocks[0])
    head = replace(model.head, residual=layer.residual, logits=Buffer("logits", model.vocab_size))
    if layer.has("nextn.embed_tokens"):
        table = layer.matrix("nextn.embed_tokens", model.vocab_size, hidden_size, use="lookup")
        embedding = replace(embedding, table=table)
    if layer.has("nextn.shared_head_norm"):
        head = replace(head, norm=layer.norm("nextn.shared_head_norm"))
    if layer.has("nextn.shared_head_head"):
        head = replace(head, output=layer.matrix("nextn.shared_head_head", model.vocab_size, hidden_size))

    store = store_hidden_states(layer.residual, head.norm)
    joining = MtpInput(
        residual=layer.residual,
        embedding_norm=layer.norm("nextn.enorm"),
        hidden_norm=layer.norm("nextn.hnorm"),
        matrix=layer.matrix("nextn.eh_proj", hidden_size, 2 * hidden_size),
        cache=store.cache,
        qkv=store.qkv,
        joined=Buffer("joined", 2 * hidden_size),
    )
    blocks: list[Block] = [embedding, joining, *read_layer(layer), store, head]
    layer.check_all_known()
    return replace(
        model,
        layers=narrow_to_outputs([blocks]),
        weight_bytes=sum(tensor.file_bytes for tensor in layer.tensors.values()),
        parameters=sum(tensor.size for tensor in layer.tensors.values()),
        conversion_notice="",
        yes_no_rows=(),
        is_mtp_head=True,
    )


def _open_head(file: ModelFile, model: ModelSpec) -> ModelReader:
    """Return a reader of the head's block alone, once it is seen to be for a model of this shape."""
    reader = open_reader(file, RopeOptions(), request_tokens=0)
    for name, own, models in (
        ("architecture", reader.keys.architecture, model.architecture),
        ("number of layers", reader.num_layers, model.num_layers),
        ("hidden size", reader.hidden_size, model.hidden_size),
    ):
        if own != models:
            reader.refuse(f"the MTP head is for another model: its {name} is {own}, and the model's is {models}")
    if reader.hidden_size % _HIDDEN_SIZE_ALIGNMENT:
        reader.refuse(f"an MTP head needs a hidden size that is a multiple of {_HIDDEN_SIZE_ALIGNMENT}")
    layer = reader.for_layer(reader.num_layers)
    tensors = {name: tensor for name, tensor in arrange_tensors(file.tensors).items() if name.startswith(layer.prefix)}
    return replace(layer, tensors=tensors, rope=model.rope)

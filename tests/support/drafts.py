"""Tiny models with MTP heads, and engines whose drafts do not depend on timings."""

import gguf
import numpy as np

from tests.support.architectures import CONFIGS, write_without_torch
from tests.support.checkpoints import write_safetensors
from tests.support.engines import start_engine
from treadle.workers.drafts.costs import PassCosts
from treadle.workers.models.drafts.options import DraftOptions


def write_with_mtp_head(folder, name, **settings):
    """Write a random checkpoint whose head has the published names, and a layer like the model's last. Return it."""
    config = CONFIGS[name] | settings
    weights = write_without_torch(folder, config)
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    if name.startswith("qwen"):
        layer = "mtp.layers.0."
        matrices = {"mtp.fc": (width, 2 * width)}
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    else:
        layer = f"model.layers.{layers}."
        matrices = {f"{layer}eh_proj": (width, 2 * width)}
        norms = f"{layer}enorm", f"{layer}hnorm", f"{layer}shared_head.norm"
        weights[f"{layer}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    shapes = {key.replace(last, layer): values.shape for key, values in weights.items() if key.startswith(last)}
    shapes |= {f"{key}.weight": shape for key, shape in (matrices | dict.fromkeys(norms, (width,))).items()}
    rng = np.random.default_rng(1)
    for key, shape in shapes.items():
        is_norm = len(shape) == 1 and key.endswith(".weight")
        weights[key] = (rng.uniform(0.5, 1.5, shape) if is_norm else rng.normal(0, 1 / 8, shape)).astype(np.float32)
    write_safetensors(folder / "model.safetensors", weights, "F32")
    return weights


def write_part(path, target, keeps):
    """Copy a GGUF file with only some of its tensors."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if keeps(tensor.name):
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def fix_costs(engine, free_rows=1000, pass_share=0.001):
    """Give an engine these costs for good. By default drafts cost next to nothing."""
    costs, drafter = engine.speculator.costs, engine.speculator.drafters[-1]
    costs.free_rows = free_rows
    costs.record = lambda *_: None
    drafter.passes = PassCosts(costs, pass_share, pass_share)
    return engine


def start_drafting(path, draft="", *, max_tokens=5, uses_ngrams=False, **settings):
    """Load an engine that drafts wherever it can, with the model in `draft` or with its own MTP head."""
    drafts = DraftOptions(str(draft), uses_ngrams=uses_ngrams, max_tokens=max_tokens)
    return fix_costs(start_engine(path, drafts=drafts, **{"threads": 1} | settings))


def record_drafts(engine):
    """Return a list that will get each draft as the tokens before it, and its own."""
    recorded, draft = [], engine.speculator.draft

    def recording(*arguments):
        drafts = draft(*arguments)
        recorded.extend((tuple(slot.sequences[0].tokens), tuple(tokens)) for slot, tokens in drafts.items())
        return drafts

    engine.speculator.draft = recording
    return recorded

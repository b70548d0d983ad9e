"""A deployment's fingerprint: one digest of the model and of the settings that change its logits.

The daemon computes it once, at its start. Every worker computes it again from the file it opened, and does not serve
unless the two agree. No path, file name or time goes into it.
"""

import hashlib
from dataclasses import astuple, replace

import msgpack
import numpy as np

from treadle.workers.config.worker_config import Fingerprint, WorkerConfig
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.files.gguf.overrides import effective_metadata
from treadle.workers.files.sources.weights_digest import weights_digest
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.vocabulary import looks_like_phi3

# Keys that describe the files and not the model. A converted checkpoint is named after its folder.
_STORAGE_KEYS = ("general.name", "split.no", "split.count", "split.tensors.count")


def take_fingerprint(file: ModelFile, spec: ModelSpec, config: WorkerConfig) -> Fingerprint:
    """Compute a model's fingerprint. It reads all the weights, unless these very files have been hashed before."""
    stamps = tuple(file.stamps.values())
    known = config.fingerprint
    weights_hash = known.weights_digest if known and known.stamps == stamps else weights_digest(file)
    metadata = effective_metadata(file)
    rope_numbers = replace(spec.rope, sources={}, context_tokens=0, note="")
    contents = {
        "weights": weights_hash,
        "metadata": {key: metadata[key] for key in sorted(metadata) if key not in _STORAGE_KEYS},
        "looks_like_phi3": looks_like_phi3(file),  # the one effect that a model's name has
        "rope": astuple(rope_numbers),
        "long_rope": "rope_factors_long.weight" in file.tensors and config.uses_long_rope(spec),
        "kv_types": (config.key_type, config.value_type),
    }
    if vision := spec.vision:
        projector_keys = {key: value for key, value in sorted(vision.file.metadata.items()) if key not in _STORAGE_KEYS}
        contents["projector"] = weights_digest(vision.file), projector_keys, vision.min_tokens, vision.max_tokens
    packed = msgpack.packb(contents, default=_packable, unicode_errors="surrogatepass")
    return Fingerprint(hashlib.sha256(packed).hexdigest(), weights_hash, stamps)


def check_fingerprint(file: ModelFile, spec: ModelSpec, config: WorkerConfig) -> None:
    """Raise ModelError unless the file is the deployment's model. A config with no fingerprint is not checked."""
    if config.fingerprint and take_fingerprint(file, spec, config).digest != config.fingerprint.digest:
        raise ModelError(
            f"{file.path} is no longer the model that the daemon started with: "
            "put the original back, or restart the daemon to serve the new one"
        )


def _packable(value: object) -> object:
    """Convert what msgpack cannot pack: arrays, and integers of more than 64 bits, which an override may give."""
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)

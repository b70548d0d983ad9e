"""Which of a repository's GGUF files to fetch, judged by their names."""

import re
from collections.abc import Collection
from math import inf, log

from treadle.workers.files.gguf.model_file import part_names
from treadle.workers.protocol.errors import ModelError

_USUAL_BITS = 4.85  # for each weight in Q4_K_M, the usual balance of size and quality
# Roughly the bits that a quantisation's last suffix adds to the digit in its name.
_SUFFIX_BITS = {"XXS": 0.1, "XS": 0.3, "K": 0.6, "M": 0.85, "L": 0.95, "XL": 1.0}
# Files that go with a model: importance matrices, and the heads and draft models for speculation.
_SIDE_FILE = r"(?<![A-Z0-9])(IMATRIX|MTP|EAGLE3|DFLASH|DSPARK)(?![A-Z0-9])"
_QUANT = r"(?<![A-Z0-9])((?:UD-)?[IT]?Q\d(?:_(?:\d|K|XXS|XS|XL|NL|S|M|L))*|B?FP?(?:16|32)|MXFP4)(?![A-Z0-9])"


def models_by_quant(names: Collection[str]) -> dict[str, list[str]]:
    """Each quantisation's parts, in order. A file whose name shows no quantisation goes by its stem."""
    models: dict[str, list[str]] = {}
    # Of two files with one quantisation, the shorter name is the plain model, and the longer a variant.
    for name in sorted(_model_files(names), key=lambda each: (len(each), each)):
        upper = name.upper()
        if found := re.findall(_QUANT, upper):
            models.setdefault(found[-1].replace("FP16", "F16").replace("FP32", "F32"), part_names(name))
        else:
            models.setdefault(re.sub(r"(-\d{5}-OF-\d{5})?\.GGUF$", "", upper), part_names(name))
    return models


def _model_files(names: Collection[str]) -> list[str]:
    """The GGUF files that hold the model itself."""
    plain, marked = [], []
    for name in names:
        upper = name.upper()
        if not upper.endswith(".GGUF") or "MMPROJ" in upper:
            continue
        if not re.search(_SIDE_FILE, upper):
            plain.append(name)
        elif re.search(_QUANT, upper) and not re.match(_SIDE_FILE, upper.rpartition("/")[2]):
            marked.append(name)
    # A repository has one importance matrix. Where several quantisations bear that word, they were made with it.
    calibrated = [name for name in marked if re.findall(_SIDE_FILE, name.upper()) == ["IMATRIX"]]
    if len({re.findall(_QUANT, name.upper())[-1] for name in calibrated}) > 1:
        plain += calibrated
    # Where every file has such a word within its name, the word is part of the model's name.
    return plain or marked


def _distance_from_usual(label: str) -> tuple[float, bool]:
    """How far a quantisation's size is from Q4_K_M's, as a ratio. Of two that are as far, a K-quant comes first."""
    digits = re.search(r"\d+", label)
    # Q4_0_4_4 and its like are laid out for one kind of CPU, and cannot be read.
    if not digits or not re.fullmatch(_QUANT, label) or re.search(r"_\d_\d_\d$", label):
        return inf, True
    bits = int(digits[0]) + _SUFFIX_BITS.get(label.rpartition("_")[2], 0.5)
    return abs(log(bits / _USUAL_BITS)), "_K" not in label


def choose_parts(repo: str, names: Collection[str], quant: str | None) -> list[str]:
    """The files to fetch, for a quantisation or a file's name. `names` holds at least one model."""
    models = models_by_quant(names)
    if quant is None:
        whole = [label for label, parts in models.items() if all(part in names for part in parts)] or list(models)
        parts = models[min(whole, key=_distance_from_usual)]
    elif quant in names and quant.lower().endswith(".gguf"):
        parts = part_names(quant)
    else:
        parts = models.get(quant.upper()) or models.get(f"UD-{quant.upper()}") or []
    if not parts:
        raise ModelError(f"{repo} has no quantisation {quant!r}; it has {', '.join(sorted(models))}")
    for part in parts:
        if part not in names:
            raise ModelError(f"{repo} lacks {part}, which is one of the model's {len(parts)} parts")
    return parts

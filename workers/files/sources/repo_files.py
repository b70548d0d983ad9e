"""Chooses which of a repository's GGUF files to download, by their names."""

import re
from collections.abc import Collection
from math import inf, log

from treadle.workers.files.gguf.model_file import part_names
from treadle.workers.protocol.errors import ModelError

_DEFAULT_BITS_PER_WEIGHT = 4.85  # Q4_K_M's, which is the usual balance of size and quality
# Roughly the bits that a quantisation's last suffix adds to the digit in its name.
_SUFFIX_BITS = {"XXS": 0.1, "XS": 0.3, "K": 0.6, "M": 0.85, "L": 0.95, "XL": 1.0}
# A word that marks a side file, which is not the model itself: an importance matrix, or a speculation head or draft.
_SIDE_FILE_WORD = r"(?<![A-Z0-9])(IMATRIX|MTP|EAGLE3|DFLASH|DSPARK)(?![A-Z0-9])"
_QUANT_LABEL = r"(?<![A-Z0-9])((?:UD-)?[IT]?Q\d(?:_(?:\d|K|XXS|XS|XL|NL|S|M|L))*|B?FP?(?:16|32)|MXFP4)(?![A-Z0-9])"


def models_by_quant(names: Collection[str]) -> dict[str, list[str]]:
    """For each quantisation, the names of its parts in order. A name with no quantisation goes by its stem."""
    models: dict[str, list[str]] = {}
    # Of two files with one quantisation, the shorter name is the plain model, and the longer a variant.
    for name in sorted(_model_files(names), key=lambda name: (len(name), name)):
        models.setdefault(_quant_label(name), part_names(name))
    return models


def choose_mtp_head(model_name: str, names: Collection[str]) -> str | None:
    """The file among `names` that is the model's with `mtp-` before it, in the same quantisation or else in any."""

    def without_quant(name: str) -> str:
        return re.sub(rf"{_QUANT_LABEL}|-\d{{5}}-OF-\d{{5}}", "", name.rpartition("/")[2].upper())

    heads = [name for name in names if without_quant(name) == f"MTP-{without_quant(model_name)}"]
    return min(heads, key=lambda name: (_quant_label(name) != _quant_label(model_name), name), default=None)


def choose_projector(names: Collection[str]) -> str | None:
    """The `mmproj` file among `names`, if there is one. A tower is small and suffers from rounding, so F16 is best."""
    ranks = {"F16": 0, "BF16": 1, "Q8_0": 2, "F32": 3}
    projectors = [name for name in names if "MMPROJ" in name.upper() and name.upper().endswith(".GGUF")]
    return min(projectors, key=lambda name: (ranks.get(_quant_label(name), len(ranks)), name), default=None)


def _quant_label(name: str) -> str:
    """The last quantisation that a file's name mentions, or else its stem, in capitals."""
    if labels := re.findall(_QUANT_LABEL, name.upper()):
        return str(labels[-1]).replace("FP16", "F16").replace("FP32", "F32")
    return re.sub(r"(-\d{5}-OF-\d{5})?\.GGUF$", "", name.upper())


def _model_files(names: Collection[str]) -> list[str]:
    """The GGUF files that hold the model itself."""
    plain = []
    with_side_word = []  # quantised, with `_SIDE_FILE_WORD` inside the name: a model or a side file
    for name in names:
        upper_name = name.upper()
        if not upper_name.endswith(".GGUF") or "MMPROJ" in upper_name:
            continue
        if not re.search(_SIDE_FILE_WORD, upper_name):
            plain.append(name)
        elif re.search(_QUANT_LABEL, upper_name) and not re.match(_SIDE_FILE_WORD, upper_name.rpartition("/")[2]):
            with_side_word.append(name)
    # A repository has one importance matrix. So if several quantisations say IMATRIX, they are models made with it.
    calibrated = [name for name in with_side_word if re.findall(_SIDE_FILE_WORD, name.upper()) == ["IMATRIX"]]
    if len({re.findall(_QUANT_LABEL, name.upper())[-1] for name in calibrated}) > 1:
        plain += calibrated
    # Where every file has such a word within its name, the word is part of the model's name.
    return plain or with_side_word


def _distance_from_default(label: str) -> tuple[float, bool]:
    """How far a quantisation's size is from Q4_K_M's, as a ratio. In a tie, a K-quant comes first."""
    digits = re.search(r"\d+", label)
    # Q4_0_4_4 and its like are laid out for one kind of CPU, and cannot be read.
    if not digits or not re.fullmatch(_QUANT_LABEL, label) or re.search(r"_\d_\d_\d$", label):
        return inf, True
    bits = int(digits[0]) + _SUFFIX_BITS.get(label.rpartition("_")[2], 0.5)
    return abs(log(bits / _DEFAULT_BITS_PER_WEIGHT)), "_K" not in label


def choose_parts(repo: str, names: Collection[str], quant: str | None) -> list[str]:
    """The files to download. `quant` is a quantisation, a file's name, or None for the one nearest to Q4_K_M.

    `names` are the repository's files, among which is at least one model.
    """
    models = models_by_quant(names)
    if quant is None:
        complete = [label for label, parts in models.items() if all(part in names for part in parts)]
        parts = models[min(complete or models, key=_distance_from_default)]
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

"""Which of a repository's GGUF files to fetch, judged by their names."""

import re
from collections.abc import Collection

from treadle.workers.errors import ModelError
from treadle.workers.model.gguf_file import part_names

# The usual balance of size and quality, then its neighbours, among the types that have tuned kernels.
_PREFERRED = ("Q4_K_M", "Q4_K", "Q4_K_S", "Q5_K_M", "Q5_K_S", "Q4_0", "Q5_0", "Q6_K", "Q8_0", "F16", "BF16", "F32")
_QUANT = r"(?<![A-Z0-9])((?:UD-)?[IT]?Q\d(?:_(?:\d|K|XXS|XS|XL|NL|S|M|L))*|B?FP?(?:16|32)|MXFP4)(?![A-Z0-9])"


def models_by_quant(names: Collection[str]) -> dict[str, list[str]]:
    """Each quantisation's parts, in order. A file whose name shows no quantisation goes by its stem."""
    models: dict[str, list[str]] = {}
    # Of two files with one quantisation, the shorter name is the plain model, and the longer a variant.
    for name in sorted(names, key=lambda each: (len(each), each)):
        upper = name.upper()
        if not upper.endswith(".GGUF") or "MMPROJ" in upper:
            continue
        if found := re.findall(_QUANT, upper):
            models.setdefault(found[-1].replace("FP16", "F16").replace("FP32", "F32"), part_names(name))
        elif "IMATRIX" not in upper:
            models.setdefault(re.sub(r"(-\d{5}-OF-\d{5})?\.GGUF$", "", upper), part_names(name))
    return models


def choose_parts(repo: str, names: Collection[str], quant: str | None) -> list[str]:
    """The files to fetch, for a quantisation or a file's name. `names` holds at least one model."""
    models = models_by_quant(names)
    if quant is None:
        whole = [label for label, parts in models.items() if all(part in names for part in parts)] or list(models)
        parts = models[next((label for label in _PREFERRED if label in whole), whole[0])]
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

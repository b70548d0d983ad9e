"""Finds the model that a request names. A name is only ever looked up, and never taken for a path or a repository."""

from collections.abc import Sequence

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.tenants.key_file import KeyPolicy

MAX_LISTED_NAMES = 100
_OLLAMA_TAG = ":latest"  # which its clients add to a name that has none


class UnknownModelError(FieldError):
    """The request names no model that its key may use. Whether another key could is not told."""

    def __init__(self, usable: Sequence[RegisteredModel]) -> None:
        super().__init__("model", f"names no model that is served here. {_listing(usable)}")


def usable_by(policy: KeyPolicy, models: Sequence[RegisteredModel]) -> list[RegisteredModel]:
    return [model for model in models if policy.allows_model(model.version.names)]


def find_by_name(name: str, usable: Sequence[RegisteredModel]) -> RegisteredModel:
    for spelling in (name, name.removesuffix(_OLLAMA_TAG)):
        for model in usable:
            if spelling in model.version.names:
                return model
    raise UnknownModelError(usable)


def find_default(default_name: str | None, usable: Sequence[RegisteredModel]) -> RegisteredModel:
    """The model for a request that names none: the operator's default, or else the only one that the key may use."""
    for model in usable:
        if len(usable) == 1 or default_name in (*model.version.names, model.version.definition.name):
            return model
    raise FieldError("model", f"must be given, since the server has no --default-model. {_listing(usable)}")


def _listing(usable: Sequence[RegisteredModel]) -> str:
    if not usable:
        return "There is none for this key"
    names = [model.name for model in usable[:MAX_LISTED_NAMES]]
    more = " and more: see /v1/models" if len(usable) > len(names) else ""
    return f"The models are: {', '.join(names)}{more}"

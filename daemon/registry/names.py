"""Finds the model that a request names. A name is only ever looked up, and never taken for a path or a repository."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.daemon.adapters.library import RegisteredAdapter
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.tenants.key_file import KeyPolicy

MAX_LISTED_NAMES = 100
_OLLAMA_TAG = ":latest"  # which its clients add to a name that has none


class UnknownModelError(FieldError):
    """The request names no model that its key may use. Whether another key could is not told."""

    def __init__(self, usable: Sequence[RegisteredModel]) -> None:
        super().__init__("model", f"names no model that is served here. {_listing(usable)}")


class NamedAdapter(NamedTuple):
    """An adapter that a request may give as its `model`, with its base model."""

    model: RegisteredModel
    name: str


def usable_by(policy: KeyPolicy, models: Sequence[RegisteredModel]) -> list[RegisteredModel]:
    return [model for model in models if policy.allows_model(model.version.names)]


def find_by_name(name: str, usable: Sequence[RegisteredModel]) -> RegisteredModel:
    for spelling in _spellings(name):
        for model in usable:
            if spelling in model.version.names:
                return model
    raise UnknownModelError(usable)


def may_use_adapter(policy: KeyPolicy, model_names: Sequence[str], adapter: RegisteredAdapter) -> bool:
    """An adapter with no name counts as a part of its model."""
    return policy.allows_model([adapter.name] if adapter.name else model_names)


def usable_adapters(policy: KeyPolicy, models: Sequence[RegisteredModel]) -> list[NamedAdapter]:
    """The named adapters that a key may use, whether or not it may use their models alone."""
    return [
        NamedAdapter(model, name)
        for model in models
        for name in model.version.adapter_names
        if policy.allows_model([name])
    ]


def find_adapter(name: str, policy: KeyPolicy, models: Sequence[RegisteredModel]) -> NamedAdapter | None:
    for spelling in _spellings(name):
        for model in models:
            if spelling in model.version.adapter_names and policy.allows_model([spelling]):
                return NamedAdapter(model, spelling)
    return None


def find_only_adapter(policy: KeyPolicy, models: Sequence[RegisteredModel]) -> NamedAdapter | None:
    """The default of a key that may use one adapter and nothing else."""
    if policy.models is None or usable_by(policy, models):
        return None
    adapters = usable_adapters(policy, models)
    return adapters[0] if len(adapters) == 1 else None


def find_default(default_name: str | None, usable: Sequence[RegisteredModel]) -> RegisteredModel:
    """The model for a request that names none: the operator's default, or else the only one that the key may use."""
    for model in usable:
        if len(usable) == 1 or default_name in (*model.version.names, model.version.definition.name):
            return model
    raise FieldError("model", f"must be given, since the server has no --default-model. {_listing(usable)}")


def _spellings(name: str) -> tuple[str, str]:
    return name, name.removesuffix(_OLLAMA_TAG)


def _listing(usable: Sequence[RegisteredModel]) -> str:
    if not usable:
        return "There is none for this key, except for any adapters in /v1/models"
    names = [model.name for model in usable[:MAX_LISTED_NAMES]]
    has_more = len(usable) > len(names) or any(model.version.settings.adapters.has_names for model in usable)
    more = ". /v1/models may have more" if has_more else ""
    return f"The models are: {', '.join(names)}{more}"

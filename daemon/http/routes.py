"""The description of a route: its path and handler, and who may call it when."""

from dataclasses import dataclass
from typing import Literal

from aiohttp.typedefs import Handler

RouteAccess = Literal[
    "open",  # needs no key
    "key",  # needs a key, if the server has any
    "admin",  # needs an admin key, since it shows every tenant's activity
    "control",  # likewise, and it changes the server
]
# What a route needs of the models. Each but the first answers 503 while a daemon's only model first loads.
ModelUse = Literal[
    "none",
    "registry",  # it tells of all models, or finds its model for itself
    "description",  # the vocabulary and settings of the model that the request names, which is not loaded for it
    "workers",  # that model, loaded, and kept loaded until the call ends
]
# "polled" routes are logged at the debug level unless they fail. "probe" routes are always logged at the debug level.
RouteLogging = Literal["always", "polled", "probe"]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    field_names: frozenset[str] = frozenset()  # of its JSON body. Any other name is ignored, and logged once
    access: RouteAccess = "key"
    logging: RouteLogging = "always"
    model_use: ModelUse = "workers"
    follows_generation: bool = False  # it reads or aborts another call's generation, so it works during a drain

    @property
    def paths(self) -> tuple[str, ...]:
        """Its path, and the same with a trailing slash, as clients often write it.

        An operator's route has one spelling only, so that a proxy's rule for that path covers it.
        """
        takes_slash = self.access in ("open", "key") and not self.path.endswith(("/", "}"))
        return (self.path, f"{self.path}/") if takes_slash else (self.path,)

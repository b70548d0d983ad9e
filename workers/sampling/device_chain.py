"""Decides whether a device can sample a request by itself. That depends on the request alone, never on the batch."""

from treadle.kernels.device_sampling import (
    MAX_DEVICE_BIASES,
    MAX_DEVICE_STAGES,
    MAX_PENALTY_TOKENS,
    DeviceChain,
    DeviceSampler,
)
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.chain import SamplerChain
from treadle.workers.sampling.history import older_repeat_penalty
from treadle.workers.sampling.stages import STAGES

_FORCING_BIAS = 1e30  # No logit of a model comes near it.


class PreparedChains:
    """A request's chain in the form that the device reads. `chain` has the biases for before `min_tokens`."""

    def __init__(self, device: DeviceSampler, chain: DeviceChain, later_biases: dict[int, float]) -> None:
        self.early = device.prepare(chain)
        self.usual = device.prepare(chain._replace(biases=later_biases))
        self._device = device
        self._chain = chain

    def forcing(self, token: int) -> bytes:
        """A chain that can draw only this token."""
        greedy = self._chain._replace(biases={token: _FORCING_BIAS}, penalises_first=False, top_k=1, stages=())
        return self._device.prepare(greedy)


def plan_device_chain(params: SamplingParams, chain: SamplerChain, biases: dict[int, float]) -> DeviceChain | None:
    """Return the chain in a device's terms, or None if any part of it needs the host."""
    before_top_k = chain.stages[: chain.candidates_from]
    after_top_k = [STAGES[name].on_device for name in chain.stages[chain.candidates_from + 1 :]]
    stages = tuple(stage for stage in after_top_k if stage)
    if not chain.num_candidates or before_top_k not in ((), ("penalties",)):
        return None
    if len(stages) < len(after_top_k) or len(stages) > MAX_DEVICE_STAGES or len(biases) > MAX_DEVICE_BIASES:
        return None
    if "penalties" in chain.stages and not 0 < params.repeat_last_n <= MAX_PENALTY_TOKENS:
        return None
    return DeviceChain(
        biases=biases,
        penalises_first=bool(before_top_k),
        top_k=chain.num_candidates,
        stages=stages,
        top_p=params.top_p,
        min_p=params.min_p,
        min_keep=params.min_keep,
        temperature=params.temperature,
        repeat_penalty=params.repeat_penalty,
        older_repeat_penalty=older_repeat_penalty(params),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
    )

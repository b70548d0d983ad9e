"""Takes each of a step's rows to where it is sampled: the device, behind the forward pass, or else the host.

A row that the device samples runs ahead: its sequence gets a reference to the token at once, and is in the next step.
A row that needs the host has its logits kept, and sits the next step out. The host samples it beside that step, so the
other rows do not wait. With no `DeviceSampler`, as on the CPU, the host samples every row from the model's own logits.
"""

from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

from treadle.kernels.backend import Backend
from treadle.kernels.device_sampling import DeviceDraw, DeviceSampler, DeviceSamples
from treadle.kernels.tensors import DeviceBuffer
from treadle.workers.engine.late_masks import LateMasks
from treadle.workers.engine.request_state import RequestsByRow
from treadle.workers.engine.steps import Choices, Drafts, Step
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import SampledToken


class StepSampler:
    """Samples the steps of one model, whose logits are `logits`."""

    def __init__(self, backend: Backend, logits: DeviceBuffer, device: DeviceSampler | None) -> None:
        self.device = device
        self.late_masks = LateMasks(backend)
        self.seconds = 0.0  # that the host has spent sampling
        self._logits = logits
        self._host = Sampler(backend, logits)

    def launch(self, ready: RequestsByRow, drafts: Drafts) -> DeviceSamples | None:
        """Queue the device's share of the sampling behind the forward pass that was just launched."""
        if self.device is None:
            return None
        start = perf_counter()
        draws: list[DeviceDraw] = []
        kept_rows: list[int] = []
        running_ahead = []
        for row, state in ready.items():
            if not state.tokens_left:
                continue
            sampling = state.sampling_state
            sequence = state.slot.sequences[0]
            draft = drafts.get(state.slot, ())
            if sampling.is_on_device:
                ahead = sequence.tokens[len(sequence.tokens) - sequence.unseen_tokens :]
                draws.append(sampling.device_draw(row, ahead))
                if draft:
                    draws += (sampling.device_draw(row + n, [*ahead, *draft[:n]]) for n in range(1, len(draft) + 1))
                elif state.count_tokens_ahead() > sequence.unseen_tokens + 1:
                    running_ahead.append((row, sequence))
            if sampling.wants_raw_logprobs or not sampling.is_on_device:
                kept_rows += range(row, row + len(state.slot.sequences) + len(draft))
        samples = self.device.launch(draws, kept_rows)
        for row, sequence in running_ahead:
            sequence.append_unseen(samples.first_reference - row)
        self.seconds += perf_counter() - start
        return samples

    def choose(self, step: Step, ready: RequestsByRow, may_wait: bool) -> Choices:
        """Wait for a step, and return the tokens of some of its rows. With `may_wait`, quick masks are waited for."""
        samples = step.device_samples
        if samples is None:
            return self._sample_on_host(self._logits, self.late_masks.set_aside(self._logits, ready, may_wait))
        tokens = samples.wait()
        choices: Choices = {}
        on_host = {}
        reporting = {}
        for row, state in ready.items():
            sampling = state.sampling_state
            if not sampling.is_on_device:
                on_host[row] = state
            elif state.tokens_left and tokens[row] >= 0:
                choices[row] = SampledToken(tokens[row])
                if sampling.wants_raw_logprobs:
                    reporting[row] = sampling
            else:
                choices[row] = None
        if on_host or reporting:
            with self._beside_steps():
                drawn = {row: SampledToken(tokens[row]) for row in reporting}
                choices |= self._host.add_logprobs(samples.logits, reporting, drawn)
                on_time = self.late_masks.set_aside(samples.logits, on_host, may_wait)
                choices |= self._sample_on_host(samples.logits, on_time)
        return choices

    def choose_late(self) -> tuple[RequestsByRow, Choices]:
        """Sample the rows whose late masks have come, and return their requests and tokens."""
        logits = self.device.spare_logits if self.device else self._logits
        with self._beside_steps():
            ready = self.late_masks.restore(logits)
            return ready, self._sample_on_host(logits, ready)

    def _beside_steps(self) -> AbstractContextManager[None]:
        return self.device.beside_steps() if self.device else nullcontext()

    def _sample_on_host(self, logits: DeviceBuffer, ready: RequestsByRow) -> Choices:
        start = perf_counter()
        states = {row: state.sampling_state for row, state in ready.items() if state.tokens_left}
        sampled = self._host.sample(logits, states) if states else {}
        self.seconds += perf_counter() - start
        return {row: sampled.get(row) for row in ready}

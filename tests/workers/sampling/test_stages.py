"""The table of stages agrees with the two lists that a new sampler must also join."""

from treadle.kernels.cpu.library import load_library
from treadle.workers.protocol.sampling_params import DEFAULT_ORDER
from treadle.workers.sampling.stages import SAMPLERS, STAGES


def test_the_default_order_names_every_sampler_that_has_a_setting_in_the_tables_order():
    assert tuple(SAMPLERS) == (*DEFAULT_ORDER, "infill")


def test_no_two_samplers_share_a_letter():
    assert len({sampler.letter for sampler in SAMPLERS.values()}) == len(SAMPLERS)


def test_the_forms_on_candidates_are_exactly_the_stages_of_the_c_library():
    ffi, _ = load_library()
    forms = {stage.on_candidates for stage in STAGES.values() if stage.on_candidates}
    assert forms == set(ffi.typeof("enum stage").relements) - {"STAGE_END"}

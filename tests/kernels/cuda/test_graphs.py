"""A whole forward pass, replayed as graphs and launched one kernel at a time."""

from unittest.mock import Mock, patch

import numpy as np
import pytest

from benchmarks.gpu_model import GeneratedWeights, q4_k_m_header
from tests.support.cuda import WithoutGraphs, open_cuda_backend
from tests.support.models import write_tiny_model
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer
from treadle.workers.models.weights import WeightLoader

SEQUENCES, PAGES = 20, 10
# The tokens of each sequence in each step. Buckets come back with other counts, and contexts that cross a split.
STEPS = [[126, 120, 11], [1], [1, 1, 1], [1] * 9, [1] * 16, [1] * 17, [1] * 20, [2, 9], [3, 13], [0, 1], [1] * 8]


def load(path, backend):
    file = open_gguf(path)
    spec, sizes = (
        ModelSpec.from_file(file),
        WorkerSizes(SEQUENCES, SEQUENCES * PAGES * 16, PAGES * 16, 256, 64, "f16", "f16"),
    )
    return Transformer(spec, WeightLoader(spec.weight_bytes, lambda _: None), [backend] * spec.num_layers, sizes)


def logits_of(model, steps):
    rng, done, logits = np.random.default_rng(0), [0] * SEQUENCES, []
    for step, counts in enumerate(steps):
        model.batch.clear()
        for index, count in enumerate(counts):
            if count:
                pages = range(index * PAGES, (index + 1) * PAGES)
                model.batch.add(rng.integers(0, 384, count), done[index], pages, outputs=int(step != 7))
                done[index] += count
        model.forward()
        logits.append(model.backend.read(model.logits))
    return np.concatenate(logits)


def test_graphs_give_the_bits_of_single_launches_and_no_step_allocates(gpu, tmp_path):
    path, watched = (
        write_tiny_model(tmp_path / "m.gguf", quant="Q8_0"),
        Mock(wraps=gpu, multiprocessors=gpu.multiprocessors),
    )
    eager = logits_of(load(path, open_cuda_backend(WithoutGraphs(gpu))), STEPS)
    model = load(path, open_cuda_backend(watched))
    model.forward()  # The first run allocates the scratch space, even with no rows. A worker's is its warm-up.
    watched.reset_mock()
    np.testing.assert_array_equal(logits_of(model, STEPS), eager)
    assert {name for name, _, _ in watched.method_calls} == {"mark", "upload", "launch", "capture", "download"}
    assert watched.capture.call_count == 5  # 8, 16 and 32 rows with as many outputs, and 16 with none and with few


@pytest.mark.parametrize(("quant", "tolerance"), [("F16", 0.03), ("Q4_0", 0.5)])
def test_a_whole_model_agrees_with_the_reference(gpu, reference, tmp_path, quant, tolerance):
    """Logits spread over ±2.5. The tolerance is float16's, or int8's, error through two layers."""
    path = write_tiny_model(tmp_path / "m.gguf", quant=quant, tied=False)
    got, expected = (
        logits_of(load(path, backend), [[130, 7], [1, 1, 1]]) for backend in (open_cuda_backend(gpu), reference)
    )
    assert expected.std() > 1
    np.testing.assert_allclose(got, expected, atol=tolerance)


def test_a_layer_of_q4_k_m_takes_nine_launches_or_fewer(gpu):
    def launches_with(layers):
        spec, sizes = (
            ModelSpec.from_file(q4_k_m_header(layers, 256, 256, 8, 2, 16)),
            WorkerSizes(1, 16, 16, 16, 16, "f16", "f16"),
        )
        model = Transformer(spec, GeneratedWeights(), [open_cuda_backend(gpu)] * layers, sizes)
        model.batch.add([0], 0, [0], outputs=1)
        with patch.object(gpu, "launch", wraps=gpu.launch) as launch:
            model.forward()
        return launch.call_count

    # Every other layer has V in a format of its own, which takes one more launch.
    assert [launches_with(layers + 1) - launches_with(layers) for layers in (1, 2)] == [8, 9]

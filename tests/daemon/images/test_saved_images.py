"""Saved KV pages of prompts that have images."""

from tests.support.engines import start_engine
from tests.support.page_store import tiered
from tests.support.vision import SeeingModel, noise


def test_a_restored_image_is_not_encoded_again_and_another_of_its_size_is_not_taken_for_it(
    checkpoint, own_cache, tmp_path
):
    model = SeeingModel(f"-m {checkpoint}")

    def after_restart(seed):
        engine = start_engine(model.path, threads=1, vision=model.settings.vision)
        with tiered(engine, tmp_path) as worker:
            [event] = worker.run(model.request(noise(32, 32, seed), "What is in the picture? " * 4))
        return event.logprobs, engine.image_encoder.encoded_tokens

    first, encoded_tokens = after_restart(0)
    assert after_restart(0) == (first, 0)
    other, other_encoded_tokens = after_restart(1)
    assert other != first
    assert other_encoded_tokens == encoded_tokens > 0

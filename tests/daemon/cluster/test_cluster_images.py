"""A node that shares no file with the daemon is sent the projector, on a real cluster in network namespaces."""

import sys
from pathlib import Path

import pytest

from tests.daemon.cluster.test_cluster import Story
from tests.support.machines import run_sealed
from tests.support.vision import file_of, image_part, noise, write_idefics3


@pytest.mark.tier2
@pytest.mark.timeout(200)
def test_a_node_fetches_the_projector_with_the_model(tmp_path):
    print(run_sealed("tests.daemon.cluster.test_cluster_images", tmp_path))


def tell(story: Story) -> None:
    far = story.far
    checkpoint = write_idefics3(story.folder / "seer")
    daemons_cache = story.head.variables["TREADLE_CACHE"]
    daemons_cache.mkdir()
    far.mount(daemons_cache)
    story.head.run("cluster", "start", "--no-workers")
    far.run(*story.join)
    with story.daemon("-m", checkpoint, "--device", "cpu"):
        story.server.wait_until_ready()
        messages = [{"role": "user", "content": [image_part(file_of(noise(40, 40)))]}]
        reply = story.server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 2})
        assert reply["usage"]["completion_tokens"] > 0
        assert len(list(far.home.glob("cache/models-v1/*/*.mmproj.gguf"))) == 1


if __name__ == "__main__":
    tell(Story(Path(sys.argv[1])))

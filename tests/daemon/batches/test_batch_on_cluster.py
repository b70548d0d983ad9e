"""`treadle batch` on a real cluster, in network namespaces."""

import sys
from pathlib import Path

import pytest

from tests.daemon.batches.test_batch import Files, request, results_in, write_lines
from tests.daemon.cluster.test_cluster import Story
from tests.support.machines import run_sealed


@pytest.mark.tier2
@pytest.mark.timeout(200)
def test_a_batch_is_answered_by_a_worker_on_another_machine(tmp_path):
    print(run_sealed("tests.daemon.batches.test_batch_on_cluster", tmp_path))


def tell(story: Story) -> None:
    files = Files(story.folder)
    write_lines(files.input, map(request, range(50)))
    story.head.run("cluster", "start", "--no-workers")
    story.far.run(*story.join)
    flags = "-i", files.input, "-o", files.output, "--ray-address", "auto", "--device", "cpu"
    story.head.run("batch", *story.serve, *flags)
    statuses = {result["custom_id"]: result["response"]["status_code"] for result in results_in(files.output)}
    assert statuses == dict.fromkeys(range(50), 200)


if __name__ == "__main__":
    tell(Story(Path(sys.argv[1])))

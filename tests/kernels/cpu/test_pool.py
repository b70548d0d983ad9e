"""The thread pool's own work, counted by count_looks.c."""

import subprocess
from pathlib import Path

from tests.support.c_build import build_program


def test_the_pools_work_for_a_loop_grows_no_faster_than_its_threads(tmp_path):
    program = build_program(tmp_path / "count_looks", [Path(__file__).with_name("count_looks.c")])
    for threads in (2, 16, 128):
        looks = int(subprocess.check_output([program, str(threads)], timeout=60))
        assert threads <= looks <= 8 * threads

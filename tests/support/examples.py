"""The Python examples of the manual, as programs to run."""

import re
from pathlib import Path

from tests.support.encoders import write_encoder
from tests.support.models import smol_model
from tests.support.vision import file_of, noise, write_idefics3

DOCS = Path(__file__).resolve().parents[2] / "docs"

# Ray's defaults would contact cloud metadata addresses, and listen on every interface.
PRIVATE_RAY = """
import atexit, os, secrets, shutil, tempfile
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
import ray, ray._private.node
assert hasattr(ray._private.node.Node, "start_api_server")
ray._private.node.Node.start_api_server = lambda self, **options: None
ray_folder = tempfile.mkdtemp(dir="/tmp")
atexit.register(shutil.rmtree, ray_folder, ignore_errors=True)
ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=2, num_gpus=0,
    resources={"TPU": 0}, object_store_memory=80 << 20, _temp_dir=ray_folder, log_to_driver=False)
atexit.register(ray.shutdown)
"""


def example_program(page: str, uses_ray: bool = False) -> str:
    """A page's blocks of Python in order: either those that use Ray, or all the others."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    chosen = [block for block in blocks if ("import ray" in block) == uses_ray]
    assert chosen
    return "\n".join([PRIVATE_RAY, *chosen] if uses_ray else chosen)


def write_example_files(folder: Path) -> None:
    """The files that the examples name."""
    (folder / "model.gguf").symlink_to(smol_model())
    write_idefics3(folder / "vision-model")
    (folder / "photo.png").write_bytes(file_of(noise(40, 40)))
    write_encoder(folder / "embedder")
    write_encoder(folder / "reranker", reranks=True)

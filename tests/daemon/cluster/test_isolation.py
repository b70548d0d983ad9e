"""The embedded Ray is kept private through Ray's private API, so this watches what it really does."""

import json
import re
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.daemon.calls import COMP, STORY
from tests.support.server import TREADLE, serving

ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.tier2
def test_the_daemon_listens_on_loopback_only_and_contacts_nothing_else(tiny_file, tmp_path):
    trace = tmp_path / "trace"
    inside = [sys.executable, "-m", "tests.daemon.cluster.test_isolation", tiny_file, trace]
    namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    listening = json.loads(subprocess.check_output([*namespace, *inside], cwd=Path(__file__).parents[3]))
    assert len(listening) > 3
    assert [ip for ip in listening if not is_loopback(ip)] == []

    calls = trace.read_text()
    addressed = {"".join(found) for found in ADDRESS.findall(calls)}
    assert addressed
    assert [ip for ip in addressed if not is_loopback(ip)] == []
    assert "htons(53)" not in calls  # a resolver on loopback would pass a question on


def serve_one_request(model, trace):
    """Inside the namespace, where every socket is ours."""
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
    with serving("-m", model, command=[*strace, *TREADLE]) as server:
        server.ask(COMP, STORY)
        print(
            json.dumps(
                [
                    connection.laddr.ip
                    for connection in psutil.net_connections()
                    if connection.laddr and not connection.raddr
                ]
            )
        )
        (daemon,) = psutil.Process(server.process.pid).children()
        daemon.terminate()
        assert server.process.wait(30) == 0


if __name__ == "__main__":
    serve_one_request(*sys.argv[1:])

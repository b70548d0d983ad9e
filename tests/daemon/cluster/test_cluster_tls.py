"""The TLS that follows from a cluster's token, against a stand-in for the head. Nothing here starts Ray."""

import os
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest

from treadle.daemon.cli.commands.cluster import certify
from treadle.daemon.cluster.nodes.addresses import HostPort
from treadle.daemon.cluster.nodes.cluster_token import ClusterToken
from treadle.daemon.cluster.nodes.tls import TLS_FILE_NAMES, ClusterTls, enable_ray_tls
from treadle.workers.protocol.errors import TreadleError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray joins machines only on Linux")

TOKEN = ClusterToken("0123456789abcdef" * 4, "our token")


@pytest.fixture(autouse=True)
def _own_variables():
    with patch.dict(os.environ):
        for name in ("RAY_USE_TLS", *TLS_FILE_NAMES):
            os.environ.pop(name, None)
        yield


@contextmanager
def head_with(paths):
    """Answers one connection, and demands a certificate as Ray does. With no paths it knows no TLS."""

    def answer():
        with listener.accept()[0] as connection, suppress(OSError):
            if paths:
                authority, certificate, key = paths
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
                context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
                context.load_cert_chain(certificate, key)
                context.wrap_socket(connection, server_side=True).close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        answered = pool.submit(answer)
        yield HostPort("localhost", listener.getsockname()[1])
        answered.result()


def test_machines_that_share_only_the_token_trust_each_other_under_any_name():
    head = ClusterTls(TOKEN)
    head.certify("192.0.2.1")
    with head_with(head.paths) as address:
        assert ClusterTls(TOKEN).find_head(address) == HostPort("192.0.2.1", address.port)


def test_a_head_with_another_token_is_not_trusted():
    other = ClusterTls(ClusterToken(TOKEN.secret + "0", ""))
    with head_with(other.paths) as address, pytest.raises(TreadleError, match="refused our token"):
        ClusterTls(TOKEN).find_head(address)


def test_a_head_with_no_tls_is_refused_with_the_upgrade_step():
    with head_with(None) as address, pytest.raises(TreadleError, match=r"treadle cluster stop.*RAY_USE_TLS=0"):
        ClusterTls(TOKEN).find_head(address)


def test_certify_writes_private_files_that_the_token_vouches_for(tmp_path):
    (tmp_path / "token").write_text(TOKEN.secret)
    certify(tmp_path / "tls", str(tmp_path / "token"))
    paths = [tmp_path / "tls" / name for name in TLS_FILE_NAMES.values()]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}
    with head_with(paths) as address:
        ClusterTls(TOKEN).find_head(address)


@pytest.mark.parametrize("variables", [{}, {"RAY_USE_TLS": ""}])
def test_tls_is_on_unless_the_operator_has_set_rays_switch(variables):
    os.environ.update(variables)
    tls = enable_ray_tls(TOKEN)
    assert [os.environ[name] for name in ("RAY_USE_TLS", *TLS_FILE_NAMES)] == ["1", *tls.paths]


def test_an_operators_own_choice_is_kept_but_our_head_is_never_in_the_clear():
    os.environ["RAY_USE_TLS"] = "0"
    assert enable_ray_tls(TOKEN) is None
    with pytest.raises(TreadleError, match="always encrypted"):
        enable_ray_tls(TOKEN, is_head=True)
    os.environ["RAY_USE_TLS"] = "yes"  # which Ray would take for off
    with pytest.raises(TreadleError, match="1 or 0"):
        enable_ray_tls(TOKEN)
    os.environ["RAY_USE_TLS"] = "1"
    with pytest.raises(TreadleError, match="RAY_TLS_CA_CERT names no file"):
        enable_ray_tls(TOKEN)
    os.environ.update(dict.fromkeys(TLS_FILE_NAMES, __file__))
    assert (enable_ray_tls(TOKEN, is_head=True), os.environ["RAY_TLS_CA_CERT"]) == (None, __file__)

"""`chat` and `bench` send TREADLE_API_KEY to the default address only if its daemon listens there."""

import pytest

from treadle.daemon.cli.flags.client_keys import default_daemon_key


@pytest.mark.parametrize(
    ("variables", "config", "is_sent"),
    [
        ({}, "", True),
        ({"TREADLE_HOST": "0.0.0.0"}, "port = 8080", True),
        ({"TREADLE_PORT": "8080"}, "port = 9000", True),
        ({"TREADLE_HOST": "127.0.0.2"}, "", False),
        ({"LLAMA_ARG_HOST": "::1"}, "", False),
        ({}, "port = 9000", False),
        ({"LLAMA_ARG_PORT": "8080"}, "port = 9000", False),
        ({}, "host = '127.0.0.2'", False),
        ({}, "ssl-cert-file = 'a'\nssl-key-file = 'a'", False),  # it speaks HTTPS, and the default address does not
        ({}, "not TOML", False),
    ],
)
def test_the_key_follows_the_daemons_settings(monkeypatch, tmp_path, variables, config, is_sent):
    (tmp_path / "c.toml").write_text(config)
    for name, value in (variables | {"TREADLE_API_KEY": "sesame", "TREADLE_CONFIG": f"{tmp_path}/c.toml"}).items():
        monkeypatch.setenv(name, value)
    assert default_daemon_key() == ("sesame" if is_sent else None)

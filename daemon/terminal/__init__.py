"""What the commands show in a terminal, and the terminal chat, which is a client of the HTTP routes like any other.

For `treadle chat`, start at `session.py`. The chat's history is in `conversation.py` under the model's chat template,
or in `transcript.py` in raw mode. `progress.py` shows loading and start-up for the other commands. `private_daemon.py`
starts a daemon for a chat or a load test.
"""

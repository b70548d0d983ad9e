"""Tells systemd that a service of `Type=notify` is ready. The protocol is one datagram, as sd_notify(3) describes."""

import logging
import os
import socket

SEND_SECONDS = 5


def notify_ready() -> None:
    """Say that this process is ready, if systemd has asked to be told."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address:
        return
    if address.startswith("@"):  # in the abstract namespace
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(SEND_SECONDS)
            sender.sendto(b"READY=1", address)
    except OSError as error:
        logging.getLogger(__name__).warning("systemd cannot be told that the service is ready: %s", error)

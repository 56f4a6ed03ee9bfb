"""Tells whether a server is accepting connections on a loopback port."""

from collections.abc import Collection
from contextlib import suppress

from cuprum._host.signals import suppress_system_errors

_REACHED_BY_LOOPBACK = ("127.0.0.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1")
"""The addresses that a server may be bound to, if our probe is to reach it."""


def is_listening(port: int, among: Collection[int] | None = None) -> bool:
    """True if the port accepts a connection.

    If ``among`` is given, one of those pids must also have a socket that listens on the port.
    """
    import socket  # Here, since few programs need it and it is slow to import.

    if among is not None and not any(_has_listener(pid, port) for pid in among):
        return False
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with suppress_system_errors(), socket.socket(family) as probe:
            probe.settimeout(0.05)
            if probe.connect_ex((host, port)):
                continue
            # If the system gives our socket the very port that we call, it connects to itself.
            if probe.getsockname() != probe.getpeername():
                return True
    return False


def _has_listener(pid: int, port: int) -> bool:
    """True if the process listens on the port. False if it has ended, or hides its sockets."""
    import psutil

    wanted = [(host, port) for host in _REACHED_BY_LOOPBACK]
    with suppress(psutil.Error):
        sockets = psutil.Process(pid).net_connections("tcp")
        return any(each.status == psutil.CONN_LISTEN and each.laddr in wanted for each in sockets)
    return False

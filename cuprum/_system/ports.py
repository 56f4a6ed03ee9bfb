"""Probes a loopback port."""

from cuprum._host.interrupts import ignoring


def is_listening(port: int) -> bool:
    import socket  # Here, since few programs need it and it is slow to import.

    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with ignoring(OSError), socket.socket(family) as probe:
            probe.settimeout(0.05)
            probe.connect((host, port))
            # A socket that is dealt the very port that it is calling connects to itself.
            if probe.getsockname() != probe.getpeername():
                return True
    return False

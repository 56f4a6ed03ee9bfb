"""Kills an ssh client and its proxy, unless other sessions depend on them.

ssh ends its ``ProxyCommand`` as it exits, but not when it is killed, and a proxy that hangs never
notices. Yet both may be carrying a master connection:

- Under ``ControlPersist`` the master forks into a session of its own. Its proxy stays behind in the
  client's process group, and reads from a pipe that the master holds.
- Without that option the client itself is the master, and others connect to its control socket.

Only Linux's /proc tells these cases apart. Elsewhere the client is killed, and its proxy is left.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from cuprum._system.processes import proc_files

_CONNECTED = b"03"


def is_serving_others(client: int) -> bool:
    """A Unix socket that was accepted has its listener's path. One that dialled out has none."""
    rows = map(bytes.split, (proc_files.read("/proc/net/unix") or b"").splitlines())
    accepted = {f"socket:[{int(row[6])}]" for row in rows if row[7:] and row[5] == _CONNECTED}
    return _holds_any(client, accepted)


def kill_proxy(client: int) -> None:
    """The client must have been killed, so that it forks no master after we have looked. It must
    not have been reaped, so that the id of its group is still its own."""
    pids: set[int] = set()
    with suppress(FileNotFoundError):
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {client}
    proxies = {pid for pid in pids if _group_of(pid) == client}
    if not proxies:
        return
    try:
        pipes = {file for pid in proxies for file in _open_files(pid) if file.startswith("pipe:")}
    except PermissionError:  # We cannot tell whether a master is using it.
        return
    others = pids - proxies - {os.getpid()}  # We read the pipe that is the proxy's stderr.
    if not any(_holds_any(pid, pipes) for pid in others):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(client, signal.SIGKILL)


def _group_of(pid: int) -> int | None:
    with suppress(ProcessLookupError, PermissionError):
        return os.getpgid(pid)
    return None


def _holds_any(pid: int, files: set[str]) -> bool:
    with suppress(PermissionError):
        return not files.isdisjoint(_open_files(pid))
    return False


def _open_files(pid: int) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):  # It has been closed meanwhile.
                yield os.readlink(f"/proc/{pid}/fd/{number}")

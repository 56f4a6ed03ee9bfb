"""Helps to kill an ssh client and its proxy, without cutting off other sessions that use them.

The *proxy* is the process that ssh starts for a ``ProxyCommand``. ssh ends it as it exits, but not
when it is killed, and a proxy that hangs would stay for ever. Yet the client and the proxy may be
carrying a *master* connection, which other ssh sessions share:

- Under ``ControlPersist`` the master forks into a session of its own. Its proxy stays behind in the
  client's process group, and reads from a pipe that the master holds.
- Without that option the client itself is the master, and others connect to its control socket.

Only Linux's /proc tells these cases apart. Elsewhere the client is killed, and its proxy is left.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from glob import glob

from cuprum._system.processes import proc_files

_CONNECTED = b"03"


def is_serving_others(client: int) -> bool:
    """Whether the client with this pid is a master that other ssh sessions are connected to.

    If so, it holds a Unix socket that it has accepted. In ``/proc/net/unix`` an accepted socket
    shows its listener's path, whereas the socket of the side that connected shows none.
    """
    # Column 5 is the socket's state, column 6 its inode, and column 7 its path.
    rows = map(bytes.split, (proc_files.read("/proc/net/unix") or b"").splitlines())
    accepted = {f"socket:[{int(row[6])}]" for row in rows if row[7:] and row[5] == _CONNECTED}
    return _holds_any(client, accepted)


def kill_proxy(client: int) -> None:
    """Kill the rest of the client's process group, unless a master still uses the proxy's pipes.

    The client must have been killed already, so that it cannot fork a master after we have looked.
    It must not have been reaped, so that the id of its group cannot have passed to another process.
    """
    pids = {*map(int, glob("[0-9]*", root_dir="/proc"))} - {client}
    group = [b"%d" % client]
    proxies = {pid for pid in pids if proc_files.read_stat(f"/proc/{pid}")[1][2:3] == group}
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


def _holds_any(pid: int, files: set[str]) -> bool:
    with suppress(PermissionError):
        return not files.isdisjoint(_open_files(pid))
    return False


def _open_files(pid: int) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):  # It has been closed meanwhile.
                yield os.readlink(f"/proc/{pid}/fd/{number}")

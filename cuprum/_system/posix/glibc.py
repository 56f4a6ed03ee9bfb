"""glibc's posix_spawn, which saves about a seventh of a spawn over Popen.

``os.posix_spawn`` will not do: it has no working directory, cannot close other descriptors before
Python 3.13, and holds the GIL, so that one slow exec would delay every deadline.
"""

import ctypes
import os
import signal
from collections.abc import Mapping
from functools import lru_cache

from cuprum._engine.plan import MARK_VARIABLE, StagePlan
from cuprum._engine.system import Stdio

_SETSIGDEF, _SETSID = 0x04, 0x80
_Opaque = ctypes.c_int64 * 64  # Room for any of the three structures, which only glibc looks into.
_Pid = ctypes.c_int * 1

_spawn = ctypes.CDLL(None).posix_spawn
_libc = ctypes.PyDLL(None)  # The other calls are too short to give up the GIL for.
_add_close_from = _libc.posix_spawn_file_actions_addclosefrom_np  # The newest: glibc 2.34.


class Spawner:
    def __init__(self) -> None:
        self._attributes, restored = _Opaque(), _Opaque()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; children must not.
            _libc.sigaddset(restored, number)
        _check(_libc.posix_spawnattr_init(self._attributes))
        _check(_libc.posix_spawnattr_setsigdefault(self._attributes, restored))
        _check(_libc.posix_spawnattr_setflags(self._attributes, _SETSIGDEF | _SETSID))
        self._latest = _encoded({})

    def spawn(self, stage: StagePlan, program: str, stdio: Stdio) -> int | None:
        """None if it cannot give the child these streams."""
        actions = _actions_for(stdio, stage.cwd)
        if actions is None:
            return None
        # Runs mostly differ only in their mark, so the rest is encoded once.
        env, entries = self._latest
        if env is not stage.env and env != stage.env:
            env, entries = self._latest = _encoded(stage.env)
        # No word holds a NUL, and encoding them all at once is quicker.
        text = "\0".join((program, f"{MARK_VARIABLE}={stage.marks}", *stage.argv))
        path, mark, *words = os.fsencode(text).split(b"\0")
        envp = type(entries).from_buffer_copy(entries)
        envp[0] = mark
        argv, pid = (ctypes.c_char_p * (len(words) + 1))(*words), _Pid()
        _check(_spawn(pid, path, actions.list, self._attributes, argv, envp))
        return int(pid[0])


class _Actions:
    """What the child does before exec. They name descriptors by number, so they can be reused."""

    def __init__(self, stdio: Stdio, cwd: str | None) -> None:
        self._destroy = _libc.posix_spawn_file_actions_destroy
        self.list = actions = _Opaque()
        _check(_libc.posix_spawn_file_actions_init(actions))
        for place, end in enumerate(stdio[:3]):
            if end is None:
                null = b"/dev/null"
                _check(_libc.posix_spawn_file_actions_addopen(actions, place, null, os.O_RDWR, 0))
            else:
                _check(_libc.posix_spawn_file_actions_adddup2(actions, end, place))
        if cwd is not None:
            _check(_libc.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd)))
        _check(_add_close_from(actions, 3))  # Last, since ``cwd`` may be /proc/self/fd/N.

    def __del__(self) -> None:
        self._destroy(self.list)


@lru_cache(16)
def _actions_for(stdio: Stdio, cwd: str | None) -> _Actions | None:
    # The streams are copied in order, so one that is itself below 3 could be lost.
    in_order = all(end is None or end > 2 or end == place for place, end in enumerate(stdio[:3]))
    return _Actions(stdio, cwd) if in_order and stdio.pty is None else None


def _encoded(env: Mapping[str, str]) -> "tuple[Mapping[str, str], ctypes.Array[ctypes.c_char_p]]":
    """With the first place left for the mark."""
    entries = [os.fsencode(f"{name}={env[name]}") for name in env if name != MARK_VARIABLE]
    return env, (ctypes.c_char_p * (len(entries) + 2))(None, *entries)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))

"""glibc's posix_spawn, which saves about a seventh of a spawn over Popen.

``os.posix_spawn`` will not do: it has no working directory, cannot close other descriptors before
Python 3.13, and holds the GIL, so that one slow exec would delay every deadline.
"""

import ctypes
import os
import signal
from collections.abc import Mapping

from cuprum._engine.plan import MARK_VARIABLE, StagePlan
from cuprum._engine.system import Stdio

_SETSIGDEF, _SETSID = 0x04, 0x80
_Opaque = ctypes.c_int64 * 64  # Room for any of the three structures, which only glibc looks into.
_MARK_PREFIX = f"{MARK_VARIABLE}=".encode()


class Spawner:
    def __init__(self) -> None:
        self._spawn = ctypes.CDLL(None).posix_spawn
        libc = ctypes.PyDLL(None)  # These calls are too short to give up the GIL for.
        self._begin = libc.posix_spawn_file_actions_init
        self._end = libc.posix_spawn_file_actions_destroy
        self._dup2 = libc.posix_spawn_file_actions_adddup2
        self._open = libc.posix_spawn_file_actions_addopen
        self._chdir = libc.posix_spawn_file_actions_addchdir_np
        self._close_from = libc.posix_spawn_file_actions_addclosefrom_np
        self._attributes, restored = _Opaque(), _Opaque()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; children must not.
            libc.sigaddset(restored, number)
        _check(libc.posix_spawnattr_init(self._attributes))
        _check(libc.posix_spawnattr_setsigdefault(self._attributes, restored))
        _check(libc.posix_spawnattr_setflags(self._attributes, _SETSIGDEF | _SETSID))
        self._latest = self._encoded({})

    def spawn(self, stage: StagePlan, program: str, stdio: Stdio) -> int:
        argv = (ctypes.c_char_p * (len(stage.argv) + 1))(*map(os.fsencode, stage.argv))
        envp, _its_strings = self._environment(stage.env)
        actions, pid = _Opaque(), (ctypes.c_int * 1)()
        _check(self._begin(actions))
        try:
            for place, end in enumerate(stdio[:3]):
                if end is None:
                    _check(self._open(actions, place, b"/dev/null", os.O_RDWR, 0))
                else:
                    _check(self._dup2(actions, end, place))
            if stage.cwd is not None:
                _check(self._chdir(actions, os.fsencode(stage.cwd)))
            _check(self._close_from(actions, 3))
            _check(self._spawn(pid, os.fsencode(program), actions, self._attributes, argv, envp))
        finally:
            self._end(actions)
        return int(pid[0])

    def _environment(self, env: Mapping[str, str]) -> tuple[object, object]:
        """Runs mostly differ only in their mark, so the rest is encoded once."""
        rest = dict(env)
        mark = rest.pop(MARK_VARIABLE)
        latest = self._latest
        if latest[0] != rest:
            latest = self._latest = self._encoded(rest)
        envp = type(latest[1]).from_buffer_copy(latest[1])
        envp[0] = _MARK_PREFIX + os.fsencode(mark)
        return envp, latest

    @staticmethod
    def _encoded(env: dict[str, str]) -> "tuple[dict[str, str], ctypes.Array[ctypes.c_char_p]]":
        entries = [os.fsencode(f"{name}={value}") for name, value in env.items()]
        return env, (ctypes.c_char_p * (len(entries) + 2))(None, *entries)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))

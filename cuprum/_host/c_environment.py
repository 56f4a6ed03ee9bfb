"""Reads the C library's environment, which is what a child inherits when ``Popen`` has no ``env``.

We have to add a variable to each child's environment, and otherwise want it to inherit exactly what
it would under ``subprocess``. ``os.environ`` will not do for that. It is a copy from when Python
started, and lacks whatever ``os.putenv`` or C code has set since.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from cuprum._host.environment import with_changes

if sys.platform == "win32":

    def inherited_with(changes: Mapping[str, str | None]) -> dict[str, str]:
        """Return this process's variables with ``changes`` made. A value of None removes one."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetEnvironmentStringsW.restype = ctypes.c_void_p
        block = address = kernel.GetEnvironmentStringsW()
        variables: dict[str, str | None] = {}
        try:
            while entry := ctypes.wstring_at(address):
                address += len(entry.encode("utf-16-le", "surrogatepass")) + 2
                name, _, value = entry[1:].partition("=")  # A name may begin with "=".
                variables[(entry[0] + name).upper()] = value
        finally:
            kernel.FreeEnvironmentStringsW(ctypes.c_void_p(block))
        variables.update((name.upper(), value) for name, value in changes.items())
        return {name: value for name, value in variables.items() if value is not None}

else:
    _ENVIRON = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")

    _latest: tuple[list[bytes], dict[bytes, bytes]] = [], {}
    """The entries as we last read them, and parsed. They seldom change between two spawns."""

    class _Inherited(dict[bytes, bytes]):
        """An environment for which ``Popen`` finds the program as if it had been given none.

        With no ``env``, ``Popen`` searches the ``PATH`` of ``os.environ``, while the child inherits
        the C library's. ``Popen`` looks ``PATH`` up by key, but takes the child's variables from
        ``items``, so overriding the look-up gives the same result.
        """

        def __getitem__(self, name: bytes) -> bytes:
            return os.fsencode(os.environ["PATH"]) if name == b"PATH" else super().__getitem__(name)

    def env_and_preexec_fn(
        changes: Mapping[str, str | None], preexec_fn: Callable[[], object] | None
    ) -> tuple[Any, Any]:
        """Return ``Popen``'s ``env`` and ``preexec_fn``, for our environment with ``changes`` made.

        The user's ``preexec_fn`` may call ``putenv``, which has an effect only if ``env`` is None.
        So if there is such a function, we leave ``env`` as None, and make our own changes with
        ``putenv`` in the child too. That is too late for a change to ``PATH``, which ``Popen``
        needs before it forks.
        """
        if preexec_fn is None or "PATH" in changes:
            variables = (dict if "PATH" in changes else _Inherited)(_read())
            return with_changes(variables, changes), preexec_fn

        def change_first() -> None:
            for name, value in changes.items():
                os.unsetenv(name) if value is None else os.putenv(name, value)
            preexec_fn()

        return None, change_first

    def _read() -> dict[bytes, bytes]:
        """Return the C library's variables. The result is cached, so do not change it."""
        global _latest
        # Another thread's ``putenv`` could free the array while we walk it. So the walk is done
        # wholly in C, up to the null pointer. No bytecode runs meanwhile, and so we never give up
        # the GIL.
        walk = iter(_ENVIRON).__next__
        entries = list(iter(walk, None)) if _ENVIRON else []
        # The cache is one tuple that is replaced whole, so racing threads always get a matching
        # pair.
        known, variables = _latest
        if entries != known:
            variables = {}
            for entry in entries:
                name, is_pair, value = entry.partition(b"=")
                if name and is_pair:
                    variables.setdefault(name, value)  # ``getenv`` finds the first of two.
            _latest = entries, variables
        return variables

"""The environment that a child inherits when it is given none, which is the C library's.

``os.environ`` is a copy from when Python started. It lacks what ``os.putenv`` or C code has set.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

if sys.platform == "win32":

    def inherited_with(changes: Mapping[str, str | None]) -> dict[str, str]:
        """None removes a variable."""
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
        """When ``Popen`` is given no environment, it finds the program by ``os.environ``. It asks
        for ``PATH`` by key, and for the child's variables by ``items``."""

        def __getitem__(self, name: bytes) -> bytes:
            return os.fsencode(os.environ["PATH"]) if name == b"PATH" else super().__getitem__(name)

    def env_and_preexec_fn(
        changes: Mapping[str, str | None], preexec_fn: Callable[[], object] | None
    ) -> tuple[Any, Any]:
        """Those arguments of ``Popen``, for a child that inherits all but these changes.

        A ``preexec_fn`` may call ``putenv``, which counts only if ``env`` is None. So where there
        is one, we make our changes in the same way. ``PATH`` is needed before that.
        """
        if preexec_fn is None or "PATH" in changes:
            return _inherited_with(changes), preexec_fn

        def change_first() -> None:
            for name, value in changes.items():
                os.unsetenv(name) if value is None else os.putenv(name, value)
            preexec_fn()

        return None, change_first

    def _inherited_with(changes: Mapping[str, str | None]) -> dict[bytes, bytes]:
        variables = (dict if "PATH" in changes else _Inherited)(_read())
        for name, value in changes.items():
            if value is None:
                variables.pop(os.fsencode(name), None)
            else:
                variables[os.fsencode(name)] = os.fsencode(value)
        return variables

    def _read() -> dict[bytes, bytes]:
        global _latest
        # No bytecode runs during this walk, so another thread's ``putenv`` cannot move the array.
        walk = iter(_ENVIRON).__next__
        entries = list(iter(walk, None)) if _ENVIRON else []
        known, variables = _latest
        if entries != known:
            variables = {}
            for entry in entries:
                name, is_pair, value = entry.partition(b"=")
                if name and is_pair:
                    variables.setdefault(name, value)  # ``getenv`` finds the first of two.
            _latest = entries, variables
        return variables

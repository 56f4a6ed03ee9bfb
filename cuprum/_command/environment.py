"""The environment that a child gets."""

import os
import sys
from collections.abc import Mapping

from cuprum._command.arguments import Overlay
from cuprum._command.secrets import reveal
from cuprum._host.interrupts import ignoring


class _Inherited:
    """Decoding ``os.environ`` costs a tenth of a spawn, so it is done only after a change.

    CPython's ``os.environ`` keeps its bytes in ``posix.environ``, which is quick to compare. That
    is checked here, and where it is not so, nothing is cached. Any thread may call it.
    """

    def __init__(self) -> None:
        self._environ = os.environ
        raw = getattr(sys.modules.get("posix"), "environ", None)
        shared = any(value is raw for value in getattr(os.environ, "__dict__", {}).values())
        self._raw: dict[bytes, bytes] | None = raw if shared else None
        self._latest: tuple[dict[bytes, bytes], dict[str, str]] = ({}, {})

    def __call__(self) -> Mapping[str, str]:
        if self._raw is None or os.environ is not self._environ:
            return dict(os.environ)
        raw, decoded = self._latest
        if raw != self._raw:
            raw = self._raw.copy()
            decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in raw.items()}
            self._latest = raw, decoded
        return decoded


inherited = _Inherited()


def naming_directory(cwd: str | None) -> Overlay:
    """Programs such as make trust ``PWD``, which would otherwise still name our own directory."""
    if cwd is None or sys.platform == "win32":
        return ()
    if os.pardir in cwd.split(os.sep):  # POSIX allows none in PWD, and it may follow a link.
        with ignoring(OSError):
            cwd = os.path.realpath(cwd, strict=True)
    return (("PWD", os.path.normpath(cwd)),)


def laid_over(base: Mapping[str, str], overlay: Overlay) -> Mapping[str, str]:
    if not overlay:
        return base
    environment = dict(base)
    for name, value in overlay:
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = reveal(value)
    return environment

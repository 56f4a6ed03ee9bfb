"""Sends the standard ``subprocess`` module to the simulated world."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from cuprum.subprocess import _functions

_NAMES = ("run", "call", "check_call", "check_output", "getoutput", "getstatusoutput")
# Noted at import, since a test may have put mocks under these names by the time that it simulates.
_ORIGINALS = {name: getattr(subprocess, name) for name in _NAMES}
_POPEN = subprocess.Popen

_blocks: list[object] = []
"""Those that are open. They need not close in order, so the last to close undoes the changes."""
_undo = ExitStack()


@contextmanager
def serving_subprocess() -> Iterator[None]:
    """The functions are changed in place, so that ``from subprocess import run`` is served too."""
    block = object()
    try:
        _blocks.append(block)
        if _blocks[0] is block:
            for name, function in _ORIGINALS.items():
                _redirect(function, getattr(_functions, name))
            for popen in {_POPEN, subprocess.Popen}:  # gevent puts another class there.
                if isinstance(popen, type) and "__init__" in vars(popen):
                    _change(popen, "__init__", _refuse)
        yield
    finally:
        _blocks.remove(block)
        if not _blocks:
            _undo.close()


def _redirect(function: Any, target: Callable[..., object]) -> None:
    """Borrowed code runs among its new owner's globals, so the target goes in as a default."""

    def forward(*args: object, _served_by: Callable[..., object], **kwargs: object) -> object:
        return _served_by(*args, **kwargs)

    _change(function, "__kwdefaults__", {**(function.__kwdefaults__ or {}), "_served_by": target})
    _change(function, "__code__", forward.__code__)


def _change(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _refuse(self: object, args: object = None, *_: object, **__: object) -> NoReturn:
    # Not an OSError, which the code under test may well catch.
    raise AssertionError(
        f"Popen({args!r}) would start a real process; simulate(subprocess=True) serves only "
        f"{', '.join(_NAMES)}"
    )

"""Sends the standard ``subprocess`` module to the simulated world."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from cuprum.subprocess import _functions

_NAMES = ("run", "call", "check_call", "check_output", "getoutput", "getstatusoutput")
# These are saved at import, since a test may replace them with mocks before it simulates.
_ORIGINALS = {name: getattr(subprocess, name) for name in _NAMES}
_POPEN = subprocess.Popen

_blocks: list[object] = []
"""The open blocks. They may close in any order, so the last to close undoes the changes."""
_undo = ExitStack()


@contextmanager
def serving_subprocess() -> Iterator[None]:
    """Send the standard functions to the simulator, and refuse any other use of ``Popen``.

    The function objects are changed in place, which also covers code that has already done ``from
    subprocess import run``.
    """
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
    """Make ``function`` call ``target``, by replacing its code.

    The new code runs with the globals of ``subprocess``, where it could not find the target. So the
    target is passed in as the default of a keyword argument.
    """

    def forward(*args: object, _served_by: Callable[..., object], **kwargs: object) -> object:
        return _served_by(*args, **kwargs)

    _change(function, "__kwdefaults__", {**(function.__kwdefaults__ or {}), "_served_by": target})
    _change(function, "__code__", forward.__code__)


def _change(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _refuse(self: object, args: object = None, *_: object, **__: object) -> NoReturn:
    # The code under test may well catch an OSError, and so would hide this mistake.
    raise AssertionError(
        f"Popen({args!r}) would start a real process; simulate(subprocess=True) serves only "
        f"{', '.join(_NAMES)}"
    )

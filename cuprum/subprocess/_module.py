"""Makes ``cuprum.subprocess`` a view of the standard module, so that a patch of either hits both.

With ``import subprocess``, ``app.subprocess`` and ``subprocess`` are one object, and a test can
patch either. That has to keep working once the program imports ``cuprum.subprocess``. So an
assignment to our module goes through to the standard module. A look-up gives our version of a
function only if the standard module's version has not been patched.

``mock`` and pytest undo a patch by deleting the name if it was not in our ``__dict__`` before, and
otherwise by assigning the old value. So we keep a name in our ``__dict__`` only for as long as it
is patched through us, and deleting it gives the standard module back what it had.
"""

import subprocess as standard
from types import ModuleType
from typing import Any

from cuprum.subprocess import _functions
from cuprum.subprocess._patches import Patch, is_original, patch_of
from cuprum.subprocess._popen import popen_extending, standard_copy

FUNCTIONS = ("run", "call", "check_call", "check_output", "getstatusoutput", "getoutput")
_OURS = (*FUNCTIONS, "Popen")
"""The names of which we have a version of our own."""
_ABSENT = object()

_displaced: dict[str, object] = {}
"""For each name that is patched through us, what the standard module had before."""


class DropInModule(ModuleType):
    """The class of the ``cuprum.subprocess`` module, which forwards to the standard module."""

    def __getattribute__(self, name: str) -> object:
        # A patched name is in our ``__dict__`` only for ``mock`` and pytest to see. Its value has
        # to come from the standard module, where it may have been patched again since.
        return _look_up(name) if name in _displaced else super().__getattribute__(name)

    def __getattr__(self, name: str) -> object:
        return _look_up(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The import system stores our submodules here, and attributes such as ``__spec__``.
        is_submodule = type(value) is ModuleType and value.__name__ == f"{__package__}.{name}"
        if is_submodule or name.startswith("__"):
            return super().__setattr__(name, value)
        before = _displaced.setdefault(name, getattr(standard, name, _ABSENT))
        # A test that undoes its patch assigns what it once read from us, which may be a ``Patch``
        # or our own version. The standard module has to get back the object that this stood for.
        if type(value) is Patch:
            value = value.__wrapped__
        elif name in _OURS and is_original(name, before) and value is _ours(name, before):
            value = before
        setattr(standard, name, value)
        if value is before:
            del _displaced[name]
            vars(self).pop(name, None)
        else:
            vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        # Deleting a name that we have not patched is itself a patch, and may be undone later.
        if name not in vars(self):
            _displaced.setdefault(name, getattr(standard, name))
            delattr(standard, name)
            return
        super().__delattr__(name)
        if (before := _displaced.pop(name, _ABSENT)) is _ABSENT:
            vars(standard).pop(name, None)
        else:
            setattr(standard, name, before)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(standard)})


def _look_up(name: str) -> object:
    """The value of ``cuprum.subprocess.<name>``: a patch, our version, or the standard object."""
    value = getattr(standard, name)
    if name not in _OURS:
        return value
    if (patch := patch_of(name)) is None:
        return _ours(name, value)
    # A patched class is not wrapped, so that ``isinstance`` and subclassing still work on it.
    return value if isinstance(value, type) or not callable(value) else patch


def _ours(name: str, in_standard_module: object) -> object:
    """Our version of a function, or of ``Popen``, given what the standard module now has there."""
    if name != "Popen":
        return getattr(_functions, name)
    # When a patch of ``Popen`` calls us back, the standard module holds that patch. We then derive
    # our class from a fresh copy of the standard one.
    is_usable = is_original(name, in_standard_module)
    return popen_extending(in_standard_module if is_usable else standard_copy().Popen)

"""Makes ``cuprum.subprocess`` a view of the standard module.

Before a program moved to us, ``app.subprocess`` and ``subprocess`` were one object, and a test
could patch either. That stays so: an assignment goes through to the standard module, and a look-up
gives ours only where that module has not been patched.

``mock`` and pytest undo a patch by deleting it if the name was not in our ``__dict__`` before, and
otherwise by assigning the old value. So a name is there for as long as it is patched through us,
and deleting it gives the standard module back what it had.
"""

import subprocess as standard
from types import ModuleType
from typing import Any

from cuprum.subprocess import _functions
from cuprum.subprocess._patches import FUNCTIONS, Patch, is_original, patch_of, standard_copy
from cuprum.subprocess._popen import popen_extending

_OURS = (*FUNCTIONS, "Popen")
_ABSENT = object()

_displaced: dict[str, object] = {}
"""For each name that is patched through us, what the standard module had before."""


class DropInModule(ModuleType):
    def __getattribute__(self, name: str) -> object:
        return _look_up(name) if name in _displaced else super().__getattribute__(name)

    def __getattr__(self, name: str) -> object:
        return _look_up(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The import system stores our submodules here, and attributes such as ``__spec__``.
        is_submodule = type(value) is ModuleType and value.__name__ == f"{__package__}.{name}"
        if is_submodule or name.startswith("__"):
            return super().__setattr__(name, value)
        before = _displaced.setdefault(name, getattr(standard, name, _ABSENT))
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
    value = getattr(standard, name)
    if name not in _OURS:
        return value
    if (patch := patch_of(name)) is None:
        return _ours(name, value)
    # A class has to stay one, for ``isinstance`` and for those who derive from it.
    return value if isinstance(value, type) or not callable(value) else patch


def _ours(name: str, in_standard_module: object) -> object:
    if name != "Popen":
        return getattr(_functions, name)
    is_usable = is_original(name, in_standard_module)  # It is not when a patch calls us back.
    return popen_extending(in_standard_module if is_usable else standard_copy().Popen)

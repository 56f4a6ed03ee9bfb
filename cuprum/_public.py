"""Helpers for the public modules, which export names that are defined in private ones.

Each helper is given the public module's ``globals()`` as ``module``.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any


def set_public_module(module: dict[str, Any]) -> None:
    """Set ``__module__`` of each class in ``__all__`` to the public module.

    Tracebacks, reprs and pickles then name the module that users import from, and not a private one
    that may move. A name that has not been imported yet is skipped.
    """
    for name in module["__all__"]:
        if isinstance(module.get(name), type):
            module[name].__module__ = module["__name__"]


def import_on_first_use(
    module: dict[str, Any], sources: dict[str, list[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Make a ``__getattr__`` and a ``__dir__`` for a module that imports some names lazily.

    ``sources`` maps each private module to the names that it provides. The module's ``__all__``
    is set to those names, and to the others that it has imported, apart from modules.
    """
    imported = [name for name, value in module.items() if not isinstance(value, ModuleType)]
    public = [name for name in imported if name[0] != "_" and name != "TYPE_CHECKING"]
    module["__all__"] = sorted(chain(public, *sources.values()))
    set_public_module(module)

    def get(name: str) -> object:
        for source, names in sources.items():
            if name in names:
                # Once the names are in the module's globals, Python no longer calls us for them.
                # Two threads may both get here, which is harmless, since they store the same
                # objects.
                module.update({each: getattr(import_module(source), each) for each in names})
                set_public_module(module)
                return module[name]
        raise AttributeError(f"module {module['__name__']!r} has no attribute {name!r}")

    return get, lambda: sorted({*module, *module["__all__"]})

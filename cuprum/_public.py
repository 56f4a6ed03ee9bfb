"""Gives the public names their public home."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def claim_names(module: dict[str, Any]) -> None:
    """Tracebacks, reprs and pickles then name the module that users import from."""
    for name in module["__all__"]:
        if isinstance(module.get(name), type):
            module[name].__module__ = module["__name__"]


def import_on_first_use(
    module: dict[str, Any], sources: dict[str, list[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The module's ``__getattr__`` and ``__dir__``, given where each of those names is defined."""

    def get(name: str) -> object:
        for source, names in sources.items():
            if name in names:
                module.update({each: getattr(import_module(source), each) for each in names})
                claim_names(module)
                return module[name]
        raise AttributeError(f"module {module['__name__']!r} has no attribute {name!r}")

    return get, lambda: sorted({*module, *module["__all__"]})

"""Gives the public classes their public home."""

from typing import Any


def claim_names(module: dict[str, Any]) -> None:
    """Tracebacks, reprs and pickles then name the module that users import from."""
    for name in module["__all__"]:
        if isinstance(module[name], type):
            module[name].__module__ = module["__name__"]

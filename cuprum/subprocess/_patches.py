"""Honours a test's mocks of ``subprocess``. Without this, our functions would run the real program.

The standard functions call one another, so a patch of ``run`` also catches ``check_output``, and a
patch of ``Popen`` catches them all. Ours do the same, except that our ``run`` and ``call`` have no
use for ``Popen``. So when that is patched, we run the standard function's code in place of our own,
and the patch gets exactly the arguments that it would get without cuprum.

A replacement for ``Popen`` may start a real process after all. ``_replaced_popen.py`` sees to it
that a timeout still ends the tree of such a process.
"""

import subprocess as standard
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial, wraps
from types import FunctionType, ModuleType
from typing import Any

from cuprum._options.settings import current_scope
from cuprum.subprocess import _replaced_popen
from cuprum.subprocess._popen import popen_extending, standard_copy

_SUPERVISING = ("_execute_child", "__enter__", "communicate", "wait", "poll")
"""The methods of ``Popen`` that the standard functions rely on, and whose work the engine does."""
_METHODS = ("__init__", *_SUPERVISING)

# A function or class that is defined in one of these modules is an *original*, and anything else is
# a patch. What gevent and eventlet put in place does the standard job, so it counts as original.
_ORIGINAL_MODULES = {"subprocess", "gevent.subprocess", "eventlet.green.subprocess"}
_ORIGINAL_MODULES |= {__package__, __name__, f"{__package__}._popen", "cuprum.testing._standard"}

_entered: ContextVar[frozenset[str]] = ContextVar("cuprum_patches", default=frozenset())
"""The names whose patches are being called at present. If such a patch calls the same name again
through us, it wants the real function, and giving it the patch would recurse for ever."""


class Patch:
    """Wraps the object that a name has been patched with, to note the name while it is being
    called.

    In all other ways it behaves as the wrapped object does.
    """

    __slots__ = ("__wrapped__", "_patched_name")
    __wrapped__: Any
    _patched_name: str

    def __init__(self, name: str, replacement: object) -> None:
        object.__setattr__(self, "_patched_name", name)
        object.__setattr__(self, "__wrapped__", replacement)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _entered.set(_entered.get() | {self._patched_name})
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _entered.reset(token)

    # A test may reach its mock through us, as in ``subprocess.run.return_value = ...``.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def patch_of(name: str) -> Patch | None:
    """The patch of that name in the standard module. None if there is none, or we are inside it."""
    value = getattr(standard, name, None)
    return None if is_original(name, value) or name in _entered.get() else Patch(name, value)


def is_original(name: str, value: Any) -> bool:
    """Whether ``value`` is the real function or class of that name, and not a patch.

    We go by where it was defined. Comparing it with a value saved at import would not do, since we
    may have been imported while the name was patched.
    """
    if name != "Popen":
        return _is_from_original_module(value) and value.__name__ == name
    is_class = isinstance(value, type)
    return is_class and value.__module__ in _ORIGINAL_MODULES and value.__name__ == name


def _is_from_original_module(function: Any) -> bool:
    # Unlike ``__module__``, a function's globals are not copied by ``wraps`` or by ``autospec``.
    module = function.__globals__.get("__name__") if type(function) is FunctionType else None
    return module in _ORIGINAL_MODULES


def honouring_patches(ours: Callable[..., Any]) -> Callable[..., Any]:
    """Make our ``run`` or ``call`` give way to the standard code while ``Popen`` is patched."""

    @wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        popen = _drop_in().Popen
        is_patched = not is_original("Popen", popen) or _has_patched_method(popen)
        if not is_patched or "Popen" in _entered.get() or _is_dry_run():
            return ours(*args, **kwargs)
        popen = _keeping_real_processes(popen, kwargs.get("input"), kwargs.get("timeout"))
        # Any method of a patched ``Popen`` may call us back, and not only its constructor.
        return Patch("Popen", _standard_function(ours.__name__, Popen=popen))(*args, **kwargs)

    return function


def built_on(callee: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The standard function of that name, made to call ``callee`` or else the patch of it."""

    @wraps(getattr(standard_copy(), name))
    def function(*args: Any, **kwargs: Any) -> Any:
        called = callee if _is_dry_run() else getattr(_drop_in(), callee.__name__)
        return _standard_function(name, **{callee.__name__: called})(*args, **kwargs)

    function.__module__ = callee.__module__  # This is where pickle has to look for it.
    return function


def _is_dry_run() -> bool:
    """A patch may only wrap the real thing, so a dry run has to go past it to start nothing."""
    return bool(current_scope.get().options.get("dry_run"))


def _has_patched_method(popen: type, names: Iterable[str] = _METHODS) -> bool:
    """Whether a method of ``Popen`` that the standard functions use has been replaced by a mock.

    Error trackers and tracers wrap these methods permanently, and that must not switch our engine
    off. Their wrappers lead to the original through ``__wrapped__``, and a mock does not.
    """
    for name in names:
        method = getattr(popen, name)
        while not _is_from_original_module(method):
            if (method := getattr(method, "__wrapped__", None)) is None:
                return True
    return False


def _standard_function(name: str, **replaced: object) -> Callable[..., Any]:
    """Rebuild a standard function so that it sees other values for some of its module's names."""
    model = getattr(standard_copy(), name)
    function = FunctionType(model.__code__, vars(standard) | replaced)
    function.__kwdefaults__ = model.__kwdefaults__
    return function


def _keeping_real_processes(popen: Any, input: Any, timeout: float | None) -> Any:
    """Wrap a patched ``Popen``, so that a timeout ends the tree of any real process that it starts.

    There are three cases, from the one in which we can do least:

    - ``popen`` is no subclass of the real class. We can only extend the ``kill`` of what it
      returns.
    - It has its own way to spawn or wait, which must be used. We put our ``Popen`` among its bases.
    - It leaves spawning and waiting alone, so the engine can run the process.
    """
    classes = popen.__mro__ if isinstance(popen, type) else ()
    base = next((each for each in classes if is_original("Popen", each)), None)
    if base is None:
        return partial(_replaced_popen.with_kill_of_the_tree, popen, _is_standard_process)
    changed = {name for each in classes[: classes.index(base)] for name in vars(each)}
    # A test that has replaced the class and also mocked any method of it expects that to be called.
    methods = [n for n, each in vars(standard_copy().Popen).items() if type(each) is FunctionType]
    is_mocked = _has_patched_method(base, [name for name in methods if hasattr(base, name)])
    if is_mocked or not changed.isdisjoint(_SUPERVISING):
        return _replaced_popen.with_ours_beneath(popen, popen_extending(base))
    return partial(_replaced_popen.run_by_the_engine, popen, base, input, timeout)


def _is_standard_process(process: Any) -> bool:
    return is_original("Popen", type(process)) and getattr(process, "pid", None) is not None


def _drop_in(module: ModuleType = sys.modules["cuprum.subprocess"]) -> Any:
    """The ``cuprum.subprocess`` module, which is still being imported when this file is loaded."""
    return module

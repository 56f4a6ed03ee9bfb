"""Sends the standard ``subprocess`` module to the simulator, for ``simulate(subprocess=True)``.

Calls of ``run`` and its five relatives become simulated runs. A
``Popen`` hands out real pipes and a real pid, so its script is acted out by a real process.
"""

import errno
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuprum._engine.errors import CannotStart
from cuprum._engine.plan import Environment, StagePlan
from cuprum._system.engines import current_engine
from cuprum.subprocess import _functions
from cuprum.subprocess._module import FUNCTIONS
from cuprum.subprocess._popen import may_start
from cuprum.subprocess._running import PopenArguments, argv_of
from cuprum.testing._actor import argv_for
from cuprum.testing._real import unsimulated
from cuprum.testing._virtual import VirtualEngine

# These are saved at import, since a test may replace them with mocks before it simulates.
_REDIRECTED = {getattr(subprocess, name): getattr(_functions, name) for name in FUNCTIONS}
_POPEN = subprocess.Popen

_lock = threading.Lock()
"""Held while a block opens or closes. Without it, a second thread could get into its block while
the first had patched only half of the module, and so start a real program."""
_blocks: list[object] = []
"""One entry for each ``serving_subprocess`` block that is open. The first block to open patches the
module. Blocks may close in any order, so whichever closes last undoes the patches."""
_undo = ExitStack()


@contextmanager
def serving_subprocess() -> Iterator[None]:
    """Patch the standard module in place, which also covers ``from subprocess import run``."""
    try:
        with _lock:
            _blocks.append(None)
            if len(_blocks) == 1:
                for function, ours in _REDIRECTED.items():
                    _redirect(function, ours)
                for popen in {_POPEN, subprocess.Popen}:  # gevent puts another class there.
                    if isinstance(popen, type) and "__init__" in vars(popen):
                        _change(popen, "__init__", _serving(vars(popen)["__init__"]))
        yield
    finally:
        with _lock:
            _blocks.pop()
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
    """Set an attribute, and arrange for ``_undo`` to restore it."""
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _serving(original: Callable[..., None]) -> Callable[..., None]:
    """Return a ``Popen.__init__`` that starts an actor in place of the program, and records it."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if may_start.get() or not isinstance(engine := current_engine(), VirtualEngine):
            return original(self, *args, **kwargs)
        given, dispatcher = PopenArguments(*args, **kwargs), engine.system.dispatcher
        cwd = None if given.cwd is None else os.fsdecode(given.cwd)
        env = Environment(given.env is None, given.env or {})
        argv = argv_of(given, given.args)
        stage = StagePlan(argv, argv, {}, cwd, env, popen=vars(given), is_subprocess_call=True)
        dispatcher.ask(stage)
        try:
            steps = dispatcher.steps(stage, call := engine.system.new_call(stage, []))
        except CannotStart:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0]) from None
        options = dict(vars(given))
        if steps is not None:
            # As for a simulated process, the directory and the user need not exist.
            options |= dict.fromkeys(("executable", "shell", "env", "user", "group"))
            options |= {"args": argv_for(steps), "cwd": cwd if os.path.isdir(cwd or "") else None}
        unsimulated(original, self, **options)
        self.args, call.pid = given.args, self.pid
        dispatcher.calls.append(call)
        dispatcher.popens.append((call, self))

    return __init__

"""``shell_session``: scripts that take turns, each starting where the last one left off."""

import errno
import os
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from typing import Any, Self, Unpack

from cuprum._command import arguments
from cuprum._command.command import Argument
from cuprum._core.events import Stopped
from cuprum._engine.system import Callback, CannotStart
from cuprum._host import event_loops
from cuprum._host.unskippable import unskippable
from cuprum._live.process import Process
from cuprum._live.start import Starting
from cuprum._options.budget import innermost
from cuprum._options.options import BlockingOptions, Options
from cuprum._options.routing import refuse_for_many_runs, route, route_for_any_command
from cuprum._options.scope import current_scope
from cuprum._options.settings import Settings
from cuprum._results.errors import ProgramNotFound
from cuprum._results.result import Result
from cuprum._run.attempts import Attempts
from cuprum._run.prepare import secrets_of
from cuprum._run.run import finish
from cuprum._run.waiting import Steps, drive, drive_to_the_end
from cuprum._session.bash import State
from cuprum._session.keeper import Keeper
from cuprum._session.script import Script
from cuprum._system.engines import current_engine

if sys.platform != "win32":
    from cuprum._system.posix.programs import locate

_NOT_FOR_DETACHED = ("timeout", "idle_timeout", "idle_on")


def shell_session(**options: Unpack[Options]) -> "ShellSession":
    """A bash for the length of a ``with`` or ``async with`` block.

    Its directory, variables, functions, aliases and options carry over from script to script.
    ``options`` are defaults for each. Leaving the block stops all that the scripts have started.
    """
    return ShellSession(dict(options))


def _find_bash() -> str:
    """Not by ``shutil.which``, which would swallow a signal handler's ``TimeoutError``."""
    if sys.platform != "win32":
        try:
            return locate("bash", os.environ)
        except CannotStart:
            what = "shell_session needs bash, which was not found in PATH"
            raise ProgramNotFound(what, result=None, errno=errno.ENOENT, filename="bash") from None
    raise ValueError("shell_session is not available on Windows")


class _Turns:
    """Those who want to run a script, in order. Any thread or task may join."""

    def __init__(self) -> None:
        self.engine = current_engine()
        self.listeners: list[Callback] = []
        self._queues: dict[int, list[tuple[int, object]]] = {}

    @property
    def _queue(self) -> list[tuple[int, object]]:
        """One for each process, since the threads that were waiting do not survive a fork."""
        return self._queues.setdefault(os.getpid(), [])

    @contextmanager
    def place(self, blocking: bool) -> Iterator[Steps[None]]:
        """It gives the steps that wait for the turn, which lasts until the block is left."""
        mine, queue = (threading.get_ident(), object()), self._queue
        if blocking and any(thread == mine[0] for thread, _ in queue.copy()):
            raise RuntimeError("this thread is already in a script of this session")

        def wait() -> Steps[None]:
            while queue[0] is not mine:
                yield None

        try:
            queue.append(mine)
            yield wait()
            self._leave(mine)  # Not in a ``finally``, whose own first line an exception could skip.
        except BaseException:
            self._leave(mine)
            raise

    def _leave(self, entry: tuple[int, object]) -> None:
        if entry in self._queue:
            self._queue.remove(entry)
        for listener in self.listeners.copy():
            listener()


class ShellSession:
    """What :func:`shell_session` returns. Any thread or task may use it; scripts take turns."""

    def __init__(self, options: dict[str, Any]) -> None:
        settings = Settings("shell_session", options)
        outputs = {
            k: v
            for k, v in options.items()
            if k in ("input", "stdout", "stderr", "encoding", "errors")
        }
        shared = Settings("shell_session", {**outputs, "retry": None})
        refuse_for_many_runs(shared, route_for_any_command(shared, live=False), "script")
        self._bash = _find_bash()
        self._turns = _Turns()
        self._refuse_simulation()
        self._scope_env = current_scope.get().env
        self._defaults = {**options, "env": dict(self._scope_env + settings.env)}
        self._secrets = set(secrets_of((), settings))
        self._state = State(
            arguments.absolute(
                arguments.within(current_scope.get().cwd, settings.cwd) or os.getcwd()
            )
        )
        self._unwinds = False
        self._keeper = Keeper(self._bash, options)
        self._detached: list[Process] = []
        self._current: Attempts | None = None
        self._is_entered = False
        self._exit: object = None

    @property
    def cwd(self) -> str:
        """The directory in which the next script starts."""
        return self._state.cwd

    async def run(self, script: str, /, *args: Argument, **options: Unpack[Options]) -> Result:
        """Run a script, which gets ``args`` as ``$1...``. Its ``cwd`` and ``env`` are its own."""
        from cuprum._run import awaiting

        await awaiting.checkpoint_if_cancelled()
        with self._turns.place(blocking=False) as wait:
            await awaiting.drive(self._turns, wait)
            with self._attempt(script, args, dict(options), on_event_loop=True) as attempts:
                return await finish(attempts)

    def run_sync(
        self, script: str, /, *args: Argument, **options: Unpack[BlockingOptions]
    ) -> Result:
        with self._turns.place(blocking=True) as wait:
            drive(self._turns, wait)
            with self._attempt(script, args, dict(options), on_event_loop=False) as attempts:
                attempts.settings.refuse_async_input()
                drive_to_the_end(attempts, attempts.whole_run())
                return attempts.checked_result()

    def detach(
        self, script: str, /, *args: Argument, **options: Unpack[BlockingOptions]
    ) -> Process:
        """Start a script in the present state, beside the others, until the block is left.

        It changes nothing in the session, and the session's timeouts do not apply to it.
        """
        defaults = {k: v for k, v in self._defaults.items() if k not in _NOT_FOR_DETACHED}
        with closing(self._script(script, args, defaults, dict(options))) as prepared:
            process = Starting(prepared.command, prepared.settings)._enter(None, detached=True)
        process._handle.run.is_in_main_block = self._unwinds
        self._detached = [each for each in self._detached if each._handle.result is None]
        self._detached.append(process)
        return process

    def __enter__(self) -> Self:
        self._is_entered = True
        self._unwinds = threading.current_thread() is threading.main_thread()
        return self

    @unskippable
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._back_out(error, is_clean=error is None)
        self._exit = None
        self._raise_for_lost_output(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    @unskippable
    def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> Coroutine[Any, Any, None]:
        # Not a coroutine itself, since the guard acts as soon as this call returns.
        try:
            self._exit = None
            return self._close(error)
        except BaseException:
            self._back_out(None)
            raise

    def __repr__(self) -> str:
        return f"<ShellSession in {self.cwd!r}>"

    async def _close(self, error: BaseException | None) -> None:
        from cuprum._run import awaiting

        try:
            if event_loops.in_task():
                async with AsyncExitStack() as stack:
                    for process in self._begin_closing(error is None):
                        steps = process._run.ending(None, is_clean=error is None)
                        stack.push_async_callback(awaiting.drive_to_the_end, process._handle, steps)
            else:  # Its coroutine is being thrown away, or we were forked.
                self._back_out(None)
        except BaseException:  # A signal handler may have raised before a stop had begun.
            self._back_out(None)
            raise
        self._raise_for_lost_output(error)

    def _back_out(self, error: BaseException | None, is_clean: bool = False) -> None:
        """It is called again if an exception cuts it short."""
        for process in reversed(self._begin_closing(is_clean)):
            drive_to_the_end(process._handle, process._run.ending(None, is_clean))

    def _begin_closing(self, is_clean: bool) -> list[Process]:
        """What is to be stopped, last first. The keeper must not signal a detached run again."""
        self._is_entered, self._state = False, State(self.cwd)
        if (current := self._current) is not None and current.handle is not None:
            current.handle.handover.tell(
                Stopped(current.engine.now())
            )  # In another thread or task.
        for process in self._detached:
            process._handle.leave(None, is_clean)
        return [*self._keeper.processes, *self._detached]

    def _raise_for_lost_output(self, error: BaseException | None) -> None:
        for process in self._detached if error is None else ():
            if (lost := process._run.lost_output()) is not None:
                raise lost

    def _refuse_simulation(self) -> None:
        if not current_engine().threaded:
            raise ValueError("shell_session needs a real bash, so it cannot be simulated")

    def _script(
        self,
        text: str,
        args: tuple[Argument, ...],
        defaults: dict[str, Any],
        options: dict[str, Any],
    ) -> Script:
        if not self._is_entered:
            raise RuntimeError("a shell session runs scripts only inside its `with` block")
        self._refuse_simulation()
        # A scope that was entered inside the session is like the script's own ``env``.
        scoped, known = current_scope.get().env, self._scope_env
        later = scoped[len(known) :] if scoped[: len(known)] == known else scoped
        options["env"] = dict(later + arguments.overlay("env", options.get("env")))
        script = Script(self._bash, self._state, text, args, defaults, options)
        # A secret that one script was given may sit in a variable that a later one prints.
        self._secrets |= secrets_of((script.command,), script.settings)
        script.settings.secrets |= self._secrets
        script.settings.session_secrets = self._secrets
        if not script.settings.dry_run:
            script.settings.outer_run = self._keeper.mark()
            self._keeper.processes[-1]._handle.run.is_in_main_block = self._unwinds
        return script

    @contextmanager
    def _attempt(
        self, text: str, args: tuple[Argument, ...], options: dict[str, Any], on_event_loop: bool
    ) -> Iterator[Attempts]:
        with closing(self._script(text, args, self._defaults, options)) as script:
            commands, budget = (script.command,), innermost.get()
            routes = route(commands, script.settings, live=False)
            attempts = Attempts(commands, script.settings, routes, budget, on_event_loop)
            try:
                self._current = attempts
                yield attempts
            finally:
                self._current = None
                if self._is_entered:
                    self._state = script.state_after()

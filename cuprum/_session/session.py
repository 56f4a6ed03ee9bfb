"""``shell_session``: scripts that take turns, each starting where the last one left off.

A session has no long-lived bash. Each script is an ordinary run of a new bash, which loads the
session's *state* (its directory, variables, functions and so on), runs the script, and saves the
state again. ``script.py`` prepares that run. This file decides when a script may run, whose state
the session keeps, and what happens when the ``with`` block is left.

A script's background jobs may outlive it, so the session also has a :class:`CleanupRun`, through
which it stops them all at the end.

Scripts from ``run`` and ``run_sync`` wait in a queue, so only one of them runs at a time. Detached
scripts run beside them, and the session takes no lock. ``ShellSession._latest`` says which one
script may replace the state when it ends. A state is immutable and is replaced by one assignment,
so a thread that prepares a script gets the old state or the new, and never a mixture.
"""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from cuprum._command import arguments
from cuprum._command.command import Argument, cmd
from cuprum._command.via import pool_of
from cuprum._core.cuts import cut_of_run
from cuprum._core.requests import InputProgress
from cuprum._core.state import Outcome, RunPhase
from cuprum._core.verdict import unconfirmed_stages
from cuprum._engine.errors import CannotStart
from cuprum._engine.plan import Environment, remote_mark
from cuprum._host import event_loops
from cuprum._host.threads import in_main_thread
from cuprum._live.process import Process
from cuprum._live.reading import Streams, this_waiter
from cuprum._live.start import begin_detached, is_leaving_time_limited, plan_live_run
from cuprum._options.budget import current_budget
from cuprum._options.checks import flag
from cuprum._options.following import context_outside_blocks
from cuprum._options.options import Options
from cuprum._options.routing import refuse_for_many_runs, routes_for
from cuprum._options.settings import Settings, current_scope
from cuprum._options.values import DEVNULL, PIPE
from cuprum._remote.planning import refuse_local_options, remote_directory_of, via_of
from cuprum._results.errors import ConnectionFailed, CuprumError, ProgramNotFound
from cuprum._results.result import Result
from cuprum._run.api import complete, new_invocation
from cuprum._run.invocation import Invocation
from cuprum._run.planning import plan_run, secrets_of
from cuprum._run.request import RunRequest
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, Turns, drive, drive_to_the_end
from cuprum._session.script import FOR_THE_WHOLE_SESSION, Bash, PreparedScript
from cuprum._session.state import ShellState, is_variable
from cuprum._system.engines import current_engine

if sys.platform != "win32":
    from cuprum._system.posix.spawn import locate

_STREAM_OPTIONS = ("input", "stdout", "stderr", "encoding", "errors")
_NOT_FOR_DETACHED = ("timeout", "idle_timeout", "idle_on")
"""The session's options that a detached script does not inherit."""
_FOR_THE_EXIT_TRAP = (*FOR_THE_WHOLE_SESSION, "env", "grace", "drain")
"""The session's options that apply to the last script, which runs the EXIT trap."""


def shell_session(**options: Unpack[Options]) -> "ShellSession":
    """Open a bash session for the length of a ``with`` or ``async with`` block.

    The block gives you a :class:`ShellSession`. The working directory, variables, functions,
    aliases and shell options carry over from each script to the next. ``options`` are the defaults
    for each script. Leaving the block stops everything that the scripts have started.
    """
    return ShellSession(dict(options))


def _find_bash() -> str:
    """Look bash up in PATH. ``shutil.which`` would swallow a signal handler's ``TimeoutError``."""
    if sys.platform != "win32":
        try:
            return locate("bash", Environment(True, {}))
        except CannotStart:
            what = "shell_session needs bash, which was not found in PATH"
            raise ProgramNotFound(what, result=None, errno=errno.ENOENT, filename="bash") from None
    raise ValueError("shell_session is not available on Windows")


def _until(condition: Callable[[], bool]) -> Steps[None]:
    """Wait until the condition holds. It is tested again each time that the waiter is woken."""
    while not condition():
        yield None


class ShellSession:
    """A shell that remembers its state between scripts. You get one from :func:`shell_session`.

    Any thread or task may use it, and their scripts take turns.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        settings = Settings("shell_session", options)
        outputs = {k: v for k, v in options.items() if k in _STREAM_OPTIONS}
        shared = Settings("shell_session", outputs)
        refuse_for_many_runs(shared, routes_for(shared), "script")
        self._turns = Turns(current_engine(), [])
        self._bash: Bash | None = None
        """None in a simulation, which has no real bash and needs no clean-up run."""
        via = via_of(cmd("bash"), settings)
        options = {**options, "via": via}
        self._scripts_via = via and via.connect()
        """Keeps the scripts' connections. It is never entered, since there may be no script."""
        if self._scripts_via is not None:
            pool_of(self._scripts_via).is_open = True
        self._allowed_vias = via, current_scope.get().options.get("via")
        """What a scope's ``via`` may be when a script runs: either the session's own, or that of
        the scope in which the session was made."""
        jobs_file = f"cuprum-jobs-{os.urandom(8).hex()}"
        # The engine is threaded unless this is a simulation.
        if current_engine().threaded and via is not None:
            refuse_local_options(cmd("bash"), settings)
            self._bash = Bash("bash", f"/tmp/{jobs_file}")
        elif current_engine().threaded:
            directory = arguments.absolute(os.environ.get("TMPDIR") or "/tmp")
            inherited = os.environ if settings.inherit_env else ()
            passed_on = {name: os.environ[name] for name in inherited if not is_variable(name)}
            self._bash = Bash(_find_bash(), f"{directory}/{jobs_file}", passed_on)
        self._cleanup_run = CleanupRun(self._bash, options)
        self._grace = None if settings.grace is None else settings.grace / 1e9
        self._scope_env = current_scope.get().env
        env = dict(self._scope_env + settings.env)
        self._defaults = {**options, "via": self._scripts_via, "env": env}
        self._secrets = set(secrets_of((), settings))
        directory = arguments.within(current_scope.get().cwd, settings.cwd) or os.getcwd()
        self._state = ShellState(arguments.absolute(directory))
        if via is not None:
            # A relative directory is joined to its scope's when the first script is planned.
            cwd = remote_directory_of(cmd("bash"), settings) or "."
            self._state = ShellState(cwd if os.path.isabs(cwd) else settings.cwd or ".")
        self._latest: PreparedScript | None = None
        """The script whose state the session will take when it ends, or None. It is the last to
        have begun, not counting those that were detached without ``remember``."""
        self._detached: dict[Run, Streams] = {}
        """The detached scripts. Any thread may detach one, so every loop goes over a copy."""
        self._current: Invocation | None = None
        """The call of ``run`` or ``run_sync`` whose turn it is, so that closing can stop it."""
        self._exit_trap: Run | None = None
        self._is_entered = self._in_main_block = False

    @property
    def cwd(self) -> str:
        """The directory in which the next script starts."""
        return self._state.cwd

    async def run(self, script: str, /, *args: Argument, **options: Unpack[Options]) -> Result:
        """Run a script in the session, and return its :class:`Result`.

        The script gets ``args`` as ``$1``, ``$2`` and so on. A ``cwd`` or ``env`` that you give
        here applies to this script alone.
        """
        from cuprum._run import awaiting

        await awaiting.checkpoint_if_cancelled()
        with self._turns.place() as is_my_turn:
            await awaiting.drive(self._turns, _until(is_my_turn))
            with self._call(script, args, dict(options), on_event_loop=True) as call:
                return await awaiting.complete(call)

    def run_sync(self, script: str, /, *args: Argument, **options: Unpack[Options]) -> Result:
        """The blocking form of :meth:`run`."""
        # A callback or a signal handler has called us in the middle of this thread's own call. It
        # would wait for ever for that call's turn to end.
        if self._turns.has_this_thread():
            raise RuntimeError("this thread is already in a script of this session")
        with self._turns.place() as is_my_turn:
            drive(self._turns, _until(is_my_turn))
            with self._call(script, args, dict(options), on_event_loop=False) as call:
                return complete(call)

    def detach(
        self,
        script: str,
        /,
        *args: Argument,
        remember: bool = False,
        **options: Unpack[Options],
    ) -> Process:
        """Start a script that runs alongside the others, and return its :class:`Process`.

        The script starts with the session's present state, and is stopped when you leave the
        session's block. The session's timeouts do not apply to it, and it changes nothing in the
        session. With ``remember=True``, its changes are kept when it ends, unless another script
        has started in the meantime.
        """
        defaults = {k: v for k, v in self._defaults.items() if k not in _NOT_FOR_DETACHED}
        prepared = self._script(script, args, defaults, dict(options), flag("remember", remember))
        with ExitStack() as stack:
            stack.callback(prepared.close)
            planned = plan_live_run(self._request(prepared))
            run = Run(planned, in_main_block=self._in_main_block)
            streams = Streams(run)
            self._detached[run] = streams
            # Forget the scripts that are over, or a long session would keep all their output.
            for each in self._detached.copy():
                if each.result is not None and not _owes_an_error(each):
                    self._detached.pop(each, None)
            self._latest = prepared if remember else self._latest
            process = begin_detached(run, streams)
            if remember:  # Its files are needed until it ends.
                stack.pop_all()
            return process

    def __enter__(self) -> Self:
        self._is_entered, self._in_main_block = True, in_main_thread()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An ExitStack goes on to stop the other runs even if one wait is interrupted.
        with ExitStack() as stack:
            if self._scripts_via is not None:
                stack.push(self._scripts_via)
            for run, steps in self._begin_closing(error):
                stack.callback(drive_to_the_end, run, steps)
        self._raise_unseen(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        from cuprum._run import awaiting

        # We cannot await if the coroutine is being garbage-collected, or in a forked child.
        if not event_loops.in_task():
            return self.__exit__(kind, error, traceback)
        async with AsyncExitStack() as stack:
            if self._scripts_via is not None:
                stack.push_async_exit(self._scripts_via)
            for run, steps in self._begin_closing(error):
                limited = is_leaving_time_limited(run, error)
                stack.push_async_callback(awaiting.drive_to_the_end, run, steps, shielded=limited)
        self._raise_unseen(error)

    def __repr__(self) -> str:
        return f"<ShellSession in {self.cwd!r}>"

    def _begin_closing(self, error: BaseException | None) -> list[tuple[Run, Steps[None]]]:
        """Refuse further scripts, and list the runs to finish, each with the steps that do that.

        The caller puts them on an exit stack, which takes the last first. So the EXIT trap runs
        first, then the detached scripts are stopped, and last the clean-up run. That run's search
        finds the detached scripts' processes too, so if it came earlier they would be signalled
        twice.
        """
        exit_trap = self._plan_exit_trap()
        # With ``_latest`` cleared, a script that ends later does not replace the state.
        self._is_entered, self._state, self._latest = False, ShellState(self.cwd), None
        # A script that is still running belongs to another thread or task, which will wait for it.
        # That thread may clear ``_current`` at any moment, so we read the attribute only once.
        if (current := self._current) is not None:
            current.stop()
        for streams in self._detached.copy().values():
            streams.note_end_of_block(this_waiter())
        runs = [*self._cleanup_run.runs, *self._detached]
        return [*((run, self._until_closed(run, error)) for run in runs), *exit_trap]

    def _plan_exit_trap(self) -> list[tuple[Run, Steps[None]]]:
        """Prepare a last script, ``exit``, if the session has an EXIT trap to run.

        The list is empty if there is no trap, or if we are a forked child and the session is our
        parent's. It is also empty while the script in ``_latest`` is running, since that script has
        the trap too.
        """
        is_ours = any(not run.tree.is_inherited for run in self._cleanup_run.runs)
        if not (self._state.has_exit_trap and is_ours) or self._latest is not None:
            return []
        defaults = {k: v for k, v in self._defaults.items() if k in _FOR_THE_EXIT_TRAP}
        options = {"stdout": DEVNULL, "stderr": DEVNULL, "timeout": self._grace}

        def prepare() -> tuple[PreparedScript, Run]:
            script = PreparedScript(
                self._bash, self._state, "exit", (), defaults, options, remembers=True
            )
            return script, Run(plan_run(self._request(script)))

        # Plan it outside the caller's scopes and budgets, so that it runs even if a budget has run
        # out or a scope has asked for a dry run.
        script, run = context_outside_blocks().run(prepare)
        self._exit_trap = run

        def steps() -> Steps[None]:
            with closing(script):
                run.begin()
                yield from run.until_left(None)

        return [(run, steps())]

    def _until_closed(self, run: Run, error: BaseException | None) -> Steps[None]:
        # Tell all the detached scripts to stop at once, so that their grace periods overlap.
        for each in self._detached.copy() if run in self._detached else [run]:
            each.end_block(is_failed=error is not None)
        yield from run.until_left(None)

    def _raise_unseen(self, error: BaseException | None) -> None:
        """Once the session has closed, raise any error that the user has had no chance to see.

        ``error`` is the exception that is leaving the block, if any. Only an exception from the
        user's own code is raised over it.
        """
        for run in self._cleanup_run.runs:
            # A signal handler may have raised while the end of the clean-up run was being logged.
            if run.user_code.error is not None:
                run.checked_result()
        for run in self._cleanup_run.runs if error is None else ():
            if run.result is not None and unconfirmed_stages(run.state):
                what = "the remote side did not confirm that the session's background jobs are gone"
                raise ConnectionFailed(what, result=run.result)
        trap = self._exit_trap and self._exit_trap.result
        if error is None and trap and trap.outcome is Outcome.TIMED_OUT:
            what = "the session's EXIT trap was cut short when the grace ran out; raise grace"
            raise CuprumError(what, result=trap)
        for run in self._detached.copy() if error is None else ():
            if run.result is not None and _owes_an_error(run):
                run.checked_result()

    def _script(
        self,
        text: str,
        args: tuple[Argument, ...],
        defaults: dict[str, Any],
        options: dict[str, Any],
        remembers: bool,
    ) -> PreparedScript:
        """Check that a script may run now, and prepare it from the session's present state."""
        if not self._is_entered:
            raise RuntimeError("a shell session runs scripts only inside its `with` block")
        if current_engine().threaded != (self._bash is not None):
            raise ValueError("a shell_session and its scripts must both be simulated, or neither")
        if current_scope.get().options.get("via") not in self._allowed_vias:
            raise ValueError(
                "via is for shell_session(), and a later scope cannot move its scripts"
            )
        # Variables from a scope that was entered inside the session apply to this script alone, as
        # its own ``env`` does. Those of earlier scopes are already in the session's defaults.
        scoped, known = current_scope.get().env, self._scope_env
        later = scoped[len(known) :] if scoped[: len(known)] == known else scoped
        options["env"] = dict(later + arguments.overlay("env", options.get("env")))
        return PreparedScript(
            self._bash, self._state, text, args, defaults, options, remembers=remembers
        )

    def _request(self, script: PreparedScript) -> RunRequest:
        """The request for one script's run.

        All scripts share one set of secrets, since one may store a secret in a variable that a
        later one prints.
        """
        cleanup = self._cleanup_run
        return RunRequest(
            (script.command,),
            script.settings,
            outer_run=None if script.settings.dry_run else cleanup.mark(self._in_main_block),
            secrets=self._secrets,
            session_payload=script.session_payload,
            amend=partial(self._take_state, script),
        )

    def _take_state(self, script: PreparedScript, result: Result, remote_saved: bytes) -> Result:
        """Keep the state that a script has saved, and note in its result what did not carry over.

        The run calls this as it builds the result, before anyone sees that. Two threads that wait
        for one run may both get here (see ``Run._conclude``). The first clears ``_latest``, so
        ``is_carried`` is what tells the second that the state was kept. Each closes the script's
        files only after it has read them, which ``Channel.saved`` relies on.
        """
        state, lost = script.outcome(result.returncode, remote_saved)
        if self._latest is script:
            script.is_carried = True
            self._state, self._latest = state, None
        if script.remembers and not script.is_carried:
            lost = ("everything",)
        script.close()
        return replace(result, not_carried=lost) if lost else result

    @contextmanager
    def _call(
        self, text: str, args: tuple[Argument, ...], options: dict[str, Any], on_event_loop: bool
    ) -> Iterator[Invocation]:
        """Prepare the call for a script whose turn has come, and make it the current one."""
        with closing(self._script(text, args, self._defaults, options, True)) as script:
            planned = plan_run(self._request(script)._replace(budget=current_budget.get()))
            try:
                self._latest = script
                self._current = new_invocation(planned, on_event_loop=on_event_loop)
                yield self._current
            finally:
                self._current = None
                if self._latest is script:  # There is no result, as in a dry run.
                    self._state, self._latest = script.outcome(None)[0], None


def _owes_an_error(run: Run) -> bool:
    """True if a detached script has ended with an error that leaving the block has to raise.

    A script that had all its input, and so was waited for, is part of the block's own work. So is
    one that we had to cut short. Their errors must not be lost.
    """
    has_had_its_input = run.input.progress in (InputProgress.CLOSED, InputProgress.GIVEN)
    must_be_checked = has_had_its_input or cut_of_run(run.state) is not None
    return must_be_checked and not run.is_error_seen and run.error() is not None


# The clean-up run

_SHARED_OPTIONS = ("grace", "drain", "stop_signal", "spare", "via")
_CLEANUP_SCRIPT = (
    """trap '[[ ! -e $1 ]] || { trap "" TERM; command -p rm -f -- "$1"; }' EXIT; read line"""
)
"""The clean-up run waits on its stdin, and removes the jobs file, ``$1``, as it exits."""


class CleanupRun:
    """An extra run that makes sure that a session's background jobs end when the session does.

    A job may outlive the script that started it, so that script's run cannot clean it up. The
    session therefore starts one extra run, a bash that only waits on its stdin. A run finds its
    processes by its *mark*, an id in their environment, and every script carries this run's mark as
    well as its own. So stopping this run finds and stops every job that the scripts have left. If
    the user's program dies, the watcher finds the jobs in the same way.

    The run is started when the first script needs it.
    """

    def __init__(self, bash: Bash | None, options: dict[str, Any]) -> None:
        self.runs: list[Run] = []
        """The last is the current run. Another is added if a script finds that one not running, as
        when an earlier script has killed it. The session stops all of them when it ends."""
        self._bash = bash
        self._options = {name: options[name] for name in _SHARED_OPTIONS if name in options}

    def mark(self, in_main_block: bool) -> str | None:
        """The mark for the next script to carry. This starts the run if it is not running."""
        if self._bash is None:
            return None
        if not self.runs or self.runs[-1].state.phase is not RunPhase.RUNNING:
            # Start it in an empty context, so that the caller's scopes and observers ignore it.
            context_outside_blocks().run(self._start, self._bash, in_main_block)
        plan = self.runs[-1].plan
        return remote_mark(plan.run_id, 0) if plan.policy.remote else plan.run_id

    def _start(self, bash: Bash, in_main_block: bool) -> None:
        idle = cmd(bash.program, "-c", _CLEANUP_SCRIPT, "cuprum-session", bash.jobs_file, cwd="/")
        streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
        is_remote = self._options.get("via") is not None  # Then bash is found in the remote PATH.
        options = {**self._options, **streams, "leftovers": "all", "inherit_env": is_remote}
        planned = plan_live_run(RunRequest((idle,), Settings("shell_session", options)))
        self.runs.append(run := Run(planned, in_main_block=in_main_block))
        begin_detached(run)

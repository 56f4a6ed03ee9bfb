"""Turns commands and settings into a plan, in one pass over the stages.

A ``Plan`` is the plain data that the engine needs: each stage's arguments, environment and
descriptors, and the files and pipes to open. A *stage* is one command of a pipeline, or one that
``as_file`` has put into an argument. Whatever can be refused before a spawn is refused here, so a
mistake starts nothing.

Most of the decisions are about output. A *writer* is a destination to which the caller's side
passes on what we read from a pipe. Output is *spooled* if it is held back until the run's last
attempt has ended, so that its destination gets one attempt's output in one piece.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, cast

from cuprum._command import arguments, attributes
from cuprum._command.attributes import ids_for, login_variables, pwd_variable, revealed
from cuprum._command.command import (
    Command,
    CommandSpec,
    FileArgument,
    FixedData,
    Pipeline,
    parts_of,
    secrets_of_command,
    shown_argv,
    spec_of,
)
from cuprum._command.composition import Node, Transform, flatten
from cuprum._command.secrets import mask, reveal, secrets_among
from cuprum._command.via import Via
from cuprum._core.state import CleanupScope, Policy
from cuprum._engine.plan import (
    MARK_VARIABLE,
    Connection,
    Environment,
    FileArgumentPlan,
    FilePlan,
    OutputPlan,
    Plan,
    Route,
    StagePlan,
)
from cuprum._engine.system import Function
from cuprum._io.delivery import OutputLog
from cuprum._io.sinks import SharedOutput
from cuprum._io.transforming import apply
from cuprum._options.budget import BudgetClock
from cuprum._options.destinations import identity_of, is_overwritten, is_own_stream, status_behind
from cuprum._options.routing import OutputRoute, Routes, output_route, routes_for
from cuprum._options.settings import Settings
from cuprum._remote.planning import remote_stage, via_of
from cuprum._results.result import Result
from cuprum._run.observers import wants_process_events
from cuprum._run.pipefail import with_pipefail
from cuprum._system.engines import current_engine

LIVE_KEEP = (64 << 10, 64 << 10)
"""How many bytes of the head and of the tail we capture of a live process that has no ``keep``."""
_NOWHERE = Connection(Route.DEVNULL)
_TOKEN = os.urandom(4).hex()
"""The random part of our run ids, which sets them apart from those of others with the same pid."""
_serial = count(1)
_attributes_of = attrgetter("pass_fds", "user", "group", "extra_groups", "umask")


class RunRequest(NamedTuple):
    """What the caller asks for. The fields after ``settings`` are for our own entry points."""

    commands: tuple[Command, ...]
    settings: Settings
    budget: BudgetClock | None = None
    live: bool = False
    """Whether the caller gets a ``Process``."""
    shared_output: SharedOutput | None = None
    """What keeps the output of a batch's overlapping runs from mixing. They all share one."""
    outer_run: str | None = None
    """For a shell session's script, the id of the run that adopts its background jobs."""
    secrets: set[str] | None = None
    """A shell session's set of secrets, which all its scripts share and add to."""
    session_payload: bytes | None = None
    """The state that a remote shell session sends to its script. See ``RemotePlan.given``."""
    amend: Callable[[Result, bytes], Result] | None = None
    """A function that may replace the result before anyone sees it, through which a shell session
    collects a script's state. Its second argument is what a remote script has saved."""
    routes: Routes | None = None
    """Where the streams go, if that is not to be worked out from ``settings``.
    ``cuprum.subprocess`` routes them by the rules of ``Popen``, and a retry keeps the first
    attempt's routes."""
    popen: Mapping[str, Any] | None = None
    """For a call of ``cuprum.subprocess``, the arguments that go straight to ``Popen``."""
    log: OutputLog | None = None
    """For a durable run, the log that stores the output in place of the capture."""


class PlannedRun(NamedTuple):
    """A plan, and beside it the caller's own objects, which a plan cannot hold."""

    request: RunRequest
    plan: Plan
    routes: Routes
    writers: list[tuple[object, ...]]
    """For each of the plan's outputs, where the caller's side passes it on. A ``FilePlan`` there is
    one of the plan's files."""
    spooled: tuple[object, ...]
    """Further writers of stdout, which get nothing until the last attempt has ended."""
    functions: dict[int, Function]
    """The code of each stage that is a Python function, by the stage's index."""
    secrets: set[str]
    """The secrets to mask. The set grows as secrets are sent as input, so loop over a copy."""
    is_skipped: bool
    """Whether ``dry_run`` applies, so that the run is to be printed and not started."""

    def under(self, budget: BudgetClock | None) -> "PlannedRun":
        """A copy of the planned run that follows that budget in place of its own."""
        plan = self.plan._replace(has_budget=budget is not None)
        return self._replace(request=self.request._replace(budget=budget), plan=plan)


_USUAL_SETTINGS = {"given", "scope", "secrets", "timeout", "check", "label", "cwd", "env"}
_USUAL_REQUEST = RunRequest((), cast(Settings, None))[3:]
_USUAL_SPEC = CommandSpec(())[5:]
_MOST_REMEMBERED = 256
_usual_plans: dict[object, tuple[Plan, Routes, list[tuple[object, ...]]]] = {}
"""The plans of earlier runs, by ``_key_if_usual``. Planning takes a tenth of a short run."""


def plan_run(request: RunRequest, *, attempt: int = 1) -> PlannedRun:
    """Plan a run, or raise for a bad request. ``attempt`` counts from 1 under ``retry``."""
    run_id = f"{_TOKEN}-{os.getpid()}-{next(_serial)}"  # A fork copies all but the pid.
    # A run's id in this variable is its *mark*, by which we find its processes even after they have
    # left their session. We keep the marks that we have inherited, so that the runs around this
    # program can find these processes too.
    marks = os.environ.get(MARK_VARIABLE), request.outer_run, run_id
    mark, scope = {MARK_VARIABLE: " ".join(filter(None, marks))}, request.settings.scope
    this_run: dict[str, Any] = {
        "run_id": run_id,
        "allowed": scope.allowed,
        "has_budget": request.budget is not None,
        "observed": wants_process_events(scope.observers, request.popen is not None),
    }
    if usual := _usual_plans.get(key := _key_if_usual(request)):
        (stage,), argv = usual[0].stages, request.commands[0].argv
        env = Environment(True, {**stage.env.changes, **mark})
        stages = (stage._replace(argv=cast(Any, argv), shown=cast(Any, argv), env=env),)
        plan = usual[0]._replace(stages=stages, **this_run)
        return PlannedRun(request, plan, *usual[1:], (), {}, set(), False)
    planned = _planned(request, attempt, mark, this_run)
    # Only the file system knows where ".." leads, and it may change its mind.
    if key and not planned.secrets and os.pardir not in (planned.plan.stages[0].cwd or ""):
        if len(_usual_plans) >= _MOST_REMEMBERED:
            _usual_plans.clear()
        _usual_plans[key] = planned[1:4]
    return planned


def _key_if_usual(request: RunRequest) -> object:
    """Return all that decides the plan of a usual run, apart from its arguments, or else None.

    A usual run is one local command with plain arguments and the default streams. Whatever is not
    listed as usual makes a run unusual, so a new option cannot be overlooked here.
    """
    settings, spec = request.settings, spec_of(command := request.commands[0])
    is_plain = type(command) is Command and {*map(type, spec.argv)} == {str}
    if not (is_plain and len(request.commands) == 1 and spec[5:] == _USUAL_SPEC):
        return None
    if request[3:] != _USUAL_REQUEST or not vars(settings).keys() <= _USUAL_SETTINGS:
        return None
    scope, has_cwd = settings.scope, spec.cwd is not None or settings.cwd is not None
    here = arguments.absolute(directory_of(command, settings) or "") if has_cwd else None
    return spec[1:5], here, settings.cwd, settings.env, scope.cwd, scope.given_cwd, scope.env


def _planned(
    request: RunRequest, attempt: int, mark: dict[str, str], this_run: dict[str, Any]
) -> PlannedRun:
    settings, nodes = request.settings, flatten(request.commands)
    vias = [via_of(node.command, settings) for node in nodes]
    streams = _StreamPlanner(request, nodes, vias, attempt)
    plan, tables = streams.plan_without_stages()
    is_skipped = settings.dry_run and not _only_reads(nodes, plan)
    hidden = secrets_of(request.commands, settings).union(request.secrets or ())
    stages, functions = [], dict[int, Function]()
    for index, (node, via, table) in enumerate(zip(nodes, vias, tables, strict=True)):
        shown = shown_argv(node.command, hidden)
        stage = StagePlan(shown, shown, table)
        if via is not None:
            if request.popen is not None:
                raise ValueError("cuprum.subprocess cannot be used with via; use scope(via=None)")
            stage = remote_stage(stage, node.command, via, settings, request.session_payload)
        elif isinstance(node.command, Transform):
            functions[index] = partial(apply, node.command, settings)
        elif not is_skipped:  # A dry run looks nothing up, since a skipped step might change it.
            stage = _local(stage, node, request, mark)
        stages.append(with_pipefail(stage, node.command))
    secrets = set() if request.secrets is None else request.secrets
    secrets |= hidden
    plan = plan._replace(stages=tuple(stages), **this_run)
    sinks = streams.routes, streams.writers, streams.spooled
    return PlannedRun(request, plan, *sinks, functions, secrets, is_skipped)


def _only_reads(nodes: list[Node], plan: Plan) -> bool:
    """Whether ``dry_run`` allows a run: its programs are ``read_only``, and we write no file."""
    programs = [spec_of(node.command) for node in nodes if not isinstance(node.command, Transform)]
    writes_a_file = any(file.stream != "stdin" for file in plan.files)
    return bool(programs) and all(each.read_only for each in programs) and not writes_a_file


def secrets_of(commands: tuple[Command, ...], settings: Settings) -> frozenset[str]:
    """The secrets that are known before a run starts, from its commands, input and environment."""
    secrets = frozenset(settings.secrets).union(*map(secrets_of_command, commands))
    if overlay := settings.scope.env + settings.env:
        return secrets | secrets_among(value for _, value in overlay)
    return secrets


def label_of(settings: Settings, secrets: frozenset[str] | set[str]) -> str | None:
    """The run's label, with any secrets in it masked."""
    return None if settings.label is None else mask(settings.label, secrets)


def directory_of(command: Command, settings: Settings) -> str | None:
    """The directory in which a command runs, or None if that is our own.

    It is where a ``cd`` to the scope's directory, then the run's and then the command's would lead.
    """
    given = [each for each in (settings.scope.cwd, settings.cwd, command.cwd) if each is not None]
    return os.path.join(*given) if given else None


class _StreamPlanner:
    """Plans the streams of one run. It collects the files and pipes that the stages need."""

    def __init__(
        self, request: RunRequest, nodes: list[Node], vias: list[Via | None], attempt: int
    ) -> None:
        self._request = request
        self._settings = settings = request.settings
        self._attempt = attempt
        self._attempts = 1 if settings.retry is None or request.live else settings.retry.attempts
        # A job that is to outlive its run needs the file itself, and not a pipe of ours.
        keeps_jobs = settings.leftovers is CleanupScope.NOTHING
        self._shares_output = request.shared_output is not None and not keeps_jobs
        self.routes = request.routes or routes_for(settings, live=request.live)
        self._short_input = b""
        is_whole = self.routes.stdin is None and not (request.live or settings.pty)
        if is_whole and isinstance(settings.input, bytes) and _fits_any_pipe(settings.input):
            self._short_input = settings.input
        self._nodes = nodes
        self._last = len(request.commands) - 1
        """The index of the main pipeline's last stage. Stages from ``as_file`` come after it."""
        self._files: dict[FilePlan, FilePlan] = {}
        """Maps each file, as its option named it, to the form in which the launch is to open it."""
        self._outputs: list[OutputPlan] = []
        self.writers: list[tuple[object, ...]] = []
        self.spooled: tuple[object, ...] = ()
        self._atomic_outputs: list[int] = []
        # A simulation acts out a remote program as it does a local one.
        self._remote = [n for n, via in enumerate(vias) if via and current_engine().threaded]

    def plan_without_stages(self) -> tuple[Plan, list[dict[int, Connection]]]:
        """Also return what descriptors 0, 1 and 2 of each stage lead to."""
        request, settings, routes = self._request, self._settings, self.routes
        fed = Connection(Route.PTY if settings.pty else Route.FROM_PIPE)
        filled = Connection(Route.SHORT_INPUT) if self._short_input else None
        stdin = self._connection(routes.stdin or filled or fed, 0)
        stdout = self._output("stdout", self._last, routes.stdout)
        tables = [self._streams(index, stdin, stdout) for index in range(len(self._nodes))]
        self._refuse_options_without_output()
        keeps_unread = request.live and not settings.is_set("keep")
        plan = Plan(
            run_id="",
            stages=(),
            policy=self._policy(),
            files=tuple(self._files.values()),
            outputs=tuple(self._outputs),
            max_output=settings.max_output,
            keep=LIVE_KEEP if keeps_unread else settings.keep,
            terminal=settings.terminal,
            pty=settings.pty,
            spare=settings.spare,
            outer_run=request.outer_run,
            logged=request.log is not None,
            notifies_start=request.live or routes.stdin is None or request.log is not None,
            short_input=self._short_input,
            input_file=status_behind(settings.input) if self._files else None,
        )
        return plan, tables

    def _policy(self) -> Policy:
        """Collect the rules by which the reducer is to supervise this run."""
        settings = self._settings
        chose_leftovers = settings.is_set("leftovers")
        # A job that outlived its run would no longer be held to the limits.
        stops_jobs = settings.limits is not None and not chose_leftovers
        return Policy(
            ok_codes=tuple([spec_of(node.command).ok_codes for node in self._nodes]),
            outputs=len(self._outputs),
            fed=self.routes.stdin is None and not self._short_input,
            fail_fast=settings.fail_fast,
            grace=settings.grace,
            drain=settings.drain,
            stop_signal=settings.stop_signal,
            leftovers=CleanupScope.GROUPS if stops_jobs else settings.leftovers,
            stages_only=settings.stop_target == "stages",
            atomic_outputs=tuple(self._atomic_outputs),
            substituted=len(self._nodes) - self._last - 1,
            functions=tuple(n for n, s in enumerate(self._nodes) if type(s.command) is Transform),
            waits_for_pipes=self._request.popen is not None,
            limits=settings.limits,
            remote=tuple(self._remote),
            chose_leftovers=chose_leftovers,
            has_attempts_left=self._attempt < self._attempts,
        )

    def _refuse_options_without_output(self) -> None:
        """Raise if an option acts on captured output, and none is captured."""
        is_captured = any(output.captured for output in self._outputs)
        for name in ("echo", "keep"):
            if self._settings.given.get(name) and not is_captured:
                raise ValueError(
                    f"{name} applies to captured output, and neither stream is captured"
                )
        if self._settings.on_line and not any(output.is_readable for output in self._outputs):
            raise ValueError("on_line would see nothing: neither stream is captured")

    def _streams(self, stage: int, stdin: Connection, stdout: Connection) -> dict[int, Connection]:
        """Decide what descriptors 0, 1 and 2 of one stage lead to.

        ``stdin`` and ``stdout`` are those of the whole run, which the main pipeline's two ends use.
        """
        command, follows, _ = self._nodes[stage]
        is_fed = follows or stdin != _NOWHERE or self._settings.is_set("stdin")
        if spec_of(command).needs_input and not is_fed:
            raise ValueError("write_file needs input or stdin; to empty the file, pass input=''")
        reads = stdin if stage == 0 else Connection(Route.FROM_PIPE, stage) if follows else _NOWHERE
        writes = stdout if stage == self._last else Connection(Route.TO_PIPE, stage + 1)
        route = self.routes.stderr
        if spec_of(command).stderr is not None:
            own = output_route("stderr", spec_of(command).stderr, self._settings)
            errors = writes if own is None else self._output("stderr", stage, own)
        elif route is None:
            errors = stdout
        elif isinstance(command, Transform) and route.direct is None:
            errors = _NOWHERE  # A function has no stderr to read.
        else:
            errors = self._output("stderr", stage, route)
        return {0: reads, 1: writes, 2: errors}

    def _output(self, stream: str, stage: int, route: OutputRoute) -> Connection:
        """Return what a stage is to write a stream to: the destination itself, or a new pipe to us.

        Routing may have chosen the direct route, but we still need a pipe for an atomic file, for
        spooling, and for a destination that other runs of a batch share.
        """
        writers, spooled = route.writers or route.fallback_writers, []
        if stream == "stdout" and (self._attempts > 1 or self._shares_output):
            spooled = [each for each in writers if self._needs_spooling(each)]
        # Programs such as sqlite3 ignore a failed write, so only we can tell that a file is whole.
        is_atomic = any(isinstance(each, FilePlan) and each.atomic for each in writers)
        is_diverted = is_atomic or spooled or self._needs_whole_lines(writers)
        if route.direct is not None and not is_diverted:
            return self._connection(route.direct, stage)

        def opened(writer: object) -> object:
            return self._file(writer, stage) if isinstance(writer, FilePlan) else writer

        index = len(self._outputs)
        self._outputs.append(OutputPlan(stream, stage, route.captured, route.direct is None))
        self.writers.append(tuple(opened(w) for w in writers if not any(w is s for s in spooled)))
        self.spooled += tuple(map(opened, spooled))
        self._atomic_outputs += [index] * is_atomic
        on_pty = self._settings.pty and stream == "stdout"
        return Connection(Route.PTY) if on_pty else Connection(Route.OUTPUT, index)

    def _is_log(self, destination: object) -> bool:
        """Whether a destination of stdout is a log, which gets every attempt's output as it comes.

        We take it for a log if it also gets stderr, or is the stdout or stderr of the user's
        program. A destination that gets stdout alone is taken to hold data.
        """
        own = spec_of(self._nodes[self._last].command).stderr
        errors = self.routes.stderr if own is None else output_route("stderr", own, self._settings)
        if errors is None or is_own_stream(destination):
            return True
        return identity_of(destination) in map(identity_of, errors.destinations)

    def _needs_spooling(self, destination: object) -> bool:
        """Whether the destination holds data that a failed attempt or another run could spoil.

        A file that each attempt overwrites needs no spool, and a batch lets no two runs share one.
        """
        return not is_overwritten(destination) and not self._is_log(destination)

    def _needs_whole_lines(self, writers: tuple[object, ...]) -> bool:
        """Whether other runs of the batch may write to these destinations too.

        A process writes whenever its buffer fills, which may be in the middle of a line. So we have
        to pass its output on ourselves, or the lines of different runs would be mixed.
        """
        is_shared = self._shares_output and not self._settings.terminal
        return is_shared and not all(map(is_overwritten, writers))

    def _connection(self, place: Connection | FilePlan, stage: int) -> Connection:
        """The entry for a stage's table of descriptors. A file is added to the plan's files."""
        if isinstance(place, Connection):
            return place
        self._file(place, stage)
        return Connection(Route.FILE, list(self._files).index(place))

    def _file(self, named: FilePlan, stage: int) -> FilePlan:
        """Add a file to the plan, and return the form in which it is to be opened.

        Stages that name the same file share it, and it gets the umask of the first of them.
        """
        # A later attempt appends to a log, since the output of the failed attempts is worth
        # keeping.
        is_continued = self._attempt > 1 and not named.atomic and named.stream != "stdin"
        is_continued = is_continued and (named.stream == "stderr" or self._is_log(named))
        own = spec_of(self._nodes[stage].command).umask
        umask = self._settings.umask if own is None else own
        file = named._replace(append=named.append or is_continued, umask=umask)
        return self._files.setdefault(named, file)


def _local(stage: StagePlan, node: Node, request: RunRequest, mark: dict[str, str]) -> StagePlan:
    """Complete the plan of a local process. It has its standard descriptors already."""
    command, settings, popen = node.command, request.settings, request.popen
    spec, table = spec_of(command), {**stage.descriptors}
    cwd = directory_of(command, settings)
    cwd = None if cwd is None else arguments.absolute(cwd)
    # A command's own setting wins over the run's.
    passed, user, group, groups, umask = [
        the_runs if own is None else own
        for own, the_runs in zip(_attributes_of(spec), _attributes_of(settings), strict=True)
    ]
    # These are checked now, before a descriptor of the run can take a closed one's number.
    for number in attributes.open_descriptors("pass_fds", passed) or () if passed else ():
        table.setdefault(number, Connection(Route.DESCRIPTOR, number))
    argv, files, paths, pipes = [], {}, [], iter(node.producers)
    for place, word in enumerate(spec.argv):
        if isinstance(word, FileArgument):
            files[place] = _file_argument(word, pipes, settings)
        elif isinstance(word, arguments.PathWord):
            paths.append(os.path.join(cwd or "", word))
        argv.append("" if isinstance(word, FileArgument) else reveal(word))
    overlay = settings.scope.env + settings.env + spec.env
    if settings.inherit_env and popen is None:
        overlay = pwd_variable(cwd) + login_variables(user) + overlay
        if settings.pty:  # Programs trust these over the terminal's own size.
            overlay = (("COLUMNS", None), ("LINES", None), *overlay)
    if popen is None:
        popen = ids_for(user, group, groups) | ({} if umask is None else {"umask": umask})
    return stage._replace(
        argv=tuple(argv),
        descriptors=table,
        cwd=cwd,
        env=Environment(settings.inherit_env, revealed(overlay) | mark),
        shell=spec.shell,
        popen=popen,
        is_subprocess_call=request.popen is not None,
        files=files,
        paths=tuple(paths),
        given_cwd=spec.cwd or settings.cwd or settings.scope.given_cwd,
    )


def _file_argument(
    word: FileArgument, producers: Iterator[int], settings: Settings
) -> FileArgumentPlan:
    """Plan an argument that holds ``as_file`` parts. The launch puts the real paths in.

    ``producers`` gives, for each pipeline in the command's arguments, its last stage.
    """

    def planned(part: arguments.Word | FixedData | Pipeline) -> str | bytes | int:
        if isinstance(part, FixedData):
            return settings.encoder(set())(part.value)
        return next(producers) + 1 if isinstance(part, Pipeline) else reveal(part)

    return tuple(map(planned, parts_of(word)))


def _fits_any_pipe(data: bytes) -> bool:
    """Whether a new pipe is sure to take all the data at once. On Linux it holds a page or more."""
    return sys.platform == "linux" and len(data) <= 4096 and current_engine().threaded

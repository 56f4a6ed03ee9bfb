"""Turns commands and settings into a plan, in one pass over the stages.

A ``Plan`` is the plain data that the engine needs: each stage's arguments, environment and
descriptors, and the files and pipes to open. A *stage* is one command of a pipeline, or one that
``as_file`` has put into an argument. Whatever can be refused before a spawn is refused here, so a
mistake starts nothing. The streams are planned by ``stream_planning.py``.
"""

import os
from collections.abc import Iterator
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
from cuprum._core.early_ending import may_end_early
from cuprum._engine.plan import (
    MARK_VARIABLE,
    Connection,
    Environment,
    FileArgumentPlan,
    Plan,
    Route,
    StagePlan,
)
from cuprum._engine.system import Function
from cuprum._host.environment import getenv
from cuprum._io.transforming import apply
from cuprum._options.budget import BudgetClock
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings
from cuprum._remote.planning import remote_stage, via_of
from cuprum._run.observers import wants_process_events
from cuprum._run.pipefail import with_pipefail
from cuprum._run.request import RunRequest
from cuprum._run.stream_planning import StreamPlanner

_TOKEN = os.urandom(4).hex()
"""The random part of our run ids, which sets them apart from those of others with the same pid."""
_serial = count(1)
_attributes_of = attrgetter("pass_fds", "user", "group", "extra_groups", "umask")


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
    may_end_early: bool
    """Whether the run is simple enough to start out unsupervised."""

    def under(self, budget: BudgetClock | None) -> "PlannedRun":
        """A copy of the planned run that follows that budget in place of its own."""
        plan = self.plan._replace(has_budget=budget is not None)
        return self._replace(request=self.request._replace(budget=budget), plan=plan)


_USUAL_SETTINGS = {"given", "scope", "secrets", "timeout", "check", "label", "cwd", "env"}
_USUAL_REQUEST = RunRequest((), cast(Settings, None))[5:]
"""The defaults of a request's fields from ``live`` on, all of which a usual run leaves alone. The
two before it make no difference to a run that has the default streams."""
_USUAL_SPEC = CommandSpec(())[5:]
"""The same for a command's fields from ``pass_fds`` on. Those between ``argv`` and it may vary, and
are part of the key."""
_MOST_REMEMBERED = 256
_usual_plans: dict[object, tuple[Plan, Routes, list[tuple[object, ...]], bool]] = {}
"""The plans of earlier runs, by ``_key_if_usual``. Planning takes a tenth of a short run."""


def plan_run(request: RunRequest, *, attempt: int = 1) -> PlannedRun:
    """Plan a run, or raise for a bad request. ``attempt`` counts from 1 under ``retry``."""
    run_id = f"{_TOKEN}-{os.getpid()}-{next(_serial)}"  # A fork copies all but the pid.
    # A run's id in this variable is its *mark*, by which we find its processes even after they have
    # left their session. We keep the marks that we have inherited, so that the runs around this
    # program can find these processes too.
    marks = getenv(MARK_VARIABLE), request.outer_run, run_id
    mark, scope = {MARK_VARIABLE: " ".join(filter(None, marks))}, request.settings.scope
    observed = wants_process_events(scope.observers, request.popen is not None)
    if usual := _usual_plans.get(key := _key_if_usual(request, observed)):
        plan, routes, writers, is_simple = usual
        # These are built by position, which takes half as long as ``_replace``.
        (stage,), argv = plan.stages, cast(Any, request.commands[0].argv)
        env = Environment(True, {**stage.env.changes, **mark})
        stages = (StagePlan(argv, argv, stage.descriptors, stage.cwd, env, *stage[5:]),)
        plan = Plan(run_id, stages, *plan[2:])
        return PlannedRun(request, plan, routes, writers, (), {}, set(), False, is_simple)
    planned = _planned(request, attempt, mark, run_id, observed)
    # Only the file system knows where ".." leads, and it may change its mind.
    if key and not planned.secrets and os.pardir not in (planned.plan.stages[0].cwd or ""):
        if len(_usual_plans) >= _MOST_REMEMBERED:
            _usual_plans.clear()
        _usual_plans[key] = (*planned[1:4], planned.may_end_early)
    return planned


def _key_if_usual(request: RunRequest, observed: bool) -> object:
    """Return all that decides the plan of a usual run, apart from its arguments, or else None.

    A usual run is one local command with plain arguments and the default streams. Whatever is not
    listed as usual makes a run unusual, so a new option cannot be overlooked here.
    """
    settings, scope, command = request.settings, request.settings.scope, request.commands[0]
    spec = spec_of(command)
    is_plain = type(command) is Command and {*map(type, spec.argv)} == {str}
    if not is_plain or len(request.commands) > 1 or spec[5:] != _USUAL_SPEC or scope.allowed:
        return None
    if request[5:] != _USUAL_REQUEST or not _USUAL_SETTINGS.issuperset(vars(settings)):
        return None
    has_cwd = spec.cwd is not None or settings.cwd is not None
    here = arguments.absolute(directory_of(command, settings) or "") if has_cwd else None
    places = here, settings.cwd, scope.cwd, scope.given_cwd
    return spec[1:5], places, settings.env, scope.env, observed, request.budget is None


def _planned(
    request: RunRequest, attempt: int, mark: dict[str, str], run_id: str, observed: bool
) -> PlannedRun:
    settings, nodes = request.settings, flatten(request.commands)
    vias = [via_of(node.command, settings) for node in nodes]
    streams = StreamPlanner(request, nodes, vias, attempt)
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
    plan = plan._replace(run_id=run_id, stages=tuple(stages), observed=observed)
    sinks = streams.routes, streams.writers, streams.spooled
    is_simple = may_end_early(plan.policy, _has_work_meanwhile(request, plan, streams))
    return PlannedRun(request, plan, *sinks, functions, secrets, is_skipped, is_simple)


def _has_work_meanwhile(request: RunRequest, plan: Plan, streams: StreamPlanner) -> bool:
    """Whether the run has features that need attention while it runs, apart from its policy's."""
    settings = request.settings
    has_sinks = any(streams.writers) or streams.spooled or plan.logged or plan.keep
    has_callbacks = settings.echo or settings.on_line or settings.trace or settings.dry_run
    # A call of ``cuprum.subprocess`` shares our terminal, but leaves its modes alone.
    has_terminal = plan.pty or (plan.terminal and request.popen is None)
    is_watched = plan.observed or plan.outer_run or settings.idle_timeout is not None
    return bool(has_sinks or has_callbacks or has_terminal or is_watched)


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

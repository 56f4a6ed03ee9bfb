"""Plans the streams of a run: the files and pipes to open, and the policy that goes with them.

Most of the decisions are about output. A *writer* is a destination to which the caller's side
passes on what we read from a pipe. Output is *spooled* if it is held back until the run's last
attempt has ended, so that its destination gets one attempt's output in one piece.
"""

import sys

from cuprum._command.command import spec_of
from cuprum._command.composition import Node, Transform
from cuprum._command.via import Via
from cuprum._core.state import CleanupScope, Policy
from cuprum._engine.plan import NULL_DEVICE, Connection, FilePlan, OutputPlan, Plan, Route
from cuprum._options.destinations import identity_of, is_overwritten, is_own_stream, status_behind
from cuprum._options.routing import OutputRoute, output_route, routes_for
from cuprum._run.request import RunRequest
from cuprum._system.engines import current_engine

LIVE_KEEP = (64 << 10, 64 << 10)
"""How many bytes of the head and of the tail we capture of a live process that has no ``keep``."""


class StreamPlanner:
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
            allowed=settings.scope.allowed,
            has_budget=request.budget is not None,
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
        is_fed = follows or stdin != NULL_DEVICE or self._settings.is_set("stdin")
        if spec_of(command).needs_input and not is_fed:
            raise ValueError("write_file needs input or stdin; to empty the file, pass input=''")
        upstream = Connection(Route.FROM_PIPE, stage) if follows else NULL_DEVICE
        reads = stdin if stage == 0 else upstream
        writes = stdout if stage == self._last else Connection(Route.TO_PIPE, stage + 1)
        route = self.routes.stderr
        if spec_of(command).stderr is not None:
            own = output_route("stderr", spec_of(command).stderr, self._settings)
            errors = writes if own is None else self._output("stderr", stage, own)
        elif route is None:
            errors = stdout
        elif isinstance(command, Transform) and route.direct is None:
            errors = NULL_DEVICE  # A function has no stderr to read.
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


def _fits_any_pipe(data: bytes) -> bool:
    """Whether a new pipe is sure to take all the data at once. On Linux it holds a page or more."""
    return sys.platform == "linux" and len(data) <= 4096 and current_engine().threaded

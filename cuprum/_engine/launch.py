"""Starts a run: finds its programs, opens its files and pipes, and spawns its stages.

All of this is the run's *launch*. It happens on the caller's thread, so that a child inherits what
it would under ``subprocess``: that thread's directory, signal mask, priority, namespaces and
sandbox.

That thread may be running an event loop, so a launch never waits for something to become ready.
When it meets a FIFO with nobody at the other end, or a program that is still open for writing,
``Launch.advance`` returns and asks to be called again later.

An *end* is a descriptor that we hold for the run, such as one end of a pipe. A stage's *table* says
which of our descriptors each descriptor of the child is to be a copy of.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.files import RunFile
from cuprum._engine.plan import (
    NULL_DEVICE,
    Allowed,
    Connection,
    Environment,
    Plan,
    Route,
    StagePlan,
)
from cuprum._engine.system import (
    Child,
    Descriptors,
    Function,
    FunctionChild,
    PipeUse,
    ProcessTree,
    RemoteChild,
    System,
)
from cuprum._host import forks, native
from cuprum._host.files import directory_entry_of, mode_of, status_of
from cuprum._host.signals import is_system_error, suppress_system_errors

RETRY = 10_000_000
"""How many nanoseconds to wait before trying a FIFO or a busy program again."""
_BUSY_PROGRAM_TRIES = 100


class Launch:
    """The starting of one run, and the record of all that has been opened and spawned for it.

    The caller's thread fills this in while the supervisor reads it, with no lock. The two must not
    race over a descriptor. If the supervisor closed one that a spawn was about to use, its number
    could pass to some other file of the user's program, and the child would be given that file. So
    the descriptors belong to the caller until the launch is ``is_over``, and the supervisor closes
    none before then, even if the run has timed out. After that, closing ``ends`` is the
    supervisor's job alone.
    """

    system: System
    """The ``System`` of the run's supervisor. ``begin`` sets it."""

    def __init__(
        self,
        plan: Plan,
        functions: Mapping[int, Function],
        remote_stages: Mapping[int, Callable[[], RemoteChild]],
    ) -> None:
        """Two kinds of stage are not local processes, and both mappings are by stage index.
        ``functions`` has the code of each stage that is a Python function. ``remote_stages`` has a
        factory for each stage that runs through a ``Via``."""
        self.plan, self.host_pid = plan, os.getpid()
        """``host_pid`` is that of the user's program, by which a forked child can tell a copy."""
        self.ends: list[int] = []
        """Every descriptor that is open for the run, apart from those in ``files``."""
        self.outputs: dict[int, int] = {}
        """The descriptors that we read output from, by their index in ``Plan.outputs``."""
        self.write_ends: dict[int, int] = {}
        """The write end of each pipe that leads to a stage. Pipe 0 carries the run's input, and
        pipe ``n + 1`` the output of stage ``n``."""
        self.read_ends: list[int] = []
        """The read ends of the pipes that ``as_file`` passes to a stage by path."""
        self.child_ends: list[int] = []
        """The descriptors that only the stages need. We close ours when the launch is over."""
        self.files = [*map(RunFile, plan.files)]
        self.tree: ProcessTree | None = None
        self.functions: dict[int, FunctionChild] = {}
        """The stages that are functions, by index. Each is entered before it is started, so that it
        is released even if an exception interrupts its start."""
        self.remote_stages: dict[int, RemoteChild] = {}
        """The remote stages, by index. These too are entered before they are started."""
        self.stage = 0
        """The index of the stage that we are working on, and so the stage that ``error`` is
        about."""
        self.error: Exception | None = None
        self.withdrawn = False
        """The supervisor sets this to have us spawn no more stages. We check it only between
        spawns, so one more stage may still start. The supervisor hears of that stage as of any
        other."""
        self.lost_a_spawn = False
        """True if an exception interrupted a spawn, which may have left a child whose pid we never
        learnt. Only a search can find that child."""
        self.is_over = False
        """True once we will open and spawn nothing more. It is the last thing that ``end`` sets."""
        self._code = functions
        self._new_remote_stages = remote_stages
        self._started_without_pid: list[tuple[int, Child]] = []
        self._opened: dict[Connection, int | None] = {NULL_DEVICE: None}
        """What stages get for the null device, and for each pipe or terminal opened so far."""
        self._steps: Iterator[bool] = iter(())

    @property
    def children(self) -> Sequence[Child]:
        """The stages that have started, in order: processes, functions and remote stages alike."""
        children = [] if self.tree is None else [*self.tree.children]
        for index, child in self._started_without_pid[:]:
            # The supervisor reads this while the caller goes on spawning. A process may have
            # started after we copied the tree's list, and then this stage after it. Inserting this
            # stage would give it the process's index, so it is left for the next call.
            if index <= len(children):
                children.insert(index, child)
        return children

    def begin(self, system: System) -> None:
        self.system, self._steps = system, self._launch()

    def advance(self) -> int | None:
        """Take the launch a step further, which starts one stage at most.

        Return how many nanoseconds to wait before the next call, or None if the launch is over. A
        failure is not raised, but ends the launch and is kept in ``error``.
        """
        if self.is_over:
            return None
        try:
            # Forks in other threads wait while we take a step, but not between steps.
            forks.begin_launch(self)
            must_wait = None if self.withdrawn else next(self._steps, None)
        except Exception as error:
            self.error, must_wait = error, None
            if is_system_error(error) or isinstance(error, CannotStart):
                # We keep the error, and the frames of its traceback could keep descriptors open.
                error.__traceback__ = None
        if must_wait is None:
            self.end()
            return None
        forks.end_launch(self)
        return RETRY if must_wait else 0

    def end(self) -> None:
        """Stop launching, however far we have got, and close the files that we no longer need.

        The stages have their own copies of the files. We keep those that we have yet to write to or
        to put in place. If no stage started, the files that we created are removed.
        """
        if self.is_over:
            return
        self._steps = iter(())
        if self.tree is not None:
            self.lost_a_spawn = self.tree.recover()
        for file in self.files:
            if not self.children:
                file.undo()
            elif not file.plan.atomic and not file.plan.relayed:
                file.close()
        forks.end_launch(self)
        self.is_over = True

    def close_files(self) -> None:
        """Close all files once the run is over. An atomic file that was not committed is
        removed."""
        for file in self.files:
            file.close()

    def shares_our_group(self) -> bool:
        """Whether the stages are in our process group, and so get the signals that it gets.

        A child of ``cuprum.subprocess`` may have left the group since its spawn, so for such a
        child we ask the system.
        """
        tree, is_subprocess_call = self.tree, self.plan.stages[0].is_subprocess_call
        if sys.platform != "win32" and is_subprocess_call and tree and tree.children:
            with suppress_system_errors():
                return os.getpgid(tree.children[0].pid) == os.getpgrp()
        return self.plan.terminal

    def _launch(self) -> Iterator[bool]:
        """The whole launch, as a generator that ``advance`` resumes.

        It yields True when it has to wait before trying something again. It yields False between
        stages, so that the supervisor can be told of the stage that has just started.
        """
        programs = self._locate()
        self.stage = 0
        for file in self.files:
            file.set_temporary = self.system.set_temporary
            while not self._open_file(file):
                yield True
        self.tree = tree = self.system.new_tree(self.plan, self.ends)
        connected = [*map(self._connected, self.plan.stages)]
        self.system.hold([*self.outputs.values(), *self.write_ends.values()])
        for file in self.files:
            file.begin()
        for self.stage, program in enumerate(programs):
            if self.stage:
                yield False
            stage, table = connected[self.stage]
            if stage.remote is not None:
                remote_stage = self._new_remote_stages[self.stage]()
                self.remote_stages[self.stage] = remote_stage
                remote_stage.start(program, table)
                self._started_without_pid.append((self.stage, remote_stage))
            elif self.stage not in self._code:
                yield from self._spawn(tree, stage, program, table)
            else:
                self.functions[self.stage] = self.system.new_function(self._code[self.stage])
                self.functions[self.stage].start(table[0], table[1])
                self._started_without_pid.append((self.stage, self.functions[self.stage]))

    def _spawn(
        self, tree: ProcessTree, stage: StagePlan, program: str, table: Descriptors
    ) -> Iterator[bool]:
        for tries in range(1, _BUSY_PROGRAM_TRIES + 1):
            try:
                return tree.spawn(stage, program, table)
            except OSError as error:
                # A script that was just written is busy until every copy of its descriptor is
                # closed, and another thread's fork may hold one for a moment.
                if error.errno != errno.ETXTBSY or tries == _BUSY_PROGRAM_TRIES:
                    raise
            yield True

    # Programs

    def _locate(self) -> list[str]:
        """Find every stage's program, before a typo in the last stage can let the first one run."""
        plan, programs = self.plan, []
        # A lone command can be left to fail in its spawn. The slower checks are worth making only
        # if, by that time, another stage would have started or a file would have been emptied.
        thoroughly = len(plan.stages) > 1 or bool(plan.files)
        for self.stage, stage in enumerate(plan.stages):
            facts = self.system, stage, plan.allowed, thoroughly
            programs.append("" if self.stage in self._code else find_program(*facts))
        return programs

    # Files

    def _open_file(self, file: RunFile) -> bool:
        """Open one of the run's files. Return False if it is a FIFO that has to be tried again."""
        try:
            if not file.open():
                return False
            if file.plan.stream != "stdin":
                self._refuse_overlap(file)
            return True
        except OSError as error:
            if not is_system_error(error):
                raise
            stream, path = file.plan[:2]
            reason = f"cannot use {path!r} as {stream}: {error.strerror}"
            raise CannotStart(SpawnFailure.OTHER, reason, error.errno, path) from None

    def _refuse_overlap(self, file: RunFile) -> None:
        """Raise if an output file is also the run's input, an argument, or another output.

        This catches the mistake of ``sort data > data``, which empties the file before it is read.
        """
        if not stat.S_ISREG(mode_of(file.target)) and not file.plan.atomic:
            return
        route, number = self.plan.stages[0].descriptors[0]
        source = self.files[number].fileno() if route is Route.FILE else number
        if route in (Route.FILE, Route.DESCRIPTOR) and os.path.sameopenfile(source, file.fileno()):
            raise OSError(errno.EINVAL, "it is also stdin; use File(path, atomic=True)")
        written = os.fstat(file.fileno())
        if self.plan.input_file is not None and os.path.samestat(self.plan.input_file, written):
            raise OSError(errno.EINVAL, "it is also the input; use File(path, atomic=True)")
        for path in () if file.is_new else [p for stage in self.plan.stages for p in stage.paths]:
            if (named := status_of(path)) is not None and os.path.samestat(named, written):
                raise OSError(errno.EINVAL, "it is also an argument; use File(path, atomic=True)")
        entry = directory_entry_of(file.target)
        for other in self.files[: self.files.index(file)]:
            same = other.plan.stream != "stdin" and directory_entry_of(other.target) == entry
            hint = "; use stderr=STDOUT" * (other.plan.stream != file.plan.stream)
            if same and not (other.plan.append and file.plan.append):
                raise OSError(errno.EINVAL, f"it is also {other.plan.stream}{hint}")

    # Pipes

    def _connected(self, stage: StagePlan) -> tuple[StagePlan, Descriptors]:
        """Open a stage's pipes. Return the stage with its real paths, and its table."""
        table = {number: self._connect(each) for number, each in stage.descriptors.items()}
        if stage.files:
            stage = self._with_files(stage, table)
        if (user := stage.popen.get("user")) is not None and not stage.is_subprocess_call:
            # A stage that runs as another user may open its descriptors by path, as /dev/stdout. We
            # allow that only for what we made for this run, and not for the caller's own files.
            for end in {*self.ends}.intersection(table.values()):
                self.system.let_user_open(end, user)
        return stage, table

    def _connect(self, connection: Connection) -> int | None:
        """Return the descriptor that a child gets for this connection, or None for the null device.

        A pipe is opened when it is first asked for. Stages that name the same connection share it.
        """
        route, number = connection
        if connection in self._opened:
            return self._opened[connection]
        if route is Route.OUTPUT:
            self.outputs[number], theirs = self.system.pipe(PipeUse.OUTPUT, self.ends)
            self._give(connection, theirs)
        elif route is Route.INHERIT:
            return self.system.inherited(number)
        elif route is Route.DESCRIPTOR:
            return number
        elif route is Route.FILE:
            return self.files[number].fileno()
        elif route is Route.PTY:
            self._open_pty(connection)
        elif route is Route.SHORT_INPUT:
            theirs, ours = self.system.pipe(PipeUse.FEED, self.ends)
            native.os.write(ours, self.plan.short_input)
            self.child_ends.append(ours)
            self._give(connection, theirs)
        else:
            self._open_pipe(number)
        return self._opened[connection]

    def _with_files(self, stage: StagePlan, table: dict[int, int | None]) -> StagePlan:
        """Return the stage with real paths in the arguments that ``as_file`` made.

        Each path names a descriptor, which is added to ``table`` so that the child inherits it.
        """

        def text_of(part: str | bytes | int) -> str:
            if isinstance(part, str):
                return part
            if isinstance(part, bytes):
                end = self.system.data_file(part, self.ends)
                self.child_ends.append(end)
            else:
                end = self._substituted_pipe(part)
            table[end] = end
            return self.system.path_of(end)

        argv = list(stage.argv)
        for place, parts in stage.files.items():
            argv[place] = "".join(map(text_of, parts))
        return stage._replace(argv=tuple(argv))

    def _substituted_pipe(self, pipe: int) -> int:
        """Return the read end of a pipe that a stage is to open by its path.

        We keep our copy beyond the launch, until the reducer asks for ``CLOSE_READ_ENDS``.
        """
        end = self._connect(Connection(Route.FROM_PIPE, pipe))
        assert end is not None
        self.read_ends.append(end)
        self.child_ends.remove(end)
        return end

    def _open_pty(self, connection: Connection) -> None:
        assert self.plan.pty is not None and self.tree is not None
        self.outputs[0], keyboard, theirs = self.system.pty(self.plan.pty, self.tree, self.ends)
        self._give(connection, theirs)
        if self.plan.policy.fed:
            self.write_ends[0] = keyboard
        else:
            self.child_ends.append(keyboard)

    def _open_pipe(self, pipe: int) -> None:
        read_end, write_end = self.system.pipe(PipeUse.STAGE if pipe else PipeUse.FEED, self.ends)
        self._give(Connection(Route.FROM_PIPE, pipe), read_end)
        self._opened[Connection(Route.TO_PIPE, pipe)] = write_end
        self.write_ends[pipe] = write_end

    def _give(self, connection: Connection, end: int) -> None:
        """Note the child's side of a new pipe or terminal, which we close after the launch."""
        self._opened[connection] = end
        self.child_ends.append(end)


# Finding a stage's program. A relative path is resolved as it would be after ``cd`` to the stage's
# directory.


def find_program(
    system: System, stage: StagePlan, allowed: Sequence[Allowed], thoroughly: bool
) -> str:
    """Return the path of the stage's program, or raise ``CannotStart`` to say why it cannot start.

    Each entry of ``allowed`` is one scope's list of programs, and all of them have to allow it.
    """
    if stage.is_subprocess_call:
        return _standard_program(system, stage, allowed)
    if stage.via is not None:
        return _remote_client(system, stage, allowed)
    try:
        if stage.cwd is not None:
            system.check_directory(stage.cwd)
    except CannotStart as error:
        # The user may have meant the path to start from this program's own directory.
        if stage.given_cwd is not None and stat.S_ISDIR(mode_of(stage.given_cwd)):
            rule = "a relative cwd starts from the cwd of its run or scope"
            raise _with_hint(error, os.path.abspath(stage.given_cwd), rule) from None
        raise
    try:
        program = system.locate(*seen_from(stage.cwd, stage.argv[0], stage.env))
    except CannotStart as error:
        with suppress(CannotStart):
            ours = system.locate(stage.argv[0], stage.env)
            error = _with_hint(error, ours, "a relative path is found from cwd")
        raise error from None
    for each in allowed:
        _check_allowed(system, program, each)
    system.check_spawnable(stage, program, thoroughly)
    return program


def seen_from(cwd: str | None, name: str, env: Environment) -> tuple[str, Environment]:
    """Return a name and an environment with which to find what a process in ``cwd`` would find.

    We cannot change our own directory. So a relative path, or else each relative entry of ``PATH``,
    is joined to ``cwd``.
    """
    if cwd is None:
        return name, env
    if os.path.dirname(name):
        return os.path.join(cwd, name.removeprefix("./")), env
    if sys.platform == "win32":
        return name, env
    entries = env.get("PATH", os.defpath).split(":")
    return name, Environment(False, {"PATH": ":".join(os.path.join(cwd, e) for e in entries)})


def _standard_program(system: System, stage: StagePlan, allowed: Sequence[Allowed]) -> str:
    """Return the program's name for a call of ``cuprum.subprocess``, if the scopes allow it.

    ``Popen`` finds the program by itself, so we look it up only to check it against the scopes. We
    look where ``Popen`` will: on POSIX after the change of directory, and on Windows before that
    change, in our own ``PATH``.
    """
    name = os.fsdecode(stage.popen.get("executable") or stage.argv[0])
    ours = name, Environment(True, {})
    for each in allowed:
        seen = ours if os.name == "nt" else seen_from(stage.cwd, name, stage.env)
        _check_allowed(system, system.locate(*seen), each)
    return name


def _remote_client(system: System, stage: StagePlan, allowed: Sequence[Allowed]) -> str:
    """Return the local program to spawn for a stage with a ``via``: its client, such as ssh.

    The remote program cannot be looked up from here, so a scope has to allow its exact name. In a
    simulation there is no client, and we return the program itself.
    """
    program = stage.argv[0]
    for each in allowed:
        if program not in each.programs:
            raise _not_allowed(program, each)
    if stage.remote is None:
        system.check_spawnable(stage, program, False)
        return program
    try:
        return system.locate(stage.remote.prefix[0], Environment(True, {}))
    except CannotStart as error:
        reason = f"its client {error} on this machine"
        raise CannotStart(error.failure, reason, error.errno, error.path) from None


def _check_allowed(system: System, program: str, allowed: Allowed) -> None:
    """Raise ``CannotStart`` unless ``program`` is one of the programs that a scope allows.

    We compare directory entries. So ``/bin/sh`` matches ``/usr/bin/sh`` where ``/bin`` is a link,
    but two links to one binary, as BusyBox has, count as different programs.
    """
    for name in allowed.programs:
        with suppress(CannotStart):
            if directory_entry_of(system.locate(name, allowed.env)) == directory_entry_of(program):
                return
    raise _not_allowed(program, allowed)


def _not_allowed(program: str, allowed: Allowed) -> CannotStart:
    reason = f"{program!r} is not among the allowed programs {list(allowed.programs)}"
    return CannotStart(SpawnFailure.NOT_ALLOWED, reason, None, program)


def _with_hint(error: CannotStart, existing: str, rule: str) -> CannotStart:
    """Add to the error the path that the user probably meant, and the rule that passed it over."""
    reason = f"{error}; {existing.replace('/./', '/')!r} does exist, but {rule}"
    return CannotStart(error.failure, reason, error.errno, error.path)

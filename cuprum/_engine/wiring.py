"""Opens all that a run's stages read and write, and knows whose each end is."""

import errno
import os
from collections.abc import Callable

from cuprum._engine.files import OutputFile, open_path
from cuprum._engine.plan import OutputPlan, Plan, Route
from cuprum._engine.system import CannotStart, Obstacle, PipeUse, Stdio, System


class Wiring:
    def __init__(self, system: System, plan: Plan, withdrawn: Callable[[], bool]) -> None:
        self._system = system
        self._plan = plan
        self._withdrawn = withdrawn
        self._their_ends: list[int] = []
        self._input_file: int | None = None
        self._pty: tuple[int, int, int] | None = None
        self.stdio: list[Stdio] = []
        self.outputs: list[int] = []
        self.write_ends: dict[int, int] = {}
        self.files: dict[str, OutputFile] = {}

    def open(self, hold_stage_pipes: bool) -> None:
        plan = self._plan
        if plan.stdout.route is Route.PTY:
            self._open_pty()
        stdin = None if plan.stdin.route is Route.DEVNULL else self._open_input()
        if plan.stdout.file or plan.stderr.file:
            self._open_files()
        last_stdout = self._open_output("stdout", plan.stdout)
        for index in range(len(plan.stages)):
            if plan.stderr.route is Route.STDOUT:
                stderr = last_stdout
            else:
                stderr = self._open_output("stderr", plan.stderr)
            if index + 1 == len(plan.stages):
                terminal = self._pty[0] if self._pty else None
                self.stdio.append(Stdio(stdin, last_stdout, stderr, terminal))
                return
            read_end, write_end = self._system.pipe(PipeUse.STAGE)
            self._their_ends.append(read_end)
            if hold_stage_pipes:
                self.write_ends[index + 1] = write_end
            else:
                self._their_ends.append(write_end)
            self.stdio.append(Stdio(stdin, write_end, stderr, joined=True))
            stdin = read_end

    def _open_pty(self) -> None:
        self._pty = read_end, write_end, theirs = self._system.pty()
        self._their_ends.append(theirs)
        self.outputs.append(read_end)
        if self._plan.stdin.route is Route.PTY:
            self.write_ends[0] = write_end
        else:
            self._their_ends.append(write_end)

    def _open_input(self) -> int | None:
        route, path = self._plan.stdin
        if route is Route.PIPE:
            theirs, self.write_ends[0] = self._system.pipe(PipeUse.FEED)
            self._their_ends.append(theirs)
            return theirs
        if route is not Route.FILE:
            return self._given(route, 0)
        try:
            if os.path.isdir(path):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            self._input_file = open_path(path, os.O_RDONLY, self._withdrawn)
        except OSError as error:
            raise _cannot_open("stdin", path, error) from None
        return self._input_file

    def _open_files(self) -> None:
        for name, file in (("stdout", self._plan.stdout.file), ("stderr", self._plan.stderr.file)):
            if file is None:
                continue
            try:
                self.files[name] = opened = OutputFile(file, self._withdrawn)
                self._refuse_overlap(name, opened)
            except OSError as error:
                raise _cannot_open(name, file.path, error) from None

    def _refuse_overlap(self, name: str, file: OutputFile) -> None:
        if not os.path.isfile(file.target) and not file.plan.atomic:
            return
        route = self._plan.stdin.route
        source = route if isinstance(route, int) else self._input_file
        if source is not None and os.path.sameopenfile(source, file.descriptor):
            raise OSError(errno.EINVAL, "it is also stdin; use File(path, atomic=True)")
        other = self.files.get("stdout") if name == "stderr" else None
        if other and other.target == file.target and not (other.plan.append and file.plan.append):
            raise OSError(errno.EINVAL, "it is also stdout; use stderr=STDOUT")

    def _open_output(self, name: str, plan: OutputPlan) -> int | None:
        if plan.route is Route.PIPE:
            ours, theirs = self._system.pipe(PipeUse.OUTPUT)
            self.outputs.append(ours)
            self._their_ends.append(theirs)
            return theirs
        if plan.route is Route.FILE:
            return self.files[name].descriptor
        return self._given(plan.route, 1 if name == "stdout" else 2)

    def _given(self, route: "Route | int", stream: int) -> int | None:
        if isinstance(route, int):
            return route
        if route is Route.PTY and self._pty:
            return self._pty[2]
        return self._system.inherited(stream) if route is Route.INHERIT else None

    def close_their_ends(self) -> None:
        self._close(self._their_ends)
        if self._input_file is not None:
            os.close(self._input_file)

    def undo(self) -> None:
        """No stage was spawned, so our own ends are not needed either."""
        self._close([*self.outputs, *self.write_ends.values()])
        for file in self.files.values():
            file.undo()

    def _close(self, ends: list[int]) -> None:
        for end in ends:
            try:
                self._system.close_end(end)
            except OSError:
                continue  # A descriptor is gone even if closing it reports an error.


def _cannot_open(name: str, path: str, error: OSError) -> CannotStart:
    reason = f"cannot use {path!r} as {name}: {error.strerror}"
    return CannotStart(Obstacle.OTHER, reason, error.errno, path)

"""Turns a run that went wrong into an error: cause, command, stage, what was done, and stderr."""

import errno
import os
import signal
from collections.abc import Collection

from cuprum._command.display import describe, escape
from cuprum._command.secrets import mask
from cuprum._core.state import Outcome
from cuprum._core.timeouts import Clock
from cuprum._engine.plan import Route
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import CannotStart, Obstacle
from cuprum._options.durations import spell
from cuprum._options.options import Settings
from cuprum._results import errors
from cuprum._results.result import Result

_QUOTED_CHARACTERS = 2000
_QUOTED_LINES = 10
_BY_OBSTACLE = {
    Obstacle.NOT_FOUND: errors.ProgramNotFound,
    Obstacle.NOT_EXECUTABLE: errors.ProgramNotExecutable,
    Obstacle.NOT_ALLOWED: errors.ProgramNotAllowed,
}
_BY_ERRNO: dict[int | None, type[errors.SpawnError]] = {
    errno.ENOENT: errors.PathNotFound,
    errno.EACCES: errors.PathNotPermitted,
}


class Narrator:
    def __init__(self, job: SharedRun, settings: Settings, secrets: Collection[str]) -> None:
        self._job = job
        self._settings = settings
        self._secrets = secrets

    @property
    def command(self) -> str:
        return describe([stage.shown for stage in self._job.plan.stages])

    def error_for(self, result: Result) -> BaseException | None:
        if result.outcome is Outcome.TIMED_OUT:
            return self._timed_out(result)
        if result.outcome is Outcome.SPAWN_FAILED:
            return self._spawn_failed(result)
        if result.outcome is Outcome.OUTPUT_LIMIT:
            return self.too_much_output(result)
        if result.outcome is Outcome.FAILED:
            return self._job.fault if result.failed_stage is None else self.failed(result)
        return None

    def tell(self, what: str, result: Result | None = None) -> str:
        stage = None if result is None else result.failed_stage
        measures = "" if result is None else self._measures(result)
        return f"{self.command} {what}{measures}{self._quote(stage)}"

    def failed(self, result: Result) -> errors.CommandFailed:
        index = result.failed_stage or 0
        what = ending(result.returncode)
        if len(result.stages) > 1:
            stage = describe([result.stages[index].argv])
            what = f"failed: {self._stage_name(index)}, {stage}, {what}"
        stdout, stderr = self._texts(result)
        return errors.CommandFailed(
            self.tell(what, result),
            result=result,
            cmd=list(result.stages[index].argv),
            returncode=result.returncode,
            output=stdout,
            stderr=stderr,
        )

    def too_much_output(self, result: Result) -> errors.OutputLimitExceeded:
        limit = self._settings.max_output
        if self._job.plan.keep is None and result.dropped:
            what = (
                f"wrote more than max_output={limit} bytes; raise max_output, "
                "or pass keep=Keep(head=..., tail=...) to run on and keep the two ends"
            )
        else:
            what = f"wrote a line longer than max_output={limit}, which keep does not lift"
        return errors.OutputLimitExceeded(self.tell(what, result), result=result)

    def _timed_out(self, result: Result) -> errors.TimeoutExpired:
        assert self._job.state.payload is not None
        limit, (stdout, stderr) = self._job.state.payload.limit, self._texts(result)
        length = spell(limit.length)
        what = {
            Clock.TIMEOUT: f"timed out after {length}",
            Clock.IDLE: f"timed out after {length} idle, with no progress",
            Clock.BUDGET: f"timed out: the budget of {length} ran out",
        }[limit.clock]
        return errors.TimeoutExpired(
            self.tell(what, result),
            result=result,
            cmd=list(result.stages[0].argv),
            timeout=limit.length / 1e9,
            clock=limit.clock.value,
            output=stdout,
            stderr=stderr,
        )

    def _spawn_failed(self, result: Result) -> BaseException | None:
        cause = self._job.spawn_error
        if isinstance(cause, OSError):
            reason = cause.strerror or str(cause)
            if cause.errno == errno.EMFILE:
                reason += "; raise the limit (ulimit -n), or run fewer at once"
            cause = CannotStart(Obstacle.OTHER, reason, cause.errno, None)
        if not isinstance(cause, CannotStart):
            return cause
        where = f"{self._stage_name(result.failed_stage or 0)}: " if len(result.stages) > 1 else ""
        reason = escape(mask(str(cause), self._secrets))
        kind = _BY_OBSTACLE.get(cause.obstacle) or _BY_ERRNO.get(cause.errno, errors.SpawnError)
        return kind(
            self.tell(f"could not start: {where}{reason}", result),
            result=result,
            errno=cause.errno,
            strerror=cause.errno and os.strerror(cause.errno),
            filename=cause.path,
        )

    def _texts(self, result: Result) -> tuple[str, str]:
        """Undecodable output must not hide the error that it belongs to."""
        try:
            return result.stdout, result.stderr
        except UnicodeError:
            return self._decode(result.stdout_bytes), self._decode(result.stderr_bytes)

    def _decode(self, data: bytes) -> str:
        return data.decode(self._settings.encoding, "replace")

    def _stage_name(self, index: int) -> str:
        count = len(self._job.plan.stages)
        return f"stage {index + 1} of {count}" if count > 1 else "it"

    def _measures(self, result: Result) -> str:
        state = self._job.state
        sent = signal_name(state.signal or signal.SIGINT)
        grace = state.policy.grace
        later = "" if state.cancelled or grace is None else f" {spell(grace)} later"
        notes = [
            f"{self._stage_name(index)} ignored {sent} and was killed{later}"
            for index, stage in enumerate(result.stages)
            if stage.killed
        ]
        stopped = [i for i, s in enumerate(result.stages) if s.terminated and not s.killed]
        if stopped:
            who = self._stage_name(stopped[0]) + " was" if len(stopped) == 1 else None
            notes.append(f"{who or f'{len(stopped)} stages were'} stopped with {sent}")
        if result.survivors:
            notes.append(
                f"could not be confirmed dead: pid {', '.join(map(str, result.survivors))}"
            )
        if state.overran:
            notes.append("it ended by itself, but after the deadline")
        if result.outcome is Outcome.TIMED_OUT and result.stages[0].pid is None:
            notes.append("nothing was started")
        return f" ({'; '.join(notes)})" if notes else ""

    def _quote(self, blamed: int | None) -> str:
        """The end of stderr: the blamed stage's if it wrote any, else everyone's."""
        job = self._job
        merged = job.plan.stderr.route is Route.STDOUT
        wanted = 0 if merged else 1
        texts = {
            stage: self._last_words(index)
            for index, (stream, stage) in enumerate(job.plan.sources)
            if stream == wanted and index in job.captures
        }
        chosen = [texts[blamed]] if blamed in texts and texts[blamed][1] else texts.values()
        omitted = sum(skipped for skipped, _ in chosen)
        text = "\n".join(words for _, words in chosen if words)
        lines = text[-_QUOTED_CHARACTERS:].split("\n")[-_QUOTED_LINES:] if text else []
        omitted += len(text.encode()) - len("\n".join(lines).encode())
        quoted = [escape(line.removesuffix("\r").expandtabs()) for line in lines]
        if omitted and quoted:
            quoted.insert(0, f"... {_size(omitted)} omitted ...")
        label = "output" if merged else "stderr"
        return "".join(f"\n  {'' if n else label:6} | {line}" for n, line in enumerate(quoted))

    def _last_words(self, index: int) -> tuple[int, str]:
        """How many bytes come before them, and the words, masked."""
        capture = self._job.captures[index]
        head, tail = capture.ends()
        data = (tail or head) if capture.dropped else head + tail
        margin = max((len(secret) for secret in self._secrets), default=0)
        start = max(len(data) - 4 * (_QUOTED_CHARACTERS + margin), 0) // 4 * 4
        skipped = len(head) + len(tail) + capture.dropped - len(data) + start
        text = mask(self._decode(data[start:]), self._secrets)
        # A secret that a cut went through is no longer recognisable, so the edge has to go.
        if start or (capture.dropped and tail):
            text = text[margin:]
        if capture.dropped and not tail:
            text = text[: max(len(text) - margin, 0)]
        return skipped, text.rstrip("\r\n").encode(errors="replace").decode()


def ending(returncode: int | None) -> str:
    if returncode is None:
        return "ended with an unknown status: is SIGCHLD ignored, or is something else reaping?"
    if returncode < 0:
        return f"was ended by {signal_name(-returncode)}"
    return f"exited with code {returncode}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"

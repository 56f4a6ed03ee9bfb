"""What a run leaves behind."""

from functools import cached_property
from typing import Any

from cuprum._command.display import describe
from cuprum._command.frozen import Frozen
from cuprum._core.state import Outcome

_SUCCEEDED = Outcome.SUCCEEDED


class StageResult(Frozen):
    """One stage of a run. A command is a pipeline of one stage."""

    argv: tuple[str, ...]
    """With secrets masked."""
    pid: int | None
    """None if it never started."""
    returncode: int | None
    """Negative for a signal; None where there is none, or it cannot be known."""
    stderr_bytes: bytes
    terminated: bool
    """Whether we told it to stop."""
    killed: bool
    """Whether we went on to kill it."""
    _codec: tuple[str, str]

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(*self._codec)

    def __repr__(self) -> str:
        fate = " killed" if self.killed else " terminated" if self.terminated else ""
        return (
            f"<StageResult {describe([self.argv])} pid={self.pid} "
            f"returncode={self.returncode}{fate}>"
        )


class Result(Frozen):
    """The record of one run. It is immutable, and it pickles."""

    outcome: Outcome
    returncode: int | None
    """That of the stage to blame, else of the last stage."""
    stdout_bytes: bytes
    """The exact bytes; empty where not captured."""
    stages: tuple[StageResult, ...]
    failed_stage: int | None
    """The index of the stage to blame."""
    started_at: float
    """Monotonic seconds."""
    exited_at: float
    """When the last stage ended, or was given up on."""
    duration: float
    truncated: bool
    """Output may be incomplete: a pipe was closed before its end, or bytes were dropped."""
    dropped: int
    """How many bytes were read and not kept."""
    late: bool
    """The run ended by itself, but after its deadline or after its waiter had given up."""
    survivors: tuple[int, ...]
    """Pids that were signalled and could not be confirmed dead."""
    _codec: tuple[str, str]

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    @property
    def ok(self) -> bool:
        return self.outcome is _SUCCEEDED

    @cached_property
    def stdout(self) -> str:
        """Decoded on first use."""
        return self.stdout_bytes.decode(*self._codec)

    @cached_property
    def stderr(self) -> str:
        """Of all stages, in order."""
        return "".join(stage.stderr for stage in self.stages)

    @cached_property
    def stderr_bytes(self) -> bytes:
        return b"".join(stage.stderr_bytes for stage in self.stages)

    def json(self) -> Any:
        """``stdout``, parsed."""
        import json

        try:
            return json.loads(self.stdout.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            if not self.truncated:
                raise
            message = f"the output was truncated, and is not JSON: {error.msg}"
            raise json.JSONDecodeError(message, error.doc, error.pos) from None

    def __repr__(self) -> str:
        notes = "".join(f" {name}" for name in ("truncated", "late") if getattr(self, name))
        return (
            f"<Result {self.outcome.name} {describe([stage.argv for stage in self.stages])} "
            f"returncode={self.returncode} stdout={len(self.stdout_bytes)}B "
            f"duration={self.duration:.3f}s{notes}>"
        )

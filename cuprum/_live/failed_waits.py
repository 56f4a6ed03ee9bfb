"""The errors of a wait on a live process that did not get what it wanted."""

import re
from itertools import chain, repeat
from typing import NoReturn

from cuprum._command.display import escape
from cuprum._command.secrets import mask
from cuprum._core import requests
from cuprum._results import errors
from cuprum._results.excerpt import KeptOutput, excerpt
from cuprum._results.failures import too_much_output
from cuprum._results.messages import ending, message, seconds
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_QUOTED_CHARACTERS = 2000
_QUOTED_LINES = 10


def end_for_a_long_line(run: Run) -> Steps[NoReturn]:
    run.tell(requests.for_too_much_output(run.engine.now()))
    result = yield from run.until_result()
    assert result is not None
    run.is_error_seen = True
    raise too_much_output(run, result)


def raise_ended(run: Run, before: str) -> NoReturn:
    """The run's own error comes first, if it has one."""
    result = run.checked_result()
    what = f"{ending(result.returncode)} before it {before}"
    raise errors.OutputEnded(message(run, what, result), result=result)


def timed_out(
    run: Run, what: str, timeout: int | None, *, quote_stdout: bool = False
) -> errors.WaitTimedOut:
    what = f"{what} within {seconds(timeout or 0)}, and is still running"
    return errors.WaitTimedOut(message(run, what) + (quoted_stdout(run) if quote_stdout else ""))


def quoted_stdout(run: Run) -> str:
    """Its last lines, unless stderr goes there too: a message then quotes them anyway.

    Escape sequences are spelt out, since they may be why a pattern did not match.
    """
    if run.plan.is_merged:
        return ""
    pipes = []
    for output, capture in zip(run.plan.outputs, run.shared.captures, strict=True):
        if output.stream == "stdout":
            head, tail = capture.ends()
            pipes.append(KeptOutput(head + tail, len(head), capture.dropped))
    text = excerpt(pipes, _QUOTED_CHARACTERS, run.codec[0], frozenset(run.secrets), clean=str)
    lines = text.removesuffix("\n").split("\n")[-_QUOTED_LINES:] if text else []
    labels = chain(["stdout"], repeat(""))
    return "".join(f"\n  {next(labels):6} | {escape(line)}" for line in lines)


def shown(run: Run, pattern: str | bytes | re.Pattern[str]) -> str:
    """What the caller was waiting for, safe to print."""
    secrets = frozenset(run.secrets)
    if isinstance(pattern, re.Pattern):
        return f"a match of {shown(run, pattern.pattern)}"
    if isinstance(pattern, bytes):
        text = pattern.decode(errors="surrogateescape")
        return repr(mask(text, secrets).encode(errors="surrogateescape"))
    return repr(mask(pattern, secrets))

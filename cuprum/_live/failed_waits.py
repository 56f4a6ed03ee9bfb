"""The errors of a wait on a live process that did not get what it wanted."""

import re
from typing import NoReturn

from cuprum._command.secrets import mask
from cuprum._core import requests
from cuprum._results import errors
from cuprum._results.failures import too_much_output
from cuprum._results.messages import ending, message, quoted_output, seconds
from cuprum._run.run import Run
from cuprum._run.waiting import Steps


def end_for_a_long_line(run: Run) -> Steps[NoReturn]:
    run.stop_requests.tell(requests.for_too_much_output(run.engine.now()))
    result = yield from run.until_result()
    assert result is not None
    run.is_error_seen = True
    raise too_much_output(run.view, result)


def raise_ended(run: Run, before: str) -> NoReturn:
    """The run's own error comes first, if it has one."""
    result = run.checked_result()
    what = f"{ending(result.returncode)} before it {before}"
    raise errors.OutputEnded(message(run.view, what, result), result=result)


def timed_out(
    run: Run, what: str, timeout: int | None, *, quote_stdout: bool = False
) -> errors.WaitTimedOut:
    what = f"{what} within {seconds(timeout or 0)}, and is still running"
    return errors.WaitTimedOut(
        message(run.view, what) + (quoted_stdout(run) if quote_stdout else "")
    )


def quoted_stdout(run: Run) -> str:
    """Its last lines, unless stderr goes there too: a message then quotes them anyway."""
    return "" if run.plan.is_merged else quoted_output(run.view, None, "stdout")


def shown(run: Run, pattern: str | bytes | re.Pattern[str]) -> str:
    """What the caller was waiting for, safe to print."""
    secrets = frozenset(run.secrets)
    if isinstance(pattern, re.Pattern):
        return f"a match of {shown(run, pattern.pattern)}"
    if isinstance(pattern, bytes):
        text = pattern.decode(errors="surrogateescape")
        return repr(mask(text, secrets).encode(errors="surrogateescape"))
    return repr(mask(pattern, secrets))

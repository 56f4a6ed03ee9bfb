"""Builds the errors for a wait on a live process that did not get what it was waiting for.

Such a wait may time out, find that the process has ended, or meet a line that is too long.
"""

import re
from typing import NoReturn

from cuprum._command.secrets import mask
from cuprum._core import requests
from cuprum._core.deadlines import soonest
from cuprum._core.state import RunPhase
from cuprum._results import errors
from cuprum._results.failures import too_much_output
from cuprum._results.messages import ending, message, quoted_output, seconds
from cuprum._results.result import Result
from cuprum._run.run import Run
from cuprum._run.waiting import Steps


def end_for_a_long_line(run: Run) -> Steps[NoReturn]:
    """Stop the run because a line has exceeded ``max_output``, wait for its end, and raise."""
    run.stop_requests.tell(requests.for_too_much_output(run.engine.now()))
    raise too_much_output(run.view, (yield from seen_result(run)))


def seen_result(run: Run) -> Steps[Result]:
    """Wait for the result of a run that we have ended, and whose error need not be raised later."""
    result = yield from run.until_result()
    assert result is not None
    run.is_error_seen = True
    return result


def result_if_dying(run: Run, patience: int, deadline: int | None) -> Steps[Result | None]:
    """A child that has closed a stream is usually dying, and that is the better thing to report.

    Wait for ``patience`` nanoseconds to see if it is. If so, return its result, or raise its error.
    """
    yield from run.until_result(soonest(run.deadline(patience), deadline))
    if run.state.phase is not RunPhase.RUNNING:
        yield from run.until_result(deadline)
    return None if run.result is None else run.checked_result()


def raise_ended(run: Run, before: str) -> NoReturn:
    """Raise for a run that ended too soon. ``before`` is what it never did, such as "replied".

    If the run has an error of its own, that error is raised instead.
    """
    result = run.checked_result()
    what = f"{ending(result.returncode)} before it {before}"
    raise errors.OutputEnded(message(run.view, what, result), result=result)


def timed_out(
    run: Run, what: str, timeout: int | None, *, quote_stdout: bool = False
) -> errors.WaitTimedOut:
    """The error for a wait that timed out. ``what`` is a phrase such as "did not reply"."""
    text = message(run.view, f"{what} within {seconds(timeout or 0)}, and is still running")
    return errors.WaitTimedOut(text + (quoted_stdout(run) if quote_stdout else ""))


def quoted_stdout(run: Run) -> str:
    """The last lines of stdout, to add to an error message.

    A message always quotes stderr. So if the two streams are merged, there is nothing to add.
    """
    return "" if run.plan.is_merged else quoted_output(run.view, None, "stdout")


def shown(run: Run, wanted: object) -> str:
    """Describe the patterns, separator or size that a read waited for, with secrets masked."""
    match wanted:
        case tuple():
            return " or ".join(shown(run, each) for each in wanted)
        case re.Pattern():
            return f"a match of {shown(run, wanted.pattern)}"
        case bytes():
            text = mask(wanted.decode(errors="surrogateescape"), frozenset(run.secrets))
            return repr(text.encode(errors="surrogateescape"))
        case str():
            return repr(mask(wanted, frozenset(run.secrets)))
    return f"{wanted} more bytes" if isinstance(wanted, int) else repr(wanted)

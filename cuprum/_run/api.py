"""The public ``run`` and ``run_sync``, which run a command or a pipeline to its end."""

from typing import Unpack

from cuprum._command.command import Target, commands_of
from cuprum._options.budget import current_budget
from cuprum._options.options import Options, with_option_names
from cuprum._options.settings import Settings
from cuprum._results.result import Result
from cuprum._run import early_ending
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.request import RunRequest
from cuprum._run.retrying import CanStart, Retrying
from cuprum._run.run import Run
from cuprum._run.tracing import DryRun
from cuprum._run.waiting import drive_to_the_end


def run_sync(target: Target, /, **options: Unpack[Options]) -> Result:
    """The blocking form of :func:`run`. It works in any thread, even one with a running event
    loop."""
    request = RunRequest(commands_of(target), Settings("run_sync", options), current_budget.get())
    return complete(new_invocation(plan_run(request)))


async def run(target: Target, /, **options: Unpack[Options]) -> Result:
    """Run a command, a pipeline or a list of arguments, and return its :class:`Result`.

    It works on asyncio, uvloop and trio. With a ``timeout``, the call ends within ``timeout + grace
    + drain``, whatever the processes do. If the task is cancelled, cuprum stops the command and
    every process that it started, and waits until they have gone. Only then does the task see the
    cancellation.
    """
    # This imports anyio, for which a program that only makes blocking calls should not wait.
    from cuprum._run import awaiting

    request = RunRequest(commands_of(target), Settings("run", options), current_budget.get())
    planned = plan_run(request)
    await awaiting.wait_for_turn(request.settings.timeout)
    return await awaiting.complete(new_invocation(planned, on_event_loop=True))


for _call in (run, run_sync):
    _call.__doc__ = with_option_names(_call.__doc__)


def new_invocation(
    planned: PlannedRun, *, on_event_loop: bool = False, can_start: CanStart = None
) -> Invocation:
    """Make the right kind of ``Invocation`` for a planned run, without starting anything.

    A batch gives ``can_start``, with which it can delay the later attempts of a retried run.
    """
    if planned.is_skipped:
        return DryRun(planned)
    if planned.request.settings.retry is not None:
        return Retrying(planned, on_event_loop, can_start)
    if planned.may_end_early and early_ending.is_available():
        return early_ending.UnsupervisedRun(planned, on_event_loop)
    return Run(planned, on_event_loop=on_event_loop)


def complete(call: Invocation) -> Result:
    """Start the call and block until it has ended. Return its result, or raise its error."""
    drive_to_the_end(call, call.from_start_to_result())
    return call.checked_result()

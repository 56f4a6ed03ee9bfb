"""The *monitor*: the Python process that starts a durable run and supervises it to its end.

The *submitter*, which is the program that called ``submit``, starts the monitor and writes a
pickled ``Submission`` to its stdin. The monitor claims the run's directory, and makes the same call
as ``run_sync`` would. It answers the submitter once, on its stdout, and from then on depends on
nothing but the directory.

Like any program that uses cuprum, the monitor has a watcher process, which stops the run's
processes if the monitor is killed.
"""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress

from cuprum._command.display import describe
from cuprum._core.deadlines import soonest
from cuprum._durable.directory import DirectoryClaim
from cuprum._durable.logs import RunLogs
from cuprum._durable.stored_result import to_stored
from cuprum._durable.submit import Submission
from cuprum._results.result import timestamp
from cuprum._run.api import new_invocation
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, label_of, plan_run
from cuprum._run.request import RunRequest
from cuprum._run.waiting import Steps, drive
from cuprum._system.posix.watcher.process import open_in_every_watcher

_POLL_INTERVAL = 50_000_000
"""The nanoseconds between two checks of the directory for a request to stop."""


def main() -> None:
    # If the submitter died while it was writing, this raises, and nothing has been done.
    submission: Submission = pickle.load(sys.stdin.buffer)
    # Python may have set ``LC_CTYPE`` as it started, and the run would inherit that.
    if submission.lc_ctype is None:
        os.environ.pop("LC_CTYPE", None)
    else:
        os.environ["LC_CTYPE"] = submission.lc_ctype
    # If we inherited SIGCHLD as ignored, the system would discard the exit code.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A deployment may remove cuprum or Python, so load now what would be imported later. Planning
    # imports the rest, but Python imports a codec only when it is first used.
    "".encode(submission.settings.encoding)
    "".encode("utf-16-be")  # Masking needs it to spell a character as JSON does.
    _Monitor().run(submission.directory, RunRequest(submission.commands, submission.settings))


class _Monitor:
    _has_answered = False

    def run(self, directory: str, request: RunRequest) -> None:
        planned = plan_run(request)
        try:
            self._claim = claim = DirectoryClaim(directory, _description(planned))
        except OSError as error:
            self._answer(error)
            return
        # The watcher inherits the lock on ``run.json``. So if we are killed, the run counts as
        # alive until the watcher has stopped its processes. Otherwise a reader could be told that
        # the run was lost, and start the same work again while some of it was still running.
        open_in_every_watcher.append(claim.lock.fileno())
        # The logs are laid out from the first plan. We then plan again, to send the output to them.
        logs = RunLogs(claim, planned.plan)
        call = new_invocation(plan_run(planned.request._replace(log=logs)))
        drive(call, self._until_result(call))
        assert call.result is not None
        if not claim.is_disowned():  # The directory may be another run's by now.
            stored = to_stored(call.result, logs.attempts())
            claim.publish({"raises": call.error() is not None, "result": stored})
        # This does nothing if we answered when the run was spawned. If it never was, the submitter
        # hears only now, so that the result with the reason is there for it to read.
        self._answer((claim.id, False))

    def _until_result(self, call: Invocation) -> Steps[None]:
        """Carry out the run, and stop it if a reader asks for that or deletes ``run.json``."""
        poll_at: int | None = 0
        call.begin()
        while True:
            again = call.poll()
            if call.has_spawned:
                self._answer((self._claim.id, True))
            if call.result is not None:
                return
            if poll_at is not None and (now := call.engine.now()) >= poll_at:
                poll_at = now + _POLL_INTERVAL
                if self._claim.is_asked_to_stop() or self._claim.is_disowned():
                    poll_at = None
                    call.stop()
            yield soonest(again, poll_at)

    def _answer(self, answer: tuple[str, bool] | OSError) -> None:
        """Tell the submitter the run's id and whether it was spawned, or why it was refused."""
        if self._has_answered:
            return
        self._has_answered = True
        with suppress(BrokenPipeError):  # The submitter has died, which is no reason to stop.
            os.write(1, pickle.dumps(answer))
        # The submitter reads our stdout and stderr to their end, so it returns only once we have
        # let go of those pipes.
        with open(os.devnull, "r+b") as null:
            for stream in range(3):
                os.dup2(null.fileno(), stream)


def _description(planned: PlannedRun) -> dict[str, object]:
    """What ``run.json`` says about the run, with secrets masked."""
    plan = planned.plan
    return {
        "command": describe([stage.shown for stage in plan.stages[: plan.policy.last + 1]])[1:-1],
        "label": label_of(planned.request.settings, planned.secrets),
        "submit_time": timestamp(time.time()),
        "monitor_pid": os.getpid(),
    }

"""The *monitor*: the process that is a durable run's host.

It reads a submission from its stdin, claims the directory, and makes the same call as ``run_sync``
would. It answers the submitter once, on its stdout, and from then on depends on nothing but the
directory. If it is killed, its watcher stops the tree, as any host's does.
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
from cuprum._run.api import new_call
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, RunRequest, label_of, plan_run
from cuprum._run.waiting import Steps, drive
from cuprum._system.posix.watcher.process import open_in_every_watcher

_LOOK_INTERVAL = 50_000_000


def main() -> None:
    # If the submitter died while it was writing, this raises, and nothing has been done.
    submission: Submission = pickle.load(sys.stdin.buffer)
    _undo_inheritance(submission)
    _Monitor(submission).run()


def _undo_inheritance(submission: Submission) -> None:
    if submission.lc_ctype is None:
        os.environ.pop("LC_CTYPE", None)
    else:
        os.environ["LC_CTYPE"] = submission.lc_ctype
    # If SIGCHLD stayed ignored, the system would discard the exit code.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class _Monitor:
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._has_answered = False
        self._planned = plan_run(RunRequest(submission.commands, submission.settings))

    def run(self) -> None:
        _import_all_that_is_needed(self._planned)
        try:
            self._claim = claim = DirectoryClaim(
                self._submission.directory, _description(self._planned)
            )
        except OSError as error:
            self._answer(error)
            return
        # The run counts as alive until the watcher has stopped its tree, so that nobody who is told
        # that it was lost starts the same work again beside what is left of it.
        open_in_every_watcher.append(claim.lock.fileno())
        logs = RunLogs(claim.directory, self._planned.plan)
        call = new_call(plan_run(self._planned.request._replace(log=logs)))
        drive(call, self._until_result(call))
        assert call.result is not None
        if not claim.is_disowned():  # The directory may be another run's by now.
            stored = to_stored(call.result, logs.attempts())
            claim.publish({"raises": call.error() is not None, "result": stored})
        self._answer((claim.id, False))

    def _until_result(self, call: Invocation) -> Steps[None]:
        look_at: int | None = 0
        call.begin()
        while True:
            again = call.poll()
            if call.has_spawned:
                self._answer((self._claim.id, True))
            if call.result is not None:
                return
            if look_at is not None and (now := call.engine.now()) >= look_at:
                look_at = now + _LOOK_INTERVAL
                if self._claim.is_asked_to_stop() or self._claim.is_disowned():
                    look_at = None
                    call.stop()
            yield soonest(again, look_at)

    def _answer(self, answer: tuple[str, bool] | OSError) -> None:
        """Tell the submitter the run's id and whether it was spawned, or why it was refused."""
        if self._has_answered:
            return
        self._has_answered = True
        with suppress(BrokenPipeError):  # The submitter has died, which is no reason to stop.
            os.write(1, pickle.dumps(answer))
        with open(os.devnull, "r+b") as null:
            for stream in range(3):
                os.dup2(null.fileno(), stream)


def _import_all_that_is_needed(planned: PlannedRun) -> None:
    """A deploy may remove cuprum, and Python too, while the run goes on.

    Planning has imported the rest, but Python imports a codec only when it is first used.
    """
    "".encode(planned.request.settings.encoding)
    "".encode("utf-16-be")  # Masking needs it to spell a character as JSON does.


def _description(planned: PlannedRun) -> dict[str, object]:
    plan = planned.plan
    return {
        "command": describe([stage.shown for stage in plan.stages[: plan.policy.last + 1]])[1:-1],
        "label": label_of(planned.request.settings, planned.secrets),
        "submit_time": timestamp(time.time()),
        "monitor_pid": os.getpid(),
    }

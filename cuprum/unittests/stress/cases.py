"""One case of the soak: a job, an entry point and a disturbance, all drawn from its number."""

import asyncio
import os
import sys
import time
from contextlib import nullcontext
from functools import partial
from random import Random

import trio

import cuprum
from cuprum import Outcome
from cuprum.events import Finished
from cuprum.unittests.stress import entry_points, promises
from cuprum.unittests.stress.alarms import Alarm
from cuprum.unittests.stress.jobs import Job
from cuprum.unittests.stress.promises import Broken, require

# Each with the event loop that it runs on, and its weight.
ENTRY_POINTS = {
    "run_sync": (entry_points.run_sync, None, 30),
    "run/asyncio": (entry_points.run, "asyncio", 10),
    "run/trio": (entry_points.run, "trio", 8),
    "run_many_sync": (entry_points.run_many_sync, None, 3),
    "run_many/asyncio": (entry_points.run_many, "asyncio", 2),
    "run_many/trio": (entry_points.run_many, "trio", 2),
    "start": (entry_points.start, None, 14),
    "start/asyncio": (entry_points.start_async, "asyncio", 7),
    "start/trio": (entry_points.start_async, "trio", 6),
    "detach": (entry_points.detach, None, 7),
    "iter": (entry_points.iterated, None, 2),
    "session": (entry_points.session, None, 2),
    "subprocess": (entry_points.standard, None, 3),
    "retry": (entry_points.retried, None, 2),
    "dropped": (entry_points.dropped, None, 2),
    "forked": (entry_points.forked, None, 1),
}
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
DISTURBANCES = ["raise", "nested", "cancel", "dropped", "forked"]
_WEIGHTS = [weight for *_, weight in ENTRY_POINTS.values()]
_ERRORS = {
    Outcome.FAILED: cuprum.CommandFailed,
    Outcome.TIMED_OUT: cuprum.TimeoutExpired,
    Outcome.OUTPUT_LIMIT: cuprum.OutputLimitExceeded,
    Outcome.RESOURCE_LIMIT: cuprum.LimitExceeded,
    Outcome.SPAWN_FAILED: cuprum.SpawnError,
}


class Case:
    def __init__(self, seed, number, folder, in_main_thread, without):
        """Only a case for the main thread can get a signal."""
        self.number = number
        self.random = random = Random(f"{seed}/{number}")
        [self.name] = random.choices(list(ENTRY_POINTS), _WEIGHTS)
        if self.name in without:
            self.name = "run_sync"
        self._entry_point, self._loop, _ = ENTRY_POINTS[self.name]
        self._is_batch = self.name.startswith("run_many")
        alike = random.random()
        self.jobs = [
            Job(Random(alike), f"word-{number}-{index}", folder, shared=self._is_batch)
            for index in range(random.randint(2, 6) if self._is_batch else 1)
        ]
        self.job = self.jobs[0]
        self.events = []
        self.use = self.detached = self.alarm = self._cancel = None
        delay = 10 ** random.uniform(-4.3, -1.8)
        if self._loop and random.random() < 0.3 and "cancel" not in without:
            self._plan_cancellation(delay)
        # A run that has an observer never ends early. After two cancellations we need its events.
        needs_events = self._cancel and self._cancel.keywords.get("times") == 2
        may_end_early = self._entry_point in (entry_points.run_sync, entry_points.run)
        self._is_observed = needs_events or not may_end_early or random.random() < 0.4
        kind = random.choice([KeyboardInterrupt, TimeoutError, None])
        # Under trio a signal handler should not run commands, and it must not raise either.
        if in_main_thread and self.name not in ("dropped", "forked") and self._loop != "trio":
            # An exception at a random instant would as likely wreck the event loop itself.
            exception = kind("from the handler") if kind and not self._loop else None
            if ("raise" if exception else "nested") not in without:
                self.alarm = Alarm(delay, exception)

    def _plan_cancellation(self, delay):
        times = self.random.randrange(3) if self._loop == "asyncio" else 0
        if times:
            self._cancel = partial(entry_points.cancel_natively, delay=delay, times=times)
        else:
            self._cancel = partial(entry_points.cancel_by_scope, delay=delay)
        if self.job.outcome is Outcome.TIMED_OUT:  # Then only the cancellation can end it.
            self.job.options.pop("timeout", None)

    def __repr__(self):
        cancel = self._cancel and f"{self._cancel.func.__name__} {self._cancel.keywords}"
        parts = [self.name, self.use, self.job, cancel, self.alarm]
        return f"case {self.number}: {'; '.join(str(part) for part in parts if part)}"

    def run(self, logged):
        """Returns a word for how it ended, or raises if a promise broke.

        ``logged`` has the errors that have been put down to observers.
        """
        with cuprum.scope(observe=self.events.append if self._is_observed else None):
            try:
                ending = self._call()
            except BaseException as error:
                ending = error
        if self.detached:  # No block ends it, so after an exception that is up to us.
            self.detached.stop_sync()
        if self._cancel and self._cancel.keywords.get("times") == 2:
            self._await_conclusions()
        if (alarm := self.alarm) and alarm.is_in_observer and alarm.exception in logged:
            alarm.swallowed = True
        word = self._judge(ending)
        for job in self.jobs:
            for path in job.files:
                path.unlink()
        return word

    def _await_conclusions(self):
        """A second cancellation does not wait for a commit, so a thread concludes such a run."""
        begun = {event.run_id for event in self.events.copy()}
        while begun - {each.run_id for each in self.events.copy() if isinstance(each, Finished)}:
            time.sleep(0.001)  # The soak's watchdog ends a wait that is in vain.

    def _call(self):
        call = partial(self._entry_point, self)
        armed = self.alarm.armed if self.alarm else nullcontext
        if self._cancel:
            call = partial(self._cancel, call)

        if self._loop == "trio":
            return trio.run(call)
        with armed():
            return asyncio.run(call()) if self._loop else call()

    def _judge(self, ending):
        alarm = self.alarm
        if alarm and alarm.nested_error:
            raise Broken("the handler's own run went wrong") from alarm.nested_error
        struck = bool(alarm and alarm.raised_at)
        interrupted = struck and not alarm.swallowed
        error = ending if isinstance(ending, BaseException) else None
        if interrupted and error is not alarm.exception:
            raise Broken(f"the handler's exception was lost for {ending!r}") from error
        if error and not interrupted and not isinstance(error, cuprum.CuprumError):
            raise error

        results = promises.results_in(self.events, struck)
        for result in () if struck else results:
            _require_reaped(result)
        if self.name in ("iter", "session", "subprocess", "retry", "forked"):
            if error and not interrupted:
                raise error
            return "interrupted" if interrupted else "succeeded"
        also = {Outcome.STOPPED} if self.use == "leave" else set()
        if interrupted or (self._cancel and ending is None):
            also |= {Outcome.CANCELLED, Outcome.STOPPED}
            if interrupted:  # An `Exception` that lands in a launch or a callback fails the run.
                also |= {Outcome.SPAWN_FAILED, Outcome.FAILED}
            require(len(results) <= len(self.jobs), f"{len(results)} runs were reported")
            for result in results:
                self._job_of(result).judge(result, also)
            return "interrupted" if interrupted else "cancelled"

        if self._is_batch:
            batch = error.batch if error else ending
            returned = batch.results
            raises = not batch.ok and self.job.options.get("check", True)
            require(bool(error) == raises, f"{batch!r} ended with {ending!r}")
        else:
            returned = [error.result if error else ending]
            self._require_right_error(returned[0], error)
        if not self._is_observed:
            _require_reaped(*(results := returned))
        same = len(results) == len(returned) and all(each in results for each in returned)
        require(same or struck, f"Finished has {results}, and the caller got {returned}")
        for job, result in zip(self.jobs, returned, strict=True):
            job.judge(result, also)
        return returned[0].outcome.value

    def _job_of(self, result):
        """Jobs of a batch that do not show their word all expect the same."""
        shown = " ".join([*result.stages[0].argv, result.stdout_bytes[:99].decode("latin-1")])
        return next((job for job in self.jobs if job.word in shown), self.job)

    def _require_right_error(self, result, error):
        require(result is not None, f"the error has no result: {error!r}")
        expected = _ERRORS.get(result.outcome)
        if result.outcome is Outcome.FAILED and not self.job.options.get("check", True):
            expected = None
        if result.outcome is Outcome.FAILED and result.truncated and result.returncode == 0:
            expected = cuprum.CuprumError  # Its output was cut short; see ``Job.judge``.
        if error and not expected and result.truncated and self.job.hurried:
            expected = cuprum.CuprumError  # A reader raises for that cut, though the run does not.
        has_work = not self.job.options.keys().isdisjoint({"stdout", "stdin", "input"})
        if error and result.outcome is Outcome.STOPPED and has_work:
            expected = cuprum.CuprumError  # Leaving the block has cut its work short.
        if error:
            require(expected and isinstance(error, expected), f"{error!r} came for {result!r}")
        elif not (self.detached and self.use == "leave"):  # Stopping raises nothing.
            require(not expected, f"nothing was raised for {result!r}")


def _require_reaped(result):
    for stage in result.stages:
        if stage.pid is not None and stage.pid not in result.survivors:
            try:
                os.waitid(os.P_PID, stage.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                continue
            raise Broken(f"{promises.describe(stage.pid)} is left after {result!r}")

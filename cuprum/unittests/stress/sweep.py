"""Interrupts the library at each line that a scenario takes its caller through.

    python -m cuprum.unittests.stress.sweep atomic [--blow TimeoutError] [--at FILE:LINE[:VISIT]]

A trace function stands in for a signal handler: it raises, or makes a run of its own. Each of these
blows falls on the first and on the last visit to each line, unless ``--sample`` asks for fewer.
"""

import argparse
import asyncio
import faulthandler
import gc
import inspect
import linecache
import mmap
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir
from contextvars import copy_context
from itertools import islice
from typing import NamedTuple

import cuprum
from cuprum.unittests.stress import frames, promises
from cuprum.unittests.stress.promises import Broken, require
from cuprum.unittests.stress.scenarios import SCENARIOS, Folder, atomic

BLOWS = {"KeyboardInterrupt": KeyboardInterrupt, "TimeoutError": TimeoutError, "nested": None}
IN_TIME = 10


class Place(NamedTuple):
    file: str
    line: int
    visit: int = 1

    def __str__(self):
        return f"{self.file.removeprefix(frames.PACKAGE)}:{self.line}:{self.visit}"

    @classmethod
    def parse(cls, text):
        file, *numbers = text.split(":")
        return cls(frames.PACKAGE + file, *map(int, numbers))


class Trial:
    """One go at a scenario, struck at ``place``. With no place, it counts the visits to lines."""

    def __init__(self, scenario, blow, folder, place=None):
        self.visits = Counter()
        self.struck = self.swallowed = self._is_in_observer = False
        self._scenario = scenario
        self._folder = folder
        self._place = place
        self._exception = BLOWS[blow] and BLOWS[blow]("from the sweep")
        self._raises = bool(BLOWS[blow])
        self._events = []
        self._unraisable = []
        self._nested = None
        self._logged = []

    @property
    def _interrupted(self):
        return self.struck and self._raises

    def run(self, loop):
        self._folder.reset()
        sys.unraisablehook = self._note_unraisable
        observer = self._events.append if self._scenario.is_observed else None
        with cuprum.scope(observe=observer), promises.observers_errors() as self._logged:
            self._context = copy_context()  # A callback of the event loop is outside the scope.
            if inspect.iscoroutinefunction(self._scenario.call):
                loop.run_until_complete(self._await())
            else:
                self._call()

    def _call(self):
        sys.settrace(self._on_call)
        try:
            ending = self._scenario.call()
        except BaseException as error:
            ending = error
        sys.settrace(None)
        self._judge(ending)

    async def _await(self):
        sys.settrace(self._on_call)
        try:
            ending = await self._scenario.call()
        except BaseException as error:
            ending = error
        sys.settrace(None)
        self._judge(ending)
        for _ in range(3 * self._interrupted):  # A task may have been cancelled, and not awaited.
            await asyncio.sleep(0)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        require(not tasks, f"tasks left: {tasks}")

    def _on_call(self, frame, event, argument):
        file = frame.f_code.co_filename
        wanted = file == self._place.file if self._place else frames.in_library(file)
        return self._on_line if wanted else None

    def _on_line(self, frame, event, argument):
        place = self._place
        if event != "line" or (place and frame.f_lineno != place.line):
            return self._on_line
        if self._raises and self._spares(frame):
            return self._on_line
        line = frame.f_code.co_filename, frame.f_lineno
        self.visits[line] += 1
        if place and self.visits[line] == place.visit:
            self.struck = True
            self._is_in_observer = frame.f_code.co_name == "_publish"
            if self._exception:
                raise self._exception
            sys.settrace(None)
            try:
                self._nested = self._context.run(cuprum.run_sync, ["echo", "nested"]).stdout
            except Exception as error:
                self._nested = error
        return self._on_line

    def _spares(self, frame):
        # What is raised in a callback of the event loop goes to the loop, and never to the caller.
        caller = self._scenario.call.__code__
        on_path = any(each.f_code is caller for each in frames.outwards(frame))
        limits = frames.in_finalizer, frames.beyond_signals, frames.before_a_block_is_guarded
        return not on_path or any(applies(frame) for applies in limits)

    def _note_unraisable(self, report):
        # Weak reference callbacks and dropped generators are finalizers that no stack gives away.
        if report.exc_value is self._exception:
            self.swallowed = True
        else:
            self._unraisable.append(repr(report.exc_value))

    def _judge(self, ending):
        if self.swallowed:
            return
        children = promises.children()
        interrupted = self._interrupted
        reaches_caller = interrupted and not (self._is_in_observer and self._logged)
        right = ending is self._exception if reaches_caller else ending == self._scenario.expected
        if not right:
            raise Broken(f"the call ended with {_show(ending)}")
        promises.require_no_process(children, zombies_too=not interrupted)
        self._folder.require_nothing_left()
        results = promises.results_in(self._events, interrupted)
        if self.struck and not interrupted:
            require(self._nested == "nested\n", f"the nested run gave {_show(self._nested)}")
        if not interrupted and self._scenario.is_observed:
            expected = self._scenario.runs + self.struck
            require(len(results) == expected, f"{len(results)} of {expected} runs were reported")
        if self._scenario.call is atomic:
            mine = [each for each in results if len(each.stages) == 2]
            if any(each.ok for each in mine):
                self._folder.require_file("new\n")
            elif all(stage.returncode == 0 for each in mine for stage in each.stages):
                self._folder.require_file("old\n", "new\n")  # The commit was cut short.
            else:
                self._folder.require_file("old\n")

    def finish(self, baseline):
        """What has to hold once the supervisor has gone, when no more events can come."""
        self._exception = self._logged = None  # Its traceback keeps the library's frames alive.
        if not self.swallowed:
            baseline.require_back(patience=3, interrupted=self._interrupted)
            promises.results_in(self._events, self._interrupted)
            require(not self._unraisable, f"a finalizer raised: {self._unraisable}")


def _show(ending):
    if isinstance(ending, BaseException):
        return "".join(traceback.format_exception(ending, limit=-6)).rstrip()
    return repr(ending)


class Sweep:
    """Trials run in a forked copy of this process, which is replaced after a failure.

    So a hang ends only that copy, and what one failure leaves behind cannot cause the next.
    """

    def __init__(self, name, blow, folder):
        self._name = name
        self._blow = blow
        self._folder = folder
        # Shared with the copy: the index of the place in hand, and how many have been struck.
        self._progress = memoryview(mmap.mmap(-1, 16)).cast("q")

    @property
    def struck(self):
        return self._progress[1]

    def _try(self, place, loop, baseline):
        signal.alarm(IN_TIME)
        trial = Trial(SCENARIOS[self._name], self._blow, self._folder, place)
        trial.run(loop)
        trial.finish(baseline)
        signal.alarm(0)
        return trial

    def survey(self):
        """The first and the last visit to each line."""
        loop = asyncio.new_event_loop()
        baseline = promises.Baseline()
        # The first go also imports and fills caches, which no later one will do again.
        _, *trials = (self._try(None, loop, baseline) for _ in range(4))
        loop.close()
        places = {}
        for line in dict.fromkeys(line for trial in trials for line in trial.visits):
            last = min(trial.visits[line] for trial in trials if line in trial.visits)
            places.update(dict.fromkeys([Place(*line), Place(*line, last)]))
        return list(places)

    def failures(self, places):
        """Strikes each place, and yields those at which a promise broke."""
        gc.freeze()
        while self._progress[0] < len(places):
            if (pid := os.fork()) == 0:
                self._strike_from_copy(places)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if code:
                promises.kill_marked()
                if code == -signal.SIGALRM:
                    print(f"no end within {IN_TIME} s", flush=True)
                yield places[self._progress[0]]
                self._progress[0] += 1

    def _strike_from_copy(self, places):
        code = 1
        try:
            loop = asyncio.new_event_loop()
            baseline = promises.Baseline()
            for place in places[self._progress[0] :]:
                trial = self._try(place, loop, baseline)
                if not trial.struck and trial.visits:  # The path was shorter this time.
                    place = place._replace(visit=trial.visits.total())
                    trial = self._try(place, loop, baseline)
                self._progress[1] += trial.struck and not trial.swallowed
                self._progress[0] += 1
                if trial.swallowed:  # A finalizer was cut short, so go on in a new copy.
                    break
            code = 0
        except Broken as broken:
            print(broken, flush=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--blow", choices=BLOWS, help="only this one")
    parser.add_argument("--at", type=Place.parse, help="only this FILE:LINE[:VISIT]")
    parser.add_argument("--sample", type=int, help="deal each blow at only so many places")
    parser.add_argument("--failures", type=int, default=5, help="give a blow up after so many")
    asked = parser.parse_args()

    # Children would inherit an ignored SIGINT from a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGALRM, sys.stdout, chain=True)  # Show the stacks, then die.
    promises.mark_descendants()
    struck = failed = tried = 0
    with tempfile.TemporaryDirectory() as name, chdir(name):
        folder = Folder()
        for blow in [asked.blow] if asked.blow else BLOWS:
            sweep = Sweep(asked.scenario, blow, folder)
            places = sweep.survey()
            if asked.at:
                places = [asked.at]
            elif asked.sample:
                places = random.Random(f"{asked.scenario} {blow}").sample(places, asked.sample)
            for place in islice(sweep.failures(places), asked.failures):
                source = linecache.getline(place.file, place.line).strip()
                print(
                    f"FAILED {asked.scenario} --blow {blow} --at {place}  # {source}\n", flush=True
                )
                failed += 1
            struck, tried = struck + sweep.struck, tried + len(places)
    print(f"{struck} struck and passed, {failed} failed, of {tried} places")
    return int(failed > 0 or struck == 0)


if __name__ == "__main__":
    sys.exit(main())

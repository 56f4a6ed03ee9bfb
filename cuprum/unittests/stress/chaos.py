"""Makes many runs of every kind at once, disturbs them, and checks the promises for each.

    python -m cuprum.unittests.stress.chaos --runs 100000 --seed 1

The seed fixes what each case is, though not how the threads interleave.
"""

import argparse
import faulthandler
import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import anyio

import cuprum
from cuprum._run.run import active_runs
from cuprum._system.engines import retire_idle_supervisors
from cuprum.unittests.stress import promises
from cuprum.unittests.stress.cases import DISTURBANCES, HAS_GIL, Case

THREADS = 4
# Leaks are looked for after each round, before a forgotten child can have ended by itself.
ROUND = 200
IN_TIME = 30


class Soak:
    def __init__(self, seed, without):
        self.counts = Counter()
        self._seed = seed
        self._without = without
        self._folder = Path(tempfile.mkdtemp(prefix="cuprum-soak-"))
        self._in_hand = {}  # By thread: what it is doing, and since when.
        self._pid = os.getpid()
        self._failing = threading.Lock()

    def run(self, numbers):
        sys.unraisablehook = self._on_unraisable
        threading.excepthook = lambda report: self._fail("a thread died", report.exc_value)
        threading.Thread(target=self._watch, daemon=True).start()
        _restart_last_resort()
        retire_idle_supervisors()
        baseline = promises.Baseline()
        for index, first in enumerate(range(0, len(numbers), ROUND)):
            _restart_last_resort()
            batch = numbers[first : first + ROUND]
            # An exception may cost a descriptor or a zombie, so some rounds have none, and there
            # any leak counts.
            raises = index % 3 != 1
            with _busy_neighbour() if index % 2 == 0 else nullcontext():
                self._round(batch, self._without if raises else [*self._without, "raise"])
            with self._doing(f"the check for leaks after cases {batch[0]} to {batch[-1]}"):
                promises.require_no_temporary_file(self._folder)
                baseline.require_back(
                    patience=15,
                    # Now and then, the supervisor has to retire without being told.
                    retire=retire_idle_supervisors if index % 4 else lambda: None,
                    orphans=True,
                    interrupted=raises,
                )
        self._folder.rmdir()

    def _round(self, numbers, without):
        sys.stdout = io.StringIO()  # For `echo`.
        endings = []
        shares = [numbers[index::THREADS] for index in range(THREADS)]
        with promises.observers_errors() as logged:
            work = partial(self._work, without=without, logged=logged, endings=endings)
            threads = [threading.Thread(target=work, args=(each,)) for each in shares[1:]]
            for thread in threads:
                thread.start()
            work(shares[0])
            for thread in threads:
                thread.join()
        self.counts.update(endings)

    def _work(self, numbers, without, logged, endings):
        in_main_thread = threading.current_thread() is threading.main_thread()
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for number in numbers:
            case = Case(self._seed, number, folder, in_main_thread, without)
            with self._doing(case):
                endings.append((case.name, case.run(logged)))
                promises.require_no_temporary_file(folder)
                if case.random.random() < 0.03:
                    gc.collect()
        folder.rmdir()

    @contextmanager
    def _doing(self, what):
        self._in_hand[threading.get_ident()] = what, time.monotonic()
        try:
            yield
        except BaseException as error:
            self._fail(what, error)
        del self._in_hand[threading.get_ident()]

    def _on_unraisable(self, report):
        case, _ = self._in_hand.get(threading.get_ident(), (None, 0))
        alarm = getattr(case, "alarm", None)
        is_alarms = alarm and report.exc_value is alarm.exception
        if is_alarms or (alarm and alarm.raised_at and _is_from_loggings_fork_hook(report)):
            alarm.swallowed = True  # The handler ran in a finalizer, where Python drops errors.
        else:
            self._fail(f"a finalizer raised during {case}", report.exc_value)

    def _watch(self):
        while True:
            time.sleep(0.5)
            for what, since in self._in_hand.copy().values():
                if time.monotonic() - since > IN_TIME:
                    _dump_stacks()
                    self._fail(f"no end within {IN_TIME} s: {what}")

    def _fail(self, what, error=None):
        """Ends the process at once, since other threads may be stuck in the library."""
        forked = os.getpid() != self._pid
        if not forked:
            self._failing.acquire()  # The first failure is the one to read.
        try:
            lines = traceback.format_exception(error) if error else []
            lines.append(f"FAILED with --seed {self._seed}: {what}\n")
            others = [each for each, _ in self._in_hand.copy().values() if each is not what]
            lines += [f"  meanwhile, {each!s:.400}\n" for each in others]
            for each in active_runs():
                argv = [stage.argv for stage in each.plan.stages]
                lines.append(f"  {argv} is still {each._phase.name}: {each.state}\n")
            os.write(2, "".join(lines).encode())
            if forked:  # Nobody may look at its exit code, but the check for leaks finds this.
                (self._folder / "a forked child failed").touch()
            else:
                promises.kill_marked()
                shutil.rmtree(self._folder, ignore_errors=True)
        finally:
            os._exit(1)


def _is_from_loggings_fork_hook(report):
    """It releases a lock, which a handler's exception may have kept it from taking."""
    return report.exc_traceback.tb_frame.f_globals["__name__"] == "logging"


def _import_everything():
    """An exception from a handler can leave Python's own import lock held, whoever is importing."""

    async def use_anyio():
        with anyio.move_on_after(30):
            await cuprum.run(["true"])

    for name in cuprum.__all__:
        getattr(cuprum, name)
    for backend in ("asyncio", "trio"):
        anyio.run(use_anyio, backend=backend)


def _restart_last_resort():
    """The watching thread can be the one that collects a block, and hangs in leaving it."""
    faulthandler.dump_traceback_later(4 * IN_TIME, exit=True)


def _dump_stacks():
    if HAS_GIL:
        faulthandler.dump_traceback()
    else:  # Without the GIL, faulthandler shows only the thread that calls it.
        for ident, frame in sys._current_frames().items():
            os.write(2, "".join([f"Thread {ident}\n", *traceback.format_stack(frame)]).encode())


@contextmanager
def _busy_neighbour():
    spin = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end: pass"
    with subprocess.Popen([sys.executable, "-S", "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def _summary(counts):
    names, endings = Counter(), Counter()
    for (name, ending), count in counts.items():
        names[name] += count
        endings[ending] += count
    return "; ".join(
        " ".join(f"{key}={count}" for key, count in sorted(each.items()))
        for each in (names, endings)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", type=int, metavar="CASE", help="make every run this one case")
    parser.add_argument("--without", nargs="+", choices=DISTURBANCES, default=[])
    asked = parser.parse_args()

    # Children would inherit an ignored SIGINT from a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    promises.mark_descendants()
    os.environ["INHERITED"] = "-inherited"  # What `inherit_env=False` has to keep from a child.
    _import_everything()
    sys.setswitchinterval(2e-5)
    gc.freeze()  # So that a collection is cheap enough to do often.
    gc.set_threshold(200)

    began, soak = time.monotonic(), Soak(asked.seed, asked.without)
    soak.run(range(asked.runs) if asked.only is None else [asked.only] * asked.runs)
    took = time.monotonic() - began
    heading = f"{soak.counts.total()} runs, seed {asked.seed}, {took:.0f} s"
    print(f"{heading}: {_summary(soak.counts)}", file=sys.__stdout__)


if __name__ == "__main__":
    main()

"""Run this interpreter's own ``test_subprocess``, with the six functions replaced by ours.

Usage: python tools/cpython_tests.py [--quick]

``--quick`` runs only the tests whose source names one of the six.
"""

import contextlib
import functools
import inspect
import re
import subprocess
import sys
import tempfile
import unittest

import cuprum
from cuprum import subprocess as ours

SIX = ("run", "call", "check_call", "check_output", "getoutput", "getstatusoutput")

_MOCKS_WAIT = "it has a mock of Popen._wait raise KeyboardInterrupt, and we never wait in Popen"
# Each has to fail, so that this list cannot go stale.
EXCEPTIONS = {
    "test_call_keyboardinterrupt_no_kill": _MOCKS_WAIT,
    "test_run_keyboardinterrupt_no_kill": _MOCKS_WAIT,
}
# It would count our watcher's spawn too, so another run keeps the watcher up meanwhile.
COUNTS_FORKS = "test__use_vfork"


class Result(unittest.TextTestResult):
    """Also notes which tests called one of the six."""

    current = None
    served = set()  # noqa: RUF012

    def startTest(self, test):
        Result.current = test.id()
        super().startTest(test)
        if method_of(test).__name__ == COUNTS_FORKS:
            test.enterContext(cuprum.start(["sleep", 60]))


def counted(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        Result.served.add(Result.current)
        return function(*args, **kwargs)

    return call


def each_test(suite):
    for test in suite:
        yield from each_test(test) if isinstance(test, unittest.TestSuite) else [test]


def method_of(test):
    return getattr(type(test), test.id().rpartition(".")[2])


def names_one_of_the_six(test):
    calls = rf"subprocess\.({'|'.join(SIX)})\b|self\.run_python\b"
    return re.search(calls, inspect.getsource(method_of(test)))


def main():
    for name in SIX:
        setattr(subprocess, name, counted(getattr(ours, name)))
    from test import test_subprocess

    tests = list(each_test(unittest.defaultTestLoader.loadTestsFromModule(test_subprocess)))
    for test in tests:
        if method_of(test).__name__ in EXCEPTIONS:
            unittest.expectedFailure(method_of(test))
    if "--quick" in sys.argv[1:]:
        tests = filter(names_one_of_the_six, tests)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        result = unittest.TextTestRunner(resultclass=Result).run(unittest.TestSuite(tests))
    for test, _ in result.expectedFailures:
        print(f"{test.id()} fails: {EXCEPTIONS[method_of(test).__name__]}")
    print(f"{len(Result.served - {None})} tests called one of the six functions")
    return not (result.wasSuccessful() and Result.served)


if __name__ == "__main__":
    sys.exit(main())

"""Run this interpreter's own ``test_subprocess``, with our six functions or our ``Popen``.

Usage: python tools/cpython_tests.py functions|popen [--quick]

``--quick`` runs only the tests whose source names what was replaced.
"""

import contextlib
import inspect
import re
import subprocess
import sys
import tempfile
import unittest

import cuprum
from cuprum import subprocess as ours
from cuprum.subprocess import _functions, _popen

SIX = ("run", "call", "check_call", "check_output", "getoutput", "getstatusoutput")
REPLACED = {"functions": SIX, "popen": ("Popen",)}

# It compares the child's whole environment, which also has our mark. Unless CPython skips it, it
# has to fail, so that this list cannot go stale.
EXCEPTIONS = {"functions": (), "popen": ("test_empty_env",)}
# It would count our watcher's spawn too, so another run keeps the watcher up meanwhile.
COUNTS_FORKS = "test__use_vfork"


class Result(unittest.TextTestResult):
    """Also notes which tests reached our code."""

    current = None
    served = set()  # noqa: RUF012

    def startTest(self, test):
        Result.current = test.id()
        super().startTest(test)
        if method_of(test).__name__ == COUNTS_FORKS:
            test.enterContext(cuprum.start(["sleep", 60]))


def counted(function):
    def call(*args, **kwargs):
        Result.served.add(Result.current)
        return function(*args, **kwargs)

    return call


def each_test(suite):
    for test in suite:
        yield from each_test(test) if isinstance(test, unittest.TestSuite) else [test]


def method_of(test):
    return getattr(type(test), test.id().rpartition(".")[2])


def names_one_of(names, test):
    calls = rf"subprocess\.({'|'.join(names)})\b|self\.run_python\b"
    return re.search(calls, inspect.getsource(method_of(test)))


def main(mode, *flags):
    names, exceptions = REPLACED[mode], EXCEPTIONS[mode]
    vars(subprocess).update({name: getattr(ours, name) for name in names})
    _functions.complete = counted(_functions.complete)
    _popen.Descendants.prepare = counted(_popen.Descendants.prepare)
    from test import test_subprocess

    tests = list(each_test(unittest.defaultTestLoader.loadTestsFromModule(test_subprocess)))
    for test in tests:
        if method_of(test).__name__ in exceptions:
            unittest.expectedFailure(method_of(test))
    if "--quick" in flags:
        tests = [test for test in tests if names_one_of(names, test)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        result = unittest.TextTestRunner(resultclass=Result).run(unittest.TestSuite(tests))
    for test, _ in result.expectedFailures:
        print(f"{test.id()} fails, since it sees CUPRUM_RUNS")
    print(f"{len(Result.served - {None})} tests reached our code")
    return not (result.wasSuccessful() and Result.served)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Tells where a frame is: in the library or in its tests, and at which kind of instruction."""

import dis
import os
from functools import cache

import cuprum

PACKAGE = os.path.dirname(cuprum.__file__) + os.sep
_TESTS = f"{PACKAGE}unittests{os.sep}"
_EXITS = {f"{kind}.__{a}exit__" for kind in ("Starting", "ShellSession") for a in ("", "a")}


@cache
def in_library(filename):
    return filename.startswith(PACKAGE) and not filename.startswith(_TESTS)


def in_tests(filename):
    return filename.startswith(_TESTS)


def outwards(frame):
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_finalizer(frame):
    return any(each.f_code.co_name == "__del__" for each in outwards(frame))


def before_a_block_is_guarded(frame):
    """Whether we are in the ``__exit__`` of a block of ours, but outside the driver that stops it.

    An exception at the entry of ``__exit__`` skips it, and no Python code can prevent that.
    """
    for each in outwards(frame):
        if each.f_code.co_name in ("drive", "_drive_and_stop"):
            return False
        if each.f_code.co_qualname in _EXITS:
            return True
    return False


def beyond_signals(frame):
    """Whether only a trace function could raise here, so that no code could guard against it.

    The interpreter runs no signal handler on a ``try:``, which lies outside its own protection,
    nor just before a bare ``yield`` or the ``return`` of a local variable, nor between the end of a
    ``with`` block and the call to ``__exit__``.
    """
    return frame.f_lasti in _offsets_beyond_signals(frame.f_code)


@cache
def _offsets_beyond_signals(code):
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    offsets = set()
    for index, step in enumerate(steps):
        # A `return` inside a block first moves its value out of the way.
        ahead = [each for each in steps[index : index + 7] if each.opname != "SWAP"]
        calls_exit = [(each.opname, each.argval) for each in ahead[:3]] == [
            ("LOAD_CONST", None)
        ] * 3 and ahead[3].opname in ("PRECALL", "CALL")
        unwinds = any(each.opname == "WITH_EXCEPT_START" for each in ahead[:2])
        yields = [each.opname for each in ahead[:2]] == ["LOAD_CONST", "YIELD_VALUE"]
        returns = step.opname.startswith("LOAD_FAST") and ahead[1].opname == "RETURN_VALUE"
        if step.opname == "NOP" or returns or yields or calls_exit or unwinds:
            offsets.add(step.offset)
    return offsets

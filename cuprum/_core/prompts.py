"""Decides whether a process tree has stopped at a prompt, and when input may be typed at one.

``Process.settle`` asks the first question. To answer it we take a *look*: we find out what each
thread of the tree is blocked in. The processes go on running while we read them one after another,
so a single look proves little. A tree is *at a prompt* only if two looks, a moment apart, both find
it waiting for input, and nothing went in or came out between them. When in doubt we say no. The
caller then returns late, which is better than answering a question that nobody has asked.

The end of the file has two more rules, for a program on a pseudo-terminal: when to hold our input
back for a moment, and how to answer the program's queries to the terminal.
"""

import re
from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

_MILLISECOND = 1_000_000
_CONFIRMATION, _SLOW_CONFIRMATION = 10 * _MILLISECOND, 250 * _MILLISECOND
_FIRST_PAUSE, _LONGEST_PAUSE = 5 * _MILLISECOND, 70 * _MILLISECOND
_PAUSE_PER_COST = 80
"""Once the pauses have grown, each is at least this many times the CPU time that a look takes."""
LONGEST_INPUT_DELAY = 50 * _MILLISECOND
"""The longest that input is held back after a program has printed something. See
``should_delay_input``."""
REPLIES_TO_TRUST = 3
"""Once a program has printed a whole line and been ready for our reply this many times in a row, we
stop checking it after whole lines. Output that ends in mid-line resets the count."""


class SettleReason(StrEnum):
    """Why :meth:`Process.settle` returned. Each member equals its name in lower case."""

    EXITED = "exited"
    """The run has ended."""
    INPUT = "input"
    """The process is waiting for input."""
    QUIET = "quiet"
    """The process has neither printed anything nor done any work for ``quiet`` seconds."""
    RUNNING = "running"
    """The ``timeout`` of ``settle`` has passed, and the run is still going."""


class Wait(Enum):
    """What one thread is doing."""

    WORK = auto()
    """It is running, or waiting for a disk."""
    INPUT = auto()
    """It waits for the run's input or a terminal, perhaps among other things."""
    INPUT_OR_TIMER = auto()
    """It is an event loop that watches the run's input, and also has a timer set."""
    BRIEFLY = auto()
    """Its wait for input has a timeout of less than a second."""
    EVENTS = auto()
    """It waits on several descriptors at once."""
    SOCKET = auto()
    """It waits on a socket."""
    TIME = auto()
    """It sleeps for a set time."""
    HIDDEN = auto()
    """It is blocked, and the system does not allow us to see in what."""
    OTHER = auto()
    """It waits for a child, a pipe, a lock or a signal, and so does nothing by itself."""


class Activity(NamedTuple):
    """What the threads of one process are doing."""

    pid: int
    parent: int
    waits: frozenset[Wait]
    reads_from_a_pipe: bool = False
    """Whether its stdin is a pipe from another process."""


class InputState(NamedTuple):
    """What we can learn from the pipe or the terminal that carries a run's input."""

    has_unread: bool = False
    """True if some input that we have sent has not been read yet."""
    is_terminal: bool = False
    is_line_mode: bool = False
    """True for a terminal in canonical mode, which passes input on a line at a time. A terminal is
    in that mode until a program, such as a line editor, changes it."""
    is_being_read: bool | None = None
    """Whether some process is blocked in reading the terminal. None if that cannot be told."""


class InputOutputCounts(NamedTuple):
    """The state of a run's input, and how many bytes have passed each way so far.

    This is recorded only at a moment when no output is left in the pipes.
    """

    input: InputState
    sent: int
    received: int


_GOES_ON_BY_ITSELF = frozenset({Wait.TIME, Wait.SOCKET, Wait.EVENTS, Wait.HIDDEN})
"""The waits that can end without any input from us, after which the process may do more work."""
_MAY_ASK = re.compile(r"[:?>$#%\])] *\Z")
"""Matches a line that ends as a prompt might, although other output can end that way too."""
_PLAINLY_ASKS = re.compile(
    r"""(?: \$[ ] | (?<!\#)\#[ ] | (?<!\d)(?<!\d[ ])%[ ]      # A shell
          | (?<![-=])>[ ] | \w[-=]>[ ]                      # A REPL
          | \? | [\])][ ]?: | \[y(?:es)?/no?\] | pass(?:word|phrase)[^:]*:
        ) [ ]*\Z""",
    re.IGNORECASE | re.VERBOSE,
)
"""Matches a line that ends as only a prompt does, and not as a progress bar or "Compiling: "
does."""


def may_want_input(tree: Sequence[Activity], last_lines: Sequence[str]) -> bool:
    """Whether the tree could be waiting for input, whatever state that input is in.

    Learning the real state takes a round trip to the supervisor, which this test often saves.
    """
    return wants_input(tree, InputState(is_terminal=True, is_being_read=True), last_lines)


def wants_input(
    tree: Sequence[Activity], state: InputState, last_lines: Sequence[str] = ()
) -> bool:
    """Whether one look shows the tree to be waiting for input, with nothing else left to do.

    ``last_lines`` holds the unfinished line that each output stream has printed since the run's
    last input. These lines settle the doubtful cases, such as a process that listens for input all
    the time, whether or not it has asked for any.
    """
    if state.has_unread or any(Wait.WORK in process.waits for process in tree):
        return False
    has_asked = any(map(_PLAINLY_ASKS.search, last_lines))
    may_have_asked = has_asked or any(map(_MAY_ASK.search, last_lines))
    readers = [each for each in tree if _reads(each, state, has_asked, may_have_asked)]
    # If there is plainly a prompt, we take helpers that wait on sockets or events to be idle. The
    # proxy command of an ssh client is an example.
    going_on = _GOES_ON_BY_ITSELF - {Wait.SOCKET, Wait.EVENTS} if has_asked else _GOES_ON_BY_ITSELF
    unfinished = [each for each in tree if each.waits & going_on and each not in readers]
    if any(process.reads_from_a_pipe for process in unfinished):
        return False  # A later stage of a pipeline has not dealt with the last answer yet.
    # A program such as ``script`` or ``sudo`` passes input on to its child, and so listens all the
    # time. It does not count as a reader while any of its descendants is unfinished. A shell at its
    # prompt does count, even with a background job. We tell the two apart because the first kind
    # waits on several descriptors at once.
    parents, above_unfinished = {each.pid: each.parent for each in tree}, set[int]()
    for process in unfinished:
        pid = process.parent
        while pid in parents and pid not in above_unfinished:
            above_unfinished.add(pid)
            pid = parents[pid]
    return any(
        Wait.EVENTS not in each.waits or each.pid not in above_unfinished for each in readers
    )


def _reads(process: Activity, state: InputState, has_asked: bool, may_have_asked: bool) -> bool:
    """Whether this process is waiting to read the run's input."""
    if Wait.SOCKET in process.waits and not has_asked:
        return False  # A server, or a client such as ssh, whose peer may be at work.
    if Wait.HIDDEN in process.waits:
        return bool(state.is_being_read)
    # Node.js keeps its input in its event loop even after it has stopped reading. So for an event
    # loop with a timer we want a second sign: something like a prompt, or a terminal that has been
    # taken out of line mode.
    is_editing = may_have_asked or (state.is_terminal and not state.is_line_mode)
    return Wait.INPUT in process.waits or (Wait.INPUT_OR_TIMER in process.waits and is_editing)


def is_at_prompt(earlier: InputOutputCounts | None, now: InputOutputCounts | None) -> bool:
    """Whether two looks both found the tree waiting for input, with no bytes passing in between.

    An argument is None if its look did not find the tree waiting.
    """
    return earlier is not None and now is not None and earlier[1:] == now[1:]


def confirmation(tree: Sequence[Activity]) -> int:
    """How long after a look that found the tree waiting for input we may take the second look.

    A brief wait is often no prompt. vim, for one, gives its terminal a tenth of a second to answer
    as it quits. But some programs wait at a real prompt in a series of brief waits, so we only give
    such a wait the time to run out.
    """
    return _SLOW_CONFIRMATION if any(Wait.BRIEFLY in each.waits for each in tree) else _CONFIRMATION


def next_pause(pause: int, cost: int) -> int:
    """Return how long to wait before the next look.

    ``pause`` is the previous wait, and ``cost`` is the CPU time that the latest look took. A prompt
    tends to come either soon or much later, so the first looks are close together. After those, a
    large tree is looked at less often, which keeps the cost near a hundredth of a core.
    """
    if pause < _LONGEST_PAUSE:
        return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
    return max(_LONGEST_PAUSE, cost * _PAUSE_PER_COST)


def should_delay_input(state: InputState, ends_a_line: bool) -> bool:
    """Whether input should wait a moment, given that the program has just printed something.

    A program that asks for a password prints its prompt, discards whatever has been typed so far,
    and only then reads. An answer that came too quickly would be lost. So we wait until we see the
    program reading. Where the system cannot show us that, we wait if the output stopped in the
    middle of a line, as a prompt does.
    """
    if not state.is_line_mode or state.has_unread:
        return False
    return not (ends_a_line if state.is_being_read is None else state.is_being_read)


QUERY = re.compile(rb"(\x1b\[999[;0-9]*[BCH])?\x1b\[([56]n|0?c|>0?c)")
"""Matches an escape sequence that asks the terminal for the cursor's position (``6n``), its status
(``5n``) or its model (``c``). To learn the terminal's size, a program first moves the cursor as far
as it will go, and then asks for the position. The first group matches that move."""
UNFINISHED_QUERY = re.compile(rb"(\x1b\[999[;0-9]{0,5}[BCH]?)?(\x1b(\[>?[056]?)?)?\Z")
"""Matches the start of a query at the end of some output, whose rest may come with the next
read."""


def answer_to(query: re.Match[bytes], rows: int, columns: int) -> bytes:
    """Return what a plain VT100 would answer to a match of ``QUERY``.

    We do not keep track of the screen. The cursor is said to be at the bottom right if the program
    has just moved it far away, and at the top left otherwise.
    """
    if query[2] == b"6n":
        return b"\x1b[%d;%dR" % ((rows, columns) if query[1] else (1, 1))
    if query[2] == b"5n":
        return b"\x1b[0n"
    return b"\x1b[>0;0;0c" if query[2].startswith(b">") else b"\x1b[?1;2c"

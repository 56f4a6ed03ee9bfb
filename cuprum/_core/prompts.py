"""Whether a process tree has stopped at a prompt, and when input may be typed at one.

We see what each process is blocked in, one after another, while they all go on. So one look proves
little. A tree is *at a prompt* only if two looks, a moment apart, both find it waiting for input,
and nothing went in or came out between them. Where the facts allow two readings, we say no: the
caller then comes back late, which is better than answering a question that nobody has asked.
"""

import re
from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

_MILLISECOND = 1_000_000
CONFIRMATION = 10 * _MILLISECOND
_FIRST_PAUSE, _LONGEST_PAUSE = 5 * _MILLISECOND, 70 * _MILLISECOND
_PAUSE_PER_COST = 80
LONGEST_HOLD = 50 * _MILLISECOND
REPLIES_TO_TRUST = 3
"""After so many whole lines that a program was ready to have answered, we stop checking those."""


class SettleReason(StrEnum):
    """Why :meth:`Process.settle` came back. Each member equals its name in lower case."""

    EXITED = "exited"
    INPUT = "input"
    QUIET = "quiet"
    RUNNING = "running"


class Wait(Enum):
    """What one thread is doing."""

    WORK = auto()
    """It is running, or waiting for a disk."""
    INPUT = auto()
    """It waits for the run's input or a terminal, perhaps among other things."""
    INPUT_OR_TIMER = auto()
    """It is an event loop that has the input on its list, and a timer set."""
    EVENTS = auto()
    """It waits on several descriptors at once."""
    SOCKET = auto()
    TIME = auto()
    HIDDEN = auto()
    """It sleeps, and we may not see in what."""
    OTHER = auto()
    """It waits for a child, a pipe, a lock or a signal, and so does nothing by itself."""


class Activity(NamedTuple):
    """What the threads of one process are doing."""

    pid: int
    parent: int
    waits: frozenset[Wait]
    is_fed: bool = False
    """Whether its stdin is a pipe from another process."""


class InputState(NamedTuple):
    """What the pipe or terminal of a run's input tells."""

    has_unread: bool = False
    is_terminal: bool = False
    is_line_mode: bool = False
    """Whether it is a terminal that gathers lines, as it does until a program changes that."""
    is_being_read: bool | None = None
    """Whether some process is blocked in reading the terminal. None if that cannot be told."""


class Exchanged(NamedTuple):
    """A run's input, and how many bytes have passed each way, with no output left in the pipes."""

    input: InputState
    sent: int
    received: int


_GOES_ON_BY_ITSELF = frozenset({Wait.TIME, Wait.SOCKET, Wait.EVENTS, Wait.HIDDEN})
_MAY_ASK = re.compile(r"[:?>$#%\])] *\Z")
_PLAINLY_ASKS = re.compile(
    r"""(?: \$[ ] | (?<!\#)\#[ ] | (?<!\d)(?<!\d[ ])%[ ]      # A shell
          | (?<![-=])>[ ] | \w[-=]>[ ]                      # A REPL
          | \? | [\])][ ]?: | \[y(?:es)?/no?\] | pass(?:word|phrase)[^:]*:
        ) [ ]*\Z""",
    re.IGNORECASE | re.VERBOSE,
)
"""The endings that a prompt has, and a progress bar or a "Compiling: " has not."""


def may_want_input(tree: Sequence[Activity], last_lines: Sequence[str]) -> bool:
    """Whether it is worth finding out the rest."""
    return wants_input(tree, InputState(is_terminal=True, is_being_read=True), last_lines)


def wants_input(
    tree: Sequence[Activity], state: InputState, last_lines: Sequence[str] = ()
) -> bool:
    """The verdict of one look.

    ``last_lines`` has the unfinished line that each stream has brought since the run's last input.
    They decide only for a process that would be listening whether or not it had asked anything.
    """
    if state.has_unread or any(Wait.WORK in process.waits for process in tree):
        return False
    has_asked = any(map(_PLAINLY_ASKS.search, last_lines))
    may_have_asked = has_asked or any(map(_MAY_ASK.search, last_lines))
    readers = [each for each in tree if _reads(each, state, has_asked, may_have_asked)]
    # Where there is a prompt, helpers that wait for events are idle, as the proxy of an ssh is.
    going_on = _GOES_ON_BY_ITSELF - {Wait.SOCKET, Wait.EVENTS} if has_asked else _GOES_ON_BY_ITSELF
    unfinished = [each for each in tree if each.waits & going_on and each not in readers]
    if any(process.is_fed for process in unfinished):
        return False  # A later stage of a pipeline has not dealt with the last answer yet.
    # A program such as ``script`` or ``sudo`` passes input on to its child, and so listens all the
    # time. It is told from a shell that has a job by its waiting on several things.
    parents, has_unfinished = {each.pid: each.parent for each in tree}, set[int]()
    for process in unfinished:
        pid = process.parent
        while pid in parents and pid not in has_unfinished:
            has_unfinished.add(pid)
            pid = parents[pid]
    return any(Wait.EVENTS not in each.waits or each.pid not in has_unfinished for each in readers)


def _reads(process: Activity, state: InputState, has_asked: bool, may_have_asked: bool) -> bool:
    if Wait.SOCKET in process.waits and not has_asked:
        return False  # A server, or a client such as ssh, whose other side may be at work.
    if Wait.HIDDEN in process.waits:
        return bool(state.is_being_read)
    # node leaves its input on the list after it has stopped reading, so that takes a second sign.
    is_editing = may_have_asked or (state.is_terminal and not state.is_line_mode)
    return Wait.INPUT in process.waits or (Wait.INPUT_OR_TIMER in process.waits and is_editing)


def is_at_prompt(earlier: Exchanged | None, now: Exchanged | None) -> bool:
    """Each is from a look that found the tree wanting input, or is None if it did not."""
    return earlier is not None and now is not None and earlier[1:] == now[1:]


def next_pause(pause: int, cost: int) -> int:
    """How long to wait after a look that took ``cost`` of CPU time, and followed ``pause``.

    A prompt tends to come soon or much later, so the first looks are close together. After those,
    a large tree is looked at less often, which keeps the cost near a hundredth of a core.
    """
    if pause < _LONGEST_PAUSE:
        return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
    return max(_LONGEST_PAUSE, cost * _PAUSE_PER_COST)


def holds_keys(state: InputState, ends_a_line: bool) -> bool:
    """Whether input should wait a moment, given that the program has just printed something.

    A program that asks for a password prints its prompt, discards what has been typed, and only
    then reads. Where we cannot see it read, we go by whether its output looks like a prompt.
    """
    if not state.is_line_mode or state.has_unread:
        return False
    return not (ends_a_line if state.is_being_read is None else state.is_being_read)


QUERY = re.compile(rb"(\x1b\[999[;0-9]*[BCH])?\x1b\[([56]n|0?c|>0?c)")
"""A question to the terminal. Moving far away before one is how a program asks for the size."""
UNFINISHED_QUERY = re.compile(rb"(\x1b\[999[;0-9]{0,5}[BCH]?)?(\x1b(\[>?[056]?)?)?\Z")


def answer_to(query: re.Match[bytes], rows: int, columns: int) -> bytes:
    """What a plain VT100 would say. We keep no screen, so the cursor is always in a corner."""
    if query[2] == b"6n":
        return b"\x1b[%d;%dR" % ((rows, columns) if query[1] else (1, 1))
    if query[2] == b"5n":
        return b"\x1b[0n"
    return b"\x1b[>0;0;0c" if query[2].startswith(b">") else b"\x1b[?1;2c"

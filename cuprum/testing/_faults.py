"""The ``Fault``, and what each kind of fault does to the steps of a script."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from cuprum._options.checks import count
from cuprum.testing._actor import Step

KINDS = {
    "fail": "exits 1 at once",
    "fail_after": "does its work and then exits 1",
    "crash": "is killed half way",
    "hang": "hangs",
    "missing": "is not found",
    "disconnect": "loses its connection",
    "interrupt": "is interrupted",
}
"""Each kind of fault, with the words that a finding uses for it."""
ALL = tuple(KINDS)

IN_PLACE_OF_THE_SCRIPT: dict[str | None, list[Step]] = {
    "fail": [("exit", 1)],
    "hang": [("ignore_stop", None), ("sleep", None)],
}
"""The steps for the faults under which a program does none of its work."""

_MOMENT = ("sleep", 1_000_000)


@dataclass(frozen=True)
class Fault:
    """Something that goes wrong with one simulated command. Pass it to :func:`simulate`."""

    call: int
    """Which command goes wrong. Every stage that your code tries to start is counted, from 0."""
    kind: str
    """What goes wrong, such as ``"fail"`` or ``"hang"``. See :ref:`the list of kinds <faults>`."""

    def __post_init__(self) -> None:
        count("call", self.call)
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {self.kind!r}")


class Interrupt(KeyboardInterrupt):
    """What the ``"interrupt"`` fault raises. Its class tells it from a real Ctrl-C."""


def struck(
    kind: str | None, steps: Iterable[Step], interrupt: Callable[[], object]
) -> Iterator[Step]:
    """The steps, as changed by a fault that lets the program begin its work. None is no fault.

    A crash or an interrupt comes half way through the first thing that the program writes to stdout
    or to a file. If it writes nothing, it comes just before the program ends or hangs.
    """
    for name, value in chain[Step](steps, [("exit", 0)]):
        is_last = name in ("exit", "die")
        if is_last and kind in ("fail_after", "disconnect"):
            yield ("exit", 1) if kind == "fail_after" else ("disconnect", None)
        is_writing = name in ("out", "write_file") and value
        is_open_ended = name == "copy_stdin" or (name in ("sleep", "work") and value is None)
        if kind in ("crash", "interrupt") and (is_last or is_writing or is_open_ended):
            if is_writing:
                # The value of ``write_file`` begins with its path, and it rewrites the whole file.
                middle = (len(value) + (0 if name == "out" else value.index(0) + 1)) // 2
                yield name, value[:middle]
                value = value[middle:] if name == "out" else value
            if kind == "crash":
                yield "die", 9
                return
            # The pauses let the caller begin to wait, and keep the program going until it is told.
            yield _MOMENT
            interrupt()
            yield _MOMENT
            kind = None
        yield name, value

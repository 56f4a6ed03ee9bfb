"""Works out, from the options together, where each of the three streams goes.

Output takes one of two routes. On the *direct* route the child is given the destination's
descriptor and writes there by itself, which costs us nothing. Otherwise it writes to a pipe, and we
read that, capture it and pass it on. We choose the direct route unless something needs us to see
the bytes: a capture, several destinations, a Python object, masking, or an idle timeout.
"""

import io
import os
import subprocess
import sys
from typing import Any, NamedTuple

from cuprum._command import arguments
from cuprum._command.attributes import is_open
from cuprum._engine.plan import NULL_DEVICE, Connection, FilePlan, Route
from cuprum._host.signals import suppress_system_errors
from cuprum._options.checks import awaitable_callback, has_async, refuse_cuprum_object
from cuprum._options.destinations import CallableSink, is_overwritten, undo_read_ahead
from cuprum._options.settings import Settings
from cuprum._options.values import File, Stream

_STANDARD = {getattr(subprocess, name): Stream[name] for name in ("PIPE", "DEVNULL", "STDOUT")}
"""The standard module's constants, which we accept in place of our own."""
_CAN_COUNT_WRITES = sys.platform in ("linux", "win32")
"""Whether the system tells us how many bytes a process has written. Where it does not, an idle
timeout can notice output only if that output passes through us."""


class OutputRoute(NamedTuple):
    """Where stdout or stderr goes."""

    direct: Connection | FilePlan | None
    """Where the child writes by itself. None if it writes to a pipe that we read."""
    captured: bool = False
    """Whether the output is kept for the result."""
    writers: tuple[object, ...] = ()
    """The objects, descriptors and FilePlans to which the caller's side passes on what we read."""
    fallback_writers: tuple[object, ...] = ()
    """The writers to use if the planner finds that the output has to pass through us after all, as
    it does for an atomic file."""

    @property
    def destinations(self) -> tuple[object, ...]:
        """Every place that the output goes to, apart from the capture."""
        return self.writers if self.direct is None else (self.direct,)


CAPTURED = OutputRoute(None, captured=True)


class Routes(NamedTuple):
    """Where the three streams of a run go."""

    stdin: Connection | FilePlan | None
    """What the first stage reads. None means a pipe or a pseudo-terminal that we write to."""
    stdout: OutputRoute
    stderr: OutputRoute | None
    """Where stderr goes. None means that it is merged with stdout."""

    @property
    def outputs(self) -> dict[str, OutputRoute]:
        """The routes of stdout and, unless it is merged, of stderr, by the name of the stream."""
        return {"stdout": self.stdout, **({"stderr": self.stderr} if self.stderr else {})}


def routes_for(settings: Settings, *, live: bool = False) -> Routes:
    """Route all three streams, or raise if the options contradict each other.

    ``live`` says that the caller gets a ``Process``, through which it can send input later.
    """
    if settings.terminal and settings.idle_on == "output":
        raise ValueError("idle_on='output' cannot see what is written with terminal=True")
    stdin = _input_route(settings, live)
    if (stdout := output_route("stdout", settings.stdout, settings)) is None:
        raise ValueError("stdout=STDOUT means nothing; STDOUT is for stderr")
    return Routes(stdin, stdout, output_route("stderr", settings.stderr, settings))


def refuse_for_many_runs(settings: Settings, routes: Routes, what: str) -> None:
    """Refuse streams that only one run could use, when a batch or a session gives them to all.

    ``what`` is the word for one of those runs in the message.
    """
    if not isinstance(settings.input, bytes | None):
        why = "an iterator can feed one only"
        raise TypeError(f"input for each {what} must be str or bytes: {why}")
    for name, output in routes.outputs.items():
        if any(map(is_overwritten, output.destinations)):
            raise ValueError(f"each {what} would overwrite {name}; use File(path, append=True)")


def _input_route(settings: Settings, live: bool) -> Connection | FilePlan | None:
    """Decide what the first stage reads. None means that we write its input ourselves."""
    source = _as_stream(settings.stdin)
    if source is None:
        if settings.input is not None or settings.pty:
            return None
        return Connection(Route.INHERIT) if settings.terminal else NULL_DEVICE
    refuse_cuprum_object("stdin", source)
    if source is Stream.PIPE:
        if not live and settings.input is None:
            raise ValueError("stdin=PIPE is for start() and send(); give a run its data as input")
        return None
    if settings.input is not None:
        raise ValueError("input and stdin exclude each other")
    if source is Stream.DEVNULL or source is Stream.INHERIT:
        return Connection(Route[source.name])
    if isinstance(source, os.PathLike):
        return FilePlan("stdin", arguments.absolute(arguments.path("stdin", source)))
    descriptor = _descriptor("stdin", source, "readable")
    if descriptor is None:
        raise TypeError(
            f"stdin must be DEVNULL, INHERIT, a Path or an open file, not {type(source).__name__}; "
            "pass data as input"
        )
    if not undo_read_ahead(source, descriptor):
        raise ValueError(
            "stdin is a file in which Python has read ahead, so the child would miss data; "
            "pass the file as input, or open it with 'rb' and buffering=0"
        )
    return Connection(Route.DESCRIPTOR, descriptor)


def output_route(name: str, given: object, settings: Settings) -> OutputRoute | None:
    """Decide where stdout or stderr goes. Return None if it goes wherever stdout does.

    ``given`` is the value of the option that ``name`` names, or None if that was left out.
    """
    if given is None and not settings.terminal:
        return None if settings.pty and name == "stderr" else CAPTURED
    destinations = _as_list(name, Stream.INHERIT if given is None else given)
    if destinations == [Stream.STDOUT]:
        return None
    others = [_ways_to_write(name, each) for each in destinations if each is not Stream.CAPTURE]
    writers = tuple(writer for _, writer in others if writer is not None)
    # A child's stream is a single descriptor, so the direct route needs exactly one destination,
    # and no capture.
    direct = others[0][0] if len(others) == len(destinations) == 1 else None
    if direct is not None and not has_to_be_read(name, direct, settings):
        return OutputRoute(direct, fallback_writers=writers)
    return OutputRoute(None, len(others) < len(destinations), writers)


def has_to_be_read(name: str, direct: Connection | FilePlan, settings: Settings) -> bool:
    """Whether we must read the output, although the child could write to ``direct`` itself."""
    on_pty = settings.pty and name == "stdout"
    # An idle timeout needs to see the output if nothing else would reveal it: either only output
    # counts as progress, or the system cannot count a process's writes. With ``terminal=True`` the
    # child keeps the real terminal even on such a system.
    unseen = settings.idle_on == "output" or not (_CAN_COUNT_WRITES or settings.terminal)
    watched = settings.idle_timeout is not None and unseen
    masked = settings.mask_output and direct != NULL_DEVICE
    # On Windows our C library does the appending, so a child given the file would not append.
    appended = sys.platform == "win32" and isinstance(direct, FilePlan) and direct.append
    return bool(on_pty or watched or masked or appended)


def _as_list(name: str, given: object) -> list[object]:
    """Turn an option's value into a list of destinations, and refuse a list that makes no sense."""
    named = map(_as_stream, given if isinstance(given, list | tuple) else [given])
    destinations = [Stream.CAPTURE if each is Stream.PIPE else each for each in named]
    if len(destinations) != 1:
        if not destinations or Stream.STDOUT in destinations:
            raise ValueError(f"a list for {name} needs at least one destination, and no STDOUT")
        keys = [_comparison_key(each) for each in destinations]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise ValueError(f"{name} names {destinations[index]!r} twice")
    return destinations


def _comparison_key(destination: object) -> object:
    """A value that is equal for two spellings of one destination.

    Two links to one file get different keys, and are noticed later, when the run opens them.
    """
    if isinstance(destination, File):
        return os.path.abspath(destination.path)
    if isinstance(destination, os.PathLike):
        return os.path.abspath(os.fsdecode(destination))
    return destination if callable(destination) or type(destination) is int else (id(destination),)


def _ways_to_write(name: str, destination: object) -> tuple[Connection | FilePlan | None, object]:
    """Check one destination, and return the two ways in which output could get there.

    The first is what the child could be given to write to directly, or None if there is no such
    way. The second is what we would write to if the output passed through us, or None for
    ``DEVNULL``.
    """
    refuse_cuprum_object(name, destination)
    if destination is Stream.DEVNULL:
        return NULL_DEVICE, None
    if destination is Stream.INHERIT:
        _flush(getattr(sys, name))
        number = 1 if name == "stdout" else 2
        return Connection(Route.INHERIT, number), number
    if isinstance(destination, os.PathLike):
        destination = File(arguments.path(name, destination))
    if isinstance(destination, File):
        path = arguments.absolute(destination.path)
        file = FilePlan(name, path, destination.append, destination.atomic)
        return file, file._replace(relayed=True)
    # This comes first, since a trio stream may have a descriptor too.
    for method in () if hasattr(destination, "write") else ("send_all", "send"):
        if has_async(destination, method):
            return None, CallableSink(getattr(destination, method))
    descriptor = _descriptor(name, destination, "writable")
    if descriptor is not None:
        _flush(destination)
        # Most programs fail when a write would block, so the child gets no non-blocking descriptor.
        blocking = sys.platform == "win32" or os.get_blocking(descriptor)
        writer = destination if hasattr(destination, "write") else descriptor
        return Connection(Route.DESCRIPTOR, descriptor) if blocking else None, writer
    if callable(destination) and not hasattr(destination, "write"):
        awaitable_callback(name, destination)
        return None, CallableSink(destination)
    if not hasattr(destination, "write"):
        hint = "; for a file, use Path(...)" if isinstance(destination, str) else ""
        raise TypeError(
            f"{name} must be CAPTURE, DEVNULL, INHERIT, a Path, a File, a writable object or a "
            f"callable, not {type(destination).__name__}{hint}"
        )
    awaitable_callback(f"{name}.write", destination.write)
    return None, destination


def _as_stream(given: object) -> object:
    """Translate ``subprocess.PIPE`` and its like to our constants. Leave any other value as it
    is."""
    return _STANDARD.get(given, given) if isinstance(given, int) else given


def _descriptor(name: str, file: Any, ability: str) -> int | None:
    """The file's descriptor, or None if using that is not the same as using the object.

    A ``GzipFile``, for example, has a descriptor, but bytes written to it would not be compressed.

    ``ability`` is ``"readable"`` or ``"writable"``, and we raise if the file lacks it.
    """
    if getattr(file, "closed", False) is True:
        raise ValueError(f"{name} is closed")
    if has_async(file, "read"):
        return None
    if ability == "readable" and hasattr(file, "rollover"):
        file.rollover()  # A SpooledTemporaryFile has a descriptor only once it is on the disk.
    elif isinstance(file, io.IOBase):
        if not getattr(file, ability)() and type(file).__module__ == "_io":
            raise ValueError(f"{name} is not {ability}")
        inner: object = file.buffer if type(file) is io.TextIOWrapper else file
        if not isinstance(getattr(inner, "raw", inner), io.FileIO):
            return None
    elif ability == "writable" and hasattr(file, "write"):
        return None
    try:
        descriptor = file if type(file) is int else file.fileno()
    except (AttributeError, io.UnsupportedOperation):
        return None
    if not is_open(descriptor):
        raise ValueError(f"{name} is not an open descriptor: {descriptor}")
    return int(descriptor)


def _flush(file: Any) -> None:
    """Flush the caller's file, so that what it has written comes before what the child writes."""
    with suppress_system_errors(ValueError, AttributeError):
        file.flush()

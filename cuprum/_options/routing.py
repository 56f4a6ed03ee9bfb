"""Works out, from the options together, where each of the three streams goes."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from cuprum._command import arguments
from cuprum._engine.plan import FilePlan, InputPlan, OutputPlan, Route, is_ours
from cuprum._options.options import Settings, callback
from cuprum._options.streams import File, Stream

_NAMESAKES = {
    subprocess.PIPE: Stream.PIPE,
    subprocess.DEVNULL: Stream.DEVNULL,
    subprocess.STDOUT: Stream.STDOUT,
}
_ROUTING_OPTIONS = frozenset(
    ["input", "stdin", "stdout", "stderr", "echo", "on_line", "terminal", "pty"]
)
_COUNTS_WRITES = sys.platform in ("linux", "win32")


class Routes(NamedTuple):
    stdin: InputPlan
    stdout: OutputPlan
    stderr: OutputPlan
    writers: tuple[object, object]
    """Per stream: the object, descriptor or FilePlan that the caller's side writes to, or None."""
    ours: tuple[bool, bool, bool]
    """For stdin, stdout and stderr, whether we hold the other end."""


def route(settings: Settings, live: bool) -> Routes:
    if _ROUTING_OPTIONS.isdisjoint(settings.__dict__):
        return _USUAL_ROUTES
    return _route(settings, live)


def _route(settings: Settings, live: bool) -> Routes:
    if settings.terminal and settings.idle_on == "output":
        raise ValueError("idle_on='output' cannot see what is written with terminal=True")
    stdin = _input(settings, live)
    stdout, stdout_writer = _output("stdout", settings.stdout, settings)
    stderr, stderr_writer = _output("stderr", settings.stderr, settings)
    if not (stdout.captured or stderr.captured):
        for name in ("echo", "keep"):
            if getattr(settings, name):
                raise ValueError(
                    f"{name} applies to captured output, and neither stream is captured"
                )
    if settings.on_line and not (is_ours(stdout.route) or is_ours(stderr.route)):
        raise ValueError("on_line would see nothing: neither stream is captured")
    ours = is_ours(stdin.route), is_ours(stdout.route), is_ours(stderr.route)
    return Routes(stdin, stdout, stderr, (stdout_writer, stderr_writer), ours)


def _input(settings: Settings, live: bool) -> InputPlan:
    ours = InputPlan(Route.PTY if settings.pty else Route.PIPE)
    source = _named(settings.stdin)
    if settings.input is not None:
        if source not in (None, Stream.PIPE):
            raise ValueError("input and stdin exclude each other")
        return ours
    if source is None:
        default = Route.INHERIT if settings.terminal else Route.DEVNULL
        return ours if settings.pty else InputPlan(default)
    if source is Stream.PIPE:
        if not live:
            raise ValueError("stdin=PIPE is for start() and send(); give a run its data as input")
        return ours
    if source is Stream.DEVNULL or source is Stream.INHERIT:
        return InputPlan(Route[source.name])
    if isinstance(source, os.PathLike):
        return InputPlan(Route.FILE, arguments.absolute(arguments.path("stdin", source)))
    descriptor = _descriptor("stdin", source, "readable")
    if descriptor is None:
        raise TypeError(
            f"stdin must be DEVNULL, INHERIT, a Path or an open file, not {type(source).__name__}; "
            "pass data as input"
        )
    file: Any = source
    with suppress(OSError, AttributeError):
        # Python has read ahead, and the child should begin where the caller left off.
        position = file.tell()
        file.seek(0, os.SEEK_END)
        file.seek(position)
    return InputPlan(descriptor)


def _output(name: str, given: object, settings: Settings) -> tuple[OutputPlan, object]:
    destination = _named(given)
    if destination is None:
        merged = settings.pty and name == "stderr"
        destination = Stream.INHERIT if settings.terminal else Stream.CAPTURE
        destination = Stream.STDOUT if merged else destination
    ours = Route.PTY if settings.pty and name == "stdout" else Route.PIPE
    if destination is Stream.CAPTURE or destination is Stream.PIPE:
        return OutputPlan(ours, None, True, settings.echo or settings.on_line is not None), None
    if destination is Stream.STDOUT:
        if name == "stdout":
            raise ValueError("stdout=STDOUT means nothing; STDOUT is for stderr")
        return OutputPlan(Route.STDOUT), None

    direct, writer = _direct(name, destination)
    unseen = settings.idle_on == "output" or not (_COUNTS_WRITES or settings.terminal)
    watched = settings.idle_timeout is not None and unseen
    # On Windows, appending is a habit of our C library, which the child does not inherit.
    appended = sys.platform == "win32" and isinstance(writer, FilePlan) and writer.append
    if direct is not None and ours is Route.PIPE and not watched and not appended:
        return direct, None
    delivered = writer is not None or settings.on_line is not None
    return OutputPlan(ours, direct.file if direct else None, False, delivered), writer


def _direct(name: str, destination: object) -> tuple[OutputPlan | None, object]:
    """How the child can write there by itself, if it can, and what we would write to instead."""
    if destination is Stream.DEVNULL:
        return OutputPlan(Route.DEVNULL), None
    if destination is Stream.INHERIT:
        _flush(getattr(sys, name))
        return OutputPlan(Route.INHERIT), 1 if name == "stdout" else 2
    if isinstance(destination, os.PathLike):
        destination = File(arguments.path(name, destination))
    if isinstance(destination, File):
        file = FilePlan(
            arguments.absolute(destination.path), destination.append, destination.atomic
        )
        return OutputPlan(Route.FILE, file), file
    descriptor = _descriptor(name, destination, "writable")
    if descriptor is not None:
        _flush(destination)
        blocking = sys.platform == "win32" or os.get_blocking(descriptor)
        writer = destination if hasattr(destination, "write") else descriptor
        return OutputPlan(descriptor) if blocking else None, writer
    if not hasattr(destination, "write"):
        hint = "; for a file, use Path(...)" if isinstance(destination, str) else ""
        raise TypeError(
            f"{name} must be CAPTURE, DEVNULL, INHERIT, a Path, a File or a writable object, "
            f"not {type(destination).__name__}{hint}"
        )
    callback(f"{name}.write", destination.write)
    return None, destination


def _named(given: object) -> object:
    return _NAMESAKES.get(given, given) if isinstance(given, int) else given


def _descriptor(name: str, file: Any, ability: str) -> int | None:
    """The descriptor, if using it is the same as using the object: a GzipFile's is not."""
    if getattr(file, "closed", False) is True:
        raise ValueError(f"{name} is closed")
    if isinstance(file, io.IOBase):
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
    try:
        os.fstat(descriptor)
    except (OSError, OverflowError):
        raise ValueError(f"{name} is not an open descriptor: {descriptor}") from None
    return int(descriptor)


def _flush(file: Any) -> None:
    """What the caller has written should come before what the child writes."""
    with suppress(OSError, ValueError, AttributeError):
        file.flush()


_USUAL_ROUTES = _route(Settings("run", {}), live=False)

"""Works out, from the options together, where each of the three streams goes."""

import io
import os
import stat
import subprocess
import sys
from typing import Any, NamedTuple

from cuprum._command import arguments
from cuprum._command.command import Command
from cuprum._command.composition import flatten
from cuprum._core.state import Reach
from cuprum._engine.plan import Connection, FilePlan, Route
from cuprum._host.interrupts import ignoring, mode_of
from cuprum._options.checks import callback, refuse_our_own
from cuprum._options.destinations import CallableSink, is_for_watching, status_behind
from cuprum._options.read_ahead import put_back
from cuprum._options.rewinding import Rewind, rewinds_for_passed, rewinds_for_stdout
from cuprum._options.settings import Settings
from cuprum._options.streams import File, Stream

_NAMESAKES = {
    subprocess.PIPE: Stream.PIPE,
    subprocess.DEVNULL: Stream.DEVNULL,
    subprocess.STDOUT: Stream.STDOUT,
}
_COUNTS_WRITES = sys.platform in ("linux", "win32")


class OutputRoute(NamedTuple):
    """Where stdout or stderr goes."""

    direct: Connection | FilePlan | None
    """Where the child writes by itself. None if it writes to a pipe that we read."""
    captured: bool = False
    writers: tuple[object, ...] = ()
    """The objects, descriptors and FilePlans to which the caller's side passes on what we read."""

    @property
    def destinations(self) -> tuple[object, ...]:
        """All but the capture."""
        return self.writers if self.direct is None else (self.direct,)


class Routes(NamedTuple):
    """Where the three streams of a run go."""

    stdin: Connection | FilePlan | None
    """None if we write it."""
    stdout: OutputRoute
    stderr: OutputRoute | None
    """None if it is merged with stdout."""

    @property
    def outputs(self) -> dict[str, OutputRoute]:
        return {"stdout": self.stdout, **({"stderr": self.stderr} if self.stderr else {})}


def route(commands: tuple[Command, ...], settings: Settings, live: bool) -> Routes:
    routes = route_for_any_command(settings, live)
    refuse_options_without_output(commands, settings, routes)
    if not live:
        rewinds_for_retry(commands, settings, routes)  # What cannot be rewound is refused now.
    return routes


def rewinds_for_retry(
    commands: tuple[Command, ...], settings: Settings, routes: Routes
) -> list[Rewind]:
    """The calls that put the run's files back as they are now, before another attempt."""
    if settings.retry is None or settings.retry.attempts == 1:
        return []
    lists = [node.command._pass_fds for node in flatten(commands)]
    passed = {n for own in lists for n in (settings.pass_fds if own is None else own) or ()}
    return rewinds_for_stdout(routes.stdout.destinations) + rewinds_for_passed(passed)


def refuse_for_many_runs(settings: Settings, routes: Routes, what: str) -> None:
    """For options that a batch or a session gives to each of its runs, which ``what`` names."""
    if not isinstance(settings.input, bytes | None):
        raise TypeError(
            f"input for each {what} must be str or bytes: an iterator can feed one only"
        )
    for name, output in routes.outputs.items():
        if any(map(is_overwritten, output.destinations)):
            raise ValueError(f"each {what} would overwrite {name}; use File(path, append=True)")


def is_overwritten(destination: object) -> bool:
    """Whether a run replaces what it holds."""
    if not isinstance(destination, FilePlan) or destination.append:
        return False
    status = status_behind(destination)
    return status is None or stat.S_ISREG(status.st_mode)


def route_for_any_command(settings: Settings, live: bool) -> Routes:
    if settings.terminal and settings.idle_on == "output":
        raise ValueError("idle_on='output' cannot see what is written with terminal=True")
    stdin, stdout = _input(settings, live), output_route("stdout", settings.stdout, settings)
    if stdout is None:
        raise ValueError("stdout=STDOUT means nothing; STDOUT is for stderr")
    routes = Routes(stdin, stdout, output_route("stderr", settings.stderr, settings))
    if settings.retry and not live:
        _refuse_input_for_one_attempt(settings)
    return routes


def refuse_options_without_output(
    commands: tuple[Command, ...], settings: Settings, routes: Routes
) -> None:
    """A stage's own ``stderr`` may give them output where the run's streams give none."""
    outputs = [*routes.outputs.values()]
    for command, _, _ in flatten(commands):
        if command._stderr is not None:
            outputs += filter(None, [output_route("stderr", command._stderr, settings)])
    for name in ("echo", "keep"):
        if settings.given.get(name) and not any(each.captured for each in outputs):
            raise ValueError(f"{name} applies to captured output, and neither stream is captured")
    if settings.on_line and all(each.direct for each in outputs):
        raise ValueError("on_line would see nothing: neither stream is captured")


def _refuse_input_for_one_attempt(settings: Settings) -> None:
    source = _named(settings.stdin)
    if isinstance(source, os.PathLike):
        repeatable = not stat.S_ISFIFO(mode_of(arguments.path("stdin", source)))
    else:
        repeatable = source in (None, Stream.DEVNULL, Stream.PIPE)
    if not repeatable or not isinstance(settings.input, bytes | None):
        raise ValueError(
            "retry needs input that can be read again: text, bytes, a list, or a file's Path"
        )


def _input(settings: Settings, live: bool) -> Connection | FilePlan | None:
    source = _named(settings.stdin)
    refuse_our_own("stdin", source)
    if settings.input is not None:
        if source not in (None, Stream.PIPE):
            raise ValueError("input and stdin exclude each other")
        return None
    if source is None:
        default = Connection(Route.INHERIT if settings.terminal else Route.DEVNULL)
        return None if settings.pty else default
    if source is Stream.PIPE:
        if not live:
            raise ValueError("stdin=PIPE is for start() and send(); give a run its data as input")
        return None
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
    if not put_back(source, descriptor):
        raise ValueError(
            "stdin is a file in which Python has read ahead, so the child would miss data; "
            "pass the file as input, or open it with 'rb' and buffering=0"
        )
    return Connection(Route.DESCRIPTOR, descriptor)


def output_route(name: str, given: object, settings: Settings) -> OutputRoute | None:
    """None if it goes wherever stdout does."""
    if given is None and settings.pty and name == "stderr":
        return None
    if given is None:
        given = Stream.INHERIT if settings.terminal else Stream.CAPTURE
    destinations = _listed(name, given)
    if destinations == [Stream.STDOUT]:
        return None
    others = [_direct(name, each) for each in destinations if each is not Stream.CAPTURE]
    if len(others) == len(destinations) == 1:
        direct = others[0][0]
        if direct is not None and not has_to_be_read(name, direct, settings):
            return OutputRoute(direct)
    writers = tuple(writer for _, writer in others if writer is not None)
    return OutputRoute(None, len(others) < len(destinations), writers)


def _listed(name: str, given: object) -> list[object]:
    named = map(_named, given if isinstance(given, list | tuple) else [given])
    destinations = [Stream.CAPTURE if each is Stream.PIPE else each for each in named]
    if len(destinations) != 1:
        if not destinations or Stream.STDOUT in destinations:
            raise ValueError(f"a list for {name} needs at least one destination, and no STDOUT")
        places = [_place(each) for each in destinations]
        for index, place in enumerate(places):
            if place in places[:index]:
                raise ValueError(f"{name} names {destinations[index]!r} twice")
    return destinations


def _place(destination: object) -> object:
    """Equal for one destination, however it is written. The launch notices links to one file."""
    if isinstance(destination, File):
        return os.path.abspath(destination.path)
    if isinstance(destination, os.PathLike):
        return os.path.abspath(os.fsdecode(destination))
    return destination if callable(destination) or type(destination) is int else (id(destination),)


def has_to_be_read(name: str, direct: Connection | FilePlan, settings: Settings) -> bool:
    on_pty = settings.pty and name == "stdout"
    unseen = settings.idle_on == "output" or not (_COUNTS_WRITES or settings.terminal)
    watched = settings.idle_timeout is not None and unseen
    masked = settings.mask_output and direct != Connection(Route.DEVNULL)
    # On Windows, appending is a habit of our C library, which the child does not inherit.
    appended = sys.platform == "win32" and isinstance(direct, FilePlan) and direct.append
    # Processes that write to one place by themselves cut one another's lines wherever their
    # buffers fill. But a job that is to outlive its run needs the file itself, and not our pipe.
    is_own_file = isinstance(direct, FilePlan) and not direct.append
    shared = settings.open_lines is not None and settings.leftovers is not Reach.NOTHING
    shared = shared and not is_own_file and not is_for_watching(direct)
    return bool(on_pty or watched or masked or appended or shared)


def _direct(name: str, destination: object) -> tuple[Connection | FilePlan | None, object]:
    """How the child can write there by itself, if it can, and what we would write to instead."""
    refuse_our_own(name, destination)
    if destination is Stream.DEVNULL:
        return Connection(Route.DEVNULL), None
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
    descriptor = _descriptor(name, destination, "writable")
    if descriptor is not None:
        _flush(destination)
        blocking = sys.platform == "win32" or os.get_blocking(descriptor)
        writer = destination if hasattr(destination, "write") else descriptor
        return Connection(Route.DESCRIPTOR, descriptor) if blocking else None, writer
    if callable(destination) and not hasattr(destination, "write"):
        callback(name, destination)
        return None, CallableSink(destination)
    if not hasattr(destination, "write"):
        hint = "; for a file, use Path(...)" if isinstance(destination, str) else ""
        raise TypeError(
            f"{name} must be CAPTURE, DEVNULL, INHERIT, a Path, a File, a writable object or a "
            f"callable, not {type(destination).__name__}{hint}"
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
    with ignoring(OSError, OverflowError):
        os.fstat(descriptor)
        return int(descriptor)
    raise ValueError(f"{name} is not an open descriptor: {descriptor}")


def _flush(file: Any) -> None:
    """What the caller has written should come before what the child writes."""
    with ignoring(OSError, ValueError, AttributeError):
        file.flush()

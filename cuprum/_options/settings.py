"""The one table of options: each with its name, its default and its check."""

import codecs
import os
import signal
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any

from cuprum._command import arguments, attributes
from cuprum._command.arguments import Overlay
from cuprum._command.attributes import Account
from cuprum._command.identity import ids_for
from cuprum._command.secrets import Secret, reveal, secrets_among
from cuprum._core.limits import Ceilings
from cuprum._core.state import Reach
from cuprum._options.checks import (
    callback,
    codec,
    count,
    flag,
    one_of,
    refuse_our_own,
    signal_number,
)
from cuprum._options.durations import nanoseconds, patience
from cuprum._options.limits import ceilings
from cuprum._options.options import Piece
from cuprum._options.retry import Retry
from cuprum._options.streams import Keep, Line, Pty
from cuprum._results.decoding import new_decoder

Check = Callable[[str, object], object]
CHECKS: dict[str, Check] = {}
scope_defaults: ContextVar[Mapping[str, object]] = ContextVar(
    "cuprum_defaults", default=MappingProxyType({})
)
"""The checked options that the scopes around a run have set."""
_LONGEST_SPARE = 4096  # They have to fit in one of the watcher's records.


class _Option:
    """A row of the table. It files its check by name, and leaves its default in its place."""

    def __init__(self, default: object, check: Check) -> None:
        self._default = default
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        CHECKS[name] = self._check
        setattr(owner, name, self._default)


def _option(default: object, check: Check) -> Any:
    return _Option(default, check)


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _leftovers(name: str, value: object) -> Reach:
    return Reach(one_of(name, value, ("group", "all", "keep")))


def _program_names(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a collection of program names, such as ['tmux']")
    names = tuple(os.path.basename(arguments.path(f"a name in {name}", each)) for each in value)
    if not all(names) or sum(len(os.fsencode(each)) + 8 for each in names) > _LONGEST_SPARE:
        raise ValueError(f"{name} has an empty name, or names of over {_LONGEST_SPARE} bytes")
    return names


def _instance(name: str, value: object, kind: type) -> object:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _keep(name: str, value: object) -> object:
    if value is not None and not isinstance(value, Keep):
        raise TypeError(f"{name} must be Keep(head=..., tail=...), not {type(value).__name__}")
    return value


def _pty(name: str, value: object) -> Pty | None:
    if not isinstance(value, bool | Pty):
        raise TypeError(f"{name} must be True, False or Pty(...), not {type(value).__name__}")
    return Pty() if value is True else value or None


def _stream(name: str, value: object) -> object:
    if value is None:
        raise TypeError(f"{name}=None is ambiguous: say INHERIT or DEVNULL, or leave it out")
    return value


class Settings:
    """Checked options, which never change. An instance holds only those that were given, here
    or by a scope.

    Any thread may read them.
    """

    timeout: int | None = _option(None, nanoseconds)
    idle_timeout: int | None = _option(None, nanoseconds)
    idle_on: str = _option("work", partial(one_of, choices=("work", "output")))
    limits: Ceilings | None = _option(None, ceilings)
    grace: int | None = _option(2_000_000_000, patience)
    drain: int | None = _option(500_000_000, patience)
    stop_signal: int = _option(int(signal.SIGTERM), signal_number)
    stop_target: str = _option("tree", partial(one_of, choices=("tree", "stages")))
    spare: tuple[str, ...] = _option((), _program_names)
    check: bool = _option(True, flag)
    fail_fast: bool = _option(True, flag)
    input: bytes | Iterable[object] | AsyncIterable[object] | None = _option(None, lambda _, v: v)
    stdin: object = _option(None, _stream)
    stdout: object = _option(None, _stream)
    stderr: object = _option(None, _stream)
    echo: bool = _option(False, flag)
    on_line: Callable[[Line], object] | None = _option(None, _or_none(callback))
    label: str | None = _option(None, _or_none(partial(_instance, kind=str)))
    mask_output: bool | None = _option(None, _or_none(flag))
    retry: Retry | None = _option(None, _or_none(partial(_instance, kind=Retry)))
    trace: bool = _option(False, flag)
    dry_run: bool = _option(False, flag)
    max_output: int | None = _option(256 << 20, _or_none(count))
    keep: Keep | None = _option(None, _keep)
    encoding: str = _option("utf-8", codec)
    errors: str = _option("replace", codec)
    cwd: str | None = _option(None, arguments.directory)
    env: Overlay = _option((), arguments.overlay)
    inherit_env: bool = _option(True, flag)
    user: Account | None = _option(None, attributes.account)
    group: Account | None = _option(None, attributes.account)
    extra_groups: tuple[Account, ...] | None = _option(None, attributes.accounts)
    umask: int | None = _option(None, attributes.umask)
    pass_fds: tuple[int, ...] | None = _option(None, attributes.open_descriptors)
    leftovers: Reach = _option(Reach.GROUPS, _leftovers)
    terminal: bool = _option(False, flag)
    pty: Pty | None = _option(None, _pty)

    outer_run: str | None = None
    """Not an option: a shell session sets it to the id of the run that adopts its scripts' jobs."""
    open_lines: dict[object, object] | None = None
    """Not an option: a batch whose runs overlap sets it, so that they write whole lines. It has the
    destinations whose last line lacks its ending, each with the pipe that wrote that line."""
    session_secrets: set[str] | None = None
    """Not an option: a shell session sets it, so that its scripts share the secrets they meet."""
    standard: Mapping[str, object] | None = None
    """Not an option: ``cuprum.subprocess`` sets it to its caller's arguments for ``Popen``."""

    def __init__(self, caller: str, given: Mapping[str, object]) -> None:
        self.secrets: set[str] = set()
        """Those in ``input``. Each run takes a copy, to which it adds its own."""
        self.given = given
        vars(self).update(scope_defaults.get(), **checked(caller, given))
        if not self.dry_run:  # There, an earlier step might have created the user.
            ids_for(self.user, self.group, self.extra_groups)  # An unknown name is refused now.
        if "idle_on" in given and "idle_timeout" not in vars(self):
            raise ValueError("idle_on means nothing without idle_timeout")
        if self.pty and self.terminal:
            raise ValueError("pty and terminal exclude each other")
        for name in ("pty", "spare", "stop_target") if sys.platform == "win32" else ():
            if getattr(self, name) != getattr(Settings, name):
                raise ValueError(f"{name} is not available on Windows")
        if self.keep and given.get("max_output") is not None:
            assert self.max_output is not None
            if self.keep.head + self.keep.tail > self.max_output:
                raise ValueError("keep asks for more than max_output allows")
        if self.input is not None:
            self._settle_input(self.input)

    def _settle_input(self, source: object) -> None:
        """Input that is all there is encoded now, so that a mistake in it starts nothing."""
        refuse_our_own("input", source)
        if isinstance(source, Piece):
            self.input = self.encoder(self.secrets)(source)
        elif isinstance(source, list | tuple):
            self.input = b"".join(map(self.encoder(self.secrets), source))
        elif not isinstance(source, Iterable | AsyncIterable):
            hint = "; a file goes in stdin" if isinstance(source, os.PathLike) else ""
            given = type(source).__name__
            raise TypeError(f"input must be str, bytes or an iterable of them, not {given}{hint}")

    def refuse_for_live_run(self, is_skipped: bool) -> None:
        """A scope's ``retry`` is passed over, but its ``dry_run`` must still start nothing."""
        if is_skipped or self.given.get("retry"):
            name = "dry_run" if is_skipped else "retry"
            raise ValueError(f"{name} does not work with start() or detach(), which give a Process")

    def refuse_async_input(self) -> None:
        if isinstance(self.input, AsyncIterable) and not isinstance(self.input, Iterable):
            raise TypeError("an async iterable as input needs `await run` or `async with start`")

    def encoder(self, secrets: set[str]) -> Callable[[object], bytes]:
        """It adds the secrets that it meets to ``secrets``."""
        # The default of "replace" is for output. In input it would send "?" for a character that
        # the encoding lacks, and the child would take that for the data.
        errors = self.errors if "errors" in self.given else "surrogateescape"
        text = codecs.getincrementalencoder(self.encoding)(errors)

        def encode(piece: object) -> bytes:
            if isinstance(piece, Secret):
                secrets.update(secrets_among([piece]))
                piece = reveal(piece)
                if any("\udc80" <= each <= "\udcff" for each in piece):
                    return os.fsencode(piece)  # It was made from bytes that are not text.
            if isinstance(piece, str):
                return text.encode(piece)
            if isinstance(piece, bytes | bytearray | memoryview):
                return bytes(piece)
            raise TypeError(f"input must be str or bytes, not {type(piece).__name__}")

        return encode

    def decoder(self) -> codecs.IncrementalDecoder:
        return new_decoder(self.encoding, self.errors)


def refuse_unknown(caller: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in CHECKS:
            raise TypeError(_unknown(caller, name))


def checked(caller: str, given: Mapping[str, object]) -> dict[str, object]:
    refuse_unknown(caller, given)
    return {name: CHECKS[name](name, value) for name, value in given.items()}


def _unknown(caller: str, name: str) -> str:
    from difflib import get_close_matches

    hints = {
        "shell": "use shell('script') as the command",
        "capture_output": "output is captured by default",
        "text": "a result has both .stdout and .stdout_bytes",
    }
    close = get_close_matches(name, CHECKS, 1)
    hint = hints.get(name) or (close and f"did you mean {close[0]!r}?")
    return f"{caller}() has no option {name!r}" + (f"; {hint}" if hint else "")

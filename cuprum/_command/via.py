"""``Via``, which says how to run a command on a remote machine, in a container or under sudo.

The *client* is the local program that gets us there, such as ``ssh`` or ``docker``. A ``Via`` only
holds the client's arguments, and after ``connect`` a pool of connections. The code that runs it is
in ``cuprum/_remote``. That is a higher layer, so the methods that need it import it when called.
"""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.attributes import refuse_on_windows
from cuprum._command.quoting import escape

if TYPE_CHECKING:
    from cuprum._command.command import Command

# We pass these after the user's options, since ssh takes the first value that it is given. Nobody
# can answer a question, and without BatchMode ssh would open a dialog or try an empty password. The
# rest undo what a configuration for logging in may hold, as scp does. Unlike scp, we leave the
# agent forwarded, since a remote ``git fetch`` needs it.
_SSH_OVERRIDES = ("-oBatchMode=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_NO_FORWARDING = ("-oForwardX11=no", "-oClearAllForwardings=yes")
_ASKS_TO_FORWARD = re.compile(r"-[46AaCgKkqTtvXxYy]*[DLR]|(?i:(-o)?(dynamic|local|remote)forward)")


class Inherited(Enum):
    """The default of a command's ``via``, which means "use that of the run or the scope".

    None cannot be the default, since ``via=None`` keeps the command on this machine.
    """

    INHERITED = auto()

    def __repr__(self) -> str:
        return "..."


class _Step(NamedTuple):
    """One client. Each step after the first starts where the one before it leads."""

    prefix: tuple[str, ...]
    name: str
    """What messages call it, such as ``ssh example.org``."""
    is_ssh: bool = False
    """If so, the client joins the arguments after it into one line for a login shell."""


@dataclass(frozen=True, init=False, repr=False)
class Via:
    """A way to run commands on a remote machine, in a container, or as another user.

    Pass it as the ``via`` option. cuprum gets there through a *client*, which is a local program
    such as ``ssh`` or ``docker``. The class methods below cover the usual clients.

    For any other client, give a ``prefix``, such as ``["kubectl", "exec", "-i", pod, "--"]``. It
    has to run the arguments that follow it, and pass on stdin, stdout and stderr. The remote
    machine needs a POSIX ``sh`` and the usual small tools. See :doc:`remote`.
    """

    _steps: tuple[_Step, ...]
    _pool: Any = field(compare=False)
    """The ``Pool`` of the ``connect`` that this came from, or None."""

    def __init__(self, prefix: Sequence[PathArg | int]) -> None:
        if isinstance(prefix, str | bytes) or not isinstance(prefix, Sequence):
            raise TypeError(f"prefix must be a list of arguments, not {type(prefix).__name__}")
        if not prefix:
            raise ValueError("prefix is empty; via=None means this machine")
        words = _words(prefix)
        if os.path.basename(words[0]) == "ssh" or (words[0] == "sshpass" and "ssh" in words):
            advice = "use Via.ssh(destination), or Via(wrapper).then(Via.ssh(destination))"
            raise ValueError(f"ssh hands its arguments to a login shell; {advice}")
        vars(self).update(_steps=(_Step(words, shlex.join(words)),), _pool=None)

    @classmethod
    def ssh(cls, destination: str, *options: PathArg | int) -> "Via":
        """Run commands through ``ssh``, with your keys, agent and configuration.

        ``options`` are further arguments for ``ssh``. It cannot ask questions, such as for a
        password.
        """
        destination, words = _name("destination", destination), _words(options)
        # ClearAllForwardings would also undo a forwarding among the options.
        is_forwarding = any(map(_ASKS_TO_FORWARD.match, words))
        overrides = _SSH_OVERRIDES + (() if is_forwarding else _NO_FORWARDING)
        # A remote terminal would change the bytes that pass through it, so -T comes last and wins.
        prefix = ("ssh", *words, *overrides, "-T", "--", destination)
        return _via((_Step(prefix, f"ssh {destination}", is_ssh=True),))

    @classmethod
    def sudo(cls, user: str = "root", *options: PathArg | int) -> "Via":
        """Run commands as another user, through ``sudo``. It never asks for a password."""
        user = _name("user", user)
        prefix = ("sudo", "-n", "-u", user, *_words(options), "--")
        return _via((_Step(prefix, f"sudo -u {user}"),))

    @classmethod
    def container(cls, name: str, *options: PathArg | int, engine: str = "docker") -> "Via":
        """Run commands in a container that is already running.

        ``options`` are further arguments for ``docker exec``, or for ``podman exec`` if you pass
        ``engine="podman"``.
        """
        name, engine = _name("name", name), _name("engine", engine)
        prefix = (engine, "exec", "-i", *_words(options), name)
        return _via((_Step(prefix, f"{engine} exec {name}"),))

    @property
    def prefix(self) -> tuple[str, ...]:
        """The client and its arguments. After :meth:`then`, it has those of each client in turn."""
        return tuple(word for step in self._steps for word in step.prefix)

    def then(self, inner: "Via") -> "Via":
        """Return a ``Via`` that goes through this one first, and from there through ``inner``.

        For example, ``Via.ssh("web1").then(Via.sudo())`` runs commands as root on ``web1``.
        """
        if not isinstance(inner, Via):
            raise TypeError(f"then() takes a Via, such as Via.sudo(); not {type(inner).__name__}")
        if any("\n" in word for word in inner.prefix):
            raise ValueError("a line break in a client's arguments cannot pass every login shell")
        return _via(self._steps + inner._steps, self._pool)

    def write_file(self, path: PathArg, *, mode: int | None = None) -> "Command":
        """Make a command that writes its stdin to the file ``path`` on the remote machine.

        The file is written completely or not at all. If it already exists, it keeps its owner where
        that is allowed. It also keeps its permissions, unless you give ``mode``.
        """
        from cuprum._remote.writing import write_file

        return write_file(self, path, mode)

    def connect(self) -> "Via":
        """Keep connections open between runs, for the length of a ``with`` or ``async with`` block.

        Use the ``Via`` that the block gives you. Entering the block raises
        :class:`ConnectionFailed` if cuprum cannot connect. Runs that overlap in time get a
        connection each, and leaving the block closes all the connections.
        """
        from cuprum._remote.pool import Pool

        return _via(self._steps, Pool())

    def __enter__(self) -> Self:
        from cuprum._run.connecting import open_sync

        open_sync(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    async def __aenter__(self) -> Self:
        from cuprum._run.connecting import open_async

        await open_async(self)
        return self

    async def __aexit__(self, *error: object) -> None:
        from cuprum._run.connecting import close_async

        await close_async(self._pool)

    def __reduce__(self) -> tuple[object, ...]:
        return _via, (self._steps,)  # Connections cannot pass to another process.

    def __str__(self) -> str:
        return escape(", then ".join(step.name for step in self._steps))

    def __repr__(self) -> str:
        return f"<Via {self}>"

    def _pasted(self, line: str) -> str:
        """The line to paste into a local shell, so that a remote shell runs ``line``."""
        ours = _SSH_OVERRIDES + _NO_FORWARDING  # They would only make the line hard to read.
        for step in reversed(self._steps):
            # Any other client runs a plain command as it is, but one in brackets needs a shell.
            if step.is_ssh or line.startswith("("):
                line = ("" if step.is_ssh else "sh -c ") + _quote_for_reading(line)
            line = f"{shlex.join(word for word in step.prefix if word not in ours)} {line}"
        return line


def _via(steps: tuple[_Step, ...], pool: object = None) -> Via:
    """Make a ``Via``. The class is frozen, so its fields cannot be assigned in the usual way."""
    vars(via := Via.__new__(Via)).update(_steps=steps, _pool=pool)
    return via


def _quote_for_reading(line: str) -> str:
    """Quote a line that may hold quotes itself. Single quotes within single quotes are unreadable.

    A control character has to stay in single quotes, for ``one_line``, and so does a ``!``.
    """
    if "'" not in line or "!" in line or not line.isprintable():
        return shlex.quote(line)
    return '"' + re.sub(r'["$`\\]', r"\\\g<0>", line) + '"'


def _quote(word: str) -> str:
    """Quote a word for any login shell. In single quotes, fish reads ``\\`` and tcsh ``!``."""
    special = re.sub(r"['\\!]", r"'\\\g<0>'", word)
    return word if re.fullmatch(r"[\w/-][\w@+=:,./-]*", word, re.ASCII) else f"'{special}'"


def client_of(via: Via, code: str) -> tuple[tuple[str, ...], bool]:
    """The local argv that has the remote ``sh`` run ``code``, and whether its program is ssh."""
    argv = ["sh", "-c", code]
    for step in reversed(via._steps):
        argv = [*step.prefix, *([f"exec {' '.join(map(_quote, argv))}"] if step.is_ssh else argv)]
    return tuple(argv), via._steps[0].is_ssh


def pool_of(via: Any) -> Any:
    return via._pool


def checked_via(what: str, value: object) -> Via | None:
    if value is not None and not isinstance(value, Via):
        given = type(value).__name__
        raise TypeError(f"{what} must be a Via, such as Via.ssh('host'), or None; not {given}")
    if value is not None:
        refuse_on_windows(what)
    return value


def _begins_with(via: Via, first: Via) -> bool:
    return via._steps[: len(first._steps)] == first._steps


def refuse_nesting(inner: Via | None, outer: Any, way_out: str = "use scope(via=None)") -> None:
    """Raise if ``inner`` reads as though it ran inside ``outer``, when it would replace it.

    A ``Via`` nests only through ``then``. Take ``Via.sudo()`` inside a scope with ``Via.ssh(...)``.
    The user probably means root on the remote machine, but would get root here. The same goes for a
    container or any other prefix. An inner ssh is allowed, since it names the machine that it goes
    to, and so means the same anywhere. So is one that starts with all of ``outer``, such as
    ``outer.then(...)``.

    ``way_out`` is the message's advice for a user who did mean this machine.
    """
    if inner and outer and not (inner._steps[0].is_ssh or _begins_with(inner, outer)):
        raise ValueError(
            f"via `{inner}` would start on this machine, and not through the `{outer}` around it. "
            "To run it there, join the two, as in outer.then(inner); "
            f"to run it here, {way_out}"
        )


def join_remote(directory: str | None, path: str | None) -> str:
    """Join two paths of the remote side, where one that starts with ``~`` is absolute too."""
    if path is None or path.partition("/")[0] == "~":
        return path or directory or ""
    return os.path.join(directory or "", path)


def quote_remote_path(path: str) -> str:
    """Quote a path for the remote shell, which is left to expand a leading ``~``."""
    head, slash, rest = path.partition("/")
    return f"~{slash}{rest and shlex.quote(rest)}" if head == "~" else shlex.quote(path)


def _words(given: Sequence[object]) -> tuple[str, ...]:
    """Check a client's arguments. A ``Secret`` is refused, since they show in the process list."""
    texts = (str(each) if type(each) is int else each for each in given)
    return tuple(arguments.path("an argument of a client", each, "text") for each in texts)


def _name(what: str, given: object) -> str:
    """Check a destination, a user or a container's name, which must not look like an option."""
    name = arguments.path(what, given, "str")
    if not name or name.startswith("-"):
        raise ValueError(f"{what} must not be empty or begin with '-': {name!r}")
    return name

"""Where a command runs, if not on this machine."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.display import escape


class Inherited(Enum):
    """The default of a command's ``via``, since None there means this machine."""

    INHERITED = auto()

    def __repr__(self) -> str:
        return "..."


@dataclass(frozen=True, init=False, repr=False)
class Via:
    """A way to run commands somewhere else, through a client program of yours.

    ``prefix`` is any list of arguments that runs the arguments after it and passes the three
    streams on, such as ``["kubectl", "exec", "-i", pod, "--"]``. The remote side needs a POSIX
    ``sh`` and the usual small tools. See :doc:`remote`.
    """

    prefix: tuple[str, ...]
    """The client and its arguments."""
    _name: str
    _has_login_shell: bool
    """Whether the client joins the arguments after it into a line for a shell, as ssh does."""

    def __init__(self, prefix: Sequence[PathArg | int]) -> None:
        if isinstance(prefix, str | bytes) or not isinstance(prefix, Sequence):
            raise TypeError(f"prefix must be a list of arguments, not {type(prefix).__name__}")
        if not prefix:
            raise ValueError("prefix is empty; via=None means this machine")
        words = _words(prefix)
        if words[0].rpartition("/")[2] == "ssh":
            raise ValueError("ssh hands its arguments to a login shell; use Via.ssh(destination)")
        self._set(words, shlex.join(words), has_login_shell=False)

    @classmethod
    def ssh(cls, destination: str, *options: PathArg | int) -> "Via":
        """Through ``ssh``, with your keys, agent and configuration. It cannot ask questions."""
        destination = _name("destination", destination)
        # A remote terminal would change the bytes that pass through it, so -T comes last and wins.
        prefix = ("ssh", *_words(options), "-T", "--", destination)
        return cls.__new__(cls)._set(prefix, f"ssh {destination}", has_login_shell=True)

    @classmethod
    def sudo(cls, user: str = "root", *options: PathArg | int) -> "Via":
        """As another user, through ``sudo``. It never asks for a password."""
        user = _name("user", user)
        prefix = ("sudo", "-n", "-u", user, *_words(options), "--")
        return cls.__new__(cls)._set(prefix, f"sudo -u {user}", has_login_shell=False)

    @classmethod
    def container(cls, name: str, *options: PathArg | int, engine: str = "docker") -> "Via":
        """In a running container. ``options`` are those of ``docker exec`` or ``podman exec``."""
        name, engine = _name("name", name), _name("engine", engine)
        prefix = (engine, "exec", "-i", *_words(options), name)
        return cls.__new__(cls)._set(prefix, f"{engine} exec {name}", has_login_shell=False)

    def _set(self, prefix: tuple[str, ...], name: str, *, has_login_shell: bool) -> "Via":
        vars(self).update(prefix=prefix, _name=name, _has_login_shell=has_login_shell)
        return self

    def __str__(self) -> str:
        return escape(self._name)

    def __repr__(self) -> str:
        return f"<Via {self}>"

    def _pasted(self, line: str) -> str:
        """A line for a shell here, which has a shell on the remote side run ``line``."""
        return shlex.join([*self.prefix, *([] if self._has_login_shell else ["sh", "-c"]), line])


def checked_via(what: str, value: object) -> Via | None:
    if value is not None and not isinstance(value, Via):
        given = type(value).__name__
        raise TypeError(f"{what} must be a Via, such as Via.ssh('host'), or None; not {given}")
    if value is not None and sys.platform == "win32":
        raise ValueError(f"{what} is not available on Windows")
    return value


def refuse_nesting(inner: Via | None, outer: object, way_out: str = "use scope(via=None)") -> None:
    """Refuse a ``Via`` that reads as if it ran inside ``outer``, when it would take its place.

    Every client starts on this machine. An ssh client names the machine that it goes to, so it
    means the same anywhere. With sudo, a container or any other prefix, the command would run as
    root here, or in a container of the same name here.
    """
    if inner is not None and not inner._has_login_shell and outer not in (None, inner):
        raise ValueError(
            f"via `{inner}` would start on this machine, and not through the `{outer}` around it. "
            f"To run it there, leave that via out and write cmd({inner.prefix[0]!r}, ...); "
            f"to run it here, {way_out}"
        )


def _words(given: Sequence[object]) -> tuple[str, ...]:
    """A Secret is refused, since a client's arguments show in the process list."""
    return tuple(
        str(each) if type(each) is int else arguments.path("an argument of a client", each, "text")
        for each in given
    )


def _name(what: str, given: object) -> str:
    name = arguments.path(what, given, "str")
    if not name or name.startswith("-"):
        raise ValueError(f"{what} must not be empty or begin with '-': {name!r}")
    return name


def is_ssh(via: Via) -> bool:
    """Whether its client hands the command to a login shell as one string, as only ssh does."""
    return via._has_login_shell

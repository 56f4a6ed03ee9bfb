"""``Via``, which says how to run a command on a remote machine, in a container or under sudo.

The *client* is the local program that gets us there, such as ``ssh`` or ``docker``. A ``Via`` only
holds the client's arguments. The code that runs it is in ``cuprum/_remote``.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.display import escape


class Inherited(Enum):
    """The default of a command's ``via``, which means "use that of the run or the scope".

    None cannot be the default, since ``via=None`` keeps the command on this machine.
    """

    INHERITED = auto()

    def __repr__(self) -> str:
        return "..."


@dataclass(frozen=True, init=False, repr=False)
class Via:
    """A way to run commands somewhere else, through a client program of yours.

    ``prefix`` is any list of arguments that runs the arguments after it and passes the three
    streams on, such as ``["kubectl", "exec", "-i", pod, "--"]``. The remote machine needs a POSIX
    ``sh`` and the usual small tools. See :doc:`remote`.
    """

    prefix: tuple[str, ...]
    """The client and its arguments."""
    _name: str
    """What messages call it, such as ``ssh example.org``."""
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
        """Fill in the fields. The class is frozen, so they cannot be assigned in the usual way."""
        vars(self).update(prefix=prefix, _name=name, _has_login_shell=has_login_shell)
        return self

    def __str__(self) -> str:
        return escape(self._name)

    def __repr__(self) -> str:
        return f"<Via {self}>"

    def _pasted(self, line: str) -> str:
        """The line to paste into a local shell, so that a remote shell runs ``line``."""
        return shlex.join([*self.prefix, *([] if self._has_login_shell else ["sh", "-c"]), line])


def checked_via(what: str, value: object) -> Via | None:
    if value is not None and not isinstance(value, Via):
        given = type(value).__name__
        raise TypeError(f"{what} must be a Via, such as Via.ssh('host'), or None; not {given}")
    if value is not None and sys.platform == "win32":
        raise ValueError(f"{what} is not available on Windows")
    return value


def refuse_nesting(inner: Via | None, outer: object, way_out: str = "use scope(via=None)") -> None:
    """Raise if ``inner`` reads as though it ran inside ``outer``, when it would replace it.

    A ``Via`` does not nest: every client starts on this machine. Take ``Via.sudo()`` inside a scope
    with ``Via.ssh(...)``. The user probably means root on the remote machine, but would get root
    here. The same goes for a container or any other prefix. An inner ssh is allowed, since it names
    the machine that it goes to, and so means the same anywhere.

    ``way_out`` is the message's advice for a user who did mean this machine.
    """
    if inner is not None and not inner._has_login_shell and outer not in (None, inner):
        raise ValueError(
            f"via `{inner}` would start on this machine, and not through the `{outer}` around it. "
            f"To run it there, leave that via out and write cmd({inner.prefix[0]!r}, ...); "
            f"to run it here, {way_out}"
        )


def join_remote(directory: str | None, path: str | None) -> str:
    """Join two paths of the remote side, where one that starts with ``~`` is absolute too."""
    if path is None or path.partition("/")[0] == "~":
        return path or directory or ""
    return os.path.join(directory or "", path)


def _words(given: Sequence[object]) -> tuple[str, ...]:
    """Check a client's arguments. A ``Secret`` is refused, since they show in the process list."""
    return tuple(
        str(each) if type(each) is int else arguments.path("an argument of a client", each, "text")
        for each in given
    )


def _name(what: str, given: object) -> str:
    """Check a destination, a user or a container's name, which must not look like an option."""
    name = arguments.path(what, given, "str")
    if not name or name.startswith("-"):
        raise ValueError(f"{what} must not be empty or begin with '-': {name!r}")
    return name


def is_ssh(via: Via) -> bool:
    """Whether its client hands the command to a login shell as one string, as only ssh does."""
    return via._has_login_shell

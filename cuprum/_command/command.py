"""Commands and pipelines: immutable values that say what to run.

A ``Command`` wraps a ``CommandSpec``, which holds its checked arguments and options. An argument is
text, a ``Secret``, or a ``FileArgument`` from ``as_file``.

A command can be displayed in two ways. Its *shown* arguments are its argv with secrets masked, for
messages and results. Its *pasted* form is a whole line for a shell, with the environment and
directory too. The methods for both are given the secrets to mask, since a secret of one stage of a
pipeline has to be hidden in all of them.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict, Unpack

from cuprum._command import arguments, attributes
from cuprum._command.arguments import Arg, Env, Overlay, PathArg, Word
from cuprum._command.attributes import Account
from cuprum._command.display import Verbatim, describe, in_directory, paste_form
from cuprum._command.secrets import Secret, mask, secrets_among
from cuprum._command.via import Inherited, Via, checked_via, quote_remote_path


@dataclass(frozen=True)
class FixedData:
    """The text, bytes or secret that was given to :func:`as_file` as the content of a file."""

    value: str | bytes | Secret


@dataclass(frozen=True, repr=False)
class FileArgument:
    """An argument that is replaced by the path of a file when its command runs.

    :func:`as_file` returns one. You can add text to either end of it with ``+``.
    """

    _parts: "tuple[Word | FixedData | Pipeline, ...]"
    """The pieces of the argument, in order. Text stays as it is. Each ``FixedData`` or ``Pipeline``
    is replaced by the path of its file when the command runs."""

    def __add__(self, other: "str | Secret | FileArgument") -> "FileArgument":
        if isinstance(other, FileArgument):
            return FileArgument(self._parts + other._parts)
        if not isinstance(other, str | Secret):
            return NotImplemented
        return FileArgument((*self._parts, arguments.word("the text after a file", other)))

    def __radd__(self, other: str | Secret) -> "FileArgument":
        if not isinstance(other, str | Secret):
            return NotImplemented
        return FileArgument((arguments.word("the text before a file", other), *self._parts))

    def __format__(self, format_spec: str) -> str:
        raise TypeError("as_file() has no path until its command runs; add text to it with +")

    def __repr__(self) -> str:
        return f"<FileArgument {self._shown(self._secrets)}>"

    @property
    def _secrets(self) -> frozenset[str]:
        words = [part.value if isinstance(part, FixedData) else part for part in self._parts]
        return secrets_among(words).union(*(p._secrets for p in words if isinstance(p, Pipeline)))

    def _shown(self, secrets: frozenset[str]) -> str:
        """The argument as a message shows it, masked and in the style of bash's ``<(...)``."""

        def shown(part: Word | FixedData | Pipeline) -> str:
            if isinstance(part, Pipeline):
                return f"<({' | '.join(each._pasted(secrets) for each in part._commands)})"
            if isinstance(part, FixedData):
                return "<(data)"
            return shlex.quote(mask(str(part), secrets))

        return Verbatim("".join(map(shown, self._parts)))


Argument: TypeAlias = Arg | FileArgument
Destinations: TypeAlias = object
"""Whatever a run's ``stderr`` option takes. It is checked when the command is run."""


class _Options(TypedDict, total=False):
    """The options of :func:`cmd`, for the type checking of other functions that take them."""

    cwd: PathArg | None
    env: Env | None
    ok_codes: Iterable[int]
    user: Account | None
    group: Account | None
    extra_groups: Iterable[Account] | None
    umask: int | None
    pass_fds: Iterable[int] | None
    stderr: Destinations | None
    read_only: bool
    via: Via | None


class _Changes(_Options, total=False):
    argv: Sequence[Argument]


class CommandSpec(NamedTuple):
    """The arguments and options of a command, after they have been checked.

    They are not fields of ``Command`` itself, so that they do not become a part of the public API.
    """

    argv: tuple[Word | FileArgument, ...]
    cwd: str | None = None
    env: Overlay = ()
    ok_codes: tuple[int, ...] = (0,)
    shell: bool = False
    """Whether the command is a script for a shell, as :func:`shell` makes."""
    pass_fds: tuple[int, ...] | None = None
    user: Account | None = None
    group: Account | None = None
    extra_groups: tuple[Account, ...] | None = None
    umask: int | None = None
    stderr: object = None
    read_only: bool = False
    via: Via | Inherited | None = Inherited.INHERITED
    pipefail: bool = False
    """Whether to run the script with ``pipefail``. It is False for a script that has no pipe."""
    shown: tuple[str, ...] | None = None
    """What to show in place of ``argv``, if that holds a long script of our own."""
    needs_input: bool = False
    """Whether running it with no input is surely a mistake, which would empty a file."""


@dataclass(frozen=True, repr=False)
class Command:
    """A program with its arguments. Make one with :func:`cmd` or :func:`shell`.

    Call a command to get a new one with more arguments, as in ``git("status")``. Join commands with
    ``|`` to get a :class:`Pipeline`. ``str(command)`` gives text that you can paste into a shell.
    """

    _spec: CommandSpec

    @property
    def argv(self) -> tuple[Word | FileArgument, ...]:
        """The program and its arguments, as text. A :class:`Secret` stays a ``Secret``."""
        return self._spec.argv

    @property
    def cwd(self) -> str | None:
        """The command's own working directory, or None if it was not given one."""
        return self._spec.cwd

    @property
    def env(self) -> Mapping[str, Word | None]:
        """The environment variables that the command sets or unsets, as a read-only mapping.

        A :class:`Secret` among the values stays a ``Secret``.
        """
        return MappingProxyType(dict(self._spec.env))

    def replace(self, **changes: Unpack[_Changes]) -> "Command":
        """Return a copy of the command with another ``argv``, or other options of :func:`cmd`.

        Each value that you give replaces the old one completely, so a new ``env`` is not merged
        with the old. If you replace the ``argv`` of a :func:`shell` script, the copy is a plain
        command, which has no ``pipefail``.
        """
        plain = {"shell": False, "pipefail": False, "shown": None} if "argv" in changes else {}
        return with_spec(self, **plain, **_fields("replace", changes, argv=_argv))

    def __call__(self, *args: "Argument") -> "Command":
        if self._spec.shell and args and sys.platform == "win32":
            raise ValueError("cmd.exe has no $1: pass data to shell() through env")
        # Messages number a script's arguments from $1, so ``sh -c SCRIPT`` is not counted.
        first = len(self._spec.argv) - (3 if self._spec.shell else 0)
        return with_spec(self, argv=(*self._spec.argv, *_words(args, first)))

    def __or__(self, other: "Command | Pipeline") -> "Pipeline":
        return _joined(self, other)

    def __str__(self) -> str:
        return self._pasted(self._secrets)

    def __repr__(self) -> str:
        return self._repr(self._secrets)

    def _pasted(self, secrets: frozenset[str]) -> str:
        """The command as a line for a shell, with the given secrets masked."""
        env = tuple((mask(k, secrets), v and mask(str(v), secrets)) for k, v in self._spec.env)
        text = paste_form(self._shown(secrets), env)
        if self._spec.cwd is not None:
            quote = quote_remote_path if isinstance(self._spec.via, Via) else shlex.quote
            text = in_directory(quote(mask(self._spec.cwd, secrets)), text)
        if self._spec.umask is not None:
            text = f"(umask {self._spec.umask:03o} && {text})"
        if isinstance(self._spec.via, Via):
            return mask(self._spec.via._pasted(text), secrets)
        # Pasted without its user, a command would run with all the rights of whoever pastes it.
        sudo = [*_sudo_option("-u", self._spec.user), *_sudo_option("-g", self._spec.group)]
        if sudo and (self._spec.cwd is not None or self._spec.umask is not None):
            text = shlex.join(["sh", "-c", text])
        return f"sudo {shlex.join(sudo)} -- {text}" if sudo else text

    def _repr(self, secrets: frozenset[str]) -> str:
        where = f" via {self._spec.via}" if isinstance(self._spec.via, Via) else ""
        return f"<Command {describe([self._shown(secrets)])}{mask(where, secrets)}>"

    @property
    def _secrets(self) -> frozenset[str]:
        """The secrets in the arguments and the environment, including those inside ``as_file``."""
        own = secrets_among([*self._spec.argv, *(value for _, value in self._spec.env)])
        return own.union(*[each._secrets for each in self._spec.argv if type(each) is FileArgument])

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        """The arguments, masked. A secret is hidden even where a plain argument repeats it."""
        argv = self._spec.shown or self._spec.argv
        return tuple(
            [w._shown(secrets) if type(w) is FileArgument else mask(str(w), secrets) for w in argv]
        )


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Commands joined by ``|``. Each command reads what the one before it writes."""

    _commands: tuple[Command, ...]

    @property
    def commands(self) -> tuple[Command, ...]:
        """The commands of the pipeline, in order."""
        return self._commands

    def __or__(self, other: "Command | Pipeline") -> "Pipeline":
        return _joined(self, other)

    def __str__(self) -> str:
        secrets = self._secrets
        return " | ".join(command._pasted(secrets) for command in self._commands)

    def __repr__(self) -> str:
        secrets = self._secrets
        return f"<Pipeline {' | '.join(each._repr(secrets) for each in self._commands)}>"

    @property
    def _secrets(self) -> frozenset[str]:
        """The secrets of all stages, since one stage's may have been copied into another."""
        return frozenset().union(*(command._secrets for command in self._commands))


class _Arguments(Protocol):
    """A list or tuple of arguments. A ``str`` does not match, since its ``in`` takes only text."""

    def __getitem__(self, index: int, /) -> Argument: ...

    def __contains__(self, value: object, /) -> bool: ...


Target: TypeAlias = Command | Pipeline | _Arguments
"""What can be run: a command, a pipeline, or a list of arguments."""


def cmd(
    program: PathArg,
    *args: Argument,
    cwd: PathArg | None = None,
    env: Env | None = None,
    ok_codes: Iterable[int] = (0,),
    user: Account | None = None,
    group: Account | None = None,
    extra_groups: Iterable[Account] | None = None,
    umask: int | None = None,
    pass_fds: Iterable[int] | None = None,
    stderr: Destinations | None = None,
    read_only: bool = False,
    via: Via | Inherited | None = Inherited.INHERITED,
) -> Command:
    """Make a :class:`Command` from a program and its arguments, without running it.

    No shell is involved, so each argument reaches the program exactly as you give it. A program's
    name is looked up in the ``PATH`` that the command will have, and a relative path to a program
    starts from ``cwd``.

    ``ok_codes`` lists the exit codes that count as success. ``read_only=True`` says that the
    command changes nothing, so that it runs even in a dry run.

    The other keywords are :ref:`options of a run <options>`. Here they apply to this command alone,
    and take priority over those of the run. ``stderr=STDOUT`` sends the command's stderr wherever
    its stdout goes, which in a pipeline is the next stage. ``via=None`` keeps the command on this
    machine, even if its run or scope has a ``via``.
    """
    # Only the options that were given need a check, and the rest have the same defaults in a spec.
    given = {name: it for name, it in locals().items() if it is not _DEFAULTS.get(name, it)}
    argv = (program_name("the program", program),)
    return Command(CommandSpec(argv, **_fields("cmd", given)))(*args)


_DEFAULTS = cmd.__kwdefaults__ or {}


def shell(
    script: str, *args: Argument, pipefail: bool = True, **options: Unpack[_Options]
) -> Command:
    """Make a :class:`Command` that runs a script with ``/bin/sh``.

    The script gets ``args`` as ``$1``, ``$2`` and so on, so you never have to quote data into it.
    The ``options`` are those of :func:`cmd`.

    A pipeline in the script fails if any of its stages fails, unless you pass ``pipefail=False``.
    There is one exception, so that ``sort | head`` works. If the script has only one pipeline and
    ends with it, a stage has not failed just because the next stage stopped reading. See
    :ref:`pipefail`.

    On Windows the shell is ``cmd.exe``, which takes no ``args`` and has no ``pipefail``.
    """
    text = arguments.path("the script", script, "str")
    if sys.platform == "win32":
        argv = (os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c", text)
    else:
        # sh would take a script that starts with "-" or "+" for an option, so we put a space first.
        # The last argument is the script's ``$0``.
        argv = ("/bin/sh", "-c", f" {text}" if text.startswith(("-", "+")) else text, "sh")
    fields = _fields("shell", options)
    # Only a script that may have a pipe needs ``pipefail``. ``||`` is not a pipe, but ``\||`` is an
    # escaped bar followed by one.
    may_pipe = sys.platform != "win32" and "|" in re.sub(r"(?<!\\)\|\|", "", text)
    pipefail = arguments.flag("pipefail", pipefail) and may_pipe
    return Command(CommandSpec(argv, shell=True, pipefail=pipefail, **fields))(*args)


# The rest of the library reads a command through these, so that its attributes stay private.


def spec_of(command: Command) -> CommandSpec:
    return command._spec


def with_spec(command: Command, **changes: Any) -> Command:
    """A copy of the command with some fields of its spec changed. The values are not checked."""
    return replace(command, _spec=command._spec._replace(**changes))


def secrets_of_command(command: Command) -> frozenset[str]:
    return command._secrets


def shown_argv(command: Command, secrets: frozenset[str]) -> tuple[str, ...]:
    return command._shown(secrets)


def as_pasted(command: Command, secrets: frozenset[str]) -> str:
    return command._pasted(secrets)


def parts_of(argument: FileArgument) -> tuple[Word | FixedData | Pipeline, ...]:
    return argument._parts


def program_name(what: str, program: object) -> str:
    """Check the first word of a command, and return it as text."""
    name = arguments.path(what, program, "str, bytes or a path")
    if not name:
        raise ValueError(f"{what} is empty")
    if not isinstance(program, str | bytes) and not os.path.dirname(name):
        # Path("./tool") drops its "./", and the bare name would be looked up in PATH.
        return os.path.join(os.curdir, name)
    return name


def commands_of(target: object) -> tuple[Command, ...]:
    """The stages of what the user asked to run: a command, a pipeline or a list of arguments."""
    if isinstance(target, Command):
        return (target,)
    if isinstance(target, Pipeline):
        return target._commands
    if type(target) is not list and isinstance(target, str | bytes | os.PathLike):
        raise TypeError(
            "a bare string or path is not a command: use cmd('program', 'argument', ...), "
            "or shell('script') if you want a shell"
        )
    if not isinstance(target, (list, Sequence)):
        raise TypeError(f"expected a command, a pipeline or a list, not {type(target).__name__}")
    return (Command(CommandSpec(_argv("a command", target))),)


def _words(args: Sequence[object], first: int) -> Sequence[Word | FileArgument]:
    """Check the arguments. ``first`` is the number by which an error names the first of them."""
    return [
        arg if isinstance(arg, FileArgument) else arguments.word(f"argument {n}", arg)
        for n, arg in enumerate(args, first)
    ]


def _argv(what: str, argv: object) -> tuple[Word | FileArgument, ...]:
    # Checking a list of plain ASCII strings as one text is much quicker than word by word.
    if isinstance(argv, (list, tuple)) and {*map(type, argv)} == {str} and argv[0]:
        text = "".join(argv)
        if text.isascii() and "\0" not in text:
            return tuple(argv)
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise TypeError(f"{what} must be a list of arguments, not {type(argv).__name__}")
    if not argv:
        raise ValueError("the list of arguments is empty")
    program, *args = argv
    return (program_name("the program", program), *_words(args, 1))


def _ok_codes(what: str, given: object) -> tuple[int, ...]:
    # A value that is not iterable becomes ``(None,)``, so that it fails the next check.
    codes = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(code, int) and not isinstance(code, bool) for code in codes):
        raise TypeError(f"{what} must be a collection of ints, such as (0, 1)")
    if not codes:
        raise ValueError(f"{what} is empty, so the command could never succeed")
    return tuple(sorted({int(code) for code in codes if code is not None}))


_OPTION_CHECKS: dict[str, Callable[[str, object], object]] = {
    "cwd": arguments.directory,
    "env": arguments.overlay,
    "ok_codes": _ok_codes,
    "user": attributes.account,
    "group": attributes.account,
    "extra_groups": attributes.accounts,
    "umask": attributes.umask,
    "pass_fds": attributes.descriptors,
    "stderr": lambda _, given: tuple(given) if isinstance(given, list) else given,
    "read_only": arguments.flag,
    "via": lambda what, given: given if given is Inherited.INHERITED else checked_via(what, given),
}
"""The check for each option. It is given the option's name and value, and returns what to keep."""


def _fields(caller: str, given: Mapping[str, object], **more: Any) -> dict[str, Any]:
    """Check the options, and return them by field. ``more`` has the checks for any further ones."""
    checks = _OPTION_CHECKS | more
    if unknown := sorted(given.keys() - checks.keys()):
        raise TypeError(f"{caller}() has no option {unknown[0]!r}; it has {', '.join(checks)}")
    return {name: checks[name](name, value) for name, value in given.items()}


def _sudo_option(option: str, account: Account | None) -> list[str]:
    """The arguments that name a user or a group to sudo, which wants ``#`` before a numeric id."""
    if account is None:
        return []
    return [option, account if isinstance(account, str) else f"#{account}"]


def _joined(left: Command | Pipeline, right: object) -> Pipeline:
    if not isinstance(right, Command | Pipeline):
        raise TypeError(f"only commands can be piped, not {type(right).__name__}; use cmd(...)")
    return Pipeline(commands_of(left) + commands_of(right))

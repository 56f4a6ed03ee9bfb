"""Commands and pipelines: immutable values that say what to run."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from cuprum._command import arguments, attributes
from cuprum._command.arguments import Arg, Env, Overlay, PathArg, Word
from cuprum._command.display import describe, paste_form
from cuprum._command.secrets import mask, secrets_among


@dataclass(frozen=True, repr=False)
class Command:
    """A program with its arguments. Make one with :func:`cmd` or :func:`shell`.

    Calling it gives a command with more arguments, ``|`` gives a :class:`Pipeline`, and ``str``
    gives text that can be pasted into a shell.
    """

    _argv: tuple[Word, ...]
    _cwd: str | None = None
    _env: Overlay = ()
    _ok_codes: tuple[int, ...] = (0,)
    _shell: bool = False
    _pass_fds: tuple[int, ...] | None = None

    def __call__(self, *args: Arg) -> "Command":
        if self._shell and args and sys.platform == "win32":
            raise ValueError("cmd.exe has no $1: pass data to shell() through env")
        first = len(self._argv) - (3 if self._shell else 0)
        return replace(self, _argv=(*self._argv, *_words(args, first)))

    def __or__(self, other: "Command | Pipeline") -> "Pipeline":
        return _joined(self, other)

    def __str__(self) -> str:
        secrets = self._secrets
        env = tuple((name, value and mask(str(value), secrets)) for name, value in self._env)
        return paste_form(self._shown(secrets), self._cwd, env)

    def __repr__(self) -> str:
        return f"<Command {describe([self._shown(self._secrets)])}>"

    @property
    def _secrets(self) -> frozenset[str]:
        return secrets_among([*self._argv, *(value for _, value in self._env)])

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        """A secret is also masked where it was pasted into a plain argument."""
        return tuple([mask(str(word), secrets) for word in self._argv])


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Commands joined by ``|``, each reading what the one before it writes."""

    _commands: tuple[Command, ...]

    def __or__(self, other: "Command | Pipeline") -> "Pipeline":
        return _joined(self, other)

    def __str__(self) -> str:
        return " | ".join(map(str, self._commands))

    def __repr__(self) -> str:
        return f"<Pipeline {' | '.join(map(repr, self._commands))}>"


Target: TypeAlias = Command | Pipeline | Sequence[Arg]


def cmd(
    program: PathArg,
    *args: Arg,
    cwd: PathArg | None = None,
    env: Env | None = None,
    ok_codes: Iterable[int] = (0,),
    pass_fds: Iterable[int] | None = None,
) -> Command:
    """A command. No shell is involved, so each argument reaches the program as it is.

    A bare name is looked up in the child's ``PATH``. A relative path is found from the caller's
    directory, whatever ``cwd`` is. ``cwd`` and ``env`` win over the run's, and ``ok_codes`` lists
    the exit codes that count as success.
    """
    argv = (program_name("the program", program),)
    return _configured(argv, cwd, env, ok_codes, False, pass_fds)(*args)


def shell(
    script: str,
    *args: Arg,
    cwd: PathArg | None = None,
    env: Env | None = None,
    ok_codes: Iterable[int] = (0,),
    pass_fds: Iterable[int] | None = None,
) -> Command:
    """A script for ``/bin/sh``, which gets ``args`` as ``$1...``, so data never needs quoting.

    On Windows the shell is ``cmd.exe``, which takes no ``args``.
    """
    text = arguments.path("the script", script, "str")
    if sys.platform == "win32":
        argv = (os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c", text)
    else:
        # sh would take a script that starts with a dash for an option.
        argv = ("/bin/sh", "-c", f" {text}" if text.startswith(("-", "+")) else text, "sh")
    return _configured(argv, cwd, env, ok_codes, True, pass_fds)(*args)


def program_name(what: str, program: object) -> str:
    name = arguments.path(what, program, "str, bytes or a path")
    if not name:
        raise ValueError(f"{what} is empty")
    if not isinstance(program, str | bytes) and not os.path.dirname(name):
        return os.path.join(os.curdir, name)  # Path("./tool") has forgotten its dot.
    return name


def commands_of(target: object) -> tuple[Command, ...]:
    if isinstance(target, Command):
        return (target,)
    if isinstance(target, Pipeline):
        return target._commands
    if isinstance(target, str | bytes | os.PathLike):
        raise TypeError(
            "a bare string or path is not a command: use cmd('program', 'argument', ...), "
            "or shell('script') if you want a shell"
        )
    if not isinstance(target, Sequence):
        raise TypeError(f"expected a command, a pipeline or a list, not {type(target).__name__}")
    if not target:
        raise ValueError("the list of arguments is empty")
    program, *args = target
    return (Command((program_name("the program", program), *_words(args, 1))),)


def _words(args: Sequence[object], first: int) -> Sequence[Word]:
    return [arguments.word(f"argument {n}", arg) for n, arg in enumerate(args, first)]


def _configured(
    argv: tuple[Word, ...],
    cwd: object,
    env: object,
    ok_codes: Iterable[int],
    is_shell: bool,
    pass_fds: object,
) -> Command:
    codes = tuple(ok_codes) if isinstance(ok_codes, Iterable) else (None,)
    if not all(isinstance(code, int) and not isinstance(code, bool) for code in codes):
        raise TypeError("ok_codes must be a collection of ints, such as (0, 1)")
    if not codes:
        raise ValueError("ok_codes is empty, so the command could never succeed")
    unique = tuple(sorted({int(code) for code in codes if code is not None}))
    return Command(
        argv,
        arguments.directory("cwd", cwd),
        arguments.overlay("env", env),
        unique,
        is_shell,
        attributes.descriptors("pass_fds", pass_fds),
    )


def _joined(left: Command | Pipeline, right: object) -> Pipeline:
    if not isinstance(right, Command | Pipeline):
        raise TypeError(f"only commands can be piped, not {type(right).__name__}; use cmd(...)")
    return Pipeline(commands_of(left) + commands_of(right))

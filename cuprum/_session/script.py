"""Turns one script of a session into an ordinary command with ordinary settings.

The command is a bash that runs our *driver* (``driver.py``), and not the script itself. The driver
reads the *payload*, which is the code that restores the session's state followed by the script.
When the script ends, the driver writes the new state. ``state.py`` builds the payload and parses
the state.

A *channel* carries both. It is two files that have no name: bash reads the payload from the *given*
file, and writes the new state to the *saved* file. :class:`Channel` makes them on this machine. On
a remote machine ``remote_side.sh`` makes them, and the run carries their contents there and back.
"""

import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuprum._command import arguments
from cuprum._command.arguments import Overlay
from cuprum._command.attributes import login_variables
from cuprum._command.command import Argument, Command, CommandSpec, shell
from cuprum._command.display import join
from cuprum._command.secrets import mask
from cuprum._engine.plan import REMOTE_GIVEN, REMOTE_SAVED
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.signals import suppress_system_errors
from cuprum._options.settings import Settings, current_scope
from cuprum._session import driver, jobs
from cuprum._session.driver import Descriptors
from cuprum._session.state import (
    PLACEHOLDER_PREFIX,
    Setup,
    ShellState,
    is_variable,
    nearest_directory,
    parse,
    payload,
    remote_prelude,
)

FOR_THE_WHOLE_SESSION = ("user", "group", "extra_groups", "umask", "inherit_env", "via")


@dataclass(frozen=True, repr=False, kw_only=True)
class _ScriptCommand(Command):
    """A command that messages show as the user's script, and not as the driver that runs it."""

    _script: str
    _our_words: int
    """How many words at the start of ``argv`` are ours. The script's arguments follow them."""

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        args = super()._shown(secrets)[self._our_words :]
        return "bash", "-c", mask(self._script, secrets), *(("bash", *args) if args else ())

    def _pasted(self, secrets: frozenset[str]) -> str:
        return join(self._shown(secrets))


class Bash(NamedTuple):
    """What all the scripts of a session share."""

    program: str
    jobs_file: str
    """The path of the file in which the exit statuses of background jobs are noted."""
    passed_on: Mapping[str, str] = {}
    """The entries of our environment whose names bash cannot use as variables. bash passes them on
    to its children but does not save them, so each script has to be given them again."""


class PreparedScript:
    """One script that is ready to run, as a ``command`` and its ``settings``.

    After the run, :meth:`outcome` gives the state that the script left. Call :meth:`close` last.
    """

    def __init__(
        self,
        bash: Bash | None,
        state: ShellState,
        text: str,
        args: tuple[Argument, ...],
        defaults: Mapping[str, Any],
        options: Mapping[str, Any],
        *,
        remembers: bool,
    ) -> None:
        """Prepare the script ``text`` to start from ``state``.

        ``defaults`` are the session's options, and ``options`` are this script's own. ``remembers``
        says whether the script saves its state. ``bash`` is None in a simulation, where a script is
        a plain ``shell`` command with no state.
        """
        text = arguments.path("the script", text, "str")
        for name in options.keys() & FOR_THE_WHOLE_SESSION:
            raise ValueError(f"{name} is for shell_session(), and is the same for all its scripts")
        own_env = arguments.overlay("env", options.get("env"))
        for name in [name for name, _ in own_env if not (name.isidentifier() and name.isascii())]:
            raise ValueError(f"{name!r} in env is not a name that bash can set")
        own_cwd = arguments.directory("cwd", options.get("cwd"))
        is_remote = defaults.get("via") is not None
        # Choose ``cwd``, where bash is launched. The session's directory may have been removed, so
        # we start in the nearest one that exists (or in "/" on a remote machine, which we cannot
        # see), and bash moves on from there. But the script's own ``cwd``, or a directory that no
        # script has entered yet, is used as it is, so that a wrong one fails as in any run.
        cwd, removed = ("/", None) if is_remote else nearest_directory(state.cwd)
        logical, directory = _join_cwd(state.cwd, own_cwd), None
        if state.physical_cwd is not None:
            directory = logical, _join_cwd(state.physical_cwd, own_cwd)
        if is_remote and own_cwd is not None and own_cwd.partition("/")[0] == "~":
            logical, directory = own_cwd, None  # Only the remote side knows its home directory.
        if is_launched_there := own_cwd is not None or directory is None:
            cwd, removed = logical, None
        self.remembers = remembers and bash is not None
        self.session_payload: bytes | None = None
        """The payload that the run has to send to a remote script, or None for a local script."""
        self.is_carried = False
        """Whether the session has taken over the state that this script left."""
        self._before = state
        self._stays_in_cwd = own_cwd is not None
        self._has_arguments = bool(args)
        self._channel: Channel | None = None
        merged = {"leftovers": "keep", **defaults, **options, "cwd": cwd}
        if merged.get("pty"):
            own_env = _unset_terminal_size(state, defaults) + own_env
        merged["env"] = {**defaults["env"], **dict(own_env)}
        if not (bash is None or state.program is None or is_remote or args):
            # The variables come from the state. Inheriting none is quicker than unsetting each.
            merged["inherit_env"] = False
        if merged.get("retry"):
            raise ValueError("retry does not work in a shell session, as a failure changes state")
        self.settings = settings = Settings("run", {**merged, "retry": None})
        self.command = shell(text, *args, pipefail=False)
        if bash is None:
            return
        # All that the user gave has been checked by now. If we had opened the files any earlier, an
        # exception would keep them open for as long as the user kept that exception.
        self._channel = None if is_remote else Channel()
        descriptors = _REMOTE_DESCRIPTORS if self._channel is None else self._channel.descriptors
        # Only a job's parent can learn its exit status. So where the options allow it, a bash that
        # has started jobs stays behind after its script ends. That needs ``bash/stage.bash``, which
        # we use only if the script might start a job. ``key`` is empty otherwise.
        can_stay = remembers and merged["leftovers"] == "keep" and settings.stop_target != "stages"
        abilities = state.abilities.with_code(os.fsencode(text))
        if state.program is None:  # The environment may bring functions, or name a start-up file.
            abilities = abilities._replace(set_a_trap=True, set_a_limit=True)
        key = os.urandom(4).hex() if can_stay and abilities.start_a_job else ""
        on_pty = settings.pty is not None
        variables = {"fd": descriptors.saved, "file": bash.jobs_file, "key_of_stage": key}
        variables["on_pty"] = "1" * on_pty
        ends_on_interrupt = not on_pty or settings.stop_signal == signal.SIGINT
        places = own_env, directory, removed
        setup = Setup(variables, remembers, abilities, ends_on_interrupt, bool(args), *places)
        words: tuple[str, ...] = ("-c", driver.command(descriptors), "bash")
        if key:
            words = jobs.stage_arguments(words[1], descriptors, bash.jobs_file, key)
        if self._channel is None:
            self.session_payload, prelude = payload(state, text, setup), _MOVE_SAVED_FILE
            if state.program is not None:
                prelude += remote_prelude("" if is_launched_there else logical)
            words = (words[0], prelude + words[1], *words[2:])
            env, passed = tuple({**dict.fromkeys(dict(own_env)), **defaults["env"]}.items()), None
        else:
            self._channel.give(payload(state, text, setup))
            env = _environment(bash, state, defaults, own_env, cwd, settings.inherit_env)
            passed = (*(settings.pass_fds or ()), descriptors.given, descriptors.saved)
        self.command = _ScriptCommand(
            CommandSpec((bash.program, *words), env=env, shell=True, pass_fds=passed),
            _script=text,
            _our_words=len(words) + 1,
        )(*args)

    def outcome(
        self, returncode: int | None, remote_saved: bytes = b""
    ) -> tuple[ShellState, tuple[str, ...]]:
        """The state for the next script, and what is missing from it, for ``Result.not_carried``.

        If this script saved no state, the earlier one still holds.
        """
        before = self._before
        if not self.remembers:
            return before, ()
        saved = remote_saved if self._channel is None else self._channel.saved()
        code = before.status if returncode is None else returncode
        # A shell reports an end by signal N as 128 + N, where a ``returncode`` has -N.
        status = 128 - code if code < 0 else code
        if (parsed := parse(saved, before)) is None:
            return before._replace(status=status), ("everything",)
        after, changed_limits = parsed
        # The session stays where it was if the script had its own ``cwd``, or ended in the stand-in
        # for a removed directory. A script's own arguments do not carry over either.
        if self._stays_in_cwd or after.cwd.startswith(PLACEHOLDER_PREFIX):
            after = after._replace(cwd=before.cwd, physical_cwd=before.physical_cwd)
        if self._has_arguments:
            after = after._replace(arguments=before.arguments)
        not_carried = ("ulimit",) * changed_limits + ("DEBUG",) * after.traces_our_code
        return after._replace(status=status), not_carried

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


def _join_cwd(directory: str, own_cwd: str | None) -> str:
    """Where a script starts, given the session's directory and the script's own ``cwd``, if any."""
    return os.path.join(directory, own_cwd or "").removesuffix("/") or "/"


def _unset_terminal_size(state: ShellState, defaults: Mapping[str, Any]) -> Overlay:
    """The changes that unset ``COLUMNS`` and ``LINES``, for a script that has its own terminal.

    If they come from this program's environment they describe this program's terminal, and programs
    would trust them over the real size of their own. A value that the user or a script set is kept.
    """
    return tuple(
        (name, None)
        for name in ("COLUMNS", "LINES")
        if name in os.environ
        and name not in defaults["env"]
        and (state.program is None or os.fsencode(f' {name}="{os.environ[name]}"') in state.program)
    )


def _environment(
    bash: Bash,
    state: ShellState,
    defaults: Mapping[str, Any],
    own_env: Overlay,
    cwd: str,
    inherits: bool,
) -> Overlay:
    """The environment of the script's bash.

    It is set on the command and not on the run, because a command in ``as_file`` loads no state and
    needs the ordinary environment. After the first script, all variables come from the state. They
    are removed here, or one that a script had unset would come back.
    """
    env = dict(defaults["env"])
    if inherits:
        env = {**os.environ, **dict(login_variables(defaults.get("user"))), **env}
    if state.program is not None:
        env = {**bash.passed_on, **env} | dict.fromkeys(filter(is_variable, env))
    unset = dict.fromkeys(name for name, _ in current_scope.get().env + own_env)
    return tuple({**unset, **env, "PWD": cwd}.items())


# Channels

# The saved file stays open while the script runs, so the script must not reuse its descriptor.
# Scripts pick numbers up to 9 for themselves, and sometimes a round one such as 200.
_UNLIKELY_NUMBER, _FIRST_SAFE_NUMBER = 217, 10

_REMOTE_DESCRIPTORS = Descriptors(REMOTE_GIVEN, _UNLIKELY_NUMBER, _UNLIKELY_NUMBER + 1)
_MOVE_SAVED_FILE = f"exec {_UNLIKELY_NUMBER}>&{REMOTE_SAVED} {REMOTE_SAVED}>&-; "
"""A remote bash runs this first, to move the saved file to a high number. ``remote_side.sh`` cannot
do that, since a plain sh cannot name a descriptor above 9."""


class Channel:
    """The given and the saved file of a script that runs on this machine.

    The driver also needs a *spare* descriptor, which is a number that is free in bash. We keep that
    number open here, though bash does not inherit it, so that no other descriptor that the run
    passes to bash can have it.
    """

    def __init__(self) -> None:
        self._readings: list[bytes] = []
        """Each content that ``saved`` has read from the saved file, in order."""
        self._given = nameless_file("script")
        with nameless_file("state") as file:
            self._saved = _copy_to_high_number(file)
        self._spare = _copy_to_high_number(self._given)
        self.descriptors = Descriptors(
            self._given.fileno(), self._saved.fileno(), self._spare.fileno()
        )

    def give(self, payload: bytes) -> None:
        """Write the payload, and rewind the file, since bash will share our position in it."""
        with open(self._given.fileno(), "wb", closefd=False) as given:
            given.write(payload)
            given.seek(0)

    def saved(self) -> bytes:
        """What bash has written to the saved file.

        Two threads may conclude the same run at once, and each calls this and then ``close``. So
        one may read after the other has emptied or closed the file, and get nothing, or even
        another file that has reused the descriptor's number. But a thread appends its reading
        before it closes the file, so the first reading in the list is always a good one, and every
        caller gets that. With a single attribute instead of a list, a late bad reading could
        overwrite it.
        """
        if sys.platform == "win32":
            raise NotImplementedError
        with suppress_system_errors(ValueError):
            number = self._saved.fileno()
            self._readings.append(os.pread(number, os.fstat(number).st_size, 0))
        return self._readings[0] if self._readings else b""

    def close(self) -> None:
        """Close the files.

        A background job may keep the saved file open, so we empty it first to free its contents.
        """
        with suppress_system_errors(ValueError):
            os.ftruncate(self._saved.fileno(), 0)
        for file in (self._saved, self._given, self._spare):
            file.close()


def _copy_to_high_number(file: native.OwnedFile) -> native.OwnedFile:
    """Duplicate a descriptor to a number that scripts do not use, if the limit allows one."""
    if sys.platform == "win32":
        raise NotImplementedError
    import fcntl

    with suppress_system_errors():
        return native.owned(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _UNLIKELY_NUMBER), "r+")
    return native.owned(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _FIRST_SAFE_NUMBER), "r+")

"""Makes one script of a session into an ordinary command with ordinary settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cuprum._command import arguments
from cuprum._command.arguments import Overlay
from cuprum._command.command import Argument, Command
from cuprum._command.display import join
from cuprum._command.environment import login_variables
from cuprum._command.secrets import mask
from cuprum._host.files import nameless_file
from cuprum._options.settings import Settings, current_scope
from cuprum._session import bash
from cuprum._session.bash import State

_FOR_THE_WHOLE_SESSION = ("user", "group", "extra_groups", "umask", "inherit_env")


@dataclass(frozen=True, repr=False, kw_only=True)
class _ScriptCommand(Command):
    """A command that messages show as the user's script, and not as the driver that runs it."""

    _script: str

    def _shown(self, secrets: frozenset[str]) -> tuple[str, ...]:
        args = super()._shown(secrets)[3:]
        return "bash", "-c", mask(self._script, secrets), *(args if len(args) > 1 else ())

    def _pasted(self, secrets: frozenset[str]) -> str:
        return join(self._shown(secrets))


class Script:
    """One script, with the files that carry the state in and out. Only its caller uses it."""

    def __init__(
        self,
        program: str,
        state: State,
        text: str,
        args: tuple[Argument, ...],
        defaults: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        text = arguments.path("the script", text, "str")
        for name in options.keys() & _FOR_THE_WHOLE_SESSION:
            raise ValueError(f"{name} is for shell_session(), and is the same for all its scripts")
        own_env = arguments.overlay("env", options.get("env"))
        own_cwd = arguments.directory("cwd", options.get("cwd"))
        cwd, removed = bash.nearest_directory(state.cwd)
        if own_cwd is not None or state.program is None:
            cwd, removed = os.path.join(state.cwd, own_cwd or "").removesuffix("/") or "/", None
        self._before = state
        self._stays_in_cwd = own_cwd is not None
        self._payload_file, self._state_file = nameless_file("script"), nameless_file("state")
        with open(self._payload_file.fileno(), "wb", closefd=False) as given:
            given.write(bash.payload(state, text, own_env, removed))
            given.seek(0)
        files = self._payload_file.fileno(), self._state_file.fileno()
        merged = {"leftovers": "keep", **defaults, **options, "cwd": cwd}
        merged["pass_fds"] = (*(merged.get("pass_fds") or ()), *files)
        merged["env"] = {**defaults["env"], **dict(own_env)}
        self.settings = _settings(merged)
        argv = program, "-c", bash.driver(*files), "bash"
        env = _environment(state, defaults, own_env, cwd)
        self.command = _ScriptCommand(argv, _env=env, _shell=True, _script=text)(*args)

    def state_after(self) -> State:
        """The state for the next script. If this one saved none, the earlier state still holds."""
        self._state_file.seek(0)
        after = bash.parse(self._state_file.readall()) or self._before
        keeps_cwd = self._stays_in_cwd or after.cwd.startswith(bash.PLACEHOLDER_PREFIX)
        return after._replace(cwd=self._before.cwd) if keeps_cwd else after

    def close(self) -> None:
        """Close both files. A background job may keep the state's open, so we also empty it."""
        self._state_file.truncate(0)
        self._state_file.close()
        self._payload_file.close()


def _settings(options: dict[str, Any]) -> Settings:
    if options.get("retry"):
        raise ValueError("retry does not work in a shell session, whose state a failure changes")
    return Settings("run", {**options, "retry": None})


def _environment(state: State, defaults: Mapping[str, Any], own_env: Overlay, cwd: str) -> Overlay:
    """The environment of the script's bash.

    It is set on the command and not on the run, because a command in ``as_file`` loads no state and
    needs the ordinary environment. After the first script, all variables come from the state. They
    are removed here, or one that a script had unset would come back.
    """
    env = dict(defaults["env"])
    if defaults.get("inherit_env", True):
        login = login_variables(defaults.get("user"))
        env = {**os.environ, **dict(login), **env}
    if state.program is not None:
        env = {name: None if bash.is_variable(name) else value for name, value in env.items()}
    unset = dict.fromkeys(name for name, _ in current_scope.get().env + own_env)
    return tuple({**unset, **env, "PWD": cwd}.items())

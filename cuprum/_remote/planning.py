"""Plans a stage that has a ``via``, and refuses the options that cannot reach the remote side."""

import re
import sys
from collections.abc import Callable
from functools import partial, reduce

from cuprum._command.attributes import revealed
from cuprum._command.command import (
    Command,
    FileArgument,
    spec_of,
)
from cuprum._command.composition import Transform
from cuprum._command.secrets import reveal
from cuprum._command.via import Inherited, Via, client_of, join_remote, refuse_nesting
from cuprum._engine.plan import MARK_VARIABLE, Environment, Plan, RemotePlan, StagePlan
from cuprum._engine.system import RemoteChild
from cuprum._options.settings import Settings
from cuprum._system.engines import current_engine

# The code that the client runs remotely, which reads everything else from stdin. So this is all
# that a login shell or a process list ever sees. If the connection cuts the line short, ``read``
# fails and nothing is evaluated. ``sudo -i`` passes it through a login shell with only ``$`` left
# unescaped, so without the braces that shell would expand the variable.
_BOOTSTRAP = 'IFS= read -r cuprum_line && eval "${cuprum_line}"'
_LOCAL_TO_A_RUN = ("limits", "pty", "terminal", "spare")
"""Options of a run that work only on local processes. The next are a command's options too."""
_LOCAL_TO_A_COMMAND = ("user", "group", "extra_groups", "pass_fds")


def via_of(command: Command, settings: Settings) -> Via | None:
    """Return the ``Via`` through which a command runs, or None if it runs locally.

    The innermost setting wins: the command's, then the run's, and then the scope's.
    """
    if isinstance(command, Transform):
        return None
    own = spec_of(command).via
    via = settings.via if own is Inherited.INHERITED else own
    if via != settings.via and "via" in settings.given:
        refuse_nesting(via, settings.via, "move the run's via to the commands that need it")
    elif via is not None:
        refuse_nesting(via, settings.scope.options.get("via"))
    return via


def remote_directory_of(command: Command, settings: Settings) -> str | None:
    """Return a remote command's working directory, or None if none was given.

    A relative path stays relative. It starts from wherever the client starts the remote shell.
    """
    return reduce(join_remote, [settings.scope.remote_cwd, settings.cwd, command.cwd]) or None


def refuse_local_options(command: Command, settings: Settings) -> None:
    refused = [name for name in _LOCAL_TO_A_RUN if getattr(settings, name)]
    for name in _LOCAL_TO_A_COMMAND:
        values = getattr(spec_of(command), name), getattr(settings, name)
        refused += [name for value in values if value not in (None, ())]
    refused += ["as_file" for word in command.argv if isinstance(word, FileArgument)]
    if refused:
        raise ValueError(f"{refused[0]} cannot be used with via, since it works only here")


def remote_stage(
    stage: StagePlan, command: Command, via: Via, settings: Settings, given: bytes | None
) -> StagePlan:
    """Complete the plan of a stage that runs through ``via``. ``given`` is as in ``RemotePlan``.

    A simulation has no remote side, so there the stage is planned as an ordinary process.
    """
    refuse_local_options(command, settings)
    is_simulated = not current_engine().threaded
    changes = revealed(settings.scope.env + settings.env + spec_of(command).env)
    changes.pop(MARK_VARIABLE, None)
    for name in changes:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r} in env cannot be used with via: a shell cannot set it")
    umask = settings.umask if spec_of(command).umask is None else spec_of(command).umask
    return stage._replace(
        argv=tuple(reveal(word) for word in command.argv if not isinstance(word, FileArgument)),
        cwd=remote_directory_of(command, settings),
        env=Environment(settings.inherit_env and not is_simulated, changes),
        via=via,
        remote=None if is_simulated else RemotePlan(*client_of(via, _BOOTSTRAP), umask, given),
    )


def remote_stage_makers(plan: Plan, timeout_at: int | None) -> dict[int, Callable[[], RemoteChild]]:
    """Return a factory for each remote stage of the plan, by index, for the launch to call.

    ``timeout_at`` is the run's deadline. The remote side is told of it, so that it can stop the
    program even if it can no longer hear from us.
    """
    if sys.platform != "win32" and plan.policy.remote:
        from cuprum._remote.stage import RemoteStage  # Most programs never need it.

        return {n: partial(RemoteStage, plan, n, timeout_at) for n in plan.policy.remote}
    return {}

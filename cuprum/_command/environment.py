"""The changes that we make to a child's environment."""

import os
import sys

from cuprum._command import attributes
from cuprum._command.arguments import Overlay
from cuprum._command.attributes import Account
from cuprum._command.secrets import reveal
from cuprum._host.system_errors import suppress_system_errors


def pwd_variable(cwd: str | None) -> Overlay:
    """Set ``PWD`` to the child's directory, since programs such as make trust the variable."""
    if cwd is None or sys.platform == "win32":
        return ()
    # POSIX allows no ".." in PWD. After a symbolic link, only the file system knows where it leads.
    if os.pardir in cwd.split(os.sep):
        with suppress_system_errors():
            cwd = os.path.realpath(cwd, strict=True)
    return (("PWD", os.path.normpath(cwd)),)


def login_variables(user: Account | None) -> Overlay:
    """Set ``HOME``, ``USER`` and ``LOGNAME`` for a child that runs as another user.

    Programs find their settings through these variables, so ours would lead them to our files.
    """
    if sys.platform != "win32" and user is not None:
        entry = attributes.passwd_entry(user)
        home, name = (None, None) if entry is None else (entry.pw_dir, entry.pw_name)
        return ("HOME", home), ("USER", name), ("LOGNAME", name)
    return ()


def revealed(overlay: Overlay) -> dict[str, str | None]:
    """The changes with their secrets unmasked. Of two entries for one name, the later wins."""
    return {name: None if value is None else reveal(value) for name, value in overlay}

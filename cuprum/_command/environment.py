"""The changes that we make to a child's environment."""

import os
import sys

from cuprum._command import attributes
from cuprum._command.arguments import Overlay
from cuprum._command.attributes import Account
from cuprum._command.secrets import reveal
from cuprum._host.system_errors import suppress_system_errors


def pwd_variable(cwd: str | None) -> Overlay:
    """Programs such as make trust ``PWD``, which would otherwise still name our own directory."""
    if cwd is None or sys.platform == "win32":
        return ()
    if os.pardir in cwd.split(os.sep):  # POSIX allows none in PWD, and it may follow a link.
        with suppress_system_errors():
            cwd = os.path.realpath(cwd, strict=True)
    return (("PWD", os.path.normpath(cwd)),)


def login_variables(user: Account | None) -> Overlay:
    """Programs find their settings by these, and ours would lead another user's to our files."""
    if sys.platform != "win32" and user is not None:
        entry = attributes.passwd_entry(user)
        home, name = (None, None) if entry is None else (entry.pw_dir, entry.pw_name)
        return ("HOME", home), ("USER", name), ("LOGNAME", name)
    return ()


def revealed(overlay: Overlay) -> dict[str, str | None]:
    """As the child gets them. Of two entries for one name, the later wins."""
    return {name: None if value is None else reveal(value) for name, value in overlay}

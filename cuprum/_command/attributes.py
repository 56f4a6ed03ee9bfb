"""The attributes that a child can be given on POSIX: user, groups, umask and extra descriptors.

First come the checks. Each is given the name of the option, for its message, and the value. None
stands for an attribute that is not set. :func:`ids_for` then turns the names of a user and of
groups into ids. Last come the environment variables that follow from a child's user and directory.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from cuprum._command import arguments
from cuprum._command.arguments import Overlay
from cuprum._command.secrets import reveal
from cuprum._host.signals import suppress_system_errors

Account: TypeAlias = str | int
"""The name or the id of a user or of a group."""

_LARGEST_ID = 2**32 - 2  # One more is -1 to the system, which means "no change".


def account(what: str, value: object) -> Account | None:
    if value is None:
        return None
    refuse_on_windows(what)
    return _account(what, value)


def accounts(what: str, value: object) -> tuple[Account, ...] | None:
    if value is None:
        return None
    refuse_on_windows(what)
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a collection of names or ids, such as ['docker']")
    return tuple(_account(f"a group in {what}", each) for each in value)


def umask(what: str, value: object) -> int | None:
    # ``subprocess`` uses -1 for "leave it unchanged", so we accept that too.
    if value is None or value == -1:
        return None
    refuse_on_windows(what)
    if (mask := _number(what, value, "an int, such as 0o077")) > 0o777:
        raise ValueError(f"{what} must be at most 0o777, not {mask:#o}; is it written in octal?")
    return mask


def descriptors(what: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a collection of descriptors, such as [file.fileno()]")
    numbers = {_number(f"a descriptor in {what}", each, "an int from fileno()") for each in value}
    if numbers:
        refuse_on_windows(what)
    return tuple(sorted(numbers))


def open_descriptors(what: str, value: object) -> tuple[int, ...] | None:
    """Check as :func:`descriptors` does, and also that each descriptor is open at this moment."""
    numbers = descriptors(what, value)
    for number in numbers or ():
        if not is_open(number):
            raise ValueError(f"{what} holds {number}, which is not an open descriptor")
    return numbers


def is_open(descriptor: int) -> bool:
    with suppress_system_errors(OverflowError):
        os.fstat(descriptor)
        return True
    return False


def _account(what: str, value: object) -> Account:
    if isinstance(value, str):
        return arguments.path(what, value)
    if (number := _number(what, value, "a name or an id")) > _LARGEST_ID:
        raise ValueError(f"{what} is too large for an id: {number}")
    return number


def _number(what: str, value: object, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be {expected}, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{what} must not be negative")
    return int(value)


def refuse_on_windows(what: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{what} is not available on Windows")


def ids_for(
    user: Account | None, group: Account | None, extra_groups: Sequence[Account] | None
) -> dict[str, object]:
    """The ``user``, ``group`` and ``extra_groups`` arguments for ``Popen``, as ids.

    Given only a user, ``Popen`` would leave the child in our own groups, so we look up that user's.
    """
    ids: dict[str, object] = {}
    # On Windows, the checks above have already refused these options.
    if sys.platform != "win32":
        if user is not None:
            ids = _ids_of_user(user, group is not None)
        if group is not None:
            ids["group"] = _group_id("group", group)
        if extra_groups is not None:
            ids["extra_groups"] = [_group_id("extra_groups", each) for each in extra_groups]
    return ids


if sys.platform != "win32":
    import grp
    import pwd

    def passwd_entry(user: Account) -> pwd.struct_passwd | None:
        with suppress(KeyError):
            return pwd.getpwnam(user) if isinstance(user, str) else pwd.getpwuid(user)
        return None

    def _ids_of_user(user: Account, has_group: bool) -> dict[str, object]:
        entry = passwd_entry(user)
        uid = user if entry is None else entry.pw_uid
        if isinstance(uid, str):
            raise ValueError(f"user: there is no user named {user!r}")
        # If we already are that user and are not root, leave the groups as they are. Only root may
        # set the list of groups, so asking for it would make the spawn fail.
        if uid == os.geteuid() != 0:
            return {"user": uid}
        if entry is not None:
            groups = os.getgrouplist(entry.pw_name, entry.pw_gid)[: os.sysconf("SC_NGROUPS_MAX")]
            return {"user": uid, "group": entry.pw_gid, "extra_groups": groups}
        if not has_group:
            problem = f"no account has the id {uid}, so it has no group; pass group too"
            raise ValueError(f"user: {problem}")
        return {"user": uid, "extra_groups": []}

    def _group_id(what: str, group: Account) -> int:
        if isinstance(group, int):
            return group
        with suppress(KeyError):
            return grp.getgrnam(group).gr_gid
        raise ValueError(f"{what}: there is no group named {group!r}")


# The environment variables that we set for a child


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
        entry = passwd_entry(user)
        home, name = (None, None) if entry is None else (entry.pw_dir, entry.pw_name)
        return ("HOME", home), ("USER", name), ("LOGNAME", name)
    return ()


def revealed(overlay: Overlay) -> dict[str, str | None]:
    """The changes with their secrets unmasked. Of two entries for one name, the later wins."""
    return {name: None if value is None else reveal(value) for name, value in overlay}

"""Turns the names of a user and of groups into the ids and the variables that a child is given."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from cuprum._command.arguments import Overlay
from cuprum._command.attributes import Account


def ids_for(
    user: Account | None, group: Account | None, extra_groups: Sequence[Account] | None
) -> dict[str, object]:
    """As arguments of ``Popen``, which by itself would leave another user in our own groups."""
    ids: dict[str, object] = {}
    if sys.platform != "win32":  # There, these options have been refused.
        if user is not None:
            ids = _ids_of_user(user, group is not None)
        if group is not None:
            ids["group"] = _group_id("group", group)
        if extra_groups is not None:
            ids["extra_groups"] = [_group_id("extra_groups", each) for each in extra_groups]
    return ids


def login_variables(user: Account | None) -> Overlay:
    """Programs find their settings by these, and ours would lead another user's to our files."""
    if sys.platform != "win32" and user is not None:
        entry = _account_of(user)
        home, name = (None, None) if entry is None else (entry.pw_dir, entry.pw_name)
        return ("HOME", home), ("USER", name), ("LOGNAME", name)
    return ()


if sys.platform != "win32":
    import grp
    import pwd

    def _account_of(user: Account) -> pwd.struct_passwd | None:
        with suppress(KeyError):
            return pwd.getpwnam(user) if isinstance(user, str) else pwd.getpwuid(user)
        return None

    def _ids_of_user(user: Account, has_group: bool) -> dict[str, object]:
        entry = _account_of(user)
        uid = user if entry is None else entry.pw_uid
        if isinstance(uid, str):
            raise ValueError(f"user: there is no user named {user!r}")
        if uid == os.geteuid() != 0:  # It is we ourselves, and only root may set a list of groups.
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

"""Carries a script's state to its bash and back, in two files that have no name.

This is all of a script that depends on descriptors of this machine.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

from cuprum._engine.plan import REMOTE_GIVEN, REMOTE_SAVED
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.system_errors import suppress_system_errors
from cuprum._session.driver import Descriptors

# Scripts pick numbers up to 9 for themselves, and sometimes a round one such as 200.
_UNLIKELY_NUMBER, _FIRST_SAFE_NUMBER = 217, 10


class Channel:
    """We hold each number that bash is to use, so that nothing else of the run can be given it."""

    def __init__(self) -> None:
        self._written: list[bytes] = []
        self._given = nameless_file("script")
        with nameless_file("state") as file:
            self._saved = _out_of_the_way(file)
        self._spare = _out_of_the_way(self._given)
        self.descriptors = Descriptors(
            self._given.fileno(), self._saved.fileno(), self._spare.fileno()
        )

    def give(self, payload: bytes) -> None:
        with open(self._given.fileno(), "wb", closefd=False) as given:
            given.write(payload)
            given.seek(0)

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a run that passes the files on."""
        ours = self.descriptors.given, self.descriptors.saved
        return {**options, "pass_fds": (*(options.get("pass_fds") or ()), *ours)}

    def saved(self) -> bytes:
        """What bash has written. One thread may ask while another, which has asked, closes."""
        if sys.platform == "win32":
            raise NotImplementedError
        with suppress_system_errors(ValueError):
            number = self._saved.fileno()
            self._written.append(os.pread(number, os.fstat(number).st_size, 0))
        return self._written[0] if self._written else b""

    def close(self) -> None:
        """A background job may keep the state's file open, so we also empty it."""
        with suppress_system_errors(ValueError):
            os.ftruncate(self._saved.fileno(), 0)
        for file in (self._saved, self._given, self._spare):
            file.close()


def _out_of_the_way(file: native.OwnedFile) -> native.OwnedFile:
    """A copy with a high number, or as high as the limit on descriptors allows."""
    if sys.platform == "win32":
        raise NotImplementedError
    import fcntl

    with suppress_system_errors():
        return native.owned(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _UNLIKELY_NUMBER), "r+")
    return native.owned(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _FIRST_SAFE_NUMBER), "r+")


class RemoteChannel:
    """The same for a script that runs somewhere else. The remote side makes the two files."""

    descriptors = Descriptors(REMOTE_GIVEN, _UNLIKELY_NUMBER, _UNLIKELY_NUMBER + 1)
    prelude = f"exec {_UNLIKELY_NUMBER}>&{REMOTE_SAVED} {REMOTE_SAVED}>&-; "
    """For bash to run first, since a plain sh cannot name a descriptor above 9."""

    def __init__(self) -> None:
        self.given = self.received = b""

    def give(self, payload: bytes) -> None:
        self.given = payload

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options}

    def saved(self) -> bytes:
        return self.received

    def close(self) -> None:
        """The files went with the connection."""

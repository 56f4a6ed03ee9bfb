"""Carries a script's state to its bash and back, in two files that have no name.

bash reads the payload from the *given* file, and writes the new state to the *saved* file. A remote
script gets a ``RemoteChannel`` instead, which has the same methods and opens nothing here.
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

# The saved file stays open while the script runs, so the script must not reuse its descriptor.
# Scripts pick numbers up to 9 for themselves, and sometimes a round one such as 200.
_UNLIKELY_NUMBER, _FIRST_SAFE_NUMBER = 217, 10


class Channel:
    """The two files of a script that runs on this machine.

    We also keep the spare descriptor open, though bash does not inherit it. That reserves its
    number, so that no other descriptor that the run passes to bash can have it.
    """

    def __init__(self) -> None:
        self._readings: list[bytes] = []
        self._given = nameless_file("script")
        with nameless_file("state") as file:
            self._saved = _copy_to_high_number(file)
        self._spare = _copy_to_high_number(self._given)
        self.descriptors = Descriptors(
            self._given.fileno(), self._saved.fileno(), self._spare.fileno()
        )

    def give(self, payload: bytes) -> None:
        with open(self._given.fileno(), "wb", closefd=False) as given:
            given.write(payload)
            given.seek(0)

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The run's options, with our two files added to ``pass_fds``."""
        ours = self.descriptors.given, self.descriptors.saved
        return {**options, "pass_fds": (*(options.get("pass_fds") or ()), *ours)}

    def saved(self) -> bytes:
        """What bash has written.

        Two threads may conclude the same run, and one may read and close the file while the other
        is still here. So we always answer with the first reading, made before the file was emptied.
        """
        if sys.platform == "win32":
            raise NotImplementedError
        with suppress_system_errors(ValueError):
            number = self._saved.fileno()
            self._readings.append(os.pread(number, os.fstat(number).st_size, 0))
        return self._readings[0] if self._readings else b""

    def close(self) -> None:
        """Close the files. A background job may keep the saved file open, so we empty it first."""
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


class RemoteChannel:
    """A ``Channel`` for a remote script. ``remote_side.sh`` makes the two files, and the run sends
    ``given`` and brings ``received`` back."""

    descriptors = Descriptors(REMOTE_GIVEN, _UNLIKELY_NUMBER, _UNLIKELY_NUMBER + 1)
    prelude = f"exec {_UNLIKELY_NUMBER}>&{REMOTE_SAVED} {REMOTE_SAVED}>&-; "
    """bash runs this first, to move the saved file to a high number. The remote side is a plain sh,
    which cannot name a descriptor above 9."""

    def __init__(self) -> None:
        self.given = self.received = b""

    def give(self, payload: bytes) -> None:
        self.given = payload

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options}

    def saved(self) -> bytes:
        return self.received

    def close(self) -> None:
        """There is nothing to close: the remote files are gone once the connection ends."""

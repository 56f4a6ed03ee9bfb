"""Tells an error of the operating system from one that a signal handler has raised.

A handler can raise at any point of the main thread, and its usual choice, ``TimeoutError``, is an
``OSError``. Code that took that for the failure of its own system call would swallow it, and the
caller's alarm would be lost. The system always gives an ``errno``, and a handler has no reason to.
"""

import io


def is_system_error(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno is not None


class suppress_system_errors:
    """``contextlib.suppress(OSError)``, for code that may run on the caller's thread.

    It suppresses the ``other_kinds`` too, but never an ``OSError`` that has no ``errno``.
    """

    def __init__(self, *other_kinds: type[Exception]) -> None:
        self._other_kinds = other_kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError) and not isinstance(error, io.UnsupportedOperation):
            return error.errno is not None
        return isinstance(error, self._other_kinds)

"""A run's error in the form that its result keeps."""

from typing import Any, NamedTuple


class PlainError(NamedTuple):
    """An exception as plain data, with its secrets masked and without its ``result``."""

    kind: type[Exception]
    message: str
    attributes: dict[str, Any]


class ErrorRecord:
    """What ``Result.error`` is made from.

    Our errors refer to their result. If the result held one, that cycle would keep all the output
    in memory until the next collection. So it holds the parts, and builds the error when asked.
    """

    def __init__(self, plain: PlainError, original: BaseException | None = None) -> None:
        """``original`` is an exception that is not the run's own, such as that of a sink."""
        self.plain = plain
        self._original = original

    def exception(self, result: object) -> BaseException:
        if self._original is not None:
            return self._original
        kind, message, attributes = self.plain
        if kind is OSError:
            return OSError(attributes["errno"], attributes["strerror"], attributes["filename"])
        error = kind(message)
        for name, value in {**attributes, "result": result}.items():
            setattr(error, name, value)
        return error

    def __reduce__(self) -> tuple[object, ...]:
        # A result always pickles. Another's exception may not, and may hold a secret.
        return ErrorRecord, (self.plain,)

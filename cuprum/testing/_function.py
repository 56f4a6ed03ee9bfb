"""A transform in a simulated pipeline. The function is real, and its pipes are not."""

from collections.abc import Callable, Iterator
from contextlib import closing

from cuprum._engine.system import Function
from cuprum.testing._ends import End
from cuprum.testing._simulated import SIGPIPE, Call, Clock, SimulatedProcess


class SimulatedFunction(SimulatedProcess):
    """It has no thread in which to wait for input, so it is called once all of that has come."""

    def __init__(
        self,
        clock: Clock,
        function: Function,
        copy_of: Callable[[int | None], End],
        on_start: Callable[[SimulatedProcess], None],
    ) -> None:
        super().__init__(clock, Call((), None, {}, 0, 0), 0, (), (), lambda *_: None)
        self.error: BaseException | None = None
        self._life = self._apply(function)
        self._copy_of = copy_of
        self._on_start = on_start

    def start(self, stdin: int | None, stdout: int | None) -> None:
        self.ends = [self._copy_of(stdin), self._copy_of(stdout)]
        self._on_start(self)

    def _apply(self, function: Function) -> Iterator[bool]:
        chunks = []
        while (data := self.ends[0].read()) != b"":
            chunks += [data] if data else []
            yield bool(data)
        try:
            with closing(function(iter(chunks))) as output:
                for data in output:
                    try:
                        yield from self._write(self.ends[1], data)
                    except BrokenPipeError:
                        return self.die(-SIGPIPE)
        except Exception as error:
            self.error = error
        self.die(0 if self.error is None else 1)

"""Runs one async test as blocking code and on event loops."""

import inspect
import socket
from functools import partial

import pytest

from cuprum import start
from cuprum.unittests.support import on_loop


class Blocking:
    """Offers the async interface, and makes only blocking calls."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    async def __aenter__(self):
        return Blocking(self._wrapped.__enter__())

    async def __aexit__(self, *error):
        return self._wrapped.__exit__(*error)

    def __aiter__(self):
        return Blocking(iter(self._wrapped))

    async def __anext__(self):
        for item in self._wrapped:
            return item
        raise StopAsyncIteration

    def __getattr__(self, name):
        attribute = getattr(self._wrapped, name)
        if name in ("lines", "chunks"):
            return lambda *args, **options: Blocking(attribute(*args, **options))

        async def twin(*args, **options):
            return getattr(self._wrapped, f"{name}_sync")(*args, **options)

        return twin if inspect.iscoroutinefunction(attribute) else attribute


def each_way(test, ways=("blocking", "asyncio", "trio")):
    """The test's first argument is ``start``."""

    names = list(inspect.signature(test).parameters)[1:]

    def wrapper(way, **given):
        fixtures = [given[name] for name in names]
        if way != "blocking":
            return on_loop(way, partial(test, start, *fixtures))
        with pytest.raises(StopIteration):
            test(lambda *args, **options: Blocking(start(*args, **options)), *fixtures).send(None)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    wrapper.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in ("way", *names)])
    return pytest.mark.parametrize("way", ways)(wrapper)


every_way = partial(each_way, ways=("blocking", "asyncio", "uvloop", "trio"))


async def collect(reader):
    return [item async for item in reader]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]

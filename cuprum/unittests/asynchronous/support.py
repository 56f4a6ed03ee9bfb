class AsyncFile:
    """Like the files of anyio, trio and aiofiles, whose worker threads would outlive a test."""

    def __init__(self, file):
        self._file = file

    def __getattr__(self, name):
        async def method(*args):
            return getattr(self._file, name)(*args)

        is_async = name in ("read", "write", "flush", "seek", "tell")
        return method if is_async else getattr(self._file, name)

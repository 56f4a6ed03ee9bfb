"""Makes a call from a finalizer, while the interpreter shuts down."""

import os

from cuprum import subprocess
from cuprum.unittests.in_program import prepare

prepare()


class Last:
    def __del__(self, call=subprocess.call, write=os.write):
        try:
            call(["true"])
        except RuntimeError:
            write(1, b"refused")


last = Last()
subprocess.call(["true"])

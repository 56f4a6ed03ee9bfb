"""The script that a second interpreter runs. It calls one function from ``programs``.

It is run by its path, and imports ``programs`` as a top-level package. Going through
``cuprum.unittests`` would import cuprum at once, which is too early for some tests, and others
use a copy of cuprum that has no tests in it.
"""

import ast
import importlib
import sys


def main(module, function, args, preparations, no_wake_up):
    sys.path.insert(0, "")  # As with ``python -c``, a cuprum in the working directory comes first.
    for name in preparations:
        getattr(importlib.import_module("programs.before_import"), name)()

    from cuprum._host import threads

    if no_wake_up:
        threads.LONGEST_WAIT = 3600
    getattr(importlib.import_module(f"programs.{module}"), function)(*args)


if __name__ == "__main__":  # The workers of ``multiprocessing`` import this file too.
    main(*ast.literal_eval(sys.argv[1]))

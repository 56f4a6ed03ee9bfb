"""Programs that the tests run in a second interpreter, where they may hang, die or do harm.

``test_forks.py`` has its programs in ``forks.py``, and so on. Each program is a function, which
the test hands to ``run_function`` or ``hosting`` together with its arguments.

- The tests import these modules too, so importing one must have no effect.
- Imports are most of what a second interpreter costs, and some tests are about what has not been
  imported yet. So a program imports for itself whatever is slow, such as asyncio and psutil, and
  whatever cuprum loads on first use, such as ``start`` and ``detach``.
- Imports within this package are relative. ``runner.py`` says why.
- A function's variables are gone before the interpreter exits. See ``tools.keep_until_exit``.
"""

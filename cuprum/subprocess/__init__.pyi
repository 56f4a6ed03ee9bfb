# Type checkers see the standard module itself, so the types are exactly its own.
from subprocess import *  # noqa: F403
from subprocess import list2cmdline as list2cmdline

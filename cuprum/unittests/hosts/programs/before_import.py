"""What a test can have done before cuprum is imported. Nothing here may import cuprum."""

import faulthandler
import os
import time
import warnings

# After this long, the interpreter shows where each of its threads is stuck, and exits.
PATIENCE = 45

once_in_the_next_child = []


def start_watchdog():
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    # The watchdog is a thread, of which Python would warn at every fork.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)


def patch_with_gevent():
    from gevent import monkey

    monkey.patch_all()


def patch_with_eventlet():
    warnings.filterwarnings("ignore", r"\s*Eventlet is deprecated")
    from eventlet import monkey_patch

    monkey_patch()


def hook_forks_ahead_of_cuprum():
    """A forked child calls what is in ``once_in_the_next_child``, before cuprum's hooks run."""
    os.register_at_fork(
        after_in_child=lambda: once_in_the_next_child and once_in_the_next_child.pop()()
    )


def have_forked_children_wait_for_our_exit():
    def wait_for_the_parents_exit():
        while os.getppid() == parent:
            time.sleep(0.005)

    parent = os.getpid()
    os.register_at_fork(after_in_child=wait_for_the_parents_exit)

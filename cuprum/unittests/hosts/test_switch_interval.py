"""Beside a busy thread, the supervisor shortens the switch interval for a moment."""

import sys
import time

import pytest

from cuprum import detach
from cuprum.unittests.support import GENEROUS, eventually, run_host

HOSTS = 0.007


@pytest.fixture
def shortened():
    """Computes past deadlines until one is late. The first run keeps the supervisor alive."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(HOSTS)
    hosts, give_up_at = sys.getswitchinterval(), time.monotonic() + GENEROUS
    jobs = [detach(["sleep", 30], timeout=None)]
    try:
        while sys.getswitchinterval() == hosts:
            assert time.monotonic() < give_up_at
            jobs.append(detach(["sleep", 30], timeout=0.1))
            retry_at = time.monotonic() + 0.5
            while sys.getswitchinterval() == hosts and time.monotonic() < retry_at:
                pass
        yield hosts
    finally:
        for job in jobs:
            job.stop_sync()
        sys.setswitchinterval(usual)


def test_it_is_put_back(shortened):
    eventually(lambda: sys.getswitchinterval() == shortened)


def test_what_the_host_sets_meanwhile_stays(shortened):
    sys.setswitchinterval(0.5)
    time.sleep(0.3)
    assert sys.getswitchinterval() == pytest.approx(0.5)


def test_a_forked_child_has_the_hosts_own():
    code = """
        import warnings; warnings.simplefilter("ignore")
        usual = sys.getswitchinterval()
        jobs = [detach(["sleep", 30], timeout=None)]
        while sys.getswitchinterval() == usual and time.process_time() < 15:
            jobs.append(detach(["sleep", 30], timeout=0.1))
            retry_at = time.monotonic() + 0.5
            while sys.getswitchinterval() == usual and time.monotonic() < retry_at: pass
        if not (pid := os.fork()):
            os._exit(sys.getswitchinterval() != usual)
        print(time.process_time() < 15, os.waitpid(pid, 0)[1])
        for job in jobs: job.stop_sync()
    """
    assert run_host(code) == ["True", "0"]

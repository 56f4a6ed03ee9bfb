"""An orphan that hides its environment gets no signal, and the result admits that it may be ours.

Each host has a pid namespace of its own. So no other test's run takes these orphans for its own,
and they all die with the host.
"""

import os
import shutil

import pytest

from cuprum.unittests.hosts.programs import unreadable_orphans as programs
from cuprum.unittests.hosts.second_interpreter import own_pid_namespace, permitted, run_function
from cuprum.unittests.support import linux_only

pytestmark = [
    pytest.mark.permissions,
    linux_only,
    pytest.mark.skipif(shutil.which("ssh-agent") is None, reason="needs ssh-agent"),
]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

# The shell stays as pid 1, and so is the one that adopts orphans.
FIRST_PROCESS = ("sh", "-c", '"$@"; exit $?', "sh")


def in_own_namespace(program, *args):
    """An ordinary user stays one there, and root is left to the program to give up."""
    if os.geteuid() == 0:
        under = own_pid_namespace(*FIRST_PROCESS)
    else:
        alone = ("--pid", "--fork", "--kill-child", "--mount-proc")
        under = permitted("unshare", "--map-current-user", *alone, *FIRST_PROCESS)
    return run_function(program, *args, under=under)


@pytest.mark.parametrize("kind", ["usual", "portable"], ids=["tuned", "portable"])
def test_an_agent_outlives_a_timeout_and_that_is_admitted(way, kind):
    words = in_own_namespace(programs.time_out_with_an_agent, way, kind)
    assert words == ["True", "True", "()"]


def test_so_it_is_if_the_host_has_adopted_it(way):
    words = in_own_namespace(programs.time_out_with_an_adopted_agent, way)
    assert words == ["True", "True", "()"]


def test_it_matters_only_to_a_run_that_has_to_stop_it(way):
    words = in_own_namespace(programs.leave_an_agent_under_each_policy, way)
    assert words == ["True", "False", "False"]


def test_the_agent_of_the_run_just_before_is_no_cause_for_alarm(way):
    assert in_own_namespace(programs.run_just_after_an_agent_has_started, way) == ["False"] * 10


# An agent with -D stays where it was started. It has hidden itself by the time that it prints.
STRANGERS = {
    "an orphan with nothing to hide": "env -i setsid sh -c 'echo up; exec sleep 30' &",
    "a child of a live process": "setsid ssh-agent -D -a ./agent & sleep 30",
    "an orphan in a live process's session": "(ssh-agent -D -a ./agent &); sleep 30",
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_nor_is_a_stranger_that_starts_during_the_run(way, stranger):
    assert in_own_namespace(programs.run_beside_a_stranger, way, STRANGERS[stranger]) == ["False"]


def test_nor_is_the_stage_of_another_run(way):
    assert in_own_namespace(programs.run_beside_another_runs_agent, way) == ["False"]


@needs_root
def test_nor_is_the_agent_of_another_user(way):
    assert in_own_namespace(programs.run_beside_another_users_agent, way) == ["False", "True"]


@needs_root
@pytest.mark.parametrize(("change", "seen"), [("-", ["True", "True"]), ("+", ["False", "False"])])
def test_root_needs_cap_sys_ptrace_to_identify_another_users_daemon(way, change, seen):
    permitted("setpriv", "--inh-caps", "+sys_ptrace")  # This fails for a root that lacks it.
    # On newer kernels, either of the other two will do as well. Docker grants none of the three.
    drop = permitted("setpriv", "--bounding-set", f"{change}sys_ptrace,-sys_admin,-perfmon")
    under = own_pid_namespace(*FIRST_PROCESS, *drop)
    assert run_function(programs.time_out_with_another_users_daemon, way, under=under) == seen

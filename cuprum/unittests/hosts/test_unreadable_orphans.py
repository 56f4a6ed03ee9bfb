"""An orphan that hides its environment gets no signal, and the result admits that it may be ours.

Each host has a pid namespace of its own. So no other test's run takes these orphans for its own,
and they all die with the host.
"""

import os
import shutil

import pytest

from cuprum.unittests.hosts.second_interpreter import in_host, own_pid_namespace, permitted
from cuprum.unittests.support import linux_only

pytestmark = [
    pytest.mark.permissions,
    linux_only,
    pytest.mark.skipif(shutil.which("ssh-agent") is None, reason="needs ssh-agent"),
]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

# The shell stays as pid 1, and so is the one that adopts orphans.
FIRST_PROCESS = ("sh", "-c", '"$@"; exit $?', "sh")
USER, OTHER_USER = 54321, 54322

# The script in ``AGENT`` starts an agent, and prints its pid.
PREPARE = """
    import ctypes, tempfile
    home = tempfile.TemporaryDirectory(dir="/tmp")
    os.chdir(home.name)
    os.chmod(".", 0o777)
    AGENT = 'eval "$(ssh-agent -s -a ./$$)" >/dev/null; echo $SSH_AGENT_PID'
"""
# What a run needs is imported first, since the new user may not be allowed to read it.
BECOME_ORDINARY = f"""
    timed_out(call, "echo up; sleep 30")
    if os.geteuid() == 0:
        os.chown(".", {USER}, {USER})
        os.setgid({USER})
        os.setuid({USER})
        PR_SET_DUMPABLE = 4
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
"""
PORTABLE = """
    import pytest
    from cuprum.unittests import portable
    portable.switch_off(pytest.MonkeyPatch())
"""


def as_ordinary_user(host_call, code, first=""):
    if os.geteuid() == 0:
        under = own_pid_namespace(*FIRST_PROCESS)
    else:
        alone = ("--pid", "--fork", "--kill-child", "--mount-proc")
        under = permitted("unshare", "--map-current-user", *alone, *FIRST_PROCESS)
    return in_host(host_call, first, PREPARE, BECOME_ORDINARY, code, "home.cleanup()", under=under)


TIME_OUT = """
    result = timed_out(call, AGENT + "; sleep 30").result
    print(result.search_failed, alive(result.stdout), result.survivors)
"""


@pytest.mark.parametrize("first", ["", PORTABLE], ids=["tuned", "portable"])
def test_an_agent_outlives_a_timeout_and_that_is_admitted(host_call, first):
    assert as_ordinary_user(host_call, TIME_OUT, first) == ["True", "True", "()"]


def test_so_it_is_if_the_host_has_adopted_it(host_call):
    adopt = """
        import ctypes
        PR_SET_CHILD_SUBREAPER = 36
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    """
    assert as_ordinary_user(host_call, TIME_OUT, adopt) == ["True", "True", "()"]


def test_it_matters_only_to_a_run_that_has_to_stop_it(host_call):
    code = """
        for options in (
            {"leftovers": "all"},
            {"leftovers": "all", "spare": ["ssh-agent"]},
            {"leftovers": "group"},
        ):
            script = shell(AGENT + "; sleep 30 >/dev/null 2>&1 &")
            print(call(script, check=False, drain=0.05, **options).search_failed)
    """
    assert as_ordinary_user(host_call, code) == ["True", "False", "False"]


def test_the_agent_of_the_run_just_before_is_no_cause_for_alarm(host_call):
    code = """
        for _ in range(10):
            call(shell(AGENT))
            print(call(["true"], leftovers="all").search_failed)
    """
    assert as_ordinary_user(host_call, code) == ["False"] * 10


MEANWHILE = """
    def run_beside(start_a_stranger):
        def on_line(_):
            start_a_stranger()
            open("started", "w").close()

        script = shell("echo up; for _ in $(seq 3000); do [ -e started ] && break; sleep .01; done")
        print(call(script, on_line=on_line, leftovers="all", check=False).search_failed)
"""
# An agent with -D stays where it was started. It has hidden itself by the time that it prints.
STRANGERS = {
    "an orphan with nothing to hide": "env -i setsid sh -c 'echo up; exec sleep 30' &",
    "a child of a live process": "setsid ssh-agent -D -a ./agent & sleep 30",
    "an orphan in a live process's session": "(ssh-agent -D -a ./agent &); sleep 30",
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_nor_is_a_stranger_that_starts_during_the_run(host_call, stranger):
    code = f"""
    options = dict(shell=True, start_new_session=True, stdout=subprocess.PIPE)
    strangers = []

    def start_a_stranger():
        strangers.append(subprocess.Popen({STRANGERS[stranger]!r}, **options))
        strangers[0].stdout.readline()

    run_beside(start_a_stranger)
    """
    assert as_ordinary_user(host_call, MEANWHILE + code) == ["False"]


def test_nor_is_the_stage_of_another_run(host_call):
    code = """
    others = []

    def start_a_stranger():
        others.append(detach(["ssh-agent", "-D", "-a", "./agent"], timeout=30))
        eventually(lambda: os.path.exists("agent"))

    run_beside(start_a_stranger)
    others[0].stop_sync()
    """
    assert as_ordinary_user(host_call, MEANWHILE + code, "import cuprum; cuprum.detach") == [
        "False"
    ]


@needs_root
def test_nor_is_the_agent_of_another_user(host_call):
    prepare = f"""
        import subprocess
        other_users = subprocess.Popen(
            ["sh", "-c", 'read home; cd "$home"; ssh-agent -s -a ./other >/dev/null'],
            stdin=subprocess.PIPE, text=True, user={OTHER_USER},
        )
    """
    code = """
    run_beside(lambda: other_users.communicate(home.name + "\\n"))
    print(os.path.exists("other"))
    """
    assert as_ordinary_user(host_call, MEANWHILE + code, prepare) == ["False", "True"]


@needs_root
@pytest.mark.parametrize(("change", "seen"), [("-", ["True", "True"]), ("+", ["False", "False"])])
def test_root_needs_cap_sys_ptrace_to_identify_another_users_daemon(host_call, change, seen):
    code = f"""
        result = timed_out(call, DAEMON + "; sleep 30", user={USER}, group={USER}, cwd="/").result
        print(result.search_failed, alive(result.stdout))
    """
    permitted("setpriv", "--inh-caps", "+sys_ptrace")  # This fails for a root that lacks it.
    # On newer kernels, either of the other two will do as well. Docker grants none of the three.
    drop = permitted("setpriv", "--bounding-set", f"{change}sys_ptrace,-sys_admin,-perfmon")
    assert in_host(host_call, code, under=own_pid_namespace(*FIRST_PROCESS, *drop)) == seen

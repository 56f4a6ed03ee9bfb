"""The host runs short of threads, memory or rights, or a run gives it a lot to hold."""

import os
import shutil
from pathlib import Path

import pytest

import cuprum
from cuprum.unittests.hosts.second_interpreter import in_host, permitted
from cuprum.unittests.support import linux_only

pytestmark = pytest.mark.permissions

NOBODY = 65534

AT_THE_LIMIT = """
    import resource
    path, usual = sys.argv[1], resource.getrlimit(resource.RLIMIT_NPROC)

    def reach_the_limit():
        resource.setrlimit(resource.RLIMIT_NPROC, (1, usual[1]))
        try:
            if sys.argv[2] == "thread":
                threading.Thread(target=int).start()
            elif os.fork() == 0:
                os._exit(0)
        except (RuntimeError, BlockingIOError):
            return
        raise AssertionError("the limit does not bind")
"""


@pytest.fixture
def limited_user():
    """The limit on processes does not bind root, who becomes a user with access to all files."""
    if os.geteuid():
        return ()
    identity = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return permitted(
        "setpriv", *identity, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    )


@linux_only
@pytest.mark.parametrize("refused", ["thread", "fork"])
def test_a_timeout_holds_at_the_limit_on_processes(host_call, refused, limited_user, tmp_path):
    code = """
        daemons = []

        def on_line(line):
            daemons.append(line)
            reach_the_limit()

        script = f"echo new; {DAEMON} >&2; sleep 30"
        timed_out(call, script, lambda _: daemons, stdout=File(path, atomic=True), on_line=on_line)
        print(alive(daemons[0]), has_children())
    """
    args = [tmp_path / "out", refused]
    assert in_host(host_call, AT_THE_LIMIT, code, args=args, under=limited_user) == ["False"] * 2
    assert list(tmp_path.iterdir()) == []


@linux_only
@pytest.mark.parametrize("refused", ["thread", "fork"])
def test_a_file_is_committed_at_the_limit_on_processes(host_call, refused, limited_user, tmp_path):
    code = """
        theirs, ours = os.pipe()

        def on_line(line):
            reach_the_limit()
            os.write(ours, b"new\\n")

        script, file = shell("echo up >&2; head -n 1"), File(path, atomic=True)
        print(call(script, stdin=theirs, stdout=file, on_line=on_line, timeout=GENEROUS).ok)
    """
    args = [tmp_path / "out", refused]
    assert in_host(host_call, AT_THE_LIMIT, code, args=args, under=limited_user) == ["True"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "new\n"}


@linux_only
def test_a_timeout_holds_once_the_library_can_no_longer_be_read(host_call, tmp_path):
    code = f"""
        import cuprum
        assert cuprum.__file__.startswith(sys.argv[1])
        os.chdir("/")
        call(["true"])
        os.chmod(sys.argv[1], 0)
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid({NOBODY})
            os.setuid({NOBODY})
        assert not os.access(cuprum.__file__, os.R_OK)
        print(alive(timed_out(call, DAEMON + "; sleep 30").stdout))
    """
    # The library's files are a copy, which an ordinary user can lock away too.
    private, tests = tmp_path / "private", shutil.ignore_patterns("unittests")
    shutil.copytree(Path(cuprum.__file__).parent, private / "cuprum", ignore=tests)
    first = "sys.path.insert(0, sys.argv[1])"
    try:
        assert in_host(host_call, code, before_import=first, args=[private]) == ["False"]
    finally:
        private.chmod(0o700)


def test_a_timeout_does_not_decode_the_output_unasked(host_call):
    """Decoding holds the GIL, so it would delay this error and the signals of every other run.

    Random bytes take four times their size as text, so the memory used shows whether it happened.
    """
    code = """
        import tracemalloc
        size = 25_000_000
        script = f"head -c {size} /dev/urandom; sleep 30"
        whole = lambda error: len(error.result.stdout_bytes) == size
        def measured(*args, **options):
            tracemalloc.stop()
            tracemalloc.start()
            call(*args, **options)
        error = timed_out(measured, script, whole, max_output=None)
        assert "timed out" in str(error)
        copies = tracemalloc.get_traced_memory()[1] / size
        tracemalloc.stop()
        assert copies < 3.5, f"the output was held {copies:.1f} times over"
        print(error.stdout[:99] == error.result.stdout_bytes[:999].decode(errors="replace")[:99])
    """
    assert in_host(host_call, code) == ["True"]


@linux_only
def test_capture_that_runs_out_of_memory_says_so_and_keeps_the_output(host_call):
    code = """
        import psutil, resource
        flood = shell("echo first; head -c 2000000000 /dev/zero; sleep 30")
        usual = resource.getrlimit(resource.RLIMIT_AS)
        call(["true"])
        room = psutil.Process().memory_info().vms + 150_000_000
        resource.setrlimit(resource.RLIMIT_AS, (room, usual[1]))
        try:
            call(flood, max_output=None, timeout=30)
        except OutputLimitExceeded as error:
            output = error.result.stdout_bytes
            print(isinstance(error, MemoryError), "out of memory" in str(error))
            print(output.startswith(b"first\\n\\0"), len(output) > 1_000_000, has_children())
    """
    assert in_host(host_call, code) == ["True"] * 4 + ["False"]

"""The programs of ``test_scarcity``."""

import os
import resource
import threading

import cuprum
from cuprum import File, OutputLimitExceeded, shell

from .tools import DAEMON, GENEROUS, alive, entry_point, has_children, timed_out

NOBODY = 65534


def _reach_the_limit_on_processes(refused):
    resource.setrlimit(resource.RLIMIT_NPROC, (1, resource.getrlimit(resource.RLIMIT_NPROC)[1]))
    try:
        if refused == "thread":
            threading.Thread(target=int).start()
        elif os.fork() == 0:
            os._exit(0)
    except (RuntimeError, BlockingIOError):
        return
    raise AssertionError("the limit does not bind")


def time_out_at_the_limit(way, path, refused):
    def on_line(line):
        daemons.append(line)
        _reach_the_limit_on_processes(refused)

    call, daemons = entry_point(way), []
    script = f"echo new; {DAEMON} >&2; sleep 30"
    timed_out(call, script, lambda _: daemons, stdout=File(path, atomic=True), on_line=on_line)
    print(alive(daemons[0]), has_children())


def commit_at_the_limit(way, path, refused):
    def on_line(line):
        _reach_the_limit_on_processes(refused)
        os.write(ours, b"new\n")

    call = entry_point(way)
    theirs, ours = os.pipe()
    script, file = shell("echo up >&2; head -n 1"), File(path, atomic=True)
    print(call(script, stdin=theirs, stdout=file, on_line=on_line, timeout=GENEROUS).ok)


def lock_the_library_away_and_time_out(way):
    """The working directory holds a copy of the library."""
    call, private = entry_point(way), os.getcwd()
    assert cuprum.__file__.startswith(private)
    os.chdir("/")
    call(["true"])
    os.chmod(private, 0)
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    assert not os.access(cuprum.__file__, os.R_OK)
    print(alive(timed_out(call, DAEMON + "; sleep 30").stdout))


def measure_the_memory_of_a_timeout(way):
    import tracemalloc

    def is_whole(error):
        return len(error.result.stdout_bytes) == size

    def measured(*args, **options):
        tracemalloc.stop()
        tracemalloc.start()
        call(*args, **options)

    call, size = entry_point(way), 25_000_000
    script = f"head -c {size} /dev/urandom; sleep 30"
    error = timed_out(measured, script, is_whole, max_output=None)
    assert "timed out" in str(error)
    copies = tracemalloc.get_traced_memory()[1] / size
    tracemalloc.stop()
    assert copies < 3.5, f"the output was held {copies:.1f} times over"
    print(error.stdout[:99] == error.result.stdout_bytes[:999].decode(errors="replace")[:99])


def capture_more_than_fits_in_memory(way):
    import psutil

    call = entry_point(way)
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
        print(output.startswith(b"first\n\0"), len(output) > 1_000_000, has_children())

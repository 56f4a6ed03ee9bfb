"""What runs share, the supervisor above all, carries nothing from one to the next."""

import fcntl
import gc
import os
from contextlib import ExitStack
from functools import reduce
from operator import or_

import pytest

import cuprum
from cuprum import cmd, run_sync, shell
from cuprum._system.posix.system import PosixSystem
from cuprum.unittests.support import (
    alive,
    eventually,
    host_argv,
    linux_only,
    run_host,
    run_program,
    started,
    tuned_only,
)


def test_neither_env_nor_cwd_is_carried_over(tmp_path):
    report = shell('echo "${GREETING-unset} $(pwd -P)"')
    usual = f"unset {os.getcwd()}\n"
    assert run_sync(report).stdout == usual
    assert run_sync(report, env={"GREETING": "a"}).stdout == f"a {os.getcwd()}\n"
    assert run_sync(report, cwd=tmp_path).stdout == f"unset {tmp_path.resolve()}\n"
    assert run_sync(report).stdout == usual


def test_each_child_has_one_list_of_marks_that_ends_in_its_own(seen):
    outputs = [run_sync(["env"]).stdout.splitlines() for _ in range(2)]
    marks = [[line for line in lines if line.startswith("CUPRUM_RUNS=")] for lines in outputs]
    ids = dict.fromkeys(event.run_id for event in seen)
    assert marks == [[f"CUPRUM_RUNS={os.environ['CUPRUM_RUNS']} {each}"] for each in ids]


@linux_only
@pytest.mark.parametrize("leftovers", ["group", "keep"])
def test_a_later_run_dies_with_the_interpreter_too(leftovers):
    code = """
        run_sync(["true"], leftovers=sys.argv[1])
        run_sync(shell("sleep 30 & echo $$ $!; wait"), echo=True)
    """
    with started(host_argv(code, leftovers)) as interpreter:
        pids = interpreter.stdout.readline().split()
        assert len(pids) == 2 and all(map(alive, pids))
        interpreter.kill()
        eventually(lambda: not any(map(alive, pids)))


@linux_only
@tuned_only
def test_a_group_that_no_search_could_clear_is_killed_when_its_run_ends(monkeypatch):
    def fail(*args):
        raise OSError("no search today")

    monkeypatch.setattr(PosixSystem, "search", fail)
    with cuprum.start(["sleep", 30], drain=0.05, grace=0.05):  # Keeps the supervisor at work.
        script = shell("sleep 30 & echo $!")
        job = run_sync(script, drain=0.05, grace=0.05, leftovers="group").stdout
        eventually(lambda: not alive(job))


@linux_only
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_child_can_open_its_stdout_after_the_host_gave_up_root():
    code = """
        run_sync(["true"])
        os.setuid(65534)
        print(run_sync(shell("echo out > /dev/stdout; echo err > /dev/stderr"), cwd="/").stdout)
    """
    assert run_host(code) == ["out"]


def test_a_run_succeeds_with_no_descriptors_left_for_the_next():
    assert set(run_program("system/few_descriptors")) == {"refused", "ran"}


def test_as_many_descriptors_are_held_after_any_run():
    def held_after(target, **options):
        cuprum.run_many_sync([target] * 8, check=False, stop_on_failure=False, **options)
        run_sync(["true"])
        gc.collect()  # Of what earlier tests left open.
        return len(os.listdir("/dev/fd"))

    with cuprum.start(["sleep", 30]):  # Keeps the supervisor at work.
        first = held_after(["true"], limit=1)
        assert held_after(cmd("true") | cmd("cat"), limit=8) == first
        assert held_after(["sleep", 30], limit=8, timeout=0.05) == first


@linux_only
@tuned_only
@pytest.mark.parametrize("fail_fast", [True, False])
def test_pipes_between_stages_grow_within_a_total(fail_fast):
    def pipe_sizes(pipelines):
        with ExitStack() as stack:
            pipeline, sizes = reduce(or_, [cmd("sleep", 30)] * 8), []
            for _ in range(pipelines):
                process = stack.enter_context(cuprum.start(pipeline, fail_fast=fail_fast))
                for pid in process.pids[1:]:
                    with open(f"/proc/{pid}/fd/0", "rb") as stage_pipe:
                        sizes.append(fcntl.fcntl(stage_pipe, fcntl.F_GETPIPE_SZ))
            return sizes

    usual = 16 * os.sysconf("SC_PAGE_SIZE")
    grown = [size for size in pipe_sizes(8) if size > usual]
    assert sum(grown) <= 16 << 20 and len(grown) > 16
    assert pipe_sizes(1) == [1 << 20] * 7

"""The simulator and real processes agree. ``CUPRUM_DIFFERENTIAL=1000`` tries more."""

import os
import tempfile
from functools import reduce
from operator import or_
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cuprum
from cuprum.testing import Script, simulate

data = st.binary(max_size=30)
writes = st.lists(
    st.tuples(st.sampled_from(["out", "err"]), data)
    | st.tuples(st.just("write_file"), st.just("file"), data)
    | st.tuples(st.just("use_memory"), st.integers(0, 10**6)),
    max_size=3,
)
ENDINGS = ["succeed", "succeed", "fail", "hang", "stubborn", "leave a job", "leave a stubborn job"]
ENDINGS += ["crash"]


def script(writes, ending, copies, beat):
    """A stage acts at once, or a beat later, or never: closer than that, real ones would race."""
    script = Script().ignore_stop() if "stubborn" in ending else Script()
    if copies:
        # A stop reaches the stages one by one, so this one may see its input end just before.
        script = script.copy_stdin().sleep(beat / 8)
    for step, *arguments in writes:
        script = getattr(script, step)(*arguments)
    if ending == "crash":
        return script.sleep(beat).die(11)
    if ending == "fail":
        return script.sleep(beat).exit(3)
    if ending.startswith("leave"):
        return script.hold_pipes()
    return script if ending == "succeed" else script.hang()


def observed(stages, beat, **options):
    scripts = [script(*stage, n > 0 or "input" in options, beat) for n, stage in enumerate(stages)]
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in scripts]
        commands = [s.command().replace(cwd=f) for s, f in zip(scripts, folders, strict=True)]
        seen = observed_run(reduce(or_, commands), len(stages), beat, options)
        return seen, [[file.read_bytes() for file in each.iterdir()] for each in folders]


def observed_run(target, stages, beat, options):
    limits = {"timeout": (stages + 1.5) * beat, "grace": beat / 2, "drain": beat / 2}
    try:
        result = cuprum.run_sync(target, check=False, **limits, **options)
    except cuprum.CuprumError as error:
        result = error.result
    return (
        (result.outcome, result.failed_stage, result.truncated, result.late, result.stdout_bytes),
        [(s.returncode, s.stderr_bytes, s.terminated, s.killed) for s in result.stages],
    )


@settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("CUPRUM_DIFFERENTIAL", 18)),
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(st.tuples(writes, st.sampled_from(ENDINGS)), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {"fail_fast": st.booleans()},
        optional={"input": st.binary(max_size=30) | st.just(b"x" * 10**5)},
    ),
)
def test_simulated_and_real_runs_agree(stages, options):
    with simulate():
        simulated = observed(stages, 1, **options)
    # A busy machine can miss a short beat. A true difference is still there with a long one.
    assert simulated == observed(stages, 0.2, **options) or simulated == observed(
        stages, 3, **options
    )


@settings(derandomize=True, deadline=None, max_examples=25, phases=[Phase.generate])
@given(st.lists(st.text("ab", max_size=3), max_size=3), st.text("ab", max_size=12))
def test_they_agree_on_what_a_script_waits_for(wanted, text):
    script = Script()
    for data in wanted:
        script = script.expect(data).out(f"<{data}>")

    def observed():
        result = cuprum.run_sync(script.copy_stdin().command(), input=text, check=False)
        return result.returncode, result.stdout

    with simulate():
        simulated = observed()
    assert simulated == observed()

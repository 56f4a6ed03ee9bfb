"""The judge of the manual."""

from cuprum.unittests.support import sizes
from cuprum.unittests.test_examples import example

OTHERS = {
    "wrong answer": "print(41)",
    "failed": "1 / 0",
    "memory limit": "import time; held = b'x' * 99_000_000; time.sleep(30)",
    "cpu_time limit": "import time\nwhile time.process_time() < 30: pass",
    "processes limit": "import os, time; os.fork(); os.fork(); os.fork(); time.sleep(30)",
    "output_limit": "print('x' * 10**7)",
}


@sizes("programs", 12, 200)
def test_the_judge(tmp_path, programs):
    verdicts = [*OTHERS, *["accepted"] * (programs - len(OTHERS))]
    for number, verdict in enumerate(verdicts):
        (tmp_path / f"{number:03} é.py").write_text(OTHERS.get(verdict, "print(2 * int(input()))"))
    done = example("judge", tmp_path, 21, 42)
    assert done.returncode == 0, done.stderr
    _, *rows = done.stdout.splitlines()
    assert [row[20:36].strip() for row in rows] == verdicts
    assert float(rows[2].split()[-1]) >= 64 and float(rows[3].split()[-2]) >= 0.5

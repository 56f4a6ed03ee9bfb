import json
from contextlib import suppress

import pytest

import cuprum
from cuprum.unittests.support import alive, eventually


@pytest.fixture
def place(tmp_path):
    """A directory for a run. Whatever the test has left running is stopped afterwards."""
    yield tmp_path / "my jobs" / "número 1"
    for run_file in tmp_path.rglob("run.json"):
        with suppress(cuprum.CuprumError):
            run = cuprum.attach(run_file.parent)
            if run.poll() is None:
                run.stop_sync()
                pid = json.loads(run_file.read_text())["monitor_pid"]
                eventually(lambda pid=pid: not alive(pid))

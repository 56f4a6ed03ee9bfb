import json

from cuprum import shell
from cuprum.unittests.support import eventually


def gated(gate, then="echo done"):
    """It prints its pid, and goes on once that file exists. It gives up after a minute."""
    wait = 'n=0; until [ -e "$1" ]; do [ $((n += 1)) -lt 1200 ] || exit 99; sleep .05; done'
    return shell(f"echo $$; {wait}; {then}", gate)


def first_line(run):
    return eventually(lambda: b"\n" in (data := run.read()) and data).decode().split("\n")[0]


def monitor_pid(place):
    return json.loads((place / "run.json").read_text())["monitor_pid"]

"""Has two workers, which it retires when it is terminated. Then it leaves a straggler."""

import os
import signal
import subprocess
import sys

worker = "trap 'echo worker was signalled' TERM; echo $$; read line; echo worker retired"
options = {"stdin": subprocess.PIPE, "shell": True}
workers = [subprocess.Popen(worker, start_new_session=own, **options) for own in (False, True)]


def wind_down(*_):
    subprocess.run(["sleep", "0.2"])
    for each in workers:
        each.communicate(b"\n")
    subprocess.Popen("trap '' TERM; echo $$; exec sleep 30", shell=True)
    sys.exit()


signal.signal(signal.SIGTERM, wind_down)
os.write(1, b"up\n")
signal.alarm(30)
signal.pause()

"""Lets a password prompt time out on its own terminal, beside a child of its own."""

import subprocess
import sys

from cuprum import TimeoutExpired, shell
from cuprum.unittests.in_program import entry_point, prepare

prepare()
call = entry_point(sys.argv[1])
sibling = subprocess.Popen(["sleep", "30"])
prompt = "trap '' TERM; stty -echo; (sleep 30 & echo $!); "
prompt += "env -i sleep 30 & echo $! Password:; read x"
try:
    call(shell(prompt), terminal=True, timeout=1.5, grace=0.1)
except TimeoutExpired:
    print("sibling", sibling.poll())
sibling.kill()
sibling.wait()
input()

"""Uses a session with many descriptors open, and then with a low limit on them."""

import os
import resource

from cuprum import as_file, shell_session
from cuprum.unittests.in_program import prepare

prepare()
for limit in (1000, 40):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    held, answers = [], set()
    with shell_session() as sh:
        while limit > 300 and (not held or held[-1] < 203):
            held.append(os.dup(0))
        for n in range(12 if held else 1):
            sh.run_sync('word=$(cat "$1")', as_file(f"data{n}"))
            answers.add(sh.run_sync("echo $word").stdout == f"data{n}\n")
            held.append(os.dup(0))
    print(answers)
    for number in held:
        os.close(number)

"""As an ordinary user, runs a command as itself and then as root."""

import os
import pwd

from cuprum import run_sync
from cuprum.unittests.in_program import prepare

prepare()
run_sync(["true"])
if os.geteuid() == 0:
    os.setuid(pwd.getpwnam("nobody").pw_uid)
print(run_sync(["id", "-u"], user=os.geteuid()).stdout == f"{os.geteuid()}\n")
try:
    run_sync(["true"], user="root")
except PermissionError as error:
    print("takes root" in str(error))

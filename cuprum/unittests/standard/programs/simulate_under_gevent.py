"""Simulates gevent's versions of the standard functions and of ``Popen``."""

from gevent import monkey

monkey.patch_all()

import subprocess  # noqa: E402

from cuprum.testing import Script, simulate  # noqa: E402

with simulate(subprocess=True) as world:
    world.pass_through("echo")
    world.on("job", script=[Script().out("acted"), Script().out("acted").sleep(20)])
    print(subprocess.Popen(["job"], stdout=subprocess.PIPE, text=True).communicate()[0])
    print(subprocess.check_output(["job"], text=True))
    now = world.now
    print(subprocess.check_output(["echo", "real"], text=True), now)

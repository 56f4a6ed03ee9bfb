"""Lets gevent or eventlet patch Python, and then calls the functions that it is given."""

import sys
import warnings


def main(library, *functions):
    warnings.simplefilter("ignore")
    if library == "gevent":
        from gevent import monkey

        monkey.patch_all()
    else:
        import eventlet

        eventlet.monkey_patch()

    # The patches must come before cuprum is imported.
    import subprocess

    from cuprum import scope
    from cuprum import subprocess as ours
    from cuprum.unittests.in_program import GENEROUS, alive, eventually, prepare

    prepare()
    for name in functions:
        seen = []
        with scope(observe=seen.append):
            getattr(ours, name)("true")
        assert seen, name
    process = ours.Popen("sleep 30 & echo $!; wait", shell=True, stdout=ours.PIPE)
    job = process.stdout.readline()
    process.kill()
    process.communicate(timeout=GENEROUS)
    eventually(lambda: not alive(job))
    print(process.returncode, isinstance(process, subprocess.Popen))


main(*sys.argv[1:])

"""The WSGI application that ``on_servers.py`` serves. Each path runs something and reports it."""

import json
import os
import traceback

import psutil

from cuprum import TimeoutExpired, cmd, run_sync, shell

GENEROUS = 15

# A server that loads the application before it forks has so used the library in its master.
AT_IMPORT = run_sync(["echo", "imported"], timeout=GENEROUS).stdout


def at_import(_):
    return AT_IMPORT


def plain(code):
    result = run_sync(shell('echo "$1"; exit "$1"', code), check=False, timeout=GENEROUS)
    return [result.returncode, result.stdout]


def pty(_):
    return run_sync(shell("test -t 1 && echo terminal"), pty=True, timeout=GENEROUS).stdout.strip()


def pipeline(count):
    return int(run_sync(cmd("seq", count) | cmd("cat") | cmd("wc", "-l"), timeout=GENEROUS).stdout)


def timeout(_):
    script = shell("(setsid sh -c 'echo $$; exec sleep 30' &); sleep 30")
    for seconds in (0.4, 2, 10):  # A busy machine may need longer to start the grandchild.
        try:
            run_sync(script, timeout=seconds)
        except TimeoutExpired as error:
            if error.stdout:
                return "grandchild alive" if _alive(int(error.stdout)) else "grandchild dead"
    return "no timeout with a grandchild"


def meet(name):
    """Ends only once another request's child is running too."""
    script = """
        touch "$1"
        for n in $(seq 1000); do [ -e left ] && [ -e right ] && exec echo met; sleep .02; done
    """
    folder = os.environ["MEETING_PLACE"]
    return run_sync(shell(script, name), cwd=folder, timeout=GENEROUS).stdout


def _alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


PAGES = {page.__name__: page for page in (at_import, plain, pty, pipeline, timeout, meet)}


def application(environ, start_response):
    name, _, argument = environ["PATH_INFO"].strip("/").partition("/")
    try:
        answer = PAGES[name](argument)
    except Exception:
        answer = traceback.format_exc()
    body = json.dumps(answer).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]

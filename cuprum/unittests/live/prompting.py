"""Real programs that stop at a prompt, and others that only seem to. Benchmarks use them too."""

import sys
from typing import NamedTuple

from cuprum import cmd, shell


class Program(NamedTuple):
    needs: str
    command: object
    answer: str = ""
    """What makes it end, if the end of its input is not to."""
    reads_a_pipe: bool = True


def python(code):
    return cmd(sys.executable, "-I", "-c", code)


def node(code):
    return cmd("node", "-e", code)


def client(output):
    """Like ssh, it shows what has come, and then waits for its input and its socket at once."""
    return python(
        "import select, socket; near = socket.socket(type=socket.SOCK_DGRAM)\n"
        f"print(end={output!r}, flush=True); select.select([0, near], [], [], 50)"
    )


AT_A_PROMPT = {
    "read": Program("bash", cmd("bash", "-c", "read -p 'Name? ' x"), "Ada\n"),
    "read -t": Program("bash", cmd("bash", "-c", "read -t 50 x"), "Ada\n"),
    "cat": Program("cat", cmd("cat")),
    "splice": Program("sh", python("import os; os.splice(0, os.pipe()[1], 100)"), "Ada\n"),
    "brief waits": Program("sh", python(
        "import select; any(select.select([0], [], [], 0.1)[0] for _ in range(500))"), "\n"),
    "python -i": Program("sh", cmd(sys.executable, "-I", "-i"), "exit()\n"),
    "getpass": Program("sh", python("import getpass; getpass.getpass()"), "word\n"),
    "asyncio": Program("sh", python(
        "import asyncio; loop = asyncio.new_event_loop()\n"
        "loop.add_reader(0, loop.stop); print(end='> ', flush=True); loop.run_forever()"), "\n"),
    "sqlite3": Program("sqlite3", cmd("sqlite3"), ".quit\n"),
    "less": Program("less", shell("seq 1000 | less"), "q", reads_a_pipe=False),
    "rm -i": Program("rm", shell("touch f; rm -i f"), "y\n"),
    "ssh-keygen": Program("ssh-keygen", cmd("ssh-keygen", "-t", "ed25519", "-N", ""), "key\n"),
    "node": Program("node", cmd("node", "-i", env={"NODE_REPL_HISTORY": ""}), ".exit\n"),
    "node with a server": Program("node", node(
        "require('http').createServer().listen(0, '127.0.0.1', () =>"
        "  require('repl').start('> ').on('exit', process.exit))"), ".exit\n"),
    "client": Program("sh", client("ada@remote:~$ "), "\n"),
    "vim": Program("vim", cmd("vim", "-u", "NONE", "-i", "NONE", "-n"), ":q\r", reads_a_pipe=False),
    "gdb": Program("gdb", cmd("gdb", "-q", "-nx"), "quit\n"),
}  # fmt: skip

NODE_QUESTION = """
    const lines = require('readline').createInterface(process.stdin, process.stdout);
    lines.question('Go? ', () => {
        lines.close(); process.stdout.write('up...'); setTimeout(() => {}, 50000) })
"""
ANSWERED = {
    "sleep": Program("sh", shell("read x; echo up; sleep 50")),
    "work": Program("sh", python("import time; input(); print('up', flush=True); t = time.time()\n"
                                 "while time.time() < t + 50: pass")),
    "a later stage": Program("sh", shell("cat | { read x; echo up; sleep 50; }")),
    "node": Program("node", node(NODE_QUESTION)),
}  # fmt: skip

# Each says "up" once it is in the state that could be taken for a prompt.
NOT_AT_A_PROMPT = {
    "compiler": Program("gcc", shell(
        "seq 9000 | sed 's/.*/int f&(int x) { return x * &; }/' >a.c; echo up\n"
        "for n in $(seq 20); do gcc -O2 -c a.c; done")),
    "sleep": Program("sh", shell("echo up; sleep 50")),
    "sleep | cat": Program("sh", shell("echo up; sleep 50 | cat")),
    "web server": Program("sh", python(
        "import http.server as h, signal; signal.alarm(50)\n"
        "s = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n"
        "print('up', flush=True); s.serve_forever()")),
    "server with keys": Program("node", node(
        "process.stdin.resume(); process.stdin.setRawMode?.(true); setTimeout(process.exit, 50000);"
        "require('http').createServer().listen(0, '127.0.0.1', () => console.log('up'))")),
    "client": Program("sh", client("ada@remote:~$ make\nup\nBuilding: ")),
    "node timer": Program("node", node("console.log('up'); setTimeout(() => {}, 50000)")),
    "relay": Program("sh", python(
        "import os, select, subprocess; r, w = os.pipe()\n"
        "subprocess.Popen(['sleep', '50'], stdout=w)\n"
        "os.close(w); print('up', flush=True); select.select([0, r], [], [])")),
}  # fmt: skip

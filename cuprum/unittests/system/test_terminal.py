"""``terminal=True``, with the interpreter under a real pseudo-terminal."""

import fcntl
import os
import select
import subprocess
import termios
import textwrap
from contextlib import contextmanager

from cuprum.unittests.support import GENEROUS, alive, host_argv, run_host


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.screen = descriptor, ""

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.descriptor], [], [], GENEROUS)[0], self.screen
            self.screen += os.read(self.descriptor, 4096).decode()

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def echoes(self):
        return bool(termios.tcgetattr(self.descriptor)[3] & termios.ECHO)


@contextmanager
def on_a_terminal(call, code):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        host_argv(call + textwrap.dedent(code)),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as host:
        try:
            yield Terminal(ours)
            assert host.wait(GENEROUS) == 0
        finally:
            host.kill()
            os.close(ours)
            os.close(theirs)


def test_a_prompt_on_dev_tty(host_call):
    code = """
        ask = shell("printf 'name? ' >/dev/tty; read name </dev/tty; echo $name")
        print("got", call(ask | cmd("cat"), terminal=True, stdout=CAPTURE).stdout)
        call(shell("test -t 0 -a -t 1 -a -t 2"), terminal=True)
    """
    with on_a_terminal(host_call, code) as terminal:
        terminal.expect("name? ")
        terminal.type("Ada\n")
        terminal.expect("got Ada")


def test_ctrl_c_reaches_the_child_once_and_then_the_caller(host_call):
    code = """
        child = '''
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("up", flush=True)
        count = 0
        while signal.sigtimedwait([signal.SIGINT], 0.3 if count else 30):
            count += 1
        print("interrupts:", count)
        '''
        sent = []
        try:
            with scope(observe=lambda event: sent.extend([event] * hasattr(event, "signal"))):
                call([sys.executable, "-c", child], terminal=True, grace=20)
        except KeyboardInterrupt:
            print("caller sent", len(sent))
    """
    with on_a_terminal(host_call, code) as terminal:
        terminal.expect("up")
        terminal.type("\x03")
        terminal.expect("interrupts: 1\r\ncaller sent 0")


def test_a_timeout_ends_the_tree_spares_the_callers_group_and_restores_echo(host_call):
    code = """
        import subprocess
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
    """
    with on_a_terminal(host_call, code) as terminal:
        terminal.expect("Password:")
        assert not terminal.echoes()
        terminal.expect("sibling None")
        assert terminal.echoes() and not any(map(alive, terminal.screen.split()[:2]))
        terminal.type("\n")


def test_it_works_without_a_terminal_and_stops_leftover_jobs():
    code = """
        os.setsid()
        run_sync(shell("sleep 30 >/dev/null 2>&1 & echo $!"), terminal=True, drain=0.05)
    """
    assert not alive(*run_host(code))

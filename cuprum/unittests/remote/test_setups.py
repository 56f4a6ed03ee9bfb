"""The ssh configurations, nested clients and remote machines that people really have."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from cuprum import (
    PIPE,
    CommandFailed,
    ConnectionFailed,
    Secret,
    SpawnError,
    TimeoutExpired,
    Via,
    cmd,
    run_sync,
    scope,
    shell,
    shell_session,
    start,
    submit,
)
from cuprum.unittests.remote.sides import need
from cuprum.unittests.remote.test_stopping import COMMIT, PATIENT
from cuprum.unittests.support import alive, eventually, linux_only, written

pytestmark = linux_only


def test_ssh_asks_for_no_password_and_tries_no_empty_one(sshd, tmp_path, monkeypatch):
    (dialog := tmp_path / "dialog").write_text(f"#!/bin/sh\n: >{tmp_path}/asked")
    dialog.chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(dialog))
    monkeypatch.setenv("DISPLAY", ":none")
    server = " ".join([*sshd.server, "-oPasswordAuthentication=yes"])
    with pytest.raises(ConnectionFailed, match="Permission denied") as caught:
        run_sync(["true"], via=sshd.via(f"-oProxyCommand={server}", key="stranger"), timeout=30)
    assert "try again" not in str(caught.value) and not (tmp_path / "asked").exists()


def test_a_configuration_for_logging_in_is_overridden_but_an_option_is_not(tmp_path):
    lines = ["RemoteCommand tmux", "RequestTTY force", "PermitLocalCommand yes", "ForwardX11 yes"]
    (config := tmp_path / "config").write_text("\n".join([*lines, "ForwardAgent yes"]))
    with config.open("a") as file:
        file.write("\nLocalForward 8001 localhost:80\n")

    def settings(*options):
        _, *words = Via.ssh("remote", "-G", "-F", config, *options).prefix  # -G only prints.
        return set(run_sync([need("ssh"), *words, "true"]).stdout.splitlines())

    usual = settings()
    assert {"batchmode yes", "permitlocalcommand no", "forwardx11 no", "forwardagent yes"} <= usual
    assert not [line for line in usual if line.startswith(("remotecommand t", "localforward"))]
    for forward in (["-R", "9000:localhost:81"], ["-o", "RemoteForward=9000 localhost:81"]):
        chosen = settings("-oBatchMode=no", *forward)
        assert {"batchmode no", "remoteforward 9000 [localhost]:81"} <= chosen


def test_a_wrapped_ssh_is_named_with_then(ssh):
    wrapped = Via(["nice"]).then(ssh)
    assert run_sync(["printf", "%s", "a 'b' $c"], via=wrapped).stdout == "a 'b' $c"
    with pytest.raises(ValueError, match=r"then\(Via\.ssh"):
        Via(["sshpass", "-e", "ssh", "web"])


@pytest.mark.parametrize("login_shell", ["bash", "tcsh"])
def test_the_arguments_of_inner_clients_pass_any_login_shell(sshd, ssh, login_shell):
    outer = sshd.via(login=f'exec {need(login_shell)} -c "$SSH_ORIGINAL_COMMAND"')
    value = "a 'b' \"c\" $(exit) `d` !! \\' é *"
    via = outer.then(ssh).then(Via(["env", f"VALUE={value}"]))
    assert run_sync(["printenv", "VALUE"], via=via).stdout == f"{value}\n"
    with pytest.raises(ValueError, match="line break"):
        outer.then(Via(["env", "A=a\nb"]))


def test_a_secret_shows_in_no_process_list_and_a_message_names_both_steps(ssh):
    value = os.urandom(8).hex()
    script = shell('echo "$KEY"; read -r _', env={"KEY": Secret(value)})
    with start(script, via=ssh.then(Via(["nice"])), stdin=PIPE) as process:
        process.ready_sync(line=value, timeout=30)
        assert not any(value in " ".join(p.cmdline()) for p in psutil.Process().children(True))
        process.close_stdin()
        with pytest.raises(CommandFailed, match=r"via ssh \S+@remote, then nice exited"):
            process.wait_sync()


def test_the_trace_of_a_nested_command_can_be_read():
    app = Via.ssh("web").then(Via.sudo("app"))
    plain, elsewhere = cmd("echo", "a b", via=app), cmd("echo", "a b", cwd="~/site", via=app)
    assert str(plain) == """ssh -T -- web "sudo -n -u app -- echo 'a b'\""""
    assert str(elsewhere).endswith(r""" -- sh -c \"(cd -- ~/site && echo 'a b')\"" """.strip())


@pytest.mark.parametrize("word", ["a 'b' \"c\" $(exit) `d` \\$e \\", "it's!", "a'\nb"])
def test_and_pasted(ssh, word, capsys):
    via = Via(["env"]).then(ssh).then(Via(["nice"]))
    run_sync(["printf", "%s", word], via=via, cwd="/", dry_run=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert run_sync(["bash", "-c", line.removeprefix("+ ")]).stdout == word


def with_only(folder, tools, shell="bash"):
    """A remote machine that has no other programs."""
    folder.mkdir()
    for tool in tools.split():
        (folder / tool).symlink_to(need(tool))
    (folder / "sh").symlink_to(need(shell))
    return Via(["env", f"PATH={folder}"])


@pytest.fixture(params=["with /proc", "without /proc"])
def mac(request, tmp_path):
    """Its ``sh`` is bash, and it has no ``setsid``."""
    via = with_only(tmp_path / "bin", "cat dd grep sleep mv", os.environ.get("CUPRUM_BASH", "bash"))
    if request.param == "with /proc":
        return via
    hiding = [need("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if subprocess.run([*hiding, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return Via(hiding).then(via)


def test_without_setsid_half_an_input_is_still_not_committed(mac, tmp_path):
    consumer = shell('(trap "" TERM; cat >part && mv part final) <&0 | cat', pipefail=False)
    producer = shell("echo half; until [ -s part ]; do sleep 0.02; done; exit 1")
    with mac.connect() as web:
        assert run_sync(["cat"], via=web, input="whole").stdout == "whole"
        before = {each.pid for each in psutil.Process().children(recursive=True)}
        with pytest.raises(CommandFailed, match="stage 1"):
            run_sync(producer | consumer.replace(via=web), cwd=tmp_path, grace=0.1, drain=10)
    eventually(lambda: not any(map(alive, before)))
    assert not (tmp_path / "final").exists()


def test_without_setsid_the_program_can_be_interrupted_and_suspended(mac):
    script = shell("trap 'exit 7' INT; echo up; while :; do sleep 0.02; done", via=mac)
    with start(script, check=False, timeout=30) as process:
        process.ready_sync(line="up", timeout=30)
        for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGINT):
            process.signal(number)
        assert process.wait_sync().returncode == 7


@pytest.mark.parametrize("tool", ["setsid", "cat", "grep", "sleep", "sed", "base64", "mktemp"])
def test_any_other_missing_tool_is_named_before_the_program_starts(tmp_path, tool):
    tools = "setsid cat dd grep sleep env sed base64 fold tr mktemp rm bash"
    via = with_only(tmp_path / "bin", tools.replace(tool, ""), "dash")
    with pytest.raises((SpawnError, ConnectionFailed), match=f"needs {tool},"):
        with scope(via=via, cwd=tmp_path, timeout=30):
            if tool == "sed":
                run_sync(shell(": >ran"), inherit_env=False)
            elif tool in ("base64", "mktemp"):
                with shell_session() as sh:
                    sh.run_sync(": >ran")
            else:
                run_sync(shell(": >ran"))
    assert not (tmp_path / "ran").exists()


def test_a_session_keeps_its_state_with_a_base64_that_has_no_options(tmp_path):
    via = with_only(tmp_path / "bin", "setsid cat dd grep sleep fold tr mktemp rm bash")
    (base64 := tmp_path / "bin/base64").write_text(f"#!/bin/sh\n[ $# = 0 ] && {need('base64')} -w0")
    base64.chmod(0o755)
    with shell_session(via=via) as sh:
        sh.run_sync("printf -v x %09000d 1")
        assert sh.run_sync("echo ${#x}").stdout == "9000\n"


def test_a_sessions_cwd_may_start_at_the_remote_home(tmp_path):
    (tmp_path / "site").mkdir()
    with shell_session(via=Via(["env", f"HOME={tmp_path}"]), cwd="~/site") as sh:
        assert sh.run_sync("pwd").stdout == f"{tmp_path}/site\n" == f"{sh.cwd}\n"
        assert sh.run_sync("pwd", cwd="~").stdout == f"{tmp_path}\n"


def test_an_agent_that_hides_its_environment_is_admitted(tmp_path_factory):
    via = Via(["env"])
    if os.geteuid() == 0:  # Root may be allowed to read it.
        via = Via([need("setpriv"), "--reuid=65533", "--regid=65533", "--clear-groups"])
    agent = f'eval "$({need("ssh-agent")} -s -t 30)" >/dev/null; echo $SSH_AGENT_PID; exec sleep 40'
    with scope(via=via, cwd="/"), start(shell(agent), **PATIENT) as process:
        pid = next(iter(process.lines()))
        try:
            assert process.stop_sync().search_failed and alive(pid)
            with start(shell("echo up; exec sleep 40"), **PATIENT) as later:
                later.ready_sync(line="up", timeout=30)
                assert not later.stop_sync().search_failed  # The agent is older than this one.
        finally:
            os.kill(int(pid), signal.SIGTERM)  # It then removes its socket.


def test_a_stranger_that_is_exiting_is_not_taken_for_a_hidden_daemon():
    # The first process of a pid namespace cannot finish its exit until all the others are reaped.
    first = [need("unshare"), "-Urp", "sh", "-c", "sleep 30 >/dev/null 2>&1 & echo $!"]
    with start(shell("echo up; exec sleep 40"), via=Via(["env"]), **PATIENT) as process:
        process.ready_sync(line="up", timeout=30)
        if (made := subprocess.run(first, capture_output=True, text=True)).returncode:
            pytest.skip(f"needs user namespaces: {made.stderr}")
        stranger = psutil.Process(int(made.stdout))
        enter = [need("nsenter"), "-U", "-p", "-F", "--preserve-credentials", f"-t{stranger.pid}"]
        never_reaps = [*enter, "sh", "-c", "sleep 30 & echo; exec sleep 30"]
        with subprocess.Popen(never_reaps, stdout=subprocess.PIPE) as parent:
            try:
                parent.stdout.readline()
                # Until its exec, the shell could still reap its child.
                eventually(lambda: psutil.Process(parent.pid).name() == "sleep")
                stranger.kill()
                eventually(lambda: stranger.memory_info().vms == 0)
                assert not process.stop_sync().search_failed
                assert stranger.status() != psutil.STATUS_ZOMBIE
            finally:
                parent.kill()


def test_reports_and_spans_say_where_a_stage_ran(prefix, tmp_path):
    pipeline = cmd("true") | cmd("cat", via=prefix) | cmd("cat", via=prefix.then(Via(["nice"])))
    for result in (run_sync(pipeline), submit(pipeline, tmp_path / "run").wait_sync()):
        assert [s["via"] for s in result.to_dict()["stages"]] == [None, "env", "env, then nice"]
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from cuprum.otel import SpanObserver

    provider, exporter = sdk.TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with scope(observe=SpanObserver(provider)):
        run_sync(pipeline)
    places = [span.attributes.get("cuprum.via") for span in exporter.get_finished_spans()]
    assert places == [None, "env", "env, then nice"]


def test_a_timeout_while_connecting_says_that_the_program_never_started():
    with pytest.raises(TimeoutExpired, match="never started") as caught:
        run_sync(["true"], via=Via(["sh", "-c", "exec sleep 40"]), timeout=0.1)
    assert "stopped with" not in str(caught.value)


@pytest.mark.parametrize("number", range(11))
def test_whichever_of_our_remote_shells_is_killed_nothing_stays_or_is_committed(number, tmp_path):
    via = Via(["env"])
    options = {"cwd": tmp_path, "stdin": PIPE, "grace": 0.05, "drain": 1, "check": False}
    with via.connect() as web, start(shell(COMMIT), via=web, **options) as process:
        process.send_sync("half\n")
        eventually(lambda: written(tmp_path / "part"))
        (top,) = [p for p in psutil.Process().children() if "cuprum_line" in " ".join(p.cmdline())]
        theirs = [top, *top.children(recursive=True)]
        shells = []
        for each in theirs:
            with suppress(psutil.NoSuchProcess):  # The dd that passed the input on is just ending.
                shells += [each] * ("cuprum_line" in " ".join(each.cmdline()))
        assert len(shells) == 11
        sorted(shells, key=lambda each: each.pid)[number].kill()
        with suppress(ConnectionFailed, BrokenPipeError):
            process.send_sync(b"more" * 100_000, timeout=10)
            process.stop_sync()
    try:
        eventually(lambda: not any(alive(each.pid) for each in theirs))
        assert not (tmp_path / "final").exists()
    finally:
        for each in theirs:
            with suppress(psutil.NoSuchProcess):
                each.kill()

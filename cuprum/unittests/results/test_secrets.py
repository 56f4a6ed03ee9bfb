"""A secret is masked in every message, in whatever form it gets there."""

import json
import logging
import os
import pickle
import random
import re
import shlex
import subprocess
import urllib.parse

import pytest

import cuprum
from cuprum import Keep, Secret, cmd, run_sync, shell
from cuprum._command.display import escape
from cuprum._results.messages import command_of, message
from cuprum._run.observers import Observers
from cuprum.testing import Script

pytestmark = pytest.mark.hazard

AWKWARD = "Zq1 'Zq2\"Zq3\\Zq4\tZq5äZq6$Zq7\x1bZq8/Zq9😀Zq0"
TOKEN = "Zq1Zq2äZq3Zq4Zq5"


def failure(target, **options):
    with pytest.raises(cuprum.CuprumError) as caught:
        run_sync(target, **options)
    return str(caught.value)


def quote(world, script, secret, **options):
    world.on("job", script=script)
    return failure(["job", Secret(secret)], **options).partition("stderr | ")[2]


@pytest.mark.parametrize("encoding", ["latin-1", "ascii", "cp1252", "shift_jis", "gbk"])
@pytest.mark.parametrize("secret", [TOKEN, "Zq1…Zq2€", b"Zq1\xffZq2\xe4"])
def test_an_argument_that_comes_back_under_another_encoding(encoding, secret):
    text = failure(shell('echo "bad $1, sorry" >&2; exit 1', Secret(secret)), encoding=encoding)
    assert "| bad ***" in text and text.endswith(" sorry") and "Zq" not in text


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-be", "utf-8-sig", "utf-7"])
def test_a_secret_that_the_child_writes_in_the_runs_encoding(cuprum_world, encoding):
    script = Script().err(f"bad {TOKEN} here".encode(encoding)).exit(1)
    assert quote(cuprum_world, script, TOKEN, encoding=encoding) == "bad *** here"


QUOTINGS = [
    str,
    repr,
    ascii,
    escape,
    shlex.quote,
    re.escape,
    json.dumps,
    urllib.parse.quote,
    urllib.parse.quote_plus,
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: repr(text.encode()),
    lambda text: repr(re.escape(text)),
    lambda text: repr(shlex.quote(text)),
    lambda text: repr(json.dumps(text)),
    lambda text: escape(shlex.quote(text)),
    lambda text: subprocess.list2cmdline([text]),
    lambda text: text.encode().decode("latin-1"),
    lambda text: repr(text.encode().decode("latin-1")),
]


@pytest.mark.parametrize("secret", [AWKWARD, "Zq1'Zq2\\", "Zq1\nZq2\r\n", 'Zq1\\"Zq2'])
def test_a_message_is_masked_whatever_it_is_given(cuprum_world, secret):
    cuprum_world.on("job", script=Script().hang())
    with cuprum.start(["job", Secret(secret)], encoding="latin-1") as process:
        for quoted in QUOTINGS:
            for around in ("<{}>", '<"{}>', "<'{}>"):
                text = message(process._run.shared, quoted(around.format(secret)))
                assert "Zq" not in text and text.count("***") >= 2


@pytest.mark.parametrize("script", ['set -x; : "$1"', 'printf "%q\\n" "$1" >&2', "export -p >&2"])
def test_a_secret_that_bash_has_quoted(script):
    secret = Secret("Zq1 'Zq2\"Zq3\\Zq4$Zq5&Zq6,Zq7")
    text = failure(["bash", "-c", f"{script}; exit 1", "-", secret], env={"zz": secret})
    assert "Zq" not in text and "***" in text.partition("stderr |")[2]


def test_a_secret_that_is_cut_short_by_a_timeout(cuprum_world):
    for length in range(1, len(TOKEN.encode())):
        script = Script().err(b"using " + TOKEN.encode()[:length]).hang()
        assert quote(cuprum_world, script, TOKEN, timeout=1) == "using ***"


def test_a_secret_that_is_cut_by_keep(cuprum_world):
    script = Script().err(f"one {TOKEN} two").exit(1)
    for length in range(5, 4 + len(TOKEN.encode())):
        assert quote(cuprum_world, script, TOKEN, keep=Keep(tail=length)).endswith(
            "\n         | *** two"
        )
        assert quote(cuprum_world, script, TOKEN, keep=Keep(head=length)).endswith("| one ***")
    script = Script().err(TOKEN[:-2]).hang()
    assert quote(cuprum_world, script, TOKEN, keep=Keep(tail=5), timeout=1).endswith("| ***")


def test_a_secret_that_the_child_has_cut_itself(cuprum_world):
    script = Script().err(f"{TOKEN[-8:]} and {TOKEN[:8]}").exit(1)
    assert quote(cuprum_world, script, TOKEN) == "*** and ***"


def test_whole_output_is_not_masked_for_a_chance_likeness(cuprum_world):
    script = Script().err("error: bad token").exit(1)
    assert quote(cuprum_world, script, "token-of-error") == "error: bad token"


def test_a_secret_longer_than_what_is_quoted(cuprum_world):
    secret = random.Random(1).randbytes(10_000).hex()
    assert quote(cuprum_world, Script().err(f"{secret} no").exit(1), secret).endswith("*** no")


def test_the_messages_of_a_run_follow_its_secrets_as_they_grow(cuprum_world):
    cuprum_world.on("job", script=Script().hang())
    with cuprum.start(["job", "x" * 190 + TOKEN]) as process:
        plan = process._run.shared.plan
        assert "Zq" in command_of(plan) and "Zq" not in command_of(plan._replace(secrets={TOKEN}))


def test_a_secret_in_a_ready_pattern():
    with cuprum.start(shell("sleep 30", Secret(AWKWARD))) as process:
        for pattern in (re.escape(AWKWARD), re.compile(f"got {re.escape(AWKWARD)}")):
            with pytest.raises(TimeoutError, match=r"\*\*\*'") as caught:
                process.ready_sync(line=pattern, timeout=0.01)
            assert "Zq" not in str(caught.value)


def test_a_secret_in_a_path_that_cannot_be_used(tmp_path):
    path, true = tmp_path / AWKWARD, cmd("true", Secret(AWKWARD))
    texts = [failure(true, cwd=path), failure(true, stdin=path), failure(true | cmd(path))]
    assert [text for text in texts if "Zq" in text] == []


def test_a_secret_that_was_pasted_elsewhere_in_a_command_or_pipeline():
    login = cmd("login", Secret(AWKWARD), cwd=f"/{AWKWARD}", env={f"A{AWKWARD}": "1"})
    other = cmd("other", f"x{AWKWARD}", cwd=AWKWARD, env={"A": AWKWARD})
    script = shell(f"echo {shlex.quote(AWKWARD)}")
    targets = [login, login | other, other | login, script | login]
    assert [text for t in targets for text in (str(t), repr(t)) if "Zq" in text] == []


def test_a_secret_in_a_log_record(caplog):
    with cuprum.start(["true", Secret(AWKWARD)]) as process:
        Observers(process._run.shared, [])._log(logging.WARNING, f"met {OSError(AWKWARD)!r}")
    assert "met OSError('***')" in caplog.text


def test_text_joined_to_a_secret_is_shown_and_the_secret_is_not():
    token = Secret("hunter2")
    option, url = "--token=" + token, b"me:" + token + "@host/" + Secret("path")
    assert (str(option), repr(url)) == ("--token=***", "Secret(me:***@host/***)")
    assert str(cmd("login", option, env={"URL": url})) == (
        "env 'URL=me:***@host/***' login '--token=***'"
    )
    assert run_sync(["echo", option, url]).stdout == "--token=hunter2 me:hunter2@host/path\n"
    text = failure(shell('echo "${1#*=} is a bad --token" >&2; exit 1', option))
    assert text.endswith("'--token=***'` exited with code 1\n  stderr | *** is a bad --token")


def test_joined_secrets_are_values():
    token = Secret("x")
    assert (
        ("a" + token) + "b" == "a" + (token + "b") == pickle.loads(pickle.dumps("a" + token + "b"))
    )
    assert len({"a" + ("b" + token), "ab" + token, Secret("abx"), "" + token, token}) == 3
    assert (str("x=" + token), repr("\n" + token)) == ("***=***", r"Secret(\n***)")
    with pytest.raises(TypeError):
        token + 1
    with pytest.raises(ValueError, match="NUL"):
        cmd("echo", "\0" + token)
    with pytest.raises(TypeError):
        os.fspath("/" + token)

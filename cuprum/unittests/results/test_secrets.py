"""A secret is masked in every message, in whatever form it gets there."""

import base64
import copy
import dataclasses
import html
import http.server
import json
import logging
import os
import pickle
import random
import re
import shlex
import shutil
import subprocess
import sys
import threading
import urllib.parse

import pytest

import cuprum
from cuprum import Keep, Secret, cmd, run_sync, shell
from cuprum._command.display import escape
from cuprum.testing import Script
from cuprum.unittests.support import GENEROUS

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
    html.escape,
    lambda text: html.escape(json.dumps(text)),
    lambda text: text.encode("ascii", "xmlcharrefreplace").decode(),
    lambda text: urllib.parse.quote(urllib.parse.quote(text)),
    lambda text: urllib.parse.quote(json.dumps(text)),
    lambda text: repr(json.dumps(json.dumps(text))),
    lambda text: shlex.quote(shlex.quote(text)),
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
    cuprum_world.on("job", script=Script().exit(0))
    for quoted in QUOTINGS:
        for around in ("<{}>", '<"{}>', "<'{}>"):
            command = cmd("job", Secret(secret), quoted(around.format(secret)), ok_codes=[1])
            text = failure(command, encoding="latin-1")
            assert "Zq" not in text and text.count("***") >= 2


@pytest.mark.parametrize("script", ['set -x; : "$1"', 'printf "%q\\n" "$1" >&2', "export -p >&2"])
def test_a_secret_that_bash_has_quoted(script):
    secret = Secret("Zq1 'Zq2\"Zq3\\Zq4$Zq5&Zq6,Zq7")
    text = failure(["bash", "-c", f"{script}; exit 1", "-", secret], env={"zz": secret})
    assert "Zq" not in text and "***" in text.partition("stderr |")[2]


HIGHLIGHT = 'echo "key=$1." | grep --color=always "$2"'
LONG_TOKEN = "".join(f"Zq{number:02}" for number in range(25))


@pytest.mark.parametrize(
    ("secret", "part"), [(TOKEN, "Zq3"), (LONG_TOKEN, "Zq20"), ("Zq1Zq2 Zq3 Zq4", "q3")]
)
@pytest.mark.parametrize("pty", [False, True])
def test_a_secret_that_grep_has_coloured(run, secret, part, pty):
    with pytest.raises(cuprum.CommandFailed) as caught:
        run(shell(f"{HIGHLIGHT} >&2; exit 1", Secret(secret), part), pty=pty)
    assert str(caught.value).endswith(" | key=***.")
    assert caught.value.result.excerpt(stream="both") == "key=***.\n"


def test_a_coloured_secret_in_the_stdout_of_a_failed_wait(loop):
    command = shell(f"{HIGHLIGHT}; cat", Secret(TOKEN), "Zq3")
    quoted = r"\n  stdout \| key=\*\*\*\.$"

    async def main():
        async with cuprum.start(command, stdin=cuprum.PIPE) as process:
            await process.expect("key=", timeout=GENEROUS)
            with pytest.raises(TimeoutError, match=quoted):
                await process.expect("never", timeout=0.01)

    loop(main)
    with cuprum.start(command, stdin=cuprum.PIPE) as process:
        process.expect_sync("key=", timeout=GENEROUS)
        with pytest.raises(TimeoutError, match=quoted):
            process.expect_sync("never", timeout=0.01)


def test_a_coloured_secret_through_via(run):
    command = shell(f"{HIGHLIGHT} >&2; exit 1", Secret(TOKEN), "Zq3")
    with pytest.raises(cuprum.CommandFailed, match=r"\| key=\*\*\*\.$"):
        run(command, via=cuprum.Via(["env"]))


@pytest.mark.parametrize("stream", [1, 2])
def test_a_coloured_secret_that_a_client_has_printed(run, stream, tmp_path):
    (log := tmp_path / "log").write_text(f"key={TOKEN}.\n")
    client = ["sh", "-c", f'grep --color=always Zq3 "$0" >&{stream}; exit 255', str(log)]
    with pytest.raises(cuprum.ConnectionFailed, match=r"\| key=\*\*\*\.$"):
        run(["true", Secret(TOKEN)], via=cuprum.Via(client))


def test_a_coloured_secret_that_is_cut_at_any_byte(cuprum_world):
    written = "(XY\x1b[01;31m\x1b[KZZ\x1b[m\x1b[KYX)"
    script = Script().err(written).exit(1)
    for length in range(1, len(written)):
        for keep in (Keep(head=length), Keep(tail=length)):
            assert not set("XYZ") & set(quote(cuprum_world, script, "XYZZYX", keep=keep))


def test_a_message_shows_a_redrawn_line_as_it_ended(run):
    script = r"printf '10%%\r99%%\nZq1?\bZq2\n\033[31mfailed\033[m\n' >&2; exit 1"
    with pytest.raises(cuprum.CommandFailed) as caught:
        run(shell(script, Secret("Zq1Zq2")))
    assert re.findall(r" \| (.*)", str(caught.value)) == ["99%", "***", "failed"]


@pytest.mark.parametrize("via", [None, cuprum.Via(["env"])], ids=["here", "via"])
def test_a_passphrase_that_a_shell_has_split(run, via):
    lines = []
    command = shell("printf '<%s>' $1 >&2; echo $1; exit 1", Secret("correct  horse\tstaple"))
    with pytest.raises(cuprum.CommandFailed) as caught:
        run(command, via=via, on_line=lines.append)
    assert str(caught.value).endswith("| <***><horse><***>")
    assert sorted(lines) == ["***", "<***><horse><***>"]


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


@pytest.mark.parametrize("pty", [False, True])
@pytest.mark.parametrize("letter", [b"Zq", "Zqä".encode(), b"Zq\xff"])
def test_a_very_long_secret_is_masked_as_it_is_written(run, letter, pty, tmp_path):
    secret = b"\n".join(b"%b%d" % (letter, number) * 9 for number in range(300))
    (path := tmp_path / "copy").write_bytes(secret)
    script = '{ cat "$1"; echo " one"; sed -n 7p "$1"; echo two; } >&2; exit 1'
    lines = []
    with pytest.raises(cuprum.CommandFailed) as caught:
        run(shell(script, path), env={"KEY": Secret(secret)}, on_line=lines.append, pty=pty)
    copied = pickle.loads(pickle.dumps(caught.value.result))
    for text in (str(caught.value), copied.excerpt(stream="both"), "\n".join(lines)):
        shown = text.rpartition("exited with")[2]
        assert "Zq" not in shown and "*** one" in shown and "two" in shown


def test_a_very_long_secret_that_is_cut_anywhere(cuprum_world):
    secret = random.Random(2).randbytes(5000).hex()
    script = Script().err(f"({secret})").exit(1)
    for length in range(2, 140, 3):
        assert quote(cuprum_world, script, secret, keep=Keep(tail=length)).endswith("| ***)")
        assert quote(cuprum_world, script, secret, keep=Keep(head=length)).endswith("| (***")


@pytest.mark.parametrize(("length", "is_masked"), [(8192, True), (8193, False)])
def test_the_size_past_which_only_the_literal_text_is_masked(run, length, is_masked):
    secret = random.Random(3).randbytes(length).hex()[:length]
    text = run(["base64"], input=Secret(secret)).excerpt()
    assert ("***" in text) == is_masked


def test_the_messages_of_a_run_follow_its_secrets_as_they_grow():
    command = shell("cat; exit 1", "x" * 150 + TOKEN * 5)
    assert "Zq" in failure(command)
    assert "Zq" not in failure(command, input=iter([Secret(TOKEN)]))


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
    with caplog.at_level(logging.DEBUG, "cuprum"):
        run_sync(["true", Secret(AWKWARD), f"met {OSError(AWKWARD)!r}"])
    assert "met OSError(" in caplog.text and "Zq" not in caplog.text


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


@pytest.mark.parametrize("template", ["password '{}'", "{:>20}", "{:s}"])
def test_a_secret_cannot_be_formatted(template):
    for secret in (Secret(TOKEN), "--token=" + Secret(TOKEN)):
        with pytest.raises(TypeError, match=r"join it with \+") as caught:
            template.format(secret)
        assert "Zq" not in str(caught.value)


def test_a_secret_that_is_converted_to_text_gives_stars():
    secret = Secret(TOKEN)
    assert f"{secret!s:>4} {secret!r} {[secret]}" == " *** Secret(***) [Secret(***)]"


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


def test_a_secret_is_immutable():
    secret = Secret("x")
    with pytest.raises(AttributeError):
        secret._parts = ()
    with pytest.raises(AttributeError):
        del secret._parts
    assert copy.deepcopy(secret) == secret != "x"


@pytest.mark.parametrize("take_apart", [dataclasses.asdict, dataclasses.astuple])
def test_taking_a_value_apart_shows_no_secret(take_apart):
    secret = Secret(TOKEN)
    command = cmd("true", "-t" + secret, cuprum.as_file(secret), env={"T": secret})
    for value in (command, command | command, run_sync(command)):
        text = repr(take_apart(value))
        assert "***" in text and "Zq" not in text


def needing(program, script):
    missing = pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")
    return pytest.param(script, marks=missing)


def excerpt_of(script, secret, *args, **options):
    return run_sync(shell(script, Secret(secret), *args), **options).excerpt(100_000, "both")


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize(
    "script",
    [
        *[
            needing("node", f"node -p '{function}(process.argv[1])' \"$1\"")
            for function in ("encodeURIComponent", "escape", "JSON.stringify", "util.inspect")
        ],
        *[
            needing("jq", f"jq -nr --arg s \"$1\" '$s | {formats}'")
            for formats in ("@uri", "@html", "@sh", "[.] | @csv", "@json | @json", "@json | @uri")
        ],
        needing("jq", "jq -na --arg s \"$1\" '$s'"),
        needing("bash", """bash -xc ': "$1"' - "$1" """),
        needing("bash", """bash -c 'printf %q "$1"' - "$1" """),
        needing("bash", """bash -c 'x=$1; declare -p x' - "$1" """),
        needing("ls", 'ls "$1" || true'),
    ],
)
def test_a_secret_that_a_real_program_has_escaped(script, locale):
    for secret in (AWKWARD, "Zq1@Zq2!Zq3<Zq4&Zq5 Zq6'Zq7", "Zq1\nZq2ä\n\nZq3"):
        text = excerpt_of(script, secret, env={"LC_ALL": locale})
        assert "Zq" not in text and text.count("***") == 1


@pytest.mark.skipif(not shutil.which("base64"), reason="base64 is not installed")
@pytest.mark.parametrize("pty", [False, True])
@pytest.mark.parametrize("then", ["cat", "tr +/ -_"])
def test_a_secret_at_any_place_in_wrapped_base64(then, pty):
    """The zero bytes around the secret become A, and one digit at each end is of both."""
    script = f"""for n in $(seq 30 62); do
        {{ head -c $n /dev/zero; printf %s "$1"; head -c 9 /dev/zero; }} | base64 | {then}; echo ,
    done"""
    *encodings, _ = excerpt_of(script, "???>>>~~~hunter2ä", pty=pty).replace("\n", "").split(",")
    assert len(encodings) == 33
    assert [each for each in encodings if not re.fullmatch(r"A+.?\*\*\*.?A+=*", each)] == []


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("user", ["al", "bob", "carl"])
def test_the_password_in_curls_basic_header(user):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout = 30
        serving = threading.Thread(target=server.handle_request)
        serving.start()
        url = f"http://127.0.0.1:{server.server_port}/"
        text = excerpt_of('curl -qsv --noproxy "*" -u "$2:$1" "$3"', TOKEN, user, url)
        serving.join()
    shown = re.search(r"Authorization: Basic (\w+)\*\*\*\n", text)[1]
    assert len(shown) == len(base64.b64encode(f"{user}:".encode()).rstrip(b"="))


def test_the_base64_of_a_very_short_secret_is_not_looked_for():
    assert base64.b64encode(b"j\xe9e") == b"aull"
    assert excerpt_of("echo faullty", b"j\xe9e") == "faullty\n"


def test_only_the_longer_lines_of_a_secret_count_alone():
    secret = json.dumps({"key": "hunter2", "n": [12345, 67890]}, indent=2)
    script = """echo '{ [ 12345, 67890 ] } "n": [' '"key": "hunter2",'; echo "$1" """
    for pty in (False, True):
        assert excerpt_of(script, secret, pty=pty) == '{ [ *** 67890 ] } "n": [ ***\n***\n'


def test_a_short_secret_counts_without_the_blanks_around_it():
    assert excerpt_of("echo pin 1234.", "1234\n") == "pin ***.\n"


def test_a_thousand_secrets():
    rng = random.Random(0)
    secrets = [rng.randbytes(16).hex() for _ in range(1000)]
    output = []
    command = cmd("printf", r"<%s>\n", *map(Secret, secrets))
    result = run_sync(command, on_line=output.append, mask_output=True)
    assert output == result.excerpt(10_000).splitlines() == ["<***>"] * 1000


@pytest.mark.parametrize(
    "written", [urllib.parse.quote(AWKWARD), "Zq1'$'\\303\\244''Zq2", "WnExw6RacTI="]
)
def test_an_escaped_secret_that_is_cut_at_any_byte(cuprum_world, written):
    cuprum_world.on("job", script=Script().err(f"({written})").exit(1))
    command = cmd("job", Secret(AWKWARD), Secret("Zq1äZq2"))
    for length in range(2, len(written) + 1):
        assert failure(command, keep=Keep(tail=length)).endswith("| ***)")
        assert failure(command, keep=Keep(head=length)).endswith("| (***")


def test_a_program_without_secrets_does_not_load_the_matcher():
    code = """if True:
        import sys, cuprum
        for word in ("plain", cuprum.Secret("hidden")):
            cuprum.run_sync(["echo", word], echo=True, mask_output=True).excerpt()
            print("cuprum._command.matcher" in sys.modules)
    """
    assert run_sync([sys.executable, "-c", code]).stdout.split() == [
        "plain",
        "False",
        "***",
        "True",
    ]

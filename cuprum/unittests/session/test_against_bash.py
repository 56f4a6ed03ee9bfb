"""Generated sequences of scripts give what one real bash gives for the same sequence."""

import os
import shlex
import subprocess
import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum import shell_session

values = st.text("ab '\"\\$`*\n\té\x01\x7f", max_size=5).map(shlex.quote)
CHANGES = [
    "{name}={value}", "export {name}={value}", "export -n {name}", "unset {name}",
    "{name}+={value}", "list+=({value})", "unset 'list[0]'", "declare -A map",
    "declare -A map; map[k{name}]={value}", "declare -i n; n+=2", "declare -l low; low=A{value}",
    "{name}() {{ printf %s {value} \"$@\"; }}", "unset -f {name}",
    "alias say_{name}='echo {name}'", "unalias -a", "mkdir -p {name} && cd {name}",
    "cd - >/dev/null", "cd \"$ROOT\"", "umask 027", "set -f", "set +f", "set -o pipefail", "set -C",
    "set -a", "set +a",
    "shopt -s nullglob dotglob", "shopt -u nullglob", "IFS=:", "(exit 3)", "false | true",
]  # fmt: skip
QUESTIONS = [
    "declare -p x y list map n low IFS", "declare -f x y", "printenv x y", "x arg", "say_x",
    "echo \"${{PWD#$ROOT}}\" \"${{OLDPWD#$ROOT}}\"", "umask", "echo *", "alias",
    "shopt -p nullglob", "set +o",
]  # fmt: skip
lines = st.builds(
    lambda line, name, value: line.format(name=name, value=value),
    st.sampled_from(CHANGES + QUESTIONS),
    st.sampled_from("xy"),
    values,
)
scripts = st.lists(lines, min_size=1, max_size=5).map("\n".join)
EVERY_QUESTION = "\n".join(QUESTIONS).format()


def in_one_bash(sequence, env):
    program = "shopt -s expand_aliases\n"
    program += "".join(f"{script}\nprintf '\\0%d\\0' $?\n" for script in sequence)
    done = subprocess.run(["bash", "-c", program], capture_output=True, cwd=env["ROOT"], env=env)
    parts = done.stdout.split(b"\0")
    return list(zip(parts[::2], map(int, parts[1::2]), strict=False))


def in_a_session(sequence, env):
    with shell_session(cwd=env["ROOT"], env=env, inherit_env=False, check=False) as sh:
        return [(each.stdout_bytes, each.returncode) for each in map(sh.run_sync, sequence)]


@settings(
    derandomize=True, deadline=None, max_examples=int(os.environ.get("CUPRUM_DIFFERENTIAL", 40))
)
@given(st.lists(scripts, min_size=1, max_size=6))
def test_a_session_agrees_with_one_bash(sequence):
    answers = []
    for way in (in_one_bash, in_a_session):
        with tempfile.TemporaryDirectory() as root:
            env = {"ROOT": root, "PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}
            answers.append(way([*sequence, EVERY_QUESTION], env))
    assert answers[0] == answers[1]

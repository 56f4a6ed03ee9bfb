"""Sequences of scripts give what one long-lived bash gives for the same sequence."""

import os
import shlex
import subprocess
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum import shell_session
from cuprum.unittests.session.versions import bash_version
from cuprum.unittests.support import GENEROUS

values = st.text("ab '\"\\$`*\n\té\x01\x7f", max_size=5).map(shlex.quote)
QUIET = ">/dev/null 2>&1"
CHANGES = [
    "{name}={value}", "export {name}={value}", "export -n {name}", "unset {name}",
    "{name}+={value}", "list+=({value})", "unset 'list[0]'", "declare -A map",
    "declare -A map; map[k{name}]={value}", "declare -i n; n+=2", "declare -l low; low=A{value}",
    "{name}() {{ printf %s {value} \"$@\"; }}", "unset -f {name}", "export -f {name}",
    "{name}() {{ cat <<END\n$1 }}\n{name} () \nEND\n}}", "cat <<'END'\n$! $? {name}\nEND",
    "alias say_{name}='echo {name}'", "unalias -a", "mkdir -p {name} && cd {name}",
    "cd - >/dev/null", "cd \"$ROOT\"", "umask 027", "set -f", "set +f", "set -o pipefail", "set -C",
    "set -a", "set +a", "set -E", "set +E", "set -v", "set -x", "set +xv", "set -- {value} {name}",
    "shift", "mkdir -p {name}; pushd {name} >/dev/null", "popd >/dev/null",
    "shopt -s nullglob dotglob", "shopt -u nullglob", "IFS=:", "unset IFS", "(exit 3)",
    "false | true", "false", "false && true",
    "trap 'echo bye $?' EXIT", "trap - EXIT", "trap 'echo failed $?' ERR", "trap - ERR",
    "trap 'echo {name}' USR1", "trap '' USR2", "trap - USR1 USR2",
    "(trap 'echo sub' EXIT; exit 2)", "{name}() {{ trap 'echo back; trap - RETURN' RETURN; }}",
    f"(exit 4) {QUIET} & job=$!", f"(sleep .05; exit 5) {QUIET} & job=$!",
    f"true | (sleep .05; exit 6) {QUIET} & job=$!",
    "[ -z \"$job\" ] || wait \"$job\"; echo $?; job=",
    "wait; job=", "hash -p /bin/echo {name}", "hash -r", "PATH=$PATH", "set +B", "set -T",
    "[[ {name}1 =~ (.)([0-9]) ]]", "shopt -s lastpipe", "shopt -u sourcepath",
]  # fmt: skip
QUESTIONS = [
    "echo $?", "declare -p x y list map n low IFS", "declare -f x y", "printenv x y", "x arg",
    "say_x", "echo \"${{PWD#$ROOT}}\" \"${{OLDPWD#$ROOT}}\"", "umask", "echo *", "alias",
    "shopt -p nullglob", "set +o", "printf '[%s]' \"$@\"", "echo \"${{DIRSTACK[@]#$ROOT}}\"",
    "trap -p EXIT ERR USR1 USR2", "hash -t x", "shopt -p", "echo ${{BASH_COMPAT-unset}}",
]  # fmt: skip
lines = st.builds(
    lambda line, name, value: line.format(name=name, value=value),
    st.sampled_from(CHANGES + QUESTIONS),
    st.sampled_from("xy"),
    values,
)
scripts = st.lists(lines, min_size=1, max_size=5).map("\n".join)
endings = st.sampled_from(["exit", "exit 7", "f() { exit 8; }; f", "set -e; false; echo later"])
EVERY_QUESTION = "\n".join([*QUESTIONS, '[ -z "$job" ] || [ "$job" = "$!" ]']).format()


def in_one_bash(sequence, env):
    """The last script ends the shell. The lines between scripts pass the status on, unseen."""
    report = "{ report && :; } 2>/dev/null"
    program = "shopt -s expand_aliases\n"
    program += """report() { local s="$?"; printf '\\0%d\\0' "$s"; return "$s"; }\n"""
    program += f"\n{report}\n".join(sequence)
    done = subprocess.run(["bash", "-c", program], capture_output=True, cwd=env["ROOT"], env=env)
    parts = [*done.stdout.split(b"\0"), done.returncode]
    return list(zip(parts[::2], map(int, parts[1::2]), strict=True))


def in_a_session(sequence, env):
    options = {"inherit_env": False, "check": False, "timeout": GENEROUS, "drain": 0.05}
    with shell_session(cwd=env["ROOT"], env=env, **options) as sh:
        return [(each.stdout_bytes, each.returncode) for each in map(sh.run_sync, sequence)]


def assert_they_agree(sequence):
    answers = []
    for way in (in_one_bash, in_a_session):
        with tempfile.TemporaryDirectory() as root:
            env = {"ROOT": root, "PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}
            answers.append(way(sequence, env))
    assert answers[1] == answers[0]


@settings(
    derandomize=True, deadline=None, max_examples=int(os.environ.get("CUPRUM_DIFFERENTIAL", 15))
)
@given(st.lists(scripts, min_size=1, max_size=6), endings)
def test_a_session_agrees_with_one_bash(sequence, ending):
    assert_they_agree([*sequence, EVERY_QUESTION, ending])


LATER = f"(sleep .3; exit 3) {QUIET} &"
# This job is still running when the next script begins, however slow the machine.
AWAIT_GO = "for n in {1..999}; do [ -e go ] && break; sleep .02; done; sleep .3"
AFTER_GO = f"({AWAIT_GO}; exit 3) {QUIET} &"
SEQUENCES = {
    "status": ["false", "echo $?; (exit 9)", "echo $?"],
    "errtrace": ["set -E; trap 'echo failed' ERR", "f() { false; :; }; f", "trap - ERR", "f"],
    "stack": ["pushd /usr >/dev/null; pushd /etc >/dev/null", "dirs +1; popd >/dev/null; pwd"],
    "wait for a pid": [f"{LATER} pid=$!", "wait $pid"],
    "wait for the last job": [LATER, "echo '$!' \\$!; wait \"$!\""],
    "wait for a number": [f"sleep 30 {QUIET} & {AFTER_GO}",
                          ": >go; wait %2; echo $?; kill %1; wait %1"],
    "wait for all": [f"(sleep .3; touch a) {QUIET} &", f"touch b {QUIET} & wait; ls"],
    "wait for any": [f"sleep 30 {QUIET} & {AFTER_GO}", ": >go; wait -n; echo $?; kill %1"],
    "wait for a job that has ended": ["(exit 3) & a=$!; (exit 4) & sleep .2", "wait $a"],
    "several end at once": [f"for n in 1 2 3 4; do (sleep .2; exit $n) {QUIET} & p+=($!); done",
                            "for n in 3 0 2 1; do wait ${p[n]}; echo $?; done"],
    "jobs": [f"sleep 30 {QUIET} &", f"sleep 31 {QUIET} & jobs; kill %1 %2; wait", "jobs"],
    "sourced": [f"echo '{LATER} pid=$!' | tr X '\\46' >f".replace("&", "X"), ". ./f", "wait $pid"],
    "disown": [f"sleep 2 {QUIET} &", "disown; jobs; wait"],
    "exit trap": ["touch f; trap 'rm f; echo bye $?' EXIT", "ls", "exit 3"],
    "exit trap that exits": ["trap 'exit 5' EXIT", "exit 3"],
    "errexit spares a list": ["trap 'echo bye' EXIT; set -e; false && true", "echo $?",
                              "false; echo no"],
    "signal trap": ["trap 'echo got' USR1", "kill -USR1 $$; trap"],
    "return trap": ["f() { trap 'echo out' RETURN; echo in; }", "f; trap - RETURN; echo end"],
    "seconds": ["SECONDS=500", "echo $((SECONDS / 100))"],
    "nameref": ["a=1; b=2", "unset a; declare -n a=b", "a=3; echo $b", "declare -p a b"],
    "readonly": ["a=(1 2); b=1", "readonly a b; c=3", "declare -p a b c"],
    "own wait": [f"wait() {{ echo mine; }}; true {QUIET} &", "wait", "wait"],
    "hash table": ["mkdir 'a b' c; PATH=$ROOT/c:$ROOT/a\\ b:$PATH; ln -s /bin/pwd 'a b/p'; p -P >f",
                   "ln -s /bin/false c/p", "p >f; echo $?; hash -r", "p"],
    "no braces": ["set +B; trap 'echo got' USR1", "echo {a,b}; trap; kill -USR1 $$"],
    "last match": [f"[[ ab =~ (a)b ]]; sleep .1 {QUIET} &", "echo ${BASH_REMATCH[1]}"],
    "many variables": ["for n in {1..300}; do declare v$n=$n; done", "unset v1; v2=b; new=c",
                       "echo ${v1-unset} $v2 $v300 $new"],
    "many functions": ['for n in {1..300}; do eval "f$n() { echo $n; }"; done; readonly -f f4',
                       "unset -f f1; f2() { echo b; }; new() { :; }; export -f f3 new", "f2",
                       "type -t f1; f2; f300; declare -Fx; declare -Fr"],
    "defaults": ["unset TERM PS4 HOSTNAME; export -n SHLVL",
                 "echo ${TERM-no} ${PS4-no} ${HOSTNAME-no}; printenv SHLVL"],
    "exported options": ["export SHELLOPTS; set -f", "bash -c 'echo /*'", "bash -c 'echo /*'"],
    "digits in IFS": ["IFS=0123456789", "(exit 12)", f'echo "$?"; trap : INT; (exit 3) {QUIET} &',
                      'wait "$!"'],
    "substitution": ["cat <(echo a)", "x=1", '[ "$!" -gt 0 ]'],
    "control characters": ["a=$'\\1\\1\\177'; b=(\"$a\"); f() { echo '\1\x7f'; }", ":",
                           'printf %s "$a" "${b[0]}"; f'],
    "a pipeline as a job": [f"sleep 30 {QUIET} | sleep  '31' {QUIET} &", "kill %1; wait; jobs"],
    "a job of several lines": [f"{{ {AWAIT_GO}\n: '\n[2]+ x\n | 3'; exit 3; }} {QUIET} &",
                               ": >go; wait %1"],
    "nounset": ["set -u; trap : USR1 EXIT", AFTER_GO,
                "jobs -p | wc -l; : >go; wait $!; echo $?; wait; trap"],
}  # fmt: skip


@pytest.mark.parametrize("sequence", SEQUENCES.values(), ids=SEQUENCES)
def test_so_does_each_of_these(sequence):
    if "wait -n" in sequence[-1] and bash_version() < (4, 3):
        pytest.skip("this bash has no `wait -n`")
    ends = "exit" in sequence[-1].split()[:1] or "echo no" in sequence[-1]
    assert_they_agree(sequence if ends else [*sequence, "exit"])

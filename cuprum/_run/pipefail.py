"""Turns ``pipefail`` on for a :func:`shell` script, so that any stage of a pipeline can fail it.

Only the text that the real ``/bin/sh`` is given changes. Whatever shows or matches a command keeps
the user's own script, and so does a simulation, which starts no shell.
"""

import re
import shlex

from cuprum._command.command import Command, spec_of
from cuprum._engine.plan import Route, StagePlan
from cuprum._system.engines import current_engine

# This code finds a shell that has pipefail, and has it run the script. /bin/sh makes the choice and
# not Python, since the script may run on a remote machine. Line by line:
# 1. Put the script in front of its own arguments.
# 2. Use /bin/sh if it has pipefail. ``command`` keeps an unknown option from ending the shell.
# 3. Debian 12's dash lacks pipefail. If there is no bash either, run the script without it.
# 4. Otherwise use bash, made to behave like dash. Without --posix, bash would run on after
#    ``. missing`` and drop ``set -e`` inside ``$(...)``. Without --norc, it would read ~/.bashrc
#    under sshd. The function makes ``echo`` expand backslash escapes, as dash's does.
_CHOOSE_SHELL = """set -- {script} "$0" "$@"
command set -o pipefail 2>/dev/null && exec /bin/sh -o pipefail -c "$@"
[ -x /bin/bash ] || exec /bin/sh -c "$@"
exec /bin/bash --posix --norc -o pipefail -c 'echo() {{ command echo -e "$@"; }}; '"$@"
"""

# In ``sort | head``, sort is killed by SIGPIPE (status 141) when head leaves. As in cuprum's own
# pipelines, that should count as a success. This trap *excuses* a stage: it turns 141 into 0 if the
# stage's reader has really left.
# - Each stage gets its own trap, because a script's status is only that of its rightmost failure.
# - A shell can learn that the reader has left only by writing, hence the ``echo``. So a stage that
#   failed because of some other broken pipe adds a newline to its output.
# - ``echo`` is in a subshell, so that its SIGPIPE does not kill the shell that has the trap.
# - It is a trap, and not ``stage || ...``, which would turn ``set -e`` off inside the stage.
# - The redirections keep our commands out of the output of ``set -x``.
_EXCUSE_SIGPIPE = "{ trap '{ [ $? != 141 ] || (echo) || exit 0; } 2>/dev/null' EXIT; } 2>/dev/null"

# ``_OPAQUE`` matches the pieces of a script in which ``|``, ``;`` and ``&`` are not operators:
# comments, escapes, quoted strings and simple expansions. It does not match anything that nests.
_EXPANSION = r"""\$(?:\{[^'"`\\(){}]*\}|\([^'"`\\(){}|#<]*\)|[#$])"""
_OPAQUE = re.compile(
    rf"""
    (?P<comment> (?:^|[ \t\n]) \#[^\n]* )
    | \\. | [<>]& | {_EXPANSION}
    | (?<!\$) '[^']*'
    | " (?: \\. | {_EXPANSION} | \$(?![({{]) | [^"`\\$] )*+ "
    """,
    re.VERBOSE | re.DOTALL,
)
# The next three patterns read a script's *outline*, a copy in which those pieces are blanked out.
# This one finds syntax that we could not follow without a parser.
_NEEDS_A_PARSER = re.compile(r"""['"`\\(){}#]|<<|>\||[$\[]\[""")
# This one matches a script that ends with a pipeline, and has no other.
_LAST_PIPELINE = re.compile(
    r"""
    (?: (?:[^|]|\|\|)* (?:[;\n]|&&|\|\|) )?
    (?P<stages> [^|;&\n]++ (?: \| \s*+ [^|;&\n]++ )++ ) [;\s]*
    """,
    re.VERBOSE,
)
# To excuse a stage, we put it in a subshell. That is wrong if its first word belongs to a larger
# construct, or if it asks about the shell's jobs or traps, which the subshell would change.
_KEYWORD = re.compile(r"(?:^|\|)[\s~]*(?:!|time|coproc|done|fi|esac|jobs|trap)(?![\w./-])")
# Our trap would also change what ``$?``, ``$_`` and ``$PIPESTATUS`` say about the last command.
_ASKS_ABOUT_LAST_COMMAND = re.compile(r"\$\{?(?:\?|_\b|PIPESTATUS)")


def with_pipefail(stage: StagePlan, command: Command) -> StagePlan:
    """The stage with its script wrapped to turn ``pipefail`` on, if the command asks for that.

    Only the script's text changes, so every other argument keeps its index in ``argv``.
    """
    if not spec_of(command).pipefail:
        return stage
    # A simulation is not threaded. It starts no shell, and matches the script as it was written.
    argv = argv_with_pipefail(stage) if current_engine().threaded else stage.argv
    return stage._replace(argv=argv, pipefail=True)


def argv_with_pipefail(stage: StagePlan) -> tuple[str, ...]:
    program, option, script, *args = stage.argv
    script = _excusing_broken_pipes(script, stage.descriptors[1].route is Route.TO_PIPE)
    return program, option, _CHOOSE_SHELL.format(script=shlex.quote(script)), *args


def _excusing_broken_pipes(script: str, feeds_a_stage: bool) -> str:
    """Make ``sort | head`` work, if the script plainly ends with its only pipeline.

    Any other script comes back unchanged, and so a broken pipe fails it.

    The script's last stage is excused only if ``feeds_a_stage``, which means that the script writes
    to the next stage of a cuprum pipeline. cuprum excuses such a script's 141 in any case, so a 141
    from its last stage would hide the failure of an earlier one.
    """
    outline = _OPAQUE.sub(lambda piece: ("\n" if piece["comment"] else "~") * len(piece[0]), script)
    found = None if _NEEDS_A_PARSER.search(outline) else _LAST_PIPELINE.fullmatch(outline)
    if found is None or _KEYWORD.search(found["stages"]):
        return script
    start, end = found.span("stages")
    if _ASKS_ABOUT_LAST_COMMAND.search(script, start):
        return script
    pieces = re.compile(r"[^|]+").finditer(outline, start, end)
    stages = [script[piece.start() : piece.end()] for piece in pieces]
    count = len(stages) if feeds_a_stage else len(stages) - 1
    stages[:count] = [f"{{ {_EXCUSE_SIGPIPE}; ({stage}); }}" for stage in stages[:count]]
    return script[:start] + "|".join(stages) + script[end:]

"""Turns ``pipefail`` on for a :func:`shell` script, so that any stage of a pipeline can fail it.

Only the text that the real ``/bin/sh`` is given changes. Whatever shows or matches a command keeps
the user's own script, and so does a simulation, which starts no shell.
"""

import re
import shlex

from cuprum._command.command import Command
from cuprum._engine.plan import Route, StagePlan
from cuprum._system.engines import current_engine

# /bin/sh itself chooses the shell, since it may be that of a remote machine. ``command`` keeps an
# unknown option from ending it. Debian 12's dash lacks pipefail, so there bash stands in. Without
# --posix, bash would run on after ``. missing`` and drop ``set -e`` inside ``$(...)``. Without
# --norc, it would read ~/.bashrc under sshd. The function gives its echo the escapes of dash's.
_CHOOSE_SHELL = """set -- {script} "$0" "$@"
command set -o pipefail 2>/dev/null && exec /bin/sh -o pipefail -c "$@"
[ -x /bin/bash ] || exec /bin/sh -c "$@"
exec /bin/bash --posix --norc -o pipefail -c 'echo() {{ command echo -e "$@"; }}; '"$@"
"""

# A stage that ends with 141 (SIGPIPE) counts as a success if its reader has left, as in our own
# pipelines. Each stage is excused by itself, because a script's code is only that of its rightmost
# failure. A shell can learn that the reader has left only by writing, so a stage that has failed
# for some other broken pipe adds a newline to its output. This is a trap, and not ``stage || ...``,
# which would turn ``set -e`` off inside the stage. The brackets keep a built-in command's SIGPIPE
# from killing the shell that has the trap, and the redirections keep our part out of ``set -x``.
_EXCUSE = "{ trap '{ [ $? != 141 ] || (echo) || exit 0; } 2>/dev/null' EXIT; } 2>/dev/null"

# The pieces of a script that cannot hold an operator. Anything that nests is left out.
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
# The next two read a script's outline, in which those pieces are blanked out. The first finds what
# would take a parser to follow, and the second a last command that has all the script's pipes.
_DOUBT = re.compile(r"""['"`\\(){}#]|<<|>\||[$\[]\[""")
_LAST_PIPELINE = re.compile(
    r"""
    (?: (?:[^|]|\|\|)* (?:[;\n]|&&|\|\|) )?
    (?P<stages> [^|;&\n]++ (?: \| \s*+ [^|;&\n]++ )++ ) [;\s]*
    """,
    re.VERBOSE,
)
# A stage cannot be put in brackets if its first word belongs to something larger, or if it asks
# about the state of the shell, which the brackets and our trap would change.
_KEYWORD = re.compile(r"(?:^|\|)[\s~]*(?:!|time|coproc|done|fi|esac|jobs|trap)(?![\w./-])")
_LAST_COMMAND = re.compile(r"\$\{?(?:\?|_\b|PIPESTATUS)")


def with_pipefail(stage: StagePlan, command: Command) -> StagePlan:
    """The stage as it has to be started. Every argument keeps its place."""
    if not command._pipefail:
        return stage
    program, option, script, *args = stage.argv
    if current_engine().threaded:
        script = _excusing_broken_pipes(script, stage.descriptors[1].route is Route.TO_PIPE)
        script = _CHOOSE_SHELL.format(script=shlex.quote(script))
    return stage._replace(argv=(program, option, script, *args), pipefail=True)


def _excusing_broken_pipes(script: str, feeds_a_stage: bool) -> str:
    """Make ``sort | head`` work, if the script plainly ends with its only pipeline.

    Any other script comes back as it is, and so a broken pipe fails it. The last stage is excused
    only if the script ``feeds_a_stage`` of our own pipeline. There the whole script's 141 would be
    excused in any case, and would hide the failure of an earlier stage of the script.
    """
    outline = _OPAQUE.sub(lambda piece: ("\n" if piece["comment"] else "~") * len(piece[0]), script)
    found = None if _DOUBT.search(outline) else _LAST_PIPELINE.fullmatch(outline)
    if found is None or _KEYWORD.search(found["stages"]):
        return script
    start, end = found.span("stages")
    if _LAST_COMMAND.search(script, start):
        return script
    pieces = re.compile(r"[^|]+").finditer(outline, start, end)
    stages = [script[piece.start() : piece.end()] for piece in pieces]
    count = len(stages) if feeds_a_stage else len(stages) - 1
    stages[:count] = [f"{{ {_EXCUSE}; ({stage}); }}" for stage in stages[:count]]
    return script[:start] + "|".join(stages) + script[end:]

"""Lets a script wait for, list and signal the background jobs of earlier scripts.

Each script of a session runs in a new bash, which knows nothing of those jobs. The code in
``bash/jobs.bash`` makes up for that in ``wait``, ``jobs``, ``kill`` and ``disown``. But bash has no
way to set ``$!``, the pid of the last job, so for that this module rewrites the script.
"""

import re

from cuprum._session.driver import Descriptors, load_bash, with_descriptor

FUNCTIONS = load_bash("jobs")
STAND_INS = load_bash("job_builtins")
"""The functions that replace those four builtins. Only a script that follows a job needs them."""
_STAGE = load_bash("stage").decode()

# An ``&`` that is not part of ``&&``, ``>&``, ``<&``, ``&>``, ``|&`` or ``;&``.
_AMPERSAND = r"&(?<![&<>|;]&)(?![&>])"
STARTS_A_JOB = re.compile(rf"{_AMPERSAND}|coproc\b".encode())
"""Finds what might start a job. A false match, as inside quotes, only costs a little time."""

# ``_TOKEN`` matches the next piece of a script: an escaped character, a quoted string, a comment, a
# simple expansion, or one plain character. It stops matching where we would have to parse bash to
# know what is quoted: at a here-document, a function's definition, and any quoting that nests.
_PLAIN_EXPANSION = r"""\$\{[^'"`\\{}(]+\}|\$\([^'"`\\()<\#]*\)"""
_DOUBLE_QUOTED = rf'"(?:[^"\\`$]|\\.|{_PLAIN_EXPANSION}|\$(?![({{\[]))*"'
_TOKEN = re.compile(
    rf"""\\.|'[^']*'|{_DOUBLE_QUOTED}|(?<![^\s;&|(])\#[^\n]*|{_PLAIN_EXPANSION}|\$[$!]"""
    r"""|(?!<<|\(\s*\)|\$['{]|function\b)[^'"`\\]""",
    re.DOTALL,
)
# Group 1 is a use of ``$!``. The other choices skip over ``\$!`` and ``$$!``, which are not uses.
_LAST_JOB = re.compile(r"\\.|\$\$|(\$!|\$\{!\})", re.DOTALL)


def stage_arguments(driver: str, descriptors: Descriptors, file: str, key: str) -> tuple[str, ...]:
    """The arguments of a bash that runs the ``driver`` command in a second bash.

    ``bash/stage.bash`` says why, and what ``file`` and ``key`` are. ``-p`` skips any start-up file.
    """
    return "-pc", with_descriptor(_STAGE, "spare", descriptors.spare), "bash", driver, file, key


def with_last_job(script: str, pid: int, is_old_bash: bool) -> tuple[str, bool]:
    """Rewrite ``$!`` so that it stands for ``pid`` until the script starts a job of its own.

    Return the new script, and whether the user needs a warning. That is so if a ``$!`` that we
    could not safely rewrite comes before any ``&``, and so may be empty when it is used.
    """
    if "$!" not in script and "${!" not in script:
        return script, False
    last_job = f"${{!:-{pid}}}"
    if is_old_bash:  # Under ``set -u``, it refuses an unset ``$!`` even if that has a default.
        last_job = f'$({{ \\builtin set +ux; }} 2>/dev/null; \\builtin echo "{last_job}")'

    def replace(match: re.Match[str]) -> str:
        return last_job if match[1] else match[0]

    parts, position = [], 0
    while token := _TOKEN.match(script, position):
        text, position = token[0], token.end()
        parts.append(text if text[0] in "'#" else _LAST_JOB.sub(replace, text))
    rest = script[position:]
    uses = [position + match.start() for match in _LAST_JOB.finditer(rest) if match[1]]
    uses += [match.start() for match in re.finditer(r"\$\{![-:+]", script)]
    needs_warning = bool(uses) and not re.search(_AMPERSAND, script[: min(uses)])
    return "".join(parts) + rest, needs_warning

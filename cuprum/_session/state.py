"""What one script leaves for the next: parsing what bash saved, and the code that restores it.

This module only handles text. ``Channel`` in ``script.py`` carries the text to bash and back.

What bash writes is in sections that each end in a NUL. Before the script runs, bash writes the
commands that will undo the script's own ``env`` option, and its limits if it might change them.
After the script, ``bash/save_state.bash`` writes the state, more than once if there is an EXIT
trap. The state's sections are the fields of ``_Saved``, then the functions and the lists of their
attributes, and last the variables. Most are bash code, as ``declare -p`` and the like print it.
"""

import os
import re
import shlex
import stat
import time
from collections.abc import Mapping
from typing import NamedTuple

from cuprum._command.arguments import Overlay, Word
from cuprum._command.secrets import reveal
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host.files import mode_of
from cuprum._session import driver, jobs

PLACEHOLDER_PREFIX = "/tmp/cuprum-removed-"
"""Begins the path of a directory that stands in for a removed one. See ``_stay_in_directory``."""
_NO_DIRECTORY = "/dev/null"
"""Stands for the path of a removed directory. Neither it nor a path below it can be entered."""
_WRITABLE_VARIABLE = re.compile(
    rb"^declare -[^r ]+ (?!BASH|(?:IFS|PIPESTATUS|_)\b)(\w+)", re.MULTILINE
)
# A *stand-in* is a function with which the driver replaces a builtin. It is not the script's own,
# so we leave its definition out of the state.
_STAND_IN = re.compile(
    rb"(trap|wait|kill|jobs|disown) \(\).*?__cuprum_\1 |(?:cd|pushd|pwd) \(\).*?__cuprum_",
    re.DOTALL,
)
# These search the whole state, which may be large. ``re`` is much quicker if each alternative
# begins with a literal, so the tests of what comes before a word are written after it.
_RUNS_OTHER_CODE = re.compile(rb"""eval\b|source\b|\.(?<![^\s;&|({'"]\.)\s""")
_SETS_A_TRAP = re.compile(rb"trap(?<!\wtrap)\b")
_SETS_A_LIMIT = re.compile(rb"limit\b")
_TRACING = (b"verbose", b"xtrace")
_OPTIONS_ON_AT_FIRST = (b"braceexpand", b"hashall", b"interactive-comments")
"""The options of ``set`` that a new bash has."""
_OPTIONS_OF_EXTDEBUG = (b"errtrace", b"functrace")
"""The options of ``set`` that ``shopt -s extdebug`` turns on."""
_MANY_NAMES = 200
"""From this many variables or functions on, we tell bash their names, since it is slow to list so
many by itself. See ``bash/save_state.bash``."""
_SET_BY_NEW_BASH = b"PATH SHELL TERM SHLVL OLDPWD PS4 OPTERR HOSTNAME HOSTTYPE MACHTYPE OSTYPE"
"""A new bash gives these variables a value, so we unset them in case a script had done so."""
_EXPORTED_OPTIONS = re.compile(rb"\ndeclare -rx (SHELLOPTS|BASHOPTS)=")
_HASHED = re.compile(rb"^builtin hash -p (.+) (\S+)$", re.MULTILINE)
_OLD_BASH = re.compile(rb'BASH_VERSINFO=.?\(\[0\]="[34]"')
_LAST_JOB_NOTE = "bash: $! is empty here, since the last job is an earlier script's. Its pid is"


class _Saved(NamedTuple):
    """The sections that every saved state begins with, in the order in which bash writes them."""

    signal_traps: bytes
    options: bytes
    """The value of ``SHELLOPTS``."""
    shopts: bytes
    cwd: bytes
    physical_cwd: bytes
    seconds: bytes
    limits: bytes
    arguments: bytes
    """Empty if the script ended inside a function, which hides them."""
    umask_aliases_and_stack: bytes
    other_traps: bytes
    """The array ``__cuprum_traps``. Its indexes 0 to 3 are EXIT, DEBUG, ERR and RETURN."""
    jobs: bytes
    hash_table: bytes


class Abilities(NamedTuple):
    """What some bash code might do, judging by the words in it.

    Most scripts can do none of these things, and so need not load the driver's code for them.
    """

    start_a_job: bool = False
    set_a_trap: bool = False
    set_a_limit: bool = False

    def with_code(self, code: bytes) -> "Abilities":
        """Add what ``code`` might do. With ``eval`` or ``source``, it might do anything."""
        is_unknown = bool(_RUNS_OTHER_CODE.search(code))
        return Abilities(
            self.start_a_job or is_unknown or bool(jobs.STARTS_A_JOB.search(code)),
            self.set_a_trap or is_unknown or bool(_SETS_A_TRAP.search(code)),
            self.set_a_limit or is_unknown or bool(_SETS_A_LIMIT.search(code)),
        )


class ShellState(NamedTuple):
    """What one script leaves for the next."""

    cwd: str
    """The directory as ``$PWD`` names it, which may be through links."""
    physical_cwd: str | None = None
    """Its path without links when the last script ended, or None until a script has entered it."""
    program: bytes | None = None
    """The bash code that restores most of it, or None until a script has saved one."""
    settings: bytes = b"shopt -s expand_aliases"
    """Restores the options of ``set`` and ``shopt``. It runs last, or they would affect us."""
    tracing: tuple[bytes, ...] = ()
    """``verbose`` and ``xtrace``, if on. They would show our code, so ``_first_line`` sets them."""
    traps: bytes = b""
    """Declares ``__cuprum_traps``, whose indexes 0 to 3 are EXIT, DEBUG, ERR and RETURN."""
    jobs: bytes = b""
    """Declares the tables of background jobs that ``bash/jobs.bash`` describes."""
    arguments: bytes = b""
    """The ``set --`` command that restores ``$1...``."""
    abilities: Abilities = Abilities()
    """What the saved functions, aliases, traps and variables might do if a script uses them."""
    status: int = 0
    """The last script's exit status, which the next script sees as ``$?``."""
    born: float | None = None
    """The monotonic time from which ``SECONDS`` counts."""

    @property
    def has_exit_trap(self) -> bool:
        return b"([0]=" in self.traps

    @property
    def has_jobs(self) -> bool:
        """Whether the tables list any background job, be it running or ended."""
        return b"([" in self.jobs

    @property
    def traces_our_code(self) -> bool:
        """Whether a DEBUG or RETURN trap is set that will also fire for the driver's own code."""
        return b"[1]=" in self.traps or (b"[3]=" in self.traps and b"-o functrace" in self.settings)


class Setup(NamedTuple):
    """How one script is to be run."""

    variables: Mapping[str, object]
    """Values for those of the driver's variables that do not depend on the state. The top of
    ``bash/lifecycle.bash`` lists them."""
    remembers: bool
    """Whether the script saves its state. If not, then like a subshell it does not inherit the
    session's EXIT trap, and runs one that it sets itself as soon as it ends."""
    abilities: Abilities
    ends_on_interrupt: bool
    has_arguments: bool
    own_env: Overlay
    """The variables that are set or unset for this script alone."""
    directory: tuple[str, str] | None
    """The directory to start in, as ``$PWD`` names it and without links. None means wherever bash
    was launched."""
    removed: str | None
    """If that directory is gone, the second value of :func:`nearest_directory`."""


def is_variable(name: str) -> bool:
    """Whether an entry of the environment becomes a variable or a function in the saved state.

    bash passes other entries on to its children, but ``declare`` does not list them.
    """
    return (name.isidentifier() and name.isascii()) or name.startswith("BASH_FUNC_")


def payload(state: ShellState, script: str, setup: Setup) -> bytes:
    """What the driver reads: the code that restores the state, and then the script."""
    notes = ""
    if last_job := re.search(rb'__cuprum_last_job="(\d+)"', state.jobs):
        is_old_bash = bool(_OLD_BASH.search(state.program or b""))
        script, needs_warning = jobs.with_last_job(script, int(last_job[1]), is_old_bash)
        notes = f"{_LAST_JOB_NOTE} {int(last_job[1])}.\n" * needs_warning
    flags = {"remembers": "1" * setup.remembers, "checks_limits": "1" * setup.abilities.set_a_limit}
    values = {**setup.variables, **flags, "status": state.status, "notes": notes}
    ours = " ".join(f"__cuprum_{name}={shlex.quote(str(value))}" for name, value in values.items())
    program = [driver.FUNCTIONS, os.fsencode(ours), state.traps, state.jobs]
    if setup.directory is not None:  # The state comes later, and restores OLDPWD.
        program.append(os.fsencode(_stay_in_directory(*setup.directory, setup.removed)))
    if setup.ends_on_interrupt:
        program.append(driver.END_ON_INTERRUPT)
    if setup.abilities.set_a_trap:
        program.append(driver.TRAP_FUNCTION)
    if state.has_jobs or setup.abilities.start_a_job:
        program += [jobs.FUNCTIONS, b"__cuprum_count_jobs"]
    if state.has_jobs:
        program.append(jobs.STAND_INS)
    if not setup.remembers:
        program.append(b"unset -v '__cuprum_traps[0]'")
    if not setup.has_arguments:
        program.append(state.arguments)
    if state.born is not None:
        program.append(b"SECONDS=%d" % (time.monotonic() - state.born))
    changes = "".join(_set_for_one_script(name, value) for name, value in setup.own_env)
    if setup.abilities.set_a_limit:
        changes += "{ builtin printf '\\0'; builtin ulimit -a; } >&$__cuprum_fd"
    program += [state.program or b"", os.fsencode(changes), state.settings]
    return b"%b\0%b%b\0" % (b"\n".join(program), _first_line(state), os.fsencode(script))


def _first_line(state: ShellState) -> bytes:
    """The commands that turn tracing and the DEBUG trap back on, to go in front of the script.

    If they ran any earlier, the user would see our ``eval`` of the script being traced. They share
    the script's first line, to keep its line numbers right. Under ``set -v`` they need a line of
    their own, since bash prints only the lines that it reads after that is set.
    """
    commands = [b"\\builtin set -o " + option for option in state.tracing]
    if b"[1]=" in state.traps:
        commands.append(b'\\builtin trap -- "${__cuprum_traps[1]-}" DEBUG')
    if not commands:
        return b""
    line = b"{ %b; \\__cuprum_return %d && \\:; }" % (b"; ".join(commands), state.status)
    return line + b" >/dev/null 2>&1" + (b"\n" if _TRACING[0] in state.tracing else b"; ")


def parse(written: bytes, before: ShellState) -> tuple[ShellState, bool] | None:
    """The last whole state that the driver saved, and whether the script changed its limits.

    Return None if there is none, as when the script was killed, or replaced bash by ``exec``.
    """
    head, *states = written.split(driver.STATE_BEGIN)
    end = driver.STATE_END
    whole = [each.removesuffix(end).split(b"\0") for each in states if each.endswith(end)]
    count = len(_Saved._fields)
    if not whole or len(whole[-1]) <= count:
        return None
    undo, _, limits = head.partition(b"\0")
    saved, (*sections, variables) = _Saved(*whole[-1][:count]), whole[-1][count:]
    if not saved.cwd.startswith(b"/"):  # Something else has written among our sections.
        return None
    if b"\1\1" in variables.partition(b"\n")[0]:
        # The first variable is ours, and holds one \1. An old bash prints a \1 before each \1 and
        # each DEL, and does not take it away again when it reads them.
        *sections, variables = (re.sub(b"\1([\1\x7f])", rb"\1", s) for s in (*sections, variables))
    attributes = b"".join(each for each in sections if each.startswith(b"declare -f"))
    functions = {
        _name_of(each): each
        for each in sections
        if each and not (each.startswith(b"declare -f") or _STAND_IN.match(each))
    }
    traps = re.sub(rb"(?m)^trap ", b"", saved.signal_traps) + saved.other_traps.partition(b"=")[2]
    # The order matters:
    # - Setting PATH empties the hash table. ``undo`` comes after the table is filled, so that the
    #   table is dropped if the script had a PATH of its own.
    # - Before the functions, we turn extglob on, since bash may need it to parse one. We also turn
    #   POSIX mode off, which a variable may have turned on, and which refuses some names.
    # - The functions come last, since one may have the name of a builtin.
    program = [
        b"unset -v " + _SET_BY_NEW_BASH,
        _restoring(variables),
        *(
            b"hash -p %b -- %b" % tuple(w if w.startswith(b"'") else _quoted(w) for w in words)
            for words in _HASHED.findall(saved.hash_table)
        ),
        undo,
        saved.umask_aliases_and_stack,
        saved.signal_traps.replace(driver.END_ON_INTERRUPT, b""),
        b"shopt -s extglob; [[ ! -o posix ]] || set +o posix",
        *map(_definition, functions.values()),
        *(b"builtin " + line for line in re.findall(rb"(?m)^declare -f\w.*", attributes)),
    ]
    if len(functions) >= _MANY_NAMES:
        program.append(b"__cuprum_known_functions=(%b)" % b" ".join(map(_quoted, functions)))
    options = saved.options.split(b":")
    settings = _settings(saved.shopts, options)
    for index, name in ((2, b"ERR"), (3, b"RETURN")):
        if b"[%d]=" % index in saved.other_traps:
            settings.append(b'\\builtin trap -- "${__cuprum_traps[%d]-}" %b' % (index, name))
    now = time.monotonic()
    born = now - int(saved.seconds) if saved.seconds.isdigit() else now
    if before.born is not None and abs(born - before.born) < 2:
        born = before.born  # Otherwise the rounding of each script would add up.
    state = ShellState(
        cwd=os.fsdecode(saved.cwd.removesuffix(b"\n")),
        physical_cwd=os.fsdecode(saved.physical_cwd.removesuffix(b"\n")) or _NO_DIRECTORY,
        program=b"\n".join(program),
        settings=b"\n".join(settings),
        tracing=tuple(name for name in _TRACING if name in options),
        traps=saved.other_traps,
        jobs=saved.jobs,
        arguments=saved.arguments or before.arguments,
        abilities=Abilities().with_code(
            b"\n".join([*functions.values(), variables, saved.umask_aliases_and_stack, traps])
        ),
        born=born,
    )
    return state, _numbers(limits) != _numbers(saved.limits)


def _restoring(variables: bytes) -> bytes:
    """The code that restores the variables, from what ``declare -p`` printed."""
    if b"\\\n" in variables:
        # An old bash puts a backslash before a newline, and then reads the two back as nothing.
        variables = re.sub(rb"\\(\n)|(\\.)", rb"\1\2", variables)
    # These are read-only, so bash refuses the lines that declare them.
    variables += b"".join(b"\nexport " + name for name in _EXPORTED_OPTIONS.findall(variables))
    if variables.count(b"\n") < _MANY_NAMES:
        return variables
    names = dict.fromkeys(_WRITABLE_VARIABLE.findall(variables))
    return b"%b\n__cuprum_known=(%b)" % (variables, b" ".join(names))


def _settings(shopts: bytes, options: list[bytes]) -> list[bytes]:
    """The commands that restore the options. ``shopt`` is first, since it can change the others."""
    # To turn a compatibility level off would set BASH_COMPAT.
    off = re.findall(rb"-u (?!compat\d)(\w+)", shopts)
    on = re.findall(rb"-s (\w+)", shopts)
    may_be_on = _OPTIONS_ON_AT_FIRST + _OPTIONS_OF_EXTDEBUG
    flags = [b"+o " + name for name in may_be_on if name not in options]
    flags += [b"-o " + name for name in options if name and name not in _TRACING]
    commands = (b"shopt -u", off), (b"shopt -s", on), (b"set", flags)
    return [
        b"\\builtin %b %b" % (command, b" ".join(words)) for command, words in commands if words
    ]


def _name_of(function: bytes) -> bytes:
    return function.removeprefix(b"function ").partition(b" ")[0]


def _numbers(limits: bytes) -> list[bytes]:
    """The numbers that ``ulimit -a`` printed. Its words change if a script sets the locale."""
    return re.findall(rb"\d+$", limits, re.MULTILINE)


def _definition(function: bytes) -> bytes:
    """The code that defines a function again.

    bash cannot parse every function that it prints. Each has an ``eval`` of its own, so that such a
    function is the only one lost, and the user is told.
    """
    name = _name_of(function)
    note = b"bash: the function %b is lost, since bash cannot read back its own copy\n" % name
    return b"builtin eval -- %b || __cuprum_notes+=%b" % (_quoted(function), _quoted(note))


def _quoted(text: bytes) -> bytes:
    return b"'%b'" % text.replace(b"'", b"'\\''")


def nearest_directory(cwd: str) -> tuple[str, str | None]:
    """The directory to start bash in, which is ``cwd`` or its nearest ancestor that we can enter.

    For an ancestor, the second value is the name in it that led to ``cwd``. Otherwise it is None.
    """
    missing = None
    while not (stat.S_ISDIR(mode_of(cwd)) and os.access(cwd, os.X_OK)) and cwd != "/":
        cwd, missing = os.path.split(cwd)
    return cwd, missing


def remote_prelude(cwd: str) -> str:
    """What a remote bash runs before it loads a saved state, on one line.

    We cannot see the remote machine's environment or directories. So bash itself drops the
    variables that the state is to replace. If it cannot enter ``cwd``, the code from
    :func:`_stay_in_directory` copes with that.
    """
    enter = f"builtin cd -- {_on_one_line(cwd)} 2>/dev/null; "
    forget = f"unset -v $(compgen -e -X {MARK_VARIABLE}) 2>/dev/null"
    return f"{enter * bool(cwd)}__cuprum_n=$PWD; {forget}; export PWD=$__cuprum_n; "


def _on_one_line(text: str) -> str:
    """Quote ``text`` for bash with no literal newline, which would shift the line numbers."""
    return shlex.quote(text).replace("\n", "'$'\\n''")


def _stay_in_directory(logical: str, physical: str, removed: str | None) -> str:
    """The commands that put bash where the last script ended, if ``logical`` has led elsewhere.

    A real shell stays in its directory when a link to that is switched, and even when it is
    removed. If we ran the script in the link's new target, or in the parent, ``rm -r *`` would do
    harm. For a directory that is gone we make one, enter it and remove it again. We do that in the
    old place if we can, which is ``removed`` in the present directory, so that ``cd ..`` works.
    """
    logical, physical = shlex.quote(logical), shlex.quote(physical)
    away = PLACEHOLDER_PREFIX + os.urandom(8).hex()
    make, enter, remove = "command -p mkdir", "builtin cd", "command -p rmdir"
    ways = [
        f"{enter} {physical}",
        f"{make} {away} {away}/0 && {enter} {away}/0 && {remove} {away}/0 {away}",
    ]
    if removed is not None:
        here = shlex.quote(f"./{removed}")
        ways.insert(1, f"{make} {here} && {enter} {here} && {remove} ../{here}")
    return f"""if ! [[ . -ef {logical} && . -ef {physical} ]]; then
        {"".join(f"{{ {way}; }} || " for way in ways)} builtin exit 1
        PWD={logical} __cuprum_logical={logical} __cuprum_physical={physical}
        {driver.MOVED_DIRECTORY_FUNCTIONS}
        fi"""


def _set_for_one_script(name: str, value: Word | None) -> str:
    """The commands that set a variable for one script, after saving how to restore it."""
    undo = f"\\builtin echo unset -v {name}; \\builtin declare -p {name}"
    change = f"unset -v {name}" if value is None else f"export {name}={shlex.quote(reveal(value))}"
    return f"{{ {undo}; }} >&$__cuprum_fd\n\\builtin {change}\n"

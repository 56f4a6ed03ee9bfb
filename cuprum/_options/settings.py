"""Works out the options that apply to one call, from its own and from the scopes around it.

A *scope* is a ``with scope(...)`` block, which sets defaults for the runs inside it. ``Scope``
holds what the enclosing blocks add up to. ``Settings`` checks a call's own options and lays them
over the scope's, and the rest of the library reads options from there.
"""

import codecs
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Unpack

from cuprum._command import arguments
from cuprum._command.arguments import Env, Overlay, PathArg
from cuprum._command.attributes import Account, ids_for, revealed
from cuprum._command.command import program_name
from cuprum._command.secrets import Secret, reveal, secrets_among
from cuprum._command.via import Via, join_remote, refuse_nesting
from cuprum._core.limits import ResourceLimits
from cuprum._core.state import CleanupScope
from cuprum._engine.plan import Allowed, Environment, PtyPlan
from cuprum._options.checks import callback
from cuprum._options.following import ThreadInheritedVar
from cuprum._options.options import (
    OPTIONS,
    Defaults,
    Destination,
    IdleOn,
    Piece,
    Pieces,
    Source,
    StopTarget,
)
from cuprum._options.values import Line, Retry
from cuprum._results.events import Event
from cuprum._results.text import new_decoder

_NOT_ON_WINDOWS = ("pty", "spare", "stop_target")
_INDEPENDENT = {"timeout", "check", "label", "cwd", "env"}
"""The commonest of the options that ``_check_together`` has nothing to say about."""
_HINTS = {
    ("shell",): "use shell('script') as the command",
    ("capture_output",): "output is captured by default",
    ("text",): "a result has both .stdout and .stdout_bytes",
    ("ok_codes", "read_only"): "give it to the command, in cmd() or shell()",
    ("pipefail",): "give it to shell()",
    ("allow", "observe"): "give it to scope()",
    ("limit", "stop_on_failure", "stop_after", "on_result", "progress"): "give it to run_many()",
    ("after",): "give it to a Job of run_many()",
    ("keepends",): "give it to iter_lines() or Process.lines()",
    ("append", "atomic"): "give it to File(), as in stdout=File(path, atomic=True)",
    ("memory", "cpu_time", "processes"): "give it to Limits(), as in limits=Limits(memory=...)",
}
"""What to say of keywords that come from ``subprocess``, or belong elsewhere than on a run."""


class Scope(NamedTuple):
    """What the scopes around a run add up to. It is immutable, and follows the context."""

    options: Mapping[str, object] = {}
    """The options that the scopes have set, already checked."""
    cwd: str | None = None
    """The absolute working directory that the scopes add up to, or None if none has set one."""
    given_cwd: str | None = None
    """The innermost ``cwd`` as it was given, before it was joined to those around it."""
    remote_cwd: str | None = None
    """``cwd`` for a remote machine. It stays relative if the scopes gave only relative paths, since
    our own working directory means nothing there."""
    env: Overlay = ()
    allowed: tuple[Allowed, ...] = ()
    """One entry for each scope that has an ``allow`` list. A program has to be on all of them."""
    observers: tuple[Callable[[Event], object], ...] = ()

    def safeguards(self) -> dict[str, object]:
        """The settings that decide whether a command starts, and where, by option name."""
        dry_run, via = self.options.get("dry_run", False), self.options.get("via")
        return {"dry_run": dry_run, "via": via, "allow": self.allowed}


class _CurrentScope(ThreadInheritedVar[Scope]):
    """The scope that applies to the present code. It raises where guessing that could do harm.

    A pool's worker may be older than a block, or outlive it. We cannot see when its present work
    was submitted, so we cannot tell whether that work belongs to the block. A wrong guess could
    start a command in spite of ``dry_run``, or on the wrong machine. So if the two possible scopes
    differ in such a setting, the thread gets a RuntimeError.
    """

    def _check_older(self, value: Scope, innermost: Scope) -> None:
        why = "is older than the main thread's scope({}=...); start the thread or pool in the block"
        _refuse_difference(value.safeguards(), innermost.safeguards(), why)

    def _check_outlived(self, value: Scope, ended: Scope) -> None:
        # This thread has been using the block's directory and variables, so those count too.
        now, then = ({**s.safeguards(), "cwd": s.cwd, "env": s.env} for s in (value, ended))
        why = "has outlived its scope({}=...); wait for the thread or pool inside the block"
        _refuse_difference(now, then, why)


def _refuse_difference(ours: dict[str, object], theirs: dict[str, object], why: str) -> None:
    """Raise if two scopes differ in a setting. ``why`` has a ``{}`` for that setting's name."""
    for name in ours:
        if ours[name] != theirs[name]:
            way_out = "or give it its work through contextvars.copy_context().run"
            raise RuntimeError(f"this thread {why.format(name)}, {way_out}")


current_scope = _CurrentScope("cuprum_scope", Scope())


class Settings:
    """The checked options of one call, with an attribute for each option in ``options.py``.

    An instance holds only the options that the call or a scope has set. The defaults are attributes
    of the class, so an option that is not used costs nothing. Any thread may read them.
    """

    # These are the types that the checks return. Durations are in nanoseconds.
    timeout: int | None
    idle_timeout: int | None
    idle_on: IdleOn
    limits: ResourceLimits | None
    grace: int | None
    drain: int | None
    echo: bool
    max_output: int | None
    mask_output: bool | None
    retry: Retry | None
    trace: bool
    dry_run: bool
    via: Via | None
    stop_signal: int
    stop_target: StopTarget
    spare: tuple[str, ...]
    check: bool
    fail_fast: bool
    stdin: Source | None
    stdout: Destination | Sequence[Destination] | None
    stderr: Destination | Sequence[Destination] | None
    on_line: Callable[[Line], object] | None
    label: str | None
    keep: tuple[int, int] | None
    encoding: str
    errors: str
    cwd: str | None
    env: Overlay
    inherit_env: bool
    user: Account | None
    group: Account | None
    extra_groups: tuple[Account, ...] | None
    umask: int | None
    pass_fds: tuple[int, ...] | None
    leftovers: CleanupScope
    terminal: bool
    pty: PtyPlan | None
    input: bytes | Pieces | None

    def __init__(self, caller: str, given: Mapping[str, object]) -> None:
        """Check the options that were ``given`` to a call, and lay them over the present scope's.

        ``caller`` is the name of the function that was called, for error messages.
        """
        self.given = given
        """The call's own options as the user wrote them, without those of any scope."""
        self.scope = current_scope.get()
        self.secrets: set[str] = set()
        """The secrets in ``input``. Each run takes a copy, to which it adds its own."""
        vars(self).update(self.scope.options, **checked(caller, given))
        if not _INDEPENDENT.issuperset(given):
            self._check_together()

    def is_set(self, option: str) -> bool:
        """Whether the call or a scope has set the option, even if only to its default."""
        return option in vars(self)

    def _check_together(self) -> None:
        """Make the checks that involve several options, and encode any input that is complete."""
        # Refuse an unknown user or group now. A dry run is excused, since one of the steps that it
        # skipped might have created the account.
        if not self.dry_run:
            ids_for(self.user, self.group, self.extra_groups)
        if "idle_on" in self.given and not self.is_set("idle_timeout"):
            raise ValueError("idle_on means nothing without idle_timeout")
        if self.pty and self.terminal:
            raise ValueError("pty and terminal exclude each other")
        for name in _NOT_ON_WINDOWS if sys.platform == "win32" else ():
            if getattr(self, name) != OPTIONS[name].default:
                raise ValueError(f"{name} is not available on Windows")
        limit = self.max_output if "max_output" in self.given else None
        if self.keep and limit is not None and sum(self.keep) > limit:
            raise ValueError("keep asks for more than max_output allows")
        # Input that is already complete is encoded now, so that an error in it is raised before any
        # process starts.
        source = self.given.get("input")
        if isinstance(source, Piece):
            self.input = self.encoder(self.secrets)(source)
        elif isinstance(source, list | tuple):
            self.input = b"".join(map(self.encoder(self.secrets), source))

    def encoder(self, secrets: set[str]) -> Callable[[object], bytes]:
        """A function that turns a piece of input into bytes, and adds any secret to ``secrets``."""
        # The default of "replace" is for output. In input it would send "?" for a character that
        # the encoding lacks, and the child would take that for the data.
        errors = self.errors if "errors" in self.given else "surrogateescape"
        text = codecs.getincrementalencoder(self.encoding)(errors)

        def encode(piece: Any) -> bytes:
            if isinstance(piece, Secret):
                secrets.update(secrets_among([piece]))
                piece = reveal(piece)
                if any("\udc80" <= each <= "\udcff" for each in piece):
                    return os.fsencode(piece)  # It was made from bytes that are not text.
            if isinstance(piece, str):
                return text.encode(piece)
            try:
                return piece if type(piece) is bytes else bytes(memoryview(piece))
            except TypeError:
                raise TypeError(f"input must be str or bytes, not {type(piece).__name__}") from None

        return encode

    def decoder(self) -> codecs.IncrementalDecoder:
        return new_decoder(self.encoding, self.errors)


# Make each default an attribute of the class. An instance's own attribute hides it.
for _name, _option in OPTIONS.items():
    setattr(Settings, _name, _option.default)


def refuse_unknown(caller: str, names: Iterable[str]) -> None:
    """Raise TypeError if any of the names is not an option, with a hint if we have one."""
    for name in names:
        if name not in OPTIONS:
            from difflib import get_close_matches

            hints = [hint for keywords, hint in _HINTS.items() if name in keywords]
            hints += [f"did you mean {close!r}?" for close in get_close_matches(name, OPTIONS, 1)]
            raise TypeError("; ".join([f"{caller}() has no option {name!r}", *hints[:1]]))


def checked(caller: str, given: Mapping[str, object]) -> dict[str, object]:
    """Check each of the given options by itself, and return their converted values by name."""
    refuse_unknown(caller, given)
    return {name: OPTIONS[name].check(name, value) for name, value in given.items()}


@contextmanager
def scope(
    *,
    cwd: PathArg | None = None,
    env: Env | None = None,
    allow: Iterable[PathArg] | None = None,
    observe: Callable[[Event], object] | None = None,
    **options: Unpack[Defaults],
) -> Iterator[None]:
    """Set default options for the runs in a ``with`` block, and in tasks started from it.

    If the main thread enters the block outside any async task, the scope also applies to threads
    that are started in the block.

    Besides ``cwd`` and ``env``, a scope can set ``timeout``, ``idle_timeout``, ``idle_on``,
    ``limits``, ``grace``, ``drain``, ``max_output``, ``echo``, ``mask_output``, ``retry``,
    ``trace``, ``dry_run`` and ``via``. An option that you give to a run takes priority.

    ``allow`` lists the only programs that may start. Programs are compared by the path at which
    they are found. An inner scope can narrow the list, but cannot add to it. This guards against
    mistakes, and is not a sandbox.

    ``observe`` is a function to call with each of the events in :mod:`cuprum.events`. The observers
    of outer scopes still get the events too. If an observer raises an exception, cuprum logs it,
    and the run is not affected.
    """
    inner = current_scope.get(to_extend=True)
    outer_via = inner.options.get("via")
    inner = inner._replace(options={**inner.options, **checked("scope", options)})
    if others := sorted(options.keys() - Defaults.__optional_keys__):
        raise TypeError(f"scope() cannot set {others[0]!r}; give it to each run")
    refuse_nesting(options.get("via"), outer_via)
    if cwd is not None:
        given = arguments.path("cwd", cwd)
        joined = arguments.absolute(os.path.join(inner.cwd or "", given))
        remote_cwd = join_remote(inner.remote_cwd, given)
        inner = inner._replace(cwd=joined, given_cwd=given, remote_cwd=remote_cwd)
    inner = inner._replace(env=inner.env + arguments.overlay("env", env))
    if allow is not None:
        inner = inner._replace(allowed=(*inner.allowed, _allowed(allow, inner)))
    if observe is not None:
        callback("observe", observe)
        inner = inner._replace(observers=(*inner.observers, observe))
    with current_scope.set_to(inner):
        yield


def _allowed(allow: object, scope: Scope) -> Allowed:
    """Check a scope's ``allow`` list, and fix what its entries mean as the scope is entered.

    Paths are made absolute, and bare names get a copy of the present environment to be looked up
    in. So a later change of directory or of ``PATH`` cannot widen the list.
    """
    if isinstance(allow, str | bytes) or not isinstance(allow, Iterable):
        raise TypeError("allow must be a collection of programs, such as ['git']")
    names = [program_name("a program in allow", program) for program in allow]
    here = scope.cwd or ""
    paths = [arguments.absolute(os.path.join(here, n)) if os.path.dirname(n) else n for n in names]
    variables = Environment(True, revealed(scope.env)).as_dict()
    return Allowed(tuple(paths), Environment(False, variables))

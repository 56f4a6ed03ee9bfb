"""Builds the text of an error.

A message names the command, says what happened, adds in brackets what we did about it, and ends by
quoting stderr. After a timeout or a limit, a table of the run's processes comes before the
quotation. Secrets are masked in all of it.
"""

import signal
from collections.abc import Sequence

from cuprum._command.display import describe, escape
from cuprum._command.secrets import CutEnds, mask, spans_in_bytes
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.state import Outcome, State
from cuprum._core.verdict import unconfirmed_stages
from cuprum._engine.plan import Plan
from cuprum._engine.shared import SharedRun
from cuprum._results.excerpt import readable
from cuprum._results.result import ProcessInfo, Result

_QUOTED_CHARACTERS = 2000
_QUOTED_LINES = 10

_MOST_SHOWN = 10
_LONGEST_NAME = 40
_NOTABLE_CPU = 0.1
_NOTABLE_MEMORY = 100_000_000
_WAITS = {"input": "waiting for input", "sleep": "sleeping"}
"""The words for the waits that do not fit "waiting for a child", "a pipe" and so on."""


class RunView:
    """A read-only view of a run, with all that a message or a log record needs.

    Other threads write to ``shared`` while the run goes on, so two reads of it or of ``state`` may
    give different answers. ``secrets`` is the run's own set, which may also grow meanwhile.
    """

    def __init__(
        self, shared: SharedRun, secrets: set[str], label: str | None, codec: tuple[str, str]
    ) -> None:
        self.plan = shared.plan
        self.secrets = secrets
        self.label = label
        self.codec = codec
        """The encoding and the error handler."""
        self.remote_stages = shared.launch.remote_stages
        self.shared = shared

    @property
    def state(self) -> State:
        return self.shared.state


def command_of(run: RunView) -> str:
    """The run's label and command, as a message begins with them.

    The plan's arguments were masked when the run was planned. We mask them again, since a secret
    may have been sent as input since then.
    """
    main = run.plan.stages[: run.plan.policy.last + 1]
    # ``type(word)`` keeps a ``Verbatim`` word one, so that it is still shown without quotes.
    argvs = [[type(word)(masked(run, word)) for word in stage.shown] for stage in main]
    return label_prefix(run) + describe(argvs) + masked(run, _via_note(run.plan))


def _via_note(plan: Plan) -> str:
    """The words after a command that say where its stages run. Empty if all run on this machine."""
    vias = [stage.via for stage in plan.stages]
    if len(set(vias)) == 1:
        return "" if vias[0] is None else f" via {vias[0]}"
    return f" ({', '.join(f'stage {n} via {via}' for n, via in enumerate(vias, 1) if via)})"


def label_prefix(run: RunView) -> str:
    return "" if run.label is None else f"[{escape(run.label)}] "


def masked(run: RunView, text: str) -> str:
    """The text with the run's secrets masked.

    Call this before shortening a text, since a part of a secret cannot be recognised afterwards.
    """
    return mask(text, run.secrets, run.codec)


def message(run: RunView, what: str, result: Result | None = None, rest: str | None = None) -> str:
    """The whole message, in which ``what`` says what happened to the command.

    ``rest`` follows the notes in brackets. By default it is the quotation of stderr.
    """
    notes = "" if result is None else _cleanup_notes(run, result)
    rest = quoted_output(run, result) if rest is None else rest
    return masked(run, f"{command_of(run)} {what}{notes}{rest}")


def stage_name(plan: Plan, index: int) -> str:
    count = len(plan.stages)
    return f"stage {index + 1} of {count}" if count > 1 else "it"


def ending(returncode: int | None) -> str:
    """Say how a process ended, in words that follow its name."""
    if returncode is None:
        return "ended with an unknown status: is SIGCHLD ignored, or is something else reaping?"
    if returncode < 0:
        return f"was ended by {signal_name(-returncode)}"
    return f"exited with code {returncode}"


def timing_out(limit: Deadline) -> str:
    """Say which time limit a run has passed, in words that follow its name."""
    return {
        Clock.TIMEOUT: "timed out after {}",
        Clock.IDLE: "timed out after {} idle, with no progress",
        Clock.BUDGET: "timed out: the budget of {} ran out",
    }[limit.clock].format(seconds(limit.length))


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def seconds(length: int) -> str:
    """Format a length of time that is given in nanoseconds."""
    return f"{length / 1e9:.10g}s"


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def search_failure(run: RunView) -> str:
    """Say why we cannot be sure that all the run's processes are gone."""
    if unconfirmed_stages(run.state):
        return "may have left remote processes: the remote side did not confirm that they are gone"
    if run.state.tree.unidentified:
        return "may have left a daemon: an orphan that began meanwhile could not be identified"
    return "could not search for its other processes, so some may be left"


def _cleanup_notes(run: RunView, result: Result) -> str:
    """What we did to the run's processes and what we could not do, in brackets."""
    state, plan = run.state, run.plan
    sent = signal_name(state.signal or signal.SIGINT)
    grace = state.policy.grace
    later = "" if state.cancelled or grace is None else f" {seconds(grace)} later"
    unstarted = [index for index, stage in run.remote_stages.items() if not stage.has_started]
    # We cannot say what became of a remote program that never started, or that we lost touch with.
    unknown = [*unstarted, *unconfirmed_stages(state)]
    stages = {index: stage for index, stage in enumerate(result.stages) if index not in unknown}
    killed = [index for index, stage in stages.items() if stage.killed]
    notes = [f"{stage_name(plan, index)} ignored {sent} and was killed{later}" for index in killed]
    if stopped := [index for index, each in stages.items() if each.terminated and not each.killed]:
        who = f"{stage_name(plan, stopped[0])} was" if len(stopped) == 1 else None
        notes.append(f"{who or f'{len(stopped)} stages were'} stopped with {sent}")
    if unstarted and result.outcome is Outcome.TIMED_OUT:
        name = stage_name(plan, unstarted[0])
        notes.append(f"{name} never started: the client was still connecting")
    if result.survivors:
        notes.append(f"could not be confirmed dead: pid {', '.join(map(str, result.survivors))}")
    if result.search_failed:
        notes.append(search_failure(run))
    if result.earlier:
        notes.append(f"this was attempt {len(result.earlier) + 1}")
    if state.overran:
        notes.append("it ended by itself, but after the deadline")
    if result.outcome is Outcome.TIMED_OUT and state.stages[0].pid is None:
        notes.append("nothing was started")
    return f" ({'; '.join(notes)})" if notes else ""


def quoted_output(run: RunView, result: Result | None, stream: str = "stderr") -> str:
    """Quote the last lines of a stream.

    They are those of the stage to blame, if that stage wrote any, or else those of all stages.
    """
    blamed = None if result is None else result.failed_stage
    merged = run.plan.is_merged
    texts = {
        output.stage: _output_tail(run, index, _is_output_complete(result))
        for index, output in enumerate(run.plan.outputs)
        if merged or output.stream == stream
    }
    chosen = [texts[blamed]] if blamed in texts and texts[blamed][1] else texts.values()
    omitted = sum(skipped for skipped, _ in chosen)
    text = "\n".join(tail for _, tail in chosen if tail)
    return _quotation("output" if merged else stream, text, omitted)


def quoted_client(run: RunView, stdout: bytes, stderr: bytes) -> str:
    """Quote the last bytes that the client of a ``Via``, such as ssh, printed.

    They may include some of the remote program's stderr, cut at any point. So both ends count as
    cut, and a part of a secret is masked there.
    """
    streams = {"stdout": stdout, "stderr": stderr}.items()
    return "".join(_quotation(name, _readable(run, data, (True, True))) for name, data in streams)


def _readable(run: RunView, data: bytes, cuts: CutEnds) -> str:
    """Decode some output, mask it, and show it as a terminal would."""
    secrets, codec = frozenset(run.secrets), (run.codec[0], "replace")
    found = spans_in_bytes(data, secrets, codec, cuts)
    text = readable(data.decode(*codec), secrets, codec, cuts, found)
    # Encoding replaces any lone surrogate, which could not be printed.
    return text.rstrip("\n").encode(errors="replace").decode()


def _quotation(label: str, text: str, omitted: int = 0) -> str:
    """Format the last lines of the text as an indented block, with ``label`` beside the first.

    ``omitted`` is how many bytes came before ``text``. The quotation adds what it leaves out
    itself.
    """
    lines = text[-_QUOTED_CHARACTERS:].split("\n")[-_QUOTED_LINES:] if text else []
    omitted += len(text.encode()) - len("\n".join(lines).encode())
    quoted = [escape(line.expandtabs()) for line in lines]
    if omitted and quoted:
        quoted.insert(0, f"... {size(omitted)} omitted ...")
    return "".join(f"\n  {'' if n else label:6} | {line}" for n, line in enumerate(quoted))


def _is_output_complete(result: Result | None) -> bool:
    """Whether every stage got to the end of what it was writing, and all of that was read."""
    if result is None or result.truncated:
        return False
    return not any(s.terminated or s.returncode is None or s.returncode < 0 for s in result.stages)


def _output_tail(run: RunView, index: int, whole: bool) -> tuple[int, str]:
    """The number of bytes before the end of one captured stream, and that end as masked text.

    ``whole`` says that the program finished writing, so the stream was not cut at its end.
    """
    capture = run.shared.captures[index]
    head, tail = capture.ends()
    data = (tail or head) if capture.dropped else head + tail
    # A character takes up to four bytes, and a multiple of four keeps UTF-16 and UTF-32 aligned.
    start = max(len(data) - 4 * _QUOTED_CHARACTERS, 0) // 4 * 4
    skipped = len(head) + len(tail) + capture.dropped - len(data) + start
    cut_start, cut_end = bool(start or (capture.dropped and tail)), not whole
    return skipped, _readable(run, data[start:], (cut_start, cut_end))


def tree_lines(tree: Sequence[ProcessInfo], limit: str | None = None) -> str:
    """A table of the run's processes, with a newline before each row.

    Arguments are left out, since they may hold secrets that nobody marked. ``limit`` names the
    resource limit that was exceeded, if one was.
    """
    shown, names = _processes_to_show(tree, limit), []
    depths: dict[int, int] = {}
    for each in shown:
        depths[each.pid] = depths.get(each.parent, -1) + 1
        names.append("  " * depths[each.pid] + escape(each.name[:_LONGEST_NAME]))
    width = max(map(len, names), default=0) + 4
    rows = zip(names, shown, strict=True)
    lines = [f"{name:{width}}{_activity(each, limit)}".rstrip() for name, each in rows]
    if len(tree) > len(shown):
        lines.append(f"... and {len(tree) - len(shown)} more")
    return "".join(f"\n  {'' if n else 'running':7} | {line}" for n, line in enumerate(lines))


def _processes_to_show(tree: Sequence[ProcessInfo], limit: str | None) -> list[ProcessInfo]:
    """The processes that use the most, each with as many of its ancestors as will fit."""
    parents, chosen = {each.pid: each.parent for each in tree}, set[int]()
    for each in sorted(tree, key=lambda p: -(p.memory if limit == "memory" else p.cpu_time)):
        pid = each.pid
        while pid in parents and pid not in chosen and len(chosen) < _MOST_SHOWN:
            chosen.add(pid)
            pid = parents[pid]
    return [each for each in tree if each.pid in chosen]


def _activity(process: ProcessInfo, limit: str | None) -> str:
    """What a process was waiting for, and its CPU time and memory if they are worth a mention."""
    wait = process.waiting_for
    notes = [] if wait is None else [_WAITS.get(wait, f"waiting for a {wait}")]
    if process.cpu_time >= _NOTABLE_CPU:
        notes.append(f"{process.cpu_time:.{0 if process.cpu_time >= 10 else 1}f}s of CPU")
    if process.memory >= _NOTABLE_MEMORY or limit == "memory":
        notes.append(size(process.memory))
    return ", ".join(notes)

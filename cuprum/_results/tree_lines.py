"""The lines of an error that show a run's processes. Arguments may hold secrets, and stay out."""

from collections.abc import Sequence

from cuprum._command.display import escape
from cuprum._results.messages import size
from cuprum._results.usage import ProcessInfo

_MOST_SHOWN = 10
_LONGEST_NAME = 40
_NOTABLE_CPU = 0.1
_NOTABLE_MEMORY = 100_000_000
_WAITS = {
    "input": "waiting for input",
    "child": "waiting for a child",
    "pipe": "waiting for a pipe",
    "socket": "waiting for a socket",
    "lock": "waiting for a lock",
    "sleep": "sleeping",
}


def tree_lines(tree: Sequence[ProcessInfo], limit: str | None = None) -> str:
    """Each line comes after a newline. ``limit`` is the one that was passed, if any was."""
    shown, names = _chosen(tree, limit), []
    depths: dict[int, int] = {}
    for each in shown:
        depths[each.pid] = depths.get(each.parent, -1) + 1
        names.append("  " * depths[each.pid] + escape(each.name[:_LONGEST_NAME]))
    width = max(map(len, names), default=0) + 4
    lines = [
        f"{name:{width}}{_doing(each, limit)}".rstrip()
        for name, each in zip(names, shown, strict=True)
    ]
    if len(tree) > len(shown):
        lines.append(f"... and {len(tree) - len(shown)} more")
    return "".join(f"\n  {'' if n else 'running':7} | {line}" for n, line in enumerate(lines))


def _chosen(tree: Sequence[ProcessInfo], limit: str | None) -> list[ProcessInfo]:
    """Those that use the most, each with as many of its ancestors as there is room for."""
    parents, chosen = {each.pid: each.parent for each in tree}, set[int]()
    for each in sorted(tree, key=lambda p: -(p.memory if limit == "memory" else p.cpu_time)):
        pid = each.pid
        while pid in parents and pid not in chosen and len(chosen) < _MOST_SHOWN:
            chosen.add(pid)
            pid = parents[pid]
    return [each for each in tree if each.pid in chosen]


def _doing(process: ProcessInfo, limit: str | None) -> str:
    notes = [] if process.waiting_for is None else [_WAITS[process.waiting_for]]
    if process.cpu_time >= _NOTABLE_CPU:
        notes.append(f"{process.cpu_time:.{0 if process.cpu_time >= 10 else 1}f}s of CPU")
    if process.memory >= _NOTABLE_MEMORY or limit == "memory":
        notes.append(size(process.memory))
    return ", ".join(notes)

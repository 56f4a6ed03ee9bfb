"""A directive that draws the moves which the reducer is found to make."""

from collections import defaultdict
from functools import cache

from docutils import nodes
from sphinx.ext.graphviz import graphviz
from sphinx.util.docutils import SphinxDirective

from cuprum.unittests.core.explorer import Scope, search


@cache
def moves():
    found = {"run": defaultdict(set), "stage": defaultdict(set)}

    def note(before, event, after):
        changes = [("run", before, after)]
        changes += [("stage", *pair) for pair in zip(before.stages, after.stages, strict=True)]
        for subject, old, new in changes:
            if old.phase is not new.phase:
                found[subject][old.phase.name, new.phase.name].add(type(event).__name__)

    for stages in (1, 2):
        search(Scope(stages, strays=False, idle=stages == 1), note)
    return found


class StateDiagram(SphinxDirective):
    required_arguments = 1

    def run(self):
        (subject,) = self.arguments
        lines = [
            'node [shape=box style="rounded,filled" fillcolor="#f6e3d0" fontname=sans fontsize=11]',
            "edge [fontname=sans fontsize=9]",
        ]
        for (old, new), events in sorted(moves()[subject].items()):
            label = r"\l".join(f" {event}" for event in sorted(events))
            lines.append(rf'{old} -> {new} [label="{label}\l"]')
        code = "digraph {\n" + "\n".join(lines) + "\n}"
        alt = f"The phases of a {subject}"
        return [
            nodes.figure("", graphviz(code=code, options={"docname": self.env.docname}, alt=alt))
        ]


def setup(app):
    app.add_directive("state-diagram", StateDiagram)

"""A directive that lists the options with the contracts that they carry in the source."""

from docutils import nodes
from docutils.statemachine import StringList
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective


class OptionList(SphinxDirective):
    def run(self):
        contracts = ModuleAnalyzer.for_module("cuprum._options.options").find_attr_docs()
        lines = []
        for (owner, option), contract in contracts.items():
            if owner:  # The module's own constants have docstrings too, and are not options.
                lines += [f"``{option}``", *(f"   {line}" for line in contract)]
        section = nodes.container()
        self.state.nested_parse(StringList(lines), 0, section)
        return [section]


def setup(app):
    app.add_directive("option-list", OptionList)

import doctest
import inspect
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_extensions"))

project = html_title = "cuprum"
extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.graphviz",
    "option_list",
    "state_diagram",
]
nitpicky = True
# The manual is built without a network, so it cannot link to Python's own. These are the base
# classes of our errors.
nitpick_ignore_regex = [("py:class", r"subprocess\.\w+")]
html_theme = "furo"
# So that a line of 100 columns fits on the page.
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}
html_show_copyright = False
graphviz_output_format = "svg"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
# By default, Sphinx would not compare the messages of errors.
doctest_default_flags = doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1
doctest_global_setup = """
import asyncio, os, sys, tempfile
from pathlib import Path
from cuprum import *
scratch = tempfile.TemporaryDirectory()
home = os.getcwd()
os.chdir(scratch.name)
"""
doctest_global_cleanup = "os.chdir(home); scratch.cleanup()"


def hide_constructors(app, what, name, obj, options, signature, returns):
    """Users are handed these, and never make them."""
    made = "Fault File Job Keep Limits Pty Retry Secret SpanObserver Via"
    made_by_users = name.rsplit(".", 1)[-1] in made.split()
    # Sphinx fails on a new signature for a class that had none, such as a subclass of str.
    hidden = signature and what in ("class", "exception") and not made_by_users
    return ("", None) if hidden else None


def restore_modules():
    """Sphinx looks for the docstrings of attributes in the source of a class's ``__module__``."""
    import cuprum.events
    import cuprum.testing

    # Loading a lazy name sets every ``__module__`` again, so load them all first.
    for name in cuprum.__all__:
        getattr(cuprum, name)
    for name, module in list(sys.modules.items()):
        if name.startswith("cuprum.") and "._" in name:
            for each in re.findall(r"(?m)^class ([A-Z]\w*)", inspect.getsource(module)):
                if isinstance(kind := getattr(module, each), type) and not issubclass(
                    kind, Exception
                ):
                    kind.__module__ = name


def setup(app):
    restore_modules()
    app.connect("autodoc-process-signature", hide_constructors)

"""A public name is kept for good. ``python -m cuprum.unittests.test_public_api`` lists them."""

import enum
import inspect
import pydoc
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

import cuprum
from cuprum import Via
from cuprum._options import options, settings
from cuprum._options.options import OPTIONS
from cuprum._options.settings import Settings
from cuprum.unittests import portable
from cuprum.unittests.support import ROOT

MODULES = ["cuprum", "cuprum.events", "cuprum.otel", "cuprum.testing", "cuprum.testing.strategies"]
MADE_BY_USERS = {"File", "Job", "Keep", "Limits", "Pty", "Retry", "Secret", "SpanObserver"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{bare}{' async' * inspect.iscoroutinefunction(function)}"


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    else:
        bases = [base.__name__ for base in value.__bases__ if issubclass(base, Exception)]
        made = signature(value) if value.__name__ in MADE_BY_USERS else ""
        yield " ".join([name + made, *bases])
        for member in sorted({*vars(value), *inspect.get_annotations(value)}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", vars(value).get(member))


def listing():
    lines = [f"option {name}" for name in sorted(options.Options.__optional_keys__)]
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def test_public_names_and_signatures_are_pinned():
    assert listing() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_public_classes_live_where_users_import_them_from():
    for module in map(import_module, MODULES):
        classes = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
        assert {each.__module__ for each in classes} <= {module.__name__}


def test_the_typed_options_are_the_checked_ones():
    assert options.Options.__optional_keys__ == set(settings.OPTIONS)


def test_the_readmes_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    monkeypatch.setattr(Via, "ssh", lambda destination: Via(["env"]))
    readme, names = (ROOT / "README.rst").read_text(), {}
    for example in re.findall(r"code-block:: python\n(.*?)\n(?=\S)", readme, re.DOTALL):
        exec(textwrap.dedent(example), names)
    assert (tmp_path / "backup.tgz").stat().st_size > 0
    sees_prompts = sys.platform == "linux" and not portable.ALWAYS
    assert names["step"].reason == ("input" if sees_prompts else "quiet")


if __name__ == "__main__":
    print(*listing(), sep="\n")


def test_settings_has_a_type_for_each_option():
    assert Settings.__annotations__.keys() == OPTIONS.keys()


def public_functions():
    """Every public function, and every method that a public class defines, by its full name."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value).items() if inspect.isclass(value) else [("", value)]
            for member, function in members:
                if inspect.isfunction(function) and not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", function


def test_every_public_function_and_method_has_a_docstring():
    assert [name for name, function in public_functions() if not inspect.getdoc(function)] == []


def test_every_type_that_a_public_call_returns_is_public():
    public = {name for module in MODULES for name in import_module(module).__all__}
    ours = {
        name
        for path in (ROOT / "cuprum").rglob("*.py")
        if "unittests" not in path.parts
        for name in re.findall(r"(?m)^class (\w+)", path.read_text())
    }
    for name, function in public_functions():
        returned = inspect.formatannotation(inspect.signature(function).return_annotation)
        assert set(re.findall(r"\w+", returned)) & ours <= public, name


@pytest.mark.parametrize("function", [cuprum.run, cuprum.run_sync])
def test_help_lists_the_options(function):
    assert set(re.findall(r"``(\w+)``", pydoc.render_doc(function))) >= OPTIONS.keys()


@pytest.mark.parametrize(
    ("name", "home"),
    [("ok_codes", "cmd()"), ("allow", "scope()"), ("limit", "run_many()"), ("atomic", "File()")],
)
def test_an_option_that_belongs_elsewhere_is_told_where(name, home):
    with pytest.raises(TypeError, match=f"no option '{name}'; give it to .*{re.escape(home)}"):
        cuprum.run_sync(["true"], **{name: 1})

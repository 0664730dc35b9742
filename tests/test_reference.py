"Every public object, parameter and command-line option is documented, and every docstring example runs."

import argparse
import doctest
import inspect
import pydoc

import matplotlib.pyplot as plt
import pytest
from conftest import generate_sensor_table
from reference import (
    PUBLIC_OBJECTS,
    format_examples,
    format_signature,
    get_constructor_owner,
    get_documented_members,
    get_parameters,
    get_summary,
    parse_docstring,
    parse_entries,
    render_page,
)

from reptile_nb import Reptile, TableTasks, mlp
from reptile_nb.cli import build_parser

PUBLIC_MEMBERS = {
    f"{class_name}.{member_name}": member
    for class_name, cls in PUBLIC_OBJECTS.items()
    for member_name, member in get_documented_members(cls).items()
}
DOCUMENTED_OBJECTS = PUBLIC_OBJECTS | PUBLIC_MEMBERS
[SUBPARSERS] = [action.choices for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]


def get_entries(obj, heading):
    "Return the entries of the section `heading` in the docstring of `obj`."
    return parse_entries(parse_docstring(obj).get(heading, ""))


def get_described_names(obj, heading):
    "Return the names that have a description in the section `heading` of the docstring of `obj`."
    return {name for entry in get_entries(obj, heading) if entry.description for name in entry.names}


def find_docstring_errors(obj):
    "Return a message for each mismatch between the docstring and the signature of `obj`."
    parameter_names = set(get_parameters(obj))
    listed_names = {name for entry in get_entries(obj, "Parameters") for name in entry.names}
    described_names = get_described_names(obj, "Parameters")
    if inspect.isclass(obj):  # dataclass fields and inherited constructors are documented only once
        described_names |= get_described_names(obj, "Attributes")
        described_names |= get_described_names(get_constructor_owner(obj), "Parameters")

    errors = [] if get_summary(obj) else ["there is no summary"]
    errors += [f"{name} has no description" for name in sorted(parameter_names - described_names)]
    errors += [f"{name} is not a parameter" for name in sorted(listed_names - parameter_names)]
    return errors


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_matches_signature(name):
    assert find_docstring_errors(DOCUMENTED_OBJECTS[name]) == []


def test_signatures_can_be_inspected():
    "`inspect.signature` evaluates annotations, so it raises `NameError` for a type that only type checkers import."
    for obj in DOCUMENTED_OBJECTS.values():
        if not isinstance(obj, property):
            assert inspect.signature(obj).parameters.keys() - {"self"} == get_parameters(obj).keys()


def test_help_shows_no_cell_markers():
    "For an object without a docstring, `help` shows the preceding comment, which is nbdev's cell marker."
    assert [name for name, obj in PUBLIC_OBJECTS.items() if "# %%" in pydoc.render_doc(obj)] == []


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_has_example(name):
    assert ">>> " in parse_docstring(PUBLIC_OBJECTS[name]).get("Examples", "")


@pytest.mark.parametrize("name", [name for name, obj in DOCUMENTED_OBJECTS.items() if ">>>" in (obj.__doc__ or "")])
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = DOCUMENTED_OBJECTS[name].__doc__
    test = doctest.DocTestParser().get_doctest(docstring, globs={}, name=name, filename=None, lineno=0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failure_reports = []
    results = runner.run(test, out=failure_reports.append)
    plt.close("all")
    assert results.attempted > 0
    assert results.failed == 0, "".join(failure_reports)


@pytest.mark.parametrize("command", SUBPARSERS)
def test_option_help_states_default(command):
    for action in SUBPARSERS[command]._actions:
        assert action.help, action.dest
        is_flag = action.nargs == 0 and not isinstance(action, argparse.BooleanOptionalAction)
        assert action.required or is_flag or "(default: " in action.help, action.dest


def test_fit_help_states_default_iteration_count():
    [iterations_option] = [action for action in SUBPARSERS["fit"]._actions if action.dest == "iterations"]
    learner = Reptile(mlp(), prior=False).fit(TableTasks(generate_sensor_table(), "sensor", "hour", "drift"))
    assert f"(default: {len(learner.history)})" in iterations_option.help


def scale_values(values: list, factor: float = 2.0, *, shift: float = 0.0, **options):
    """A stub whose docstring deliberately disagrees with its signature.

    Parameters
    ----------
    values, **options
        A shared description,

        in two paragraphs.
    factor
    offset
        Not in the signature.

    Examples
    --------
    >>> values = [1]
    >>> scale_values(values)  # doctest: +SKIP
    [2]
    """


def test_docstring_errors_are_detected():
    assert find_docstring_errors(scale_values) == [
        "factor has no description",
        "shift has no description",
        "offset is not a parameter",
    ]
    assert find_docstring_errors(lambda: None) == ["there is no summary"]


def test_signatures_and_examples_are_formatted_as_python():
    signature = format_signature("scale", scale_values)
    assert "scale(values: list, factor: float = 2.0, *, shift: float = 0.0, **options)" in signature
    examples = format_examples(parse_docstring(scale_values)["Examples"])
    assert examples.strip() == "```python\nvalues = [1]\nscale_values(values)\n```\n\n```{.printed}\n[2]\n```"


def test_subclass_page_links_to_inherited_members():
    base_page = render_page("Reptile", PUBLIC_OBJECTS["Reptile"])
    subclass_page = render_page("MAML", PUBLIC_OBJECTS["MAML"])
    for name in ("fit", "adapt", "history"):
        anchor = f"{{#{name}}}"
        assert anchor in base_page
        assert anchor not in subclass_page
        assert f"(Reptile.qmd#{name})" in subclass_page

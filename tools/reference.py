"""Generate the site's API reference, in nbs/reference, from the package's signatures and NumPy-style docstrings."""

import doctest
import inspect
import json
import re
import shutil
from annotationlib import Format
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent, indent
from typing import Any

import reptile_nb
from reptile_nb.evaluation.backtest import Backtest
from reptile_nb.evaluation.class_verdict import ClassVerdict
from reptile_nb.evaluation.verdict import Verdict
from reptile_nb.learner.adapted_model import Crossing
from reptile_nb.learner.explanation import Explanation

OUTPUT_DIRECTORY = Path("nbs/reference")
RESULT_CLASSES = [
    Backtest,
    ClassVerdict,
    Crossing,
    Explanation,
    Verdict,
]  # returned by the public API, but not exported
PUBLIC_OBJECTS = {name: getattr(reptile_nb, name) for name in reptile_nb.__all__}
PUBLIC_OBJECTS |= {cls.__name__: cls for cls in RESULT_CLASSES}
MAX_SIGNATURE_LENGTH = 80  # a longer signature is formatted with one parameter per line
DEFINITION_HEADINGS = ["Parameters", "Attributes", "Returns", "Yields", "Raises"]  # formatted as definition lists

# Introspection


def get_public_bases(obj: Any) -> list[type]:
    "Return the base classes of `obj` that have reference pages, in method resolution order."
    if not inspect.isclass(obj):
        return []
    return [base for base in obj.__mro__[1:] if base in PUBLIC_OBJECTS.values()]


def is_method_or_property(member: Any) -> bool:
    "Return whether `member`, a value in a class's `__dict__`, is an instance method or a property."
    return isinstance(member, property) or inspect.isfunction(member)


def get_documented_members(obj: Any) -> dict[str, Any]:
    """Return the public methods and properties that the page of `obj` documents, by name.

    A member of a public base class is documented on that class's page, unless `obj` overrides it with a docstring that
    has sections.
    """
    if not inspect.isclass(obj):
        return {}
    public_bases = get_public_bases(obj)
    members = {}
    for cls in obj.__mro__:
        if cls in public_bases or not cls.__module__.startswith("reptile_nb"):
            break
        for name, member in vars(cls).items():
            if name.startswith("_") or not is_method_or_property(member):
                continue
            is_override = any(hasattr(base, name) for base in public_bases)
            has_sections = len(parse_docstring(member)) > 1
            if has_sections or not is_override:
                members.setdefault(name, getattr(obj, name))
    return members


def get_constructor_owner(obj: Any) -> Any:
    "Return the public base class from which `obj` inherits its constructor, or `obj` if there is none."
    for base in reversed(get_public_bases(obj)):
        if base.__init__ is obj.__init__:
            return base
    return obj


def get_parameters(obj: Any) -> dict[str, inspect.Parameter]:
    "Return the parameters of `obj` other than `self`, by name, with their annotations as strings."
    if isinstance(obj, property):
        return {}
    parameters = inspect.signature(obj, annotation_format=Format.STRING).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def get_source_notebook(obj: Any) -> str:
    "Return the path, relative to `nbs`, of the notebook that defines `obj`, from the header that nbdev generates."
    module_source = inspect.getsource(inspect.getmodule(obj))
    return re.search(r"File to edit: \S*nbs/(\S+\.ipynb)", module_source)[1]


# Docstring parsing


@dataclass
class Entry:
    "One item of a docstring section such as Parameters: one or more names, and their description."

    names: list[str]
    description: str


def parse_docstring(obj: Any) -> dict[str, str]:
    "Return the sections of the docstring of `obj`, by heading. The introduction has the empty heading."
    docstring = inspect.cleandoc(obj.__doc__ or "")
    introduction, *headings_and_texts = re.split(r"^(\w[\w ]*)\n-{3,}$", docstring, flags=re.MULTILINE)
    sections = {"": introduction.strip("\n")}
    for heading, text in zip(headings_and_texts[::2], headings_and_texts[1::2], strict=True):
        sections[heading] = text.strip("\n")
    return sections


def get_summary(obj: Any) -> str:
    "Return the first paragraph of the docstring of `obj`, as one line."
    first_paragraph, _, _ = parse_docstring(obj)[""].partition("\n\n")
    return " ".join(first_paragraph.split())


def parse_entries(section: str) -> list[Entry]:
    "Return the entries of `section`. Each is an unindented line of names, followed by an indented description."
    entries = []
    for header, description in re.findall(r"^(\S.*)((?:\n(?: .*)?$)*)", section, flags=re.MULTILINE):
        name_list, _, _ = header.partition(":")  # a type may follow the colon
        names = [name.strip(" *\\") for name in name_list.split(",")]
        entries.append(Entry(names, dedent(description).strip()))
    return entries


# Markdown formatting


def get_page_name(name: str) -> str:
    """Return the file name, without a suffix, of the page of the public object `name`.

    On a case-insensitive file system, the default on macOS and Windows, `Verdict` and `verdict` would share a file.
    """
    has_lowercase_namesake = name != name.lower() and name.lower() in PUBLIC_OBJECTS
    return f"{name}-class" if has_lowercase_namesake else name


def format_code_block(code: str) -> str:
    "Return `code` as a fenced Python block, or the empty string if `code` is empty."
    return f"```python\n{code.rstrip()}\n```" if code else ""


def format_link(name: str, member_name: str = "", text: str = "") -> str:
    "Return a link to the page of `name`, at `member_name` if that is given. `text` defaults to the target's name."
    anchor = f"#{member_name}" if member_name else ""
    return f"[`{text or member_name or name}`]({get_page_name(name)}.qmd{anchor})"


def add_links(text: str) -> str:
    "Return `text` with a link for each public class or method that it names in backticks, such as `Fit.predict`."

    def replace_code_span(match: re.Match[str]) -> str:
        "Return a link for the code span `match`, or the span itself if it has no reference entry."
        qualified_name = match[1]
        class_name, _, member_name = qualified_name.partition(".")
        cls = PUBLIC_OBJECTS.get(class_name)
        if not inspect.isclass(cls) or (member_name and member_name not in get_documented_members(cls)):
            return match[0]
        return format_link(class_name, member_name, text=qualified_name)

    return re.sub(r"(?<!\[)`([^`]+)`", replace_code_span, text)


def format_annotation(annotation: Any) -> str:
    "Return `annotation` as it is written in the source."
    if isinstance(annotation, str):
        return annotation
    return getattr(annotation, "__forward_arg__", None) or inspect.formatannotation(annotation)


def format_parameter(parameter: inspect.Parameter) -> str:
    "Return `parameter` as it appears in a signature, such as `level: float = 0.9` or `**options`."
    text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    if parameter.annotation is not parameter.empty:
        text += f": {format_annotation(parameter.annotation)}"
    if parameter.default is not parameter.empty:
        text += f" = {parameter.default!r}"
    return text


def format_signature(name: str, obj: Any) -> str:
    "Return the signature of the callable `obj`, shown as `name`, as a code block."
    items = []
    has_star = False
    for parameter in get_parameters(obj).values():
        if parameter.kind == parameter.KEYWORD_ONLY and not has_star:
            items.append("*")
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL):
            has_star = True
        items.append(format_parameter(parameter))

    return_annotation = inspect.signature(obj, annotation_format=Format.STRING).return_annotation
    suffix = ""
    if not inspect.isclass(obj) and return_annotation is not inspect.Signature.empty:
        suffix = f" -> {format_annotation(return_annotation)}"

    signature = f"{name}({', '.join(items)}){suffix}"
    if len(signature) > MAX_SIGNATURE_LENGTH:
        signature = "\n".join([f"{name}(", *(f"    {item}," for item in items), f"){suffix}"])
    return format_code_block(signature)


def format_definitions(section: str, parameters: dict[str, inspect.Parameter], with_anchors: bool) -> str:
    """Return `section` as a definition list with the defaults of `parameters`, or as a paragraph if it is not a list.

    If `with_anchors` is true, each name is a link target.
    """
    entries = parse_entries(section)
    if not entries or not all(entry.description for entry in entries):
        return add_links(section)
    definitions = []
    for entry in entries:
        terms = []
        for name in entry.names:
            term = f"[`{name}`]{{#{name}}}" if with_anchors else add_links(f"`{name}`")
            default = parameters[name].default if name in parameters else None
            if default is not None and default is not inspect.Parameter.empty:  # the description explains None
                term += f" [= `{default!r}`]{{.default}}"
            terms.append(term)
        description = indent(add_links(entry.description), "    ").lstrip()
        definitions.append(f"{', '.join(terms)}\n:   {description}")
    return "\n\n".join(definitions)


def format_examples(section: str) -> str:
    "Return the doctests in `section` as code blocks without prompts, each followed by its expected output."
    blocks = []
    pending_code = ""
    for item in doctest.DocTestParser().parse(section):
        if isinstance(item, doctest.Example):
            pending_code += re.sub(r" *# doctest:.*", "", item.source)
            expected_output = item.want.replace("<BLANKLINE>", "")
            next_block = f"```{{.printed}}\n{expected_output}```" if item.want else ""
        else:
            next_block = add_links(item.strip())
        if next_block:
            blocks += [format_code_block(pending_code), next_block]
            pending_code = ""
    return "\n\n".join([*blocks, format_code_block(pending_code)])


def format_docstring(obj: Any, heading_template: str) -> list[str]:
    "Return the Markdown blocks of the docstring of `obj`, introduction first. `heading_template` formats each heading."
    blocks = []
    for heading, text in parse_docstring(obj).items():
        if heading:
            blocks.append(heading_template.format(heading))
        if heading == "Examples":
            blocks.append(format_examples(text))
        elif heading in DEFINITION_HEADINGS:
            parameters = get_parameters(obj) if heading == "Parameters" else {}
            blocks.append(format_definitions(text, parameters, with_anchors=heading == "Attributes"))
        else:
            blocks.append(add_links(text))
    return blocks


def format_inheritance(obj: Any) -> list[str]:
    "Return paragraphs that link to the constructor and the members that `obj` inherits from public classes."
    paragraphs = []
    constructor_owner = get_constructor_owner(obj)
    if constructor_owner is not obj:
        paragraphs.append(f"It takes the arguments of {format_link(constructor_owner.__name__)}.")
    documented_members = get_documented_members(obj)
    for base in get_public_bases(obj):
        inherited_names = [name for name in get_documented_members(base) if name not in documented_members]
        if inherited_names:
            links = ", ".join(format_link(base.__name__, name) for name in inherited_names)
            paragraphs.append(f"Inherited from {format_link(base.__name__)}: {links}.")
    return paragraphs


def render_page(name: str, obj: Any) -> str:
    "Return the Quarto source of the reference page of the class or function `obj`, titled `name`."
    introduction, *sections = format_docstring(obj, heading_template="## {}")
    blocks = [
        f"---\ntitle: {json.dumps(name)}\nbody-classes: reference\n---",
        introduction,
        format_signature(name, obj),
        *format_inheritance(obj),
        f"[Source](../{get_source_notebook(obj)})",
        *sections,
    ]
    for member_name, member in get_documented_members(obj).items():
        introduction, *sections = format_docstring(member, heading_template="[{}]{{.part}}")
        usage = "A property." if isinstance(member, property) else format_signature(f"{name}.{member_name}", member)
        blocks += [f"## `{member_name}` {{#{member_name}}}", introduction, usage, *sections]
    return "\n\n".join(blocks) + "\n"


def render_index() -> str:
    "Return the Quarto source of the page that lists every public class and function."
    result_links = ", ".join(format_link(cls.__name__) for cls in RESULT_CLASSES)
    blocks = [
        "---\ntitle: Reference\nbody-classes: reference\n---",
        "These pages are generated from the docstrings, so `help()` and Shift-Tab in Jupyter show the same text. "
        f"Import the names from `reptile_nb`, except for the classes that are only returned: {result_links}. "
        "[The command line](../guide/cli.ipynb) has its own page.",
    ]
    for heading, predicate in [("Classes", inspect.isclass), ("Functions", inspect.isfunction)]:
        blocks.append(f"## {heading}")
        for name, obj in sorted(PUBLIC_OBJECTS.items()):
            if predicate(obj):
                blocks.append(f"{format_link(name)}\n:   {get_summary(obj)}")
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    "Replace `OUTPUT_DIRECTORY` with the index and one page per public object."
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    OUTPUT_DIRECTORY.mkdir()
    (OUTPUT_DIRECTORY / "index.qmd").write_text(render_index(), "utf-8")
    for name, obj in PUBLIC_OBJECTS.items():
        (OUTPUT_DIRECTORY / f"{get_page_name(name)}.qmd").write_text(render_page(name, obj), "utf-8")


if __name__ == "__main__":
    main()

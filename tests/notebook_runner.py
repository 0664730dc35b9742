"Run notebooks in the current process."

import ast
import codeop
import json
import linecache
import re

import matplotlib.pyplot as plt


def read_cells(path):
    return json.loads(path.read_text("utf-8"))["cells"]


def render_value(value):
    "Render the value of a cell's last line, as Jupyter does."
    repr(value)
    if hasattr(value, "_repr_html_") and not isinstance(value, type):
        value._repr_html_()


def apply_edits(source, edits):
    "Return `source` with each `(pattern, replacement)` of `edits` substituted."
    for pattern, replacement in edits:
        source = re.sub(pattern, replacement, source)
    return source


def run_here(path, edits=()):
    "Run a notebook's cells in this process, which avoids another TensorFlow import and shares the compiled code."
    assert all(any(re.search(pattern, "".join(cell["source"])) for cell in read_cells(path)) for pattern, _ in edits), (
        edits
    )
    scope = {"__name__": "__main__"}
    compile_cell = codeop.Compile()  # which remembers `from __future__`
    for number, cell in enumerate(read_cells(path), 1):
        if cell["cell_type"] == "code":
            source = "".join(line for line in cell["source"] if not line.startswith("%"))
            source = apply_edits(source, edits)
            tree = ast.parse(source)
            last_expression = (
                tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
            )
            cell_name = f"{path.name}, cell {number}"
            linecache.cache[cell_name] = (
                len(source),
                None,
                source.splitlines(True),
                cell_name,
            )  # so that a failure shows it
            exec(compile_cell(tree, cell_name, "exec"), scope)
            render_value(
                eval(compile_cell(ast.fix_missing_locations(ast.Expression(last_expression)), cell_name, "eval"), scope)
            )
    plt.close("all")
    return scope

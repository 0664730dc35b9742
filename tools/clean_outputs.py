"""Remove the notebook outputs that only a running kernel can display. `make export` does so, and `make lab` on saving."""

from typing import Any

from nbdev.clean import clean_nb

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def clean_notebook(notebook: dict[str, Any]) -> None:
    "Remove widget state from `notebook` in place, keeping each widget's static image, and drop erased progress bars."
    notebook["metadata"].pop("widgets", None)
    for cell in notebook["cells"]:
        if "outputs" not in cell:
            continue
        for output in cell["outputs"]:
            output.get("data", {}).pop(WIDGET_MIME_TYPE, None)
        # An erased progress bar is a display output with empty data. Stream outputs have no data key.
        cell["outputs"] = [output for output in cell["outputs"] if output.get("data") != {}]


def clean_before_save(model: dict[str, Any], **_: Any) -> None:
    """Clean the contents `model` that JupyterLab is about to save, if it is a notebook. This is a `pre_save_hook`.

    It removes all that `make export` would, which therefore does not rewrite the file while it is open.
    """
    if model["type"] == "notebook":
        clean_notebook(model["content"])
        clean_nb(model["content"], allowed_cell_metadata_keys=["trusted"])  # Jupyter signs by this key, then drops it

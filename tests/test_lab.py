"The project's notebooks in JupyterLab, in headless Chromium on loopback. `make test-site` runs these tests."

import difflib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import small_sizes
from conftest import ROOT, run_export
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SERVER_TIMEOUT_SECONDS = 60
UPDATE_TIMEOUT_MS = 30_000
LOAD_TIMEOUT_MS = 60_000
TRAINING_TIMEOUT_MS = 240_000


@dataclass
class LabServer:
    "The base URL and the authentication token of a running JupyterLab server."

    url: str
    token: str


@pytest.fixture
def kernel_environment(clone, tmp_path):
    "Environment variables for kernels that plot inline and train at the small sizes."
    small_sizes.write_small_settings(clone)
    startup_directory = tmp_path / "ipython/profile_default/startup"
    startup_directory.mkdir(parents=True)
    startup_script = f"import runpy; runpy.run_path({small_sizes.__file__!r}, run_name='__main__')"
    (startup_directory / "sizes.py").write_text(startup_script)
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    return environment | {"IPYTHONDIR": str(tmp_path / "ipython")}


def find_free_port():
    "Return an unused TCP port on loopback."
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return port


def wait_for_port(port):
    "Return when loopback `port` accepts connections, or after `SERVER_TIMEOUT_SECONDS`."
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)


@pytest.fixture
def lab_server(clone, tmp_path, kernel_environment):
    "A JupyterLab server that `make lab` starts, with token authentication, on a copy of the project."
    port = find_free_port()
    token = secrets.token_hex()
    options = [
        "--no-browser",
        "--allow-root",
        f"--port={port}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.expose_app_in_browser=True",
    ]
    environment = kernel_environment | {"JUPYTER_TOKEN": token}
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR"):
        environment[name] = str(tmp_path / name)
    command = ["make", "lab", f"LAB_OPTIONS={' '.join(options)}", f"LAB_ROOT={clone}"]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            wait_for_port(port)
            yield LabServer(f"http://127.0.0.1:{port}", token)
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def open_notebook(page, lab_server, name):
    "Open the notebook `name`, relative to `nbs`, and wait until its kernel is idle."
    page.set_viewport_size({"width": 1280, "height": 6000})  # JupyterLab renders only the cells in the viewport
    page.goto(f"{lab_server.url}/lab/tree/nbs/{name}.ipynb?token={lab_server.token}")
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle", timeout=LOAD_TIMEOUT_MS)


def run_lab_command(page, command):
    "Execute the JupyterLab `command`, and wait until it completes."
    page.evaluate("async command => { await window.jupyterapp.commands.execute(command) }", command)


def start_lab_command(page, command):
    "Execute the JupyterLab `command` without waiting for it to complete."
    page.evaluate("command => { window.jupyterapp.commands.execute(command) }", command)


def replace_cell_text(page, old_text, new_text):
    "Replace `old_text` with `new_text` in the first cell that contains it, and select that cell."
    script = """([oldText, newText]) => {
        const notebook = window.jupyterapp.shell.currentWidget.content;
        notebook.activeCellIndex = notebook.widgets.findIndex(cell => cell.model.sharedModel.getSource().includes(oldText));
        const cellModel = notebook.activeCell.model.sharedModel;
        cellModel.setSource(cellModel.getSource().replace(oldText, newText));
    }"""
    page.evaluate(script, [old_text, new_text])


def get_output_images(page):
    "Return the data URLs of the open notebook's image outputs."
    return page.locator(".jp-OutputArea img").evaluate_all("images => images.map(image => image.src)")


def get_stderr_outputs(page):
    "Return the text of the open notebook's warnings and tracebacks."
    return page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()


def wait_for_canvas_change(page, previous_image):
    "Return the data URL of the playground's canvas once it is drawn and differs from `previous_image`."
    script = """previousImage => {
        const image = document.querySelector('.jupyter-matplotlib canvas')?.toDataURL() ?? '';
        const isDrawn = image.length > 15000;  // a blank canvas has a shorter encoding
        return isDrawn && image != previousImage && image;
    }"""
    return page.wait_for_function(script, arg=previous_image).json_value()


def test_first_tutorial_outputs_follow_edit(page, lab_server):
    with pytest.raises(HTTPError, match="403"):
        urlopen(f"{lab_server.url}/api/contents")  # without the token
    open_notebook(page, lab_server, "tutorials/01_textbook")
    run_lab_command(page, "notebook:run-all-cells")
    expect(page.get_by_text("Your loop and the compiled one give the same weights.", exact=True)).to_be_visible()
    original_images = get_output_images(page)

    replace_cell_text(page, "epsilon=0.1", "epsilon=0.7")
    run_lab_command(page, "notebook:run-all-below")
    expect(page.locator(".jp-OutputArea", has_text="Your loop's weights differ by up to")).to_be_visible()
    has_changed = [old != new for old, new in zip(original_images, get_output_images(page), strict=True)]
    assert has_changed == [False, True, True, False]  # only the middle two show the loop's meta-learned initialization
    assert get_stderr_outputs(page) == []


def test_playground_handles_mouse_events_and_keeps_inline_backend(page, lab_server):
    open_notebook(page, lab_server, "api/playground")
    run_lab_command(page, "notebook:run-all-cells")
    status_label = page.locator(".widget-label", has_text="support points")
    canvas = page.locator(".jupyter-matplotlib-canvas-div")
    image = wait_for_canvas_change(page, previous_image="")

    # A double click adds one point.
    canvas.dblclick(position={"x": 600, "y": 100})
    expect(status_label).to_contain_text("support points: 3;", timeout=UPDATE_TIMEOUT_MS)
    image = wait_for_canvas_change(page, image)

    # A drag moves it.
    status_before_drag = status_label.inner_text()
    bounds = canvas.bounding_box()
    page.mouse.move(bounds["x"] + 600, bounds["y"] + 100)
    page.mouse.down()
    page.mouse.move(bounds["x"] + 500, bounds["y"] + 300, steps=5)
    page.wait_for_timeout(300)  # ipympl throttles motion events
    page.mouse.up()
    expect(status_label).not_to_have_text(status_before_drag, timeout=UPDATE_TIMEOUT_MS)
    assert wait_for_canvas_change(page, image)
    assert "support points: 3;" in status_label.inner_text()

    # A drag that is released outside the canvas ends there.
    status_before_drag = status_label.inner_text()
    page.mouse.down()
    page.mouse.move(bounds["x"] + 500, bounds["y"] + 200)
    page.wait_for_timeout(300)
    page.mouse.move(bounds["x"] + 500, bounds["y"] + bounds["height"] + 50)
    page.mouse.up()
    expect(status_label).not_to_have_text(status_before_drag, timeout=UPDATE_TIMEOUT_MS)

    # A right click removes it.
    canvas.click(position={"x": 500, "y": 200}, button="right")
    expect(status_label).to_contain_text("support points: 2;", timeout=UPDATE_TIMEOUT_MS)

    # A later plot is still a static image.
    run_lab_command(page, "notebook:insert-cell-below")
    page.keyboard.press("Enter")
    page.keyboard.insert_text("assert playground.x.tolist() == [[-3], [1]]; learner.plot_history();")
    run_lab_command(page, "notebook:run-cell")
    assert len(get_output_images(page)) == 1
    assert get_stderr_outputs(page) == []


def test_kernel_interrupt_stops_loop_of_fits(page, lab_server):
    open_notebook(page, lab_server, "tutorials/05_why")
    replace_cell_text(page, "equal_iterations = ", "equal_iterations = 20_000 * ")
    run_lab_command(page, "notebook:clear-all-cell-outputs")
    start_lab_command(page, "notebook:run-all-cells")
    progress_bar = page.locator(".jp-OutputArea-output", has_text=re.compile(r"meta-training.*\d/10000000"))
    expect(progress_bar).to_be_visible(timeout=TRAINING_TIMEOUT_MS)

    page.click("[data-command='notebook:interrupt-kernel']")
    traceback = page.locator(".jp-OutputArea-output", has_text="KeyboardInterrupt")
    expect(traceback).to_be_visible(timeout=UPDATE_TIMEOUT_MS)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    expect(progress_bar).to_have_count(0)


def test_run_save_and_export_change_only_edited_line(page, lab_server, clone, kernel_environment):
    path = clone / "nbs/api/playground.ipynb"
    # Execute the notebook first, so that its stored image has this processor's rounding.
    refresh_command = [Path(sys.executable).with_name("jupyter"), "execute", "--inplace", path]
    subprocess.run(refresh_command, env=kernel_environment | {"REPTILE_STILL": "1"}, check=True)
    assert run_export(clone).returncode == 0
    original_lines = path.read_text("utf-8").splitlines()

    open_notebook(page, lab_server, "api/playground")
    replace_cell_text(page, "Add and drag", "Add and move")
    run_lab_command(page, "notebook:run-all-cells")
    expect(page.locator(".jupyter-matplotlib-canvas-div")).to_be_visible()
    run_lab_command(page, "docmanager:save")
    saved_cells = json.loads(path.read_text("utf-8"))["cells"]
    outputs = [output for cell in saved_cells for output in cell.get("outputs", [])]
    assert [sorted(output["data"]) for output in outputs] == [["image/png", "text/plain"]]

    modification_time = path.stat().st_mtime_ns
    assert run_export(clone).returncode == 0
    assert path.stat().st_mtime_ns == modification_time  # otherwise JupyterLab reports "File Changed"
    diff = difflib.unified_diff(original_lines, path.read_text("utf-8").splitlines(), n=0)
    assert [line[:99] for line in diff if re.match(r"[+-] ", line)] == [
        '-    "> Add and drag support points, and watch both methods adapt"',
        '+    "> Add and move support points, and watch both methods adapt"',
    ]

    run_lab_command(page, "notebook:shutdown-kernel")
    page.reload()
    expect(page.locator(".jp-OutputArea img")).to_be_visible(timeout=LOAD_TIMEOUT_MS)
    assert "Error displaying widget" not in page.inner_text("body")

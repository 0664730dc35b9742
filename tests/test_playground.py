"The playground's support points and axes. tests/test_lab.py drives it in a browser."

import matplotlib
import numpy as np
from conftest import fit_table, generate_sensor_table
from matplotlib.backend_bases import LocationEvent, MouseButton, MouseEvent

from reptile_nb import explore

EVENT_NAMES = {"press": "button_press_event", "move": "motion_notify_event", "release": "button_release_event"}


def send_mouse_event(playground, action, x, y, button=MouseButton.LEFT):
    "Send a mouse event at the data coordinates `(x, y)`."
    canvas = playground.figure.canvas
    canvas.draw()
    name = EVENT_NAMES[action]
    canvas.callbacks.process(name, MouseEvent(name, canvas, *playground.ax.transData.transform((x, y)), button))


def get_plotted_points(playground):
    [markers] = [line for line in playground.ax.lines if line.get_label() == "support points"]
    return markers.get_xydata()


def test_points_are_added_dragged_and_removed(table_learner):
    backend = matplotlib.get_backend()
    playground = explore(table_learner)
    for y in (10, 10, 18):  # a double click, and a point above it
        send_mouse_event(playground, "press", 4, y)
        send_mouse_event(playground, "release", 4, y)
    np.testing.assert_allclose(get_plotted_points(playground), [[4, 10], [4, 18]], atol=0.1)

    for action, x, y in [("press", 4, 10), ("move", 4.2, 12), ("release", 4.2, 12)]:
        send_mouse_event(playground, action, x, y)
    send_mouse_event(playground, "press", 4.2, 17, MouseButton.RIGHT)
    np.testing.assert_allclose(get_plotted_points(playground), [[4.2, 12]], atol=0.1)
    assert matplotlib.get_backend() == backend


def test_drag_ends_when_mouse_leaves_canvas(table_learner):
    playground = explore(table_learner)
    canvas = playground.figure.canvas
    send_mouse_event(playground, "press", 4, 10)
    send_mouse_event(playground, "move", 5, 12)
    canvas.callbacks.process("figure_leave_event", LocationEvent("figure_leave_event", canvas, -1, -1))
    assert playground.caption.startswith("support points: 1;")
    send_mouse_event(playground, "move", 2, 15)
    np.testing.assert_allclose(get_plotted_points(playground), [[5, 12]], atol=0.1)


def test_axes_cover_points_outside_training_range(table_learner):
    table = generate_sensor_table(1)
    playground = explore(table_learner, table.assign(hour=2 * table["hour"], drift=9 * table["drift"]))
    lower_corner, upper_corner = np.transpose([playground.ax.get_xlim(), playground.ax.get_ylim()])
    points = get_plotted_points(playground)
    assert len(points) == 10 and (points > lower_corner).all() and (points < upper_corner).all()


def test_binary_target_is_rounded():
    playground = explore(fit_table(generate_sensor_table(12).assign(drift=lambda table: table["drift"] > 14)))
    for x, y in [(2, 0.3), (7, 0.6)]:
        send_mouse_event(playground, "press", x, y)
        send_mouse_event(playground, "release", x, y)
    assert get_plotted_points(playground)[:, 1].tolist() == [0, 1]

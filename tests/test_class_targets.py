"Tables whose target has three or more classes."

import numpy as np
import pandas as pd
import pytest
from conftest import is_one_line
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp, verdict
from reptile_nb.cli import main
from reptile_nb.tables.class_labels import ClassLabels

GRADES = ["none", "mild", "severe"]


def generate_table(task_count, seed):
    "Return grades that rise with the dose, from a threshold that depends on the patient."
    rng = np.random.default_rng(seed)
    tasks = np.repeat(range(task_count), 12)
    doses = np.tile(np.arange(12), task_count)
    latent = (doses - 5.5) / 2 + rng.normal(0, 1.5, task_count)[tasks] + rng.logistic(0, 0.5, len(tasks))
    grades = pd.Categorical.from_codes(np.digitize(latent, [-1, 1]), GRADES, ordered=True)
    return pd.DataFrame({"patient": [f"{seed}-{task}" for task in tasks], "dose": doses, "grade": grades})


TABLE = generate_table(50, seed=0)
NEW_TABLE = generate_table(300, seed=1)
IS_SUPPORT = NEW_TABLE["dose"] % 3 == 1
QUERY_TABLE = NEW_TABLE.assign(grade=NEW_TABLE["grade"].where(IS_SUPPORT))
TASKS = TableTasks(TABLE, "patient", "dose", "grade")


@pytest.fixture(scope="module")
def learner():
    return Reptile(mlp(), iterations=20).fit(TASKS)


def assert_predicts_grades(result):
    "Check the columns and the accuracy of `result`, the prediction of `QUERY_TABLE`."
    probabilities = result[[f"probability_{grade}" for grade in GRADES]].to_numpy()
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert result["prediction"].tolist() == [GRADES[index] for index in probabilities.argmax(1)]
    assert (result["prediction"] == NEW_TABLE["grade"].astype(str))[~IS_SUPPORT].mean() > 0.68  # 0.63 without support


def test_ordinal_target_is_predicted_before_and_after_saving(learner, tmp_path):
    assert "ordinal: none < mild < severe" in repr(TASKS) and TASKS.frame["grade"].equals(TABLE["grade"])
    result = learner.predict(QUERY_TABLE)
    assert_predicts_grades(result)
    learner.save(path := tmp_path / "m.reptile")
    pd.testing.assert_frame_equal(load(path).predict(QUERY_TABLE), result)

    fit = learner.adapt(QUERY_TABLE[:12])
    assert fit.classes == GRADES and fit.classify(range(12)) == result["prediction"][:12].tolist()
    np.testing.assert_allclose(fit.predict(range(12)), result.filter(like="probability")[:12])


def test_verdict_beats_the_frequencies_and_the_regression(learner):
    result = verdict(learner, TASKS)
    gains = result.gains.set_index("rival")["gain"]
    assert gains[["pooled_frequencies", "task_frequencies", "multinomial_regression"]].min() > 0.05
    assert np.allclose(result.errors("grade").loc["pooled_frequencies"], np.log(3), atol=0.08)
    assert "Log loss of grade" in repr(result) and "Accuracy" in result._repr_html_()


def test_evaluate_matches_labels_by_name(learner):
    ordered_tasks, text_tasks = (
        TableTasks(table, "patient", "dose", "grade") for table in (NEW_TABLE, NEW_TABLE.astype({"grade": str}))
    )
    expected, actual = (
        learner.evaluate(tasks, 3, episodes=40, baselines=False) for tasks in (ordered_tasks, text_tasks)
    )
    pd.testing.assert_frame_equal(actual.frame, expected.frame)
    assert set(actual.frame["metric"]) == {"log_loss", "accuracy"}


def write_target(path, cells):
    "Write a table whose target has the text `cells` to the CSV file `path`, and return `path`."
    rows = np.arange(len(cells))
    pd.DataFrame({"patient": rows % 4, "dose": rows // 4, "grade": cells}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "labels",
    ["<5 5-10 >10", "0 1 2 3+", "0 1+ 2+ 3+", "0 1-2 3-10 11+", "1 2 >2", "≤-1 -1–0.5 >=0.5", "<5% 5-10% 10-100%"],
)
def test_bins_are_ordinal_classes(labels, tmp_path):
    labels = labels.split()
    cells = labels[::-1] * 4
    target = TableTasks(write_target(tmp_path / "a.csv", cells), "patient", "dose", "grade").frame["grade"]
    assert target.tolist() == cells and target.cat.ordered and target.cat.categories.tolist() == labels


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("<0.1 0.2 0.3 0.4 " * 4, "a censored value"),
        ("<1 1 2 3 " * 4, "a censored value"),
        ("<10 10 20 40 >40 " * 4, "a censored value"),
        ("<0.1 >9 " * 4 + "1.5 2.7 3.1", "a censored value"),
        ("1 2 3 " * 4 + "3+", "not a number"),
        ("1 2 3 4 2+ " * 4, "not a number"),
        ("<5 5-10 >10 " * 4 + "5-100", "a class of only 1 row"),
        ("<5 5-10 >10 " * 4 + "7", '"7", a class of only 1 row'),
    ],
)
def test_censored_values_and_typos_are_not_bins(cells, message, tmp_path):
    with pytest.raises(ReptileError, match=message):
        TableTasks(write_target(tmp_path / "a.csv", cells.split()), "patient", "dose", "grade")


def test_explanation_is_of_one_class(learner):
    assert learner.explain().importance["direction"].tolist() == ["increasing"]
    assert learner.explain("None").importance["direction"].tolist() == ["decreasing"]


@pytest.mark.slow
def test_command_line_fits_text_classes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("a.csv", index=False)
    QUERY_TABLE.to_csv("b.csv", index=False)
    assert (
        main("fit a.csv --task patient --x dose --y grade --out m.reptile --iterations 20 --report r.html".split()) == 0
    )
    assert "classes: mild, none, severe" in capsys.readouterr().out
    assert main("predict m.reptile b.csv --out c.csv --plot c.png --report c.html".split()) == 0
    assert_predicts_grades(pd.read_csv("c.csv", keep_default_na=False))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda learner: learner.predict(QUERY_TABLE.assign(grade="fatal")), "not one of the classes of training"),
        (lambda learner: learner.crossing(QUERY_TABLE, 1), "grade has classes"),
        (lambda learner: learner.adapt(QUERY_TABLE[:12]).interval([1]), "grade has classes"),
        (lambda learner: TableTasks(TABLE.assign(pain=1.5), "patient", "dose", ["grade", "pain"]), "the only target"),
        (lambda learner: TableTasks(TABLE, "patient", "dose", "grade", log_y=True), "log_y and bounds do not apply"),
    ],
)
def test_invalid_use_names_its_cause(learner, action, message):
    with pytest.raises(ReptileError, match=message) as caught:
        action(learner)
    assert is_one_line(caught.value)


@given(st.lists(st.floats(-2, 3), min_size=3, max_size=6), st.booleans())
def test_any_indicators_decode_to_a_distribution(indicators, is_ordinal):
    classes = ClassLabels(list(range(len(indicators) + is_ordinal)), is_ordinal)
    [probabilities] = classes.decode_probabilities(np.array([indicators]))
    assert len(probabilities) == len(classes.labels) and probabilities.min() > 0 and np.isclose(probabilities.sum(), 1)
    indices = np.arange(len(classes.labels), dtype=float)
    assert classes.decode_indices(classes.encode_indices(indices)).tolist() == indices.tolist()

"Tables and arrays with more inputs than the task prior takes directly."

import numpy as np
import pandas as pd
import pytest
from conftest import is_one_line
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp, verdict
from reptile_nb.evaluation import verdict as verdict_module
from reptile_nb.prior.folds import stack_tasks
from reptile_nb.prior.projection import fit_projections
from reptile_nb.tables import parsers
from reptile_nb.tables.files import read_table
from reptile_nb.tables.raw_table import RawTable

CHANNEL_COUNT = 120
ROWS_PER_TASK = 10


def generate_spectra(task_count, seed):
    "Return spectra of six overlapping components, whose target is linear in two of them, with noise 0.5."
    rng = np.random.default_rng(seed)
    peaks = np.exp(-(((np.linspace(0, 1, CHANNEL_COUNT) - np.linspace(0.1, 0.9, 6)[:, None]) / 0.15) ** 2))
    tasks = np.repeat(range(task_count), ROWS_PER_TASK)
    concentrations = rng.normal(size=(len(tasks), 6))
    spectra = concentrations @ peaks + rng.normal(0, 0.01, (len(tasks), CHANNEL_COUNT))
    fat = concentrations @ [0, 5, -3, 0, 0, 0] + rng.normal(0, 2, task_count)[tasks] + rng.normal(0, 0.5, len(tasks))
    channels = {f"nm{400 + index}": column for index, column in enumerate(spectra.T)}
    return pd.DataFrame({"batch": [f"{seed}-{task}" for task in tasks], **channels, "fat": fat})


TASKS = TableTasks(generate_spectra(30, seed=0), "batch", "nm*", "fat")
NEW_TABLE = generate_spectra(40, seed=1)
IS_SUPPORT = NEW_TABLE.index % ROWS_PER_TASK < 3
QUERY_TABLE = NEW_TABLE.assign(fat=NEW_TABLE["fat"].where(IS_SUPPORT))


@pytest.fixture(scope="module")
def learner():
    return Reptile(mlp(hidden=(4,)), iterations=5).fit(TASKS)


def test_wide_table_is_predicted_near_its_noise_before_and_after_saving(learner, tmp_path):
    result = learner.predict(QUERY_TABLE)
    queries = result[~IS_SUPPORT].assign(fat=NEW_TABLE["fat"])
    assert np.sqrt(np.mean((queries["prediction"] - queries["fat"]) ** 2)) < 0.75  # the optimum is 0.58
    assert 0.83 < queries["fat"].between(queries["lower"], queries["upper"]).mean() < 0.98
    assert (queries["status"] == "ok").mean() > 0.85
    learner.save(path := tmp_path / "m.reptile")
    pd.testing.assert_frame_equal(load(path).predict(QUERY_TABLE), result)


def test_verdict_scores_a_large_network_on_fewer_episodes(learner, monkeypatch):
    full_result = verdict(learner, TASKS)
    monkeypatch.setattr(verdict_module, "MAX_ADAPTED_WEIGHTS", 0)
    monkeypatch.setattr(verdict_module, "MIN_GRADIENT_EPISODES", 2)
    result = verdict(learner, TASKS)
    is_gradient = result.frame["method"] == "gradient"
    assert set(result.frame["tasks"][is_gradient]) == {10} and set(full_result.frame["tasks"]) == {30}
    pd.testing.assert_frame_equal(result.frame[~is_gradient], full_result.frame[~is_gradient])
    pd.testing.assert_frame_equal(result.gains, full_result.gains)
    assert "at most 2 episodes" in repr(result) and "To save time" not in repr(full_result)


def test_verdict_compares_with_pls(learner):
    result = verdict(learner, TASKS)
    errors = result.errors("fat")["filling gaps", 3]
    assert errors["prior"] < 1.1 * errors["pls_plus_offset"] < 1
    assert list(result.diagnostics.importance.index) == ["nm400", "the other inputs"]
    assert len(repr(TASKS)) < 200 and "120 in all" in repr(TASKS)


def test_blank_channels_are_imputed_from_their_neighbors(learner):
    table = QUERY_TABLE[:20]
    result = learner.predict(table.assign(nm400=np.nan, nm430=np.nan))
    assert set(result["status"]) == {"missing_input"}
    np.testing.assert_allclose(result["prediction"], learner.predict(table)["prediction"], atol=0.5)  # the noise


def test_explanation_finds_the_informative_channels(learner):
    importance = learner.explain().importance.set_index("input")
    assert len(importance) == CHANNEL_COUNT and 415 < int(importance.index[0][2:]) < 465


def test_fold_projection_does_not_depend_on_its_own_rows():
    rng = np.random.default_rng(0)
    x = np.outer(rng.normal(size=100), rng.normal(size=CHANNEL_COUNT))  # of rank 1, so there is one component
    tasks = stack_tasks(list(zip(np.split(x, 20), np.split(x[:, 5:6], 20), strict=True)))
    _, projections = fit_projections(tasks)
    is_in_fold = np.repeat(tasks.folds == 0, tasks.sizes)
    shuffled_y = tasks.y.copy()
    shuffled_y[is_in_fold] = rng.permutation(tasks.y[is_in_fold])
    _, shuffled_projections = fit_projections(tasks._replace(y=shuffled_y))
    np.testing.assert_allclose(shuffled_projections[0].weights, projections[0].weights, atol=1e-9)
    assert not np.allclose(shuffled_projections[1].weights, projections[1].weights, atol=1e-4)


def test_over_5000_inputs_are_rejected():
    table = pd.DataFrame(np.zeros((4, 5003))).add_prefix("c")
    with pytest.raises(ReptileError, match="5,001 inputs.*limit of 5,000") as caught:
        TableTasks(table, "c0", "c*", "c1")
    assert is_one_line(caught.value)


@given(st.lists(st.from_regex(r"(-?[0-9]{1,5}([.,][0-9]{1,4})?(e-?[0-9])?)?", fullmatch=True), min_size=1, max_size=4))
def test_plain_numbers_parse_as_in_the_general_case(cells):
    def parse_cells():
        try:
            return parsers.NumberParser(read_table(pd.DataFrame({"v": cells}), ["v"]), ["v"]).parse_column("v")
        except ReptileError as error:
            return str(error)

    actual = parse_cells()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RawTable, "has_plain_numbers", lambda table, name: False)
        np.testing.assert_equal(actual, parse_cells())

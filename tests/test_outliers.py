"Missing-value codes are blanks, isolated outliers have no weight in training, and every other value is kept."

import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, generate_sensor_table
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp, verdict
from reptile_nb.cli import main
from reptile_nb.tables.columns import ColumnSpec
from reptile_nb.tables.outliers import detect_outliers
from reptile_nb.tables.tasks import read_tasks_with_schema

COLUMNS = ColumnSpec("t", ["x", "z"], ["y"])
TABLE_SIZES = [(6, 3), (8, 8), (20, 12), (60, 12), (10, 100), (200, 5)]  # tasks, and rows per task
ELNINO = pd.read_csv(ROOT / "nbs/data/elnino.csv")
MAY_1958 = 100  # a row index in `ELNINO`


def generate_table(scenario, seed):
    "Return seasonal curves near 20, modified according to `scenario`. `seed` also selects the size and the jitter."
    rng = np.random.default_rng(seed)
    task_count, rows_per_task = TABLE_SIZES[seed % len(TABLE_SIZES)]
    row_count = task_count * rows_per_task
    task = np.repeat(np.arange(task_count), rows_per_task)
    step = np.tile(np.arange(rows_per_task), task_count)
    has_jitter = seed // len(TABLE_SIZES) % 2
    x = step + 1.0 + (rng.uniform(-0.4, 0.4, row_count) if has_jitter else 0)
    level = 20 + rng.normal(0, 2, task_count)[task]
    amplitude = rng.uniform(1, 4, task_count)[task]
    curve = level + amplitude * np.sin(6 * x / rows_per_task)
    y = curve + rng.normal(0, 0.5, row_count)
    z = rng.normal(size=row_count)
    is_peak = step == rows_per_task // 2
    is_rare = rng.random(row_count) < 0.01
    overrides = {
        "plain": {},
        "levels": {"y": y * rng.lognormal(0, 2, task_count)[task]},
        "t2": {"y": curve + rng.standard_t(2, row_count)},
        "t3": {"y": curve + rng.standard_t(3, row_count)},
        "cauchy": {"y": curve + rng.standard_cauchy(row_count)},
        "lognormal": {"y": rng.lognormal(0, 2, row_count)},
        "pareto": {"y": 1 + rng.pareto(1, row_count)},
        "near zero": {"y": np.abs(rng.normal(3, 1, row_count))},
        "zero-inflated": {"y": rng.negative_binomial(0.5, 0.1, row_count) * (rng.random(row_count) < 0.2)},
        "small counts": {"y": rng.poisson(0.3 * rng.lognormal(0, 1, task_count)[task])},
        "rare ones": {"y": is_rare},
        "offset task": {"y": y + 1000 * (task == 0)},
        "large task": {"y": (y - 20) * np.where(task == 0, 100, 1)},
        "large task with a peak": {"y": (y + 200 * is_peak) * np.where(task == 0, 30, 1)},
        "peak": {"y": y + 500 * is_peak * rng.lognormal(0, 0.5, task_count)[task]},
        "sale": {"y": y * np.where(is_rare, 10, 1), "z": is_rare},
        "extreme task covariate": {"z": np.where(task == 0, 4000, rng.uniform(0, 50, task_count)[task])},
        "skewed input": {"z": rng.lognormal(0, 2, row_count)},
        "doses": {"x": np.array([0, 1, 10, 1000])[step % 4]},
        "purity": {"z": np.array([1, 10, 99.9])[step % 3]},
        "near 99": {"y": np.round(y + 78)},
        "near 999": {"y": np.round(y + 980)},
        "noise-free": {"y": curve},
        "noise-free growth": {"y": np.exp(rng.uniform(0, 5, task_count)[task] * x / rows_per_task)},
        "noise-free lines": {"y": 0.1 * task + 0.3 * x},
    }
    return pd.DataFrame({"t": task, "x": x, "z": z, "y": y} | overrides[scenario]).astype(float)


SCENARIOS = (
    "plain,levels,t2,t3,cauchy,lognormal,pareto,near zero,zero-inflated,small counts,rare ones,offset task,large task,"
    "large task with a peak,peak,sale,extreme task covariate,skewed input,doses,purity,near 99,near 999,noise-free,"
    "noise-free growth,noise-free lines"
).split(",")
CORRUPTIONS = {"typo": lambda value: 8765, "tenfold": lambda value: 10 * value, "tenth": lambda value: value / 10}


def find_outlier_rows(table):
    "Return the indices of the rows of `table` that have an outlier."
    return np.flatnonzero(detect_outliers(table, COLUMNS).any(axis=1)).tolist()


def is_corruption_detected(scenario, corruption, seed):
    "Apply `corruption` to one random target of a generated table, and return whether only its row is flagged."
    table = generate_table(scenario, seed)
    row = np.random.default_rng(seed).integers(len(table))
    table.loc[row, "y"] = CORRUPTIONS[corruption](table.loc[row, "y"])
    return find_outlier_rows(table) == [row]


def read_without_warnings(*args, **options):
    "Return `TableTasks(*args, **options)`, with warnings suppressed."
    with warnings.catch_warnings(action="ignore"):
        return TableTasks(*args, **options)


def generate_grid_table(**columns):
    "Return 30 noisy lines of 24 rows. Each of `columns` is a function of the table, as for `DataFrame.assign`."
    task, x = np.divmod(np.arange(720.0), 24)
    y = 20 + task / 10 + x / 20 + np.random.default_rng(0).normal(0, 0.1, 720)
    return pd.DataFrame({"t": task, "x": x, "z": 9 + task, "y": y}).assign(**columns)


def read_grid_tasks(table, **options):
    "Return the tasks of a table with the `COLUMNS`."
    return TableTasks(table, "t", ["x", "z"], "y", **options)


def is_scattered(table):
    "Return a mask of every sixth row of each task, at inputs that differ between tasks."
    return (table["t"] + table["x"]) % 6 == 0


def test_false_positives_are_rare():
    cases = [(scenario, seed) for scenario in SCENARIOS for seed in range(12)]
    false_positives = [case for case in cases if find_outlier_rows(generate_table(*case))]
    assert len(false_positives) <= 1, false_positives  # of 300 tables


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_valid_tables_keep_every_row(scenario):
    for seed in range(12):
        table = generate_table(scenario, seed)
        assert len(read_without_warnings(table, "t", ["x", "z"], "y").frame) == len(table)


VALID_PATTERNS = {
    "constant price": {"z": lambda table: table["z"].mask(table["t"] < 4, 99)},
    "constant target": {"y": lambda table: table["y"].mask(table["t"] < 3, 99.99)},
    "dose in every task": {"x": lambda table: table["x"].replace(23, 1000)},
    "rare class": {"y": lambda table: np.where(table.index % 61 == 0, -1, 1)},
    "collapse": {
        "y": lambda table: (table["y"] + 70).mask((table["t"] < 3) & (table["x"] > 20), 72 - 2.5 * table["x"])
    },
    "collapse of one task": {"y": lambda table: table["y"].mask((table["t"] == 3) & (table["x"] > 21), table["y"] / 5)},
    "promotion": {"y": lambda table: table["y"].mask((table["t"] < 10) & (table["x"] == 9), 6 * table["y"])},
    "exact promotion": {"y": lambda table: table["y"].mask((table["t"] < 10) & (table["x"] == 9), 120)},
    "promotion in all but one": {
        "y": lambda table: table["y"].mask((table["t"] > 0) & (table["x"] == 9), 6 * table["y"])
    },
    "zero-inflated": {"y": lambda table: table["y"].mask(is_scattered(table), 0)},
    "plateau": {"y": lambda table: table["y"].clip(upper=22)},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pattern", VALID_PATTERNS)
def test_corroborated_extremes_have_full_weight(pattern):
    encoded_tasks, _ = read_grid_tasks(generate_grid_table(**VALID_PATTERNS[pattern])).prepared()
    assert encoded_tasks.sizes.tolist() == [24] * 30


@pytest.mark.parametrize(("name", "value"), [("y", -200), ("z", -200), ("y", 888), ("y", -1), ("z", 99)])
def test_possible_code_is_an_error_that_names_it(name, value):
    table = generate_grid_table(**{name: lambda table: table[name].mask(is_scattered(table), value)})
    with pytest.raises(ReptileError, match=rf'row 1: {name} is "{value}.*missing=\[{value}\].*keep_outliers'):
        read_grid_tasks(table)
    assert len(read_grid_tasks(table, keep_outliers=True).frame) == 720
    with pytest.warns(match="dropped 120 rows" if name == "y" else "kept 120 rows with a blank in z"):
        assert read_grid_tasks(table, missing=[value]).frame[name].count() == 600


@pytest.mark.parametrize("codes", [[997, 998, 999], [-7, -8, -9], [-97, -98, -99]])
def test_family_of_codes_is_an_error(codes):
    table = generate_grid_table(
        y=lambda table: table["y"].mask(is_scattered(table), np.resize(np.repeat(codes, 7), 720))
    )
    with pytest.raises(ReptileError, match="if it is a missing-value code"):
        read_grid_tasks(table)


@pytest.mark.parametrize("lowest, highest", [(1, 5), (0, 2), (-3, 3)])
def test_code_beside_a_rating_scale_is_an_error(lowest, highest):
    ratings = np.random.default_rng(0).integers(lowest, highest + 1, 720).astype(float)
    table = generate_grid_table(y=ratings)
    _, schema = read_grid_tasks(table).prepared()
    with pytest.warns(match="a missing-value code"):
        assert len(schema.transform_support(table[:3].assign(y=[2, 99, 2]), None, None)[1]) == 2
    with pytest.raises(ReptileError, match=r"missing=\[9\]"):
        read_grid_tasks(table.assign(y=table["y"].mask(is_scattered(table), 9)))


def test_negative_code_that_fills_most_of_its_tasks_is_an_error():
    table = generate_grid_table(y=lambda table: table["y"].mask(table.index < 100, -200))
    with pytest.raises(ReptileError, match=r"missing=\[-200\]"):
        read_grid_tasks(table)


@pytest.mark.parametrize("row_count", [1, 12])
def test_third_value_of_binary_target_is_an_error(row_count):
    table = generate_grid_table(y=lambda table: table["x"] % 2)
    table.loc[61 * np.arange(row_count), "y"] = 9
    with pytest.raises(ReptileError, match=r"missing=\[9\]"):
        read_grid_tasks(table)


def test_sentinel_is_missing_in_a_column_of_wide_range():
    table = generate_grid_table(y=lambda table: 3 * table["t"] - 55 + 10 * np.sin(table["x"] / 4))
    is_code = is_scattered(table) | ((table["t"] % 7 == 0) & (table["x"] > 2)) | (table["t"] == 5)
    with pytest.warns(UserWarning) as caught:
        tasks = read_grid_tasks(table.assign(y=table["y"].mask(is_code, -99.9)))
    assert f'y is "-99.9", a missing-value code; treated {is_code.sum()} such cells' in str(caught[0].message)
    assert tasks.frame.equals(read_grid_tasks(table[~is_code]).frame)


@pytest.mark.parametrize("scenario", ["plain", "levels"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_target_is_detected_except_in_smallest_tables(scenario, corruption):
    seeds = [seed for seed in range(24) if seed % len(TABLE_SIZES)]
    assert np.mean([is_corruption_detected(scenario, corruption, seed) for seed in seeds]) >= 0.9


@given(st.integers(0, 100), st.sampled_from(list(CORRUPTIONS)), st.randoms())
def test_detection_is_invariant_to_row_order(seed, corruption, random):
    table = generate_table("plain", seed)
    table.loc[3, "y"] = CORRUPTIONS[corruption](table.loc[3, "y"])
    shuffled = table.sample(frac=1, random_state=random.randrange(1000))
    assert detect_outliers(shuffled, COLUMNS).sort_index().equals(detect_outliers(table, COLUMNS))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_outlier_is_reported_and_omitted_from_training_only(tmp_path, corruption):
    value = round(CORRUPTIONS[corruption](ELNINO["temp_c"][MAY_1958]), 3)
    ELNINO.assign(temp_c=ELNINO["temp_c"].mask(ELNINO.index == MAY_1958, value)).to_csv(
        tmp_path / "sea.csv", index=False
    )
    with pytest.warns(UserWarning) as caught:
        tasks = TableTasks(tmp_path / "sea.csv", "year", "month", "temp_c")
    assert [str(warning.message) for warning in caught] == tasks.notes
    assert f'sea.csv, line 102: temp_c is "{float(value)}"' in tasks.notes[0]
    assert "no weight to 1 outlier" in tasks.notes[1]
    assert len(tasks.frame) == len(ELNINO)

    training_tasks, schema = tasks.prepared()
    _, expected_schema = TableTasks(ELNINO.drop(MAY_1958), "year", "month", "temp_c").prepared()
    assert len(training_tasks.y) == len(ELNINO) - 1
    np.testing.assert_allclose(schema.target_encoder.scaler.scale, expected_schema.target_encoder.scaler.scale)
    assert len(tasks.prepared(schema)[0].y) == len(ELNINO)
    unfiltered_tasks, _ = TableTasks(tmp_path / "sea.csv", "year", "month", "temp_c", keep_outliers=True).prepared()
    assert len(unfiltered_tasks.y) == len(ELNINO)


def test_duplicated_outlier_does_not_change_target_kind():
    table = generate_grid_table(y=lambda table: table["y"].round().mask(table.index == 60, -50))
    tasks = read_without_warnings(pd.concat([table] * 3), "t", "x", "y")
    assert "y (count)" in repr(tasks)
    assert len(tasks.prepared()[0].y) == 3 * 719


def test_notes_count_codes_and_outliers():
    table = ELNINO.copy()
    table.loc[::5, "temp_c"] = -99.9
    table.loc[[11, 222, 333, 444], "temp_c"] *= [10, 0.1, 100, 10]
    table.loc[7, "month"] = -999
    tasks = read_without_warnings(table, "year", "month", "temp_c", log_y=True)
    assert "dropped 141 rows with a missing-value code" in tasks.notes[2]
    assert "no weight to 4 outliers" in tasks.notes[-1]
    assert len(tasks.frame) == len(ELNINO) - 141
    assert len(tasks.prepared()[0].y) == len(ELNINO) - 145


def test_note_for_wide_table_includes_header(tmp_path):
    table = ELNINO.pivot(index="year", columns="month", values="temp_c")
    table.loc[1958, 5] = -999
    table.to_csv(tmp_path / "wide.csv")
    tasks = read_without_warnings(tmp_path / "wide.csv", "year", "month", "temp")
    assert 'line 10: temp is "-999.0"' in tasks.notes[0]
    assert 'under "5' in tasks.notes[0]


def test_row_with_code_keeps_other_targets():
    table = ELNINO.assign(other=ELNINO["temp_c"].mask(ELNINO.index == MAY_1958, 9999))
    frame = read_without_warnings(table, "year", "month", ["temp_c", "other"]).frame
    assert frame.count().tolist() == [len(ELNINO)] * 3 + [len(ELNINO) - 1]


@pytest.mark.filterwarnings("ignore:.*missing-value code")
@pytest.mark.parametrize("keep_outliers", [False, True])
@pytest.mark.parametrize("code", [-999, -99.9, 9999])
def test_code_that_training_lacked_is_missing_in_evaluation_and_adaptation(keep_outliers, code):
    _, schema = TableTasks(generate_sensor_table(), "sensor", "hour", "drift", keep_outliers=keep_outliers).prepared()
    new_table = generate_sensor_table(6, seed=1, prefix="n")
    new_table.loc[3, "drift"] = code
    assert len(read_tasks_with_schema(new_table, schema).frame) == (60 if keep_outliers else 59)
    for x, y in [(new_table[:10], None), (new_table["hour"][:10], new_table["drift"][:10])]:
        assert len(schema.transform_support(x, y, None)[1]) == (10 if keep_outliers else 9)
    assert len(schema.transform_support([1, 2, 999], [980, 999, 1010], None)[1]) == 3


@pytest.mark.filterwarnings("ignore:.*(outlier|far from)")
def test_scores_count_outlier_and_copies_once_and_saved_learner_ignores_code(tmp_path):
    table = generate_sensor_table(10)
    table.loc[45, "drift"] = 8765
    tasks = TableTasks(pd.concat([table] * 2), "sensor", "hour", "drift")
    learner = Reptile(mlp(), iterations=2).fit(tasks)
    result = verdict(learner, tasks)
    assert result.errors("drift").loc["prior"].max() > 100
    assert result.frame["shots"].max() == 5  # half of the 10 distinct rows of a task
    with pytest.raises(ReptileError, match="10"):  # 10 shots leave no query point
        learner.evaluate(tasks, shots=10)

    learner.save(tmp_path / "model.reptile")
    learner = load(tmp_path / "model.reptile")
    new_table = generate_sensor_table(1, seed=1, prefix="n")
    is_hidden = new_table["hour"] % 2 == 1
    expected = learner.predict(new_table.assign(drift=new_table["drift"].mask(is_hidden)))
    assert (expected["prediction"] - new_table["drift"]).abs().max() < 1
    with pytest.warns(match='row 2: drift is "-999.0", a missing-value code'):
        actual = learner.predict(new_table.assign(drift=new_table["drift"].mask(is_hidden, -999)))
    pd.testing.assert_frame_equal(actual.drop(columns="drift"), expected.drop(columns="drift"))


@pytest.mark.filterwarnings("error")
def test_three_tasks_of_100_inputs_are_refused_in_one_line(tmp_path, capsys):
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 100))).add_prefix("x")
    table = pd.concat([inputs, pd.DataFrame({"t": np.arange(60) % 3, "y": np.arange(60) / 7})], axis=1)
    with pytest.raises(ReptileError, match="at least 4 tasks, but t has 3"):
        Reptile(mlp()).fit(TableTasks(table, "t", list(inputs), "y"))
    table.to_csv(tmp_path / "table.csv", index=False)
    options = ["--task", "t", "--x", ",".join(inputs), "--y", "y", "--out", str(tmp_path / "model.reptile")]
    assert main(["fit", str(tmp_path / "table.csv"), *options]) == 2
    assert capsys.readouterr().err == "reptile-nb: at least 6 tasks with two or more rows are needed, but there are 3\n"


def test_log_y_rejects_negative_inlier():
    table = generate_sensor_table()
    table.loc[0, "drift"] = -0.5
    with pytest.raises(ReptileError, match=r'row 1: drift is "-0\.5", but log_y takes no negative'):
        TableTasks(table, "sensor", "hour", "drift", log_y=True)

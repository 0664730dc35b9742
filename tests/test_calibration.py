"Prediction intervals hold their level for tasks that differ from the training tasks, and for ordinary ones."

import numpy as np
import pandas as pd
import pytest
from conftest import fit_table

pytestmark = pytest.mark.slow
HOURS = np.arange(24.0)
NOISE_STD = 0.1
SOIL_EFFECTS = {"clay": -3.0, "loam": 0.5, "peat": 2.0, "sand": -1.0, "silt": 3.5}


def generate_table(task_count, seed, noise_std=NOISE_STD, soil_effects=SOIL_EFFECTS):
    "Return a table of noisy lines. Each row has a random soil, which adds its effect."
    rng = np.random.default_rng(seed)
    shape = (task_count, len(HOURS))
    soils = pd.Series(rng.choice(list(soil_effects), shape).ravel())
    lines = rng.normal(10, 1, (task_count, 1)) + rng.normal(0.2, 0.05, (task_count, 1)) * HOURS
    return pd.DataFrame(
        {
            "sensor": np.repeat([f"{seed}-{task}" for task in range(task_count)], len(HOURS)),
            "hour": np.tile(HOURS, task_count),
            "soil": soils,
            "drift": (lines + rng.normal(0, noise_std, shape)).ravel() + soils.map(soil_effects),
        }
    )


def split_table(table, shots):
    "Return `shots` random rows of each task, and the other rows."
    support = table.groupby("sensor").sample(shots, random_state=0)
    return support, table.drop(support.index)


def predict_queries(learner, support, queries):
    "Return the predictions for `queries`, with their true targets and the columns `is_covered` and `width`."
    table = pd.concat([support, queries.assign(drift=np.nan)], ignore_index=True)
    result = learner.predict(table).iloc[len(support) :].assign(drift=queries["drift"].to_numpy())
    return result.assign(
        is_covered=result["drift"].between(result["lower"], result["upper"]), width=result["upper"] - result["lower"]
    )


@pytest.fixture(scope="module")
def learner():
    return fit_table(generate_table(60, seed=0), ["hour", "soil"])


@pytest.mark.parametrize("shots", [1, 3, 8, 16])
def test_ordinary_tasks_are_ok_and_covered(learner, shots):
    result = predict_queries(learner, *split_table(generate_table(300, seed=1), shots))
    assert (result["status"] == "ok").mean() > 0.97
    assert 0.87 < result["is_covered"].mean() < 0.96


@pytest.mark.parametrize("copy_counts", [[10], [2, 7, 10]])
def test_copied_support_rows_change_nothing(learner, copy_counts):
    support, queries = split_table(generate_table(50, seed=1), 4)
    copies = support.loc[support.index.repeat(np.resize(copy_counts, len(support)))]
    columns = ["prediction", "lower", "upper", "status"]
    actual, expected = (predict_queries(learner, rows, queries)[columns] for rows in (copies, support))
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected.reset_index(drop=True))


def test_copied_training_rows_keep_the_coverage():
    table = generate_table(40, seed=0).groupby("sensor").sample(12, random_state=0)
    learner = fit_table(table.loc[table.index.repeat(10)], ["hour", "soil"])
    result = predict_queries(learner, *split_table(generate_table(300, seed=1), 5))
    assert 0.86 < result["is_covered"].mean() < 0.97


def test_unseen_category_widens_the_interval_by_the_spread_between_categories(learner):
    support, queries = split_table(generate_table(200, seed=1), 5)
    spread = np.std(list(SOIL_EFFECTS.values()), ddof=1)
    new_effects = np.random.default_rng(0).normal(0, spread, len(queries))
    unseen = queries.assign(soil="chalk", drift=queries["drift"] - queries["soil"].map(SOIL_EFFECTS) + new_effects)
    result = predict_queries(learner, support, unseen)
    assert (result["status"] == "unfamiliar").all()
    assert result["is_covered"].mean() > 0.88
    assert result["width"].mean() < 6 * spread


@pytest.mark.parametrize(
    "noise_ratio, shots, min_coverage, min_ok_coverage",
    [(3, 3, 0.5, 0.5), (3, 8, 0.75, 0.75), (3, 16, 0.83, 0.83), (10, 3, 0.62, 0.38), (10, 5, 0.83, 0.48)],
)
def test_noisy_tasks_get_wider_intervals(learner, noise_ratio, shots, min_coverage, min_ok_coverage):
    "A line has two parameters, so 3 shots leave one residual, which is often small by chance: 90% is out of reach."
    result = predict_queries(learner, *split_table(generate_table(300, 1, noise_ratio * NOISE_STD), shots))
    assert min_coverage < result["is_covered"].mean() < 0.96
    assert result["is_covered"][result["status"] == "ok"].mean() > min_ok_coverage


@pytest.mark.parametrize("size, age", [(0, 1), (8, 1), (-8, 3), (8, 6)])
def test_rows_after_a_level_shift_are_flagged_or_covered(learner, size, age):
    table = generate_table(200, seed=1)
    table["drift"] += size * NOISE_STD * (table["hour"] >= 20 - age)
    result = predict_queries(learner, table.query("hour < 20"), table.query("hour >= 20"))
    is_ok = result["status"] == "ok"
    assert (is_ok & ~result["is_covered"]).mean() < 0.13
    assert size or is_ok.mean() > 0.97


@pytest.mark.parametrize(
    "name, inputs, is_flagged", [("hour", ["soil"], True), ("dose", [], True), ("dose", ["soil"], False)]
)
def test_level_shifts_are_sought_only_along_a_time_or_a_single_input(name, inputs, is_flagged):
    effects = dict.fromkeys(SOIL_EFFECTS, 0.0)
    training_table = generate_table(30, seed=0, soil_effects=effects).rename(columns={"hour": name})
    table = generate_table(50, seed=1, soil_effects=effects)
    table["drift"] += 7 * NOISE_STD * (table["hour"] >= 17)
    support, queries = (table.query(rows).rename(columns={"hour": name}) for rows in ("hour < 20", "hour >= 20"))
    result = predict_queries(fit_table(training_table, [name, *inputs]), support, queries)
    assert ((result["status"] == "unfamiliar").mean() > 0.5) == is_flagged


def test_binary_interval_covers_the_probability_of_tasks_that_never_said_yes(default_sizes):
    def generate_outcomes(task_count, seed):
        rng = np.random.default_rng(seed)
        table = generate_table(task_count, seed)
        logits = np.repeat(rng.normal(-1.5, 1.5, task_count), len(HOURS)) + (table["hour"] - 12) / 12
        probabilities = 1 / (1 + np.exp(-logits))
        return table.assign(probability=probabilities, drift=(rng.random(len(table)) < probabilities).astype(float))

    learner = fit_table(generate_outcomes(100, seed=0))
    for shots in (3, 10, 20):
        support, queries = split_table(generate_outcomes(600, seed=1), shots)
        result = predict_queries(learner, support, queries)
        is_covered = result["probability"].between(result["lower"], result["upper"])
        has_said_yes = result["sensor"].map(support.groupby("sensor")["drift"].max()) > 0
        assert is_covered.groupby(has_said_yes).mean().between(0.83, 0.98).tolist() == [True, True]


@pytest.mark.parametrize("lowest, highest", [(0, 2), (1, 5), (-2, 2)])
def test_rating_intervals_stay_on_the_scale_and_cover_its_ends(lowest, highest):
    def generate_ratings(task_count, seed):
        table = generate_table(task_count, seed)
        return table.assign(drift=pd.qcut(table["drift"], highest - lowest + 1, labels=False) + float(lowest))

    learner = fit_table(generate_ratings(30, seed=0), ["hour", "soil"])
    result = predict_queries(learner, *split_table(generate_ratings(100, seed=1), 5))
    assert (result["lower"].min(), result["upper"].max()) == (lowest, highest)
    assert result["is_covered"].mean() > 0.86

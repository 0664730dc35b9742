"The prior on tables with outliers, skewed or binary targets, or many inputs; and a verdict that can be negative."

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, fit_table

from reptile_nb import Reptile, TableTasks, mlp, verdict
from reptile_nb.backend import keras

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_sizes")]
DATA = ROOT / "nbs/data"


def generate_table(generate_targets, count, rows, inputs=1, seed=0):
    "Return a table of tasks whose targets are `generate_targets(x, rng)`, at random inputs x0, x1 and so on."
    rng = np.random.default_rng(seed)
    task_tables = []
    for task in range(count):
        x = rng.uniform(-1.5, 1.5, (rows, inputs))
        task_tables.append(
            pd.DataFrame(x).add_prefix("x").assign(sensor=f"{seed}-{task}", drift=generate_targets(x.T, rng))
        )
    return pd.concat(task_tables, ignore_index=True)


def fit_generated_table(table, **options):
    return fit_table(table, list(table.filter(regex=r"x\d")), iterations=200, **options)


def predict_query_rows(learner, table, shots, **options):
    "Return the rows after each task's first `shots`, with their true targets and the predictions."
    is_support = table.groupby("sensor").cumcount() < shots
    predictions = learner.predict(table.assign(drift=table["drift"].where(is_support)), **options)
    return predictions.assign(drift=table["drift"])[~is_support]


def compute_mse(predictions):
    return np.mean((predictions["prediction"] - predictions["drift"]) ** 2)


def test_single_outlier_is_reported_and_does_not_change_scores():
    clean = pd.read_csv(DATA / "elnino.csv")
    dirty = clean.assign(temp_c=clean["temp_c"].mask((clean["year"] == 1958) & (clean["month"] == 5), -999))
    with pytest.warns(UserWarning) as caught_warnings:
        corrupted_tasks = TableTasks(dirty, "year", "month", "temp_c")
    assert 'row 101: temp_c is "-999' in str(caught_warnings[0].message)
    verdicts = [
        verdict(Reptile(mlp(), iterations=200), t)
        for t in (TableTasks(clean, "year", "month", "temp_c"), corrupted_tasks)
    ]
    np.testing.assert_allclose(*(result.errors("temp_c").loc["prior"] for result in verdicts), rtol=0.1)

    errors = verdicts[0].errors("temp_c")["filling gaps"]
    conclusion = verdicts[0].conclusion("temp_c", "filling gaps")
    strongest = np.log(errors.drop(["prior", "gradient"])).mean(axis=1).idxmin()
    assert strongest.endswith("_mixed") and f"with the task prior than with {strongest}" in conclusion
    assert verdicts[0].tasks == 58 and "Rest of a curve" in repr(verdicts[0])


def test_interval_coverage_holds_for_any_support_size():
    def generate_targets(x, rng):
        return rng.normal() + rng.normal(1, 0.3) * np.sin(2 * x[0]) + rng.normal(0, 0.1, x.shape[1])

    learner = fit_generated_table(generate_table(generate_targets, 60, 12))
    for shots, count in [(0, 400), (3, 200), (100, 40), (500, 12), (2000, 3)]:
        predictions = predict_query_rows(
            learner, generate_table(generate_targets, count, shots + 6000 // count, seed=1), shots
        )
        assert (
            0.87
            < predictions["drift"].between(predictions["lower"], predictions["upper"]).mean()
            < (0.93 if shots > 3 else 0.95)
        )
        assert (predictions["upper"] - predictions["lower"]).min() > 0.9 * 2 * 1.645 * 0.1


@pytest.mark.parametrize("inputs", [4, 10])
def test_interactions_are_learned_among_irrelevant_inputs(inputs):
    def generate_targets(x, rng):
        p, q, r = rng.normal(size=3)
        return p * x[0] * x[1] + q * np.sin(x[2] + x[3]) + r * np.tanh(x[0] * x[2]) + rng.normal(0, 0.05, x.shape[1])

    learner = fit_generated_table(generate_table(generate_targets, 48, 30, inputs))
    assert compute_mse(predict_query_rows(learner, generate_table(generate_targets, 100, 30, inputs, seed=1), 8)) < 0.02


def test_binary_target_gives_probabilities_with_intervals():
    def compute_probability(x, rng):
        return 1 / (1 + np.exp(-rng.normal(0, 1.5) - 1.5 * x[0]))

    def sample_outcomes(table):
        return table.assign(drift=np.random.default_rng(0).random(len(table)) < table["drift"])

    training_table, test_table = (
        sample_outcomes(generate_table(compute_probability, 100, 20)),
        generate_table(compute_probability, 200, 20, seed=1),
    )
    tasks = TableTasks(training_table.replace({"drift": {True: "yes", False: "no"}}), "sensor", "x0", "drift")
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    learner = Reptile(mlp(), loss=loss).fit(tasks, iterations=500)
    assert "probabilities" in repr(learner) and (learner.history["loss"] > 0).all()
    for method, max_error_ratio in [("gradient", 0.6), ("prior", 0.25)]:
        predictions = predict_query_rows(learner, sample_outcomes(test_table), 8, method=method).assign(
            drift=test_table["drift"]
        )
        assert predictions[["prediction", "lower", "upper"]].stack().between(0, 1).all()
        assert compute_mse(predictions) < max_error_ratio * test_table["drift"].var()
    assert (
        0.85 < predictions["drift"].clip(0.001, 0.999).between(predictions["lower"], predictions["upper"]).mean() < 0.97
    )


def sample_counts(x, rng):
    return rng.poisson(rng.lognormal(1, 1.2) * np.exp(-0.8 * x[0]))


@pytest.mark.parametrize("log_y", [False, True])
def test_counts_are_non_negative_and_auto_selects_better_method(log_y):
    learner, test_table = (
        fit_generated_table(generate_table(sample_counts, 36, 4), log_y=log_y),
        generate_table(sample_counts, 500, 4, seed=1),
    )
    predictions = {
        method: predict_query_rows(learner, test_table, 2, method=method) for method in ("auto", "prior", "gradient")
    }
    assert all(result[["prediction", "lower"]].min(axis=None) >= 0 for result in predictions.values())
    assert compute_mse(predictions["auto"]) == min(map(compute_mse, predictions.values()))
    assert learner.adapt([-1, 0], [0, 0]).sample(np.linspace(-3, 3, 20), 50).min() >= 0


def test_zero_inflated_predictions_are_unbiased():
    def sample_rainfall(x, rng):
        return (rng.random(x.shape[1]) < 0.3) * rng.exponential(rng.lognormal(2, 0.3) * np.exp(0.3 * x[0]))

    predictions = predict_query_rows(
        fit_generated_table(generate_table(sample_rainfall, 60, 30)),
        generate_table(sample_rainfall, 300, 40, seed=1),
        20,
    )
    assert 0.85 < predictions["prediction"].sum() / predictions["drift"].sum() < 1.15


def test_verdict_reports_no_gain_over_true_mixed_model():
    def sample_scores(x, rng):
        return rng.normal() + 0.6 * x[0] - 0.3 * x[1] + rng.normal(0, 0.7, x.shape[1])

    table = generate_table(sample_scores, 50, 20, inputs=2).rename(columns={"x0": "reading_score"})
    result = verdict(Reptile(mlp(), iterations=200), TableTasks(table, "sensor", ["reading_score", "x1"], "drift"))
    assert "does not help" in repr(result) and "est of a curve" not in repr(result)
    errors = result.errors("drift")
    assert (errors.loc["prior"] < 1.03 * errors.loc["linear_mixed"]).all()

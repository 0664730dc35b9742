"Prediction without TensorFlow, and learners in other processes."

import copy
import multiprocessing
import pickle
import subprocess
import sys
from unittest.mock import Mock

import joblib
import numpy as np
import pytest
from conftest import ROOT, build_small_learner, generate_query_table, generate_sensor_table, get_flat_weights

from reptile_nb import MAML, Reptile, ReptileError, SineTasks, load, mlp
from reptile_nb.backend import keras
from reptile_nb.learner.pipeline import train_fold_adapter
from reptile_nb.train.trainer import MetaTrainer

PREDICTION_SCRIPT = """
import inspect, pickle, pydoc, sys
import reptile_nb
from reptile_nb import load
from reptile_nb.cli import main

learner, table = pickle.loads(pickle.dumps(load("m.reptile"))), "t.csv"
learner.predict(table, ahead=3), learner.crossing(table, 15, "0:9:1"), learner.suggest(table, "0:9:1", 15)
fit = pickle.loads(pickle.dumps(learner.adapt([1, 4], [9, 15])))
fit.predict([2]), fit.interval([2]), fit.sample([2, 3]), fit.crossing(15, range(10)), fit.suggest([2, 3]), repr(fit)
learner.save("again.reptile"), repr(learner)
for line in ["predict", "crossing --value 15", "suggest"]:
    assert main([*line.split(), "again.reptile", table, "--at", "0:9:1", "--out", "o.csv"]) == 0
for name in set(reptile_nb.__all__) - {"explore", "ReptileError"}:
    pydoc.render_doc(getattr(reptile_nb, name)), inspect.signature(getattr(reptile_nb, name))
assert not {"tensorflow", "keras", "matplotlib", "PIL", "tqdm", "jinja2"} & set(sys.modules)

sys.modules["tensorflow"] = None  # as if it were not installed
assert main(["predict", "m.reptile", table, "--method", "gradient"]) == 2
assert main("fit old.csv --task sensor --x hour --y drift --out new.reptile".split()) == 2
sys.modules["matplotlib"] = None
assert main(["predict", "m.reptile", table, "--out", "o.csv", "--plot", "o.png"]) == 2
"""


def test_prior_predicts_without_tensorflow(table_learner, tmp_path):
    table_learner.save(tmp_path / "m.reptile")
    generate_query_table()[0].to_csv(tmp_path / "t.csv", index=False)
    generate_sensor_table().to_csv(tmp_path / "old.csv", index=False)
    process = subprocess.run([sys.executable, "-c", PREDICTION_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("need TensorFlow and Keras, which are not installed") == 2
    assert "this command needs matplotlib" in process.stderr
    table = generate_query_table()[0]
    loaded = load(tmp_path / "again.reptile")
    assert loaded.predict(table, method="gradient").equals(table_learner.predict(table, method="gradient"))


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("copy_function", [round_trip_pickle, copy.deepcopy])
@pytest.mark.parametrize("method", ["prior", "gradient"])
def test_copies_of_learner_and_fit_predict_identically(table_learner, copy_function, method):
    table = generate_query_table()[0]
    fit = table_learner.adapt([1, 4], [9, 15], method)
    assert (
        copy_function(table_learner).predict(table, method=method).equals(table_learner.predict(table, method=method))
    )
    assert copy_function(fit).interval([7]) == fit.interval([7]) and repr(copy_function(table_learner)) == repr(
        table_learner
    )


class Tripler(keras.layers.Layer):
    def call(self, x):
        return 3 * x


def compute_cubic_loss(y, prediction):
    return keras.ops.abs(y - prediction) ** 3


def test_pickle_keeps_custom_objects_and_training_behavior():
    model = keras.Sequential([Tripler(), keras.layers.Dense(1)])
    for learner in (
        Reptile(model, loss=compute_cubic_loss, prior=False),
        MAML(mlp(4), inner_optimizer="sgd", prior=False),
    ):
        pickled_unfitted = round_trip_pickle(learner).fit(SineTasks(), 3)
        pickled_fitted = round_trip_pickle(learner.fit(SineTasks(), 3))
        assert (
            type(pickled_fitted) is type(learner)
            and (get_flat_weights(pickled_fitted) == get_flat_weights(learner)).all()
        )
        assert (get_flat_weights(pickled_unfitted) == get_flat_weights(learner)).all() and (
            get_flat_weights(pickled_fitted.fit(SineTasks(), 3)) == get_flat_weights(learner)
        ).all()


def test_format_1_learner_is_picklable():
    learner = load(ROOT / "tests/fixtures/format1.reptile")
    fits = [
        candidate.adapt({"hour": [1, 4], "make": "steel"}, [9, 15], "prior")
        for candidate in (learner, round_trip_pickle(learner))
    ]
    assert fits[0].predict([7]) == fits[1].predict([7])


def test_joblib_workers_predict_identically(table_learner):
    tables = [rows for _, rows in generate_query_table(2)[0].groupby("sensor")]
    results = joblib.Parallel(2)(joblib.delayed(table_learner.predict)(table) for table in tables)
    for table, predictions in zip(tables, results, strict=True):
        np.testing.assert_allclose(predictions["upper"], table_learner.predict(table)["upper"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_worker_rejects_gradient_steps_and_predicts_with_prior(table_learner):
    def run_worker():
        assert np.isfinite(table_learner.adapt([1, 4], [9, 15], "prior").predict([2]))
        for call in (take_gradient_steps, lambda: build_small_learner().fit(SineTasks())):
            with pytest.raises(ReptileError, match="spawn"):
                call()

    def take_gradient_steps():
        return table_learner.adapt([1, 4], [9, 15], "gradient").predict([2])

    worker = multiprocessing.get_context("fork").Process(target=run_worker)
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0 and np.isfinite(take_gradient_steps())


def test_failed_fold_is_not_scored(table_learner, monkeypatch):
    monkeypatch.setattr(MetaTrainer, "load_block", Mock(side_effect=ReptileError("the loss became NaN")))
    with pytest.warns(match="without fold 1 failed.*the loss became NaN"):
        adapter = train_fold_adapter(table_learner.template, table_learner.rule, table_learner.learned, 0)
    assert np.isnan(adapter.weights).all()


def test_loaded_table_learner_keeps_unbuilt_mlp(table_learner, tmp_path):
    table_learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")
    assert loaded.template.scalable and not loaded.template.built and loaded.settings.adapt_steps is None

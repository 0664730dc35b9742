"Faults that users of other meta-learning code have met in training."

import os
import random
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import build_small_learner, get_flat_weights, is_one_line, read_checkpoint_iterations

from reptile_nb import MAML, Reptile, ReptileError, SineTasks, Tasks, backend, load, mlp, sample_points
from reptile_nb.backend import keras, tf
from reptile_nb.learner.pipeline import TrainingPipeline
from reptile_nb.tasks.base import Batch
from reptile_nb.train import adaptation, batching
from reptile_nb.train.config import Settings, get_reptile_defaults
from reptile_nb.train.network import Network


def test_seed_is_reproducible_and_leaves_global_state():
    def build_dropout_model():
        return keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)])

    models = [build_dropout_model() for _ in range(3)]
    state = random.getstate(), np.random.get_state()[1].tolist()
    first, same, other = (
        get_flat_weights(build_small_learner(model=model, seed=seed).fit(SineTasks()))
        for model, seed in zip(models, (1, 1, 2), strict=True)
    )
    assert (first == same).all() and (first != other).any()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == state and not models[0].built


def test_evaluation_does_not_affect_training():
    evaluated_learner = build_small_learner(inner_optimizer="adam").fit(
        SineTasks(), validation=SineTasks(), callbacks=[keras.callbacks.History()]
    )
    evaluated_learner.evaluate(SineTasks(), episodes=4)
    evaluated_learner.adapt([1], [2])
    assert (
        get_flat_weights(evaluated_learner)
        == get_flat_weights(build_small_learner(inner_optimizer="adam").fit(SineTasks()))
    ).all()


@pytest.mark.parametrize("step, expected", [(0.3, [0.3] * 4), ((1, 0.2), [1, 0.8, 0.6, 0.4])])
def test_history_records_outer_step(step, expected):
    np.testing.assert_allclose(
        build_small_learner(outer_step=step).fit(SineTasks(), 4).history["outer_step"], expected, rtol=1e-6
    )


class TwoFixedTasks(Tasks):
    "The same two tasks, in turn."

    x, y, _ = SineTasks().draw(2, 6, np.random.default_rng(0))

    def draw(self, count, points, rng):
        x, y = (np.resize(array[:, np.arange(points) % 6], (count, points, 1)) for array in (self.x, self.y))
        return Batch(x, y, np.full(count, min(points, 6)))


def test_one_inner_step_equals_joint_training():
    model = mlp(hidden=(8,))
    model.build((None, 1))
    settings = {"inner_steps": 1, "batch_size": 6, "train_shots": 6, "meta_batch": 2, "outer_step": 0.5}
    learned = get_flat_weights(
        build_small_learner(model=model, inner_optimizer=keras.optimizers.SGD(0.02), **settings).fit(TwoFixedTasks(), 5)
    )
    model.compile(keras.optimizers.SGD(0.5 * 0.02), "mse")
    for _ in range(5):
        model.train_on_batch(TwoFixedTasks.x.reshape(-1, 1), TwoFixedTasks.y.reshape(-1, 1))
    np.testing.assert_allclose(learned, np.concatenate([w.ravel() for w in model.get_weights()]), atol=1e-5)


def test_cpu_count_affects_only_rounding(monkeypatch):
    results = []
    for cpu_count in (1, 2, 3):
        monkeypatch.setattr(batching, "get_cpu_count", lambda cpu_count=cpu_count: cpu_count)
        results.append(get_flat_weights(Reptile(mlp(), meta_batch=17, prior=False).fit(SineTasks(), 10)))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "x_shape", "task_count", "is_second_order", "expected"),
    [
        ("sine", (1,), 17, False, 3),
        ("regression", (6,), 2, False, 1),
        ("regression", (6,), 2, True, 2),
        ("regression", (20, 4), 2, False, 2),
    ],
)
def test_only_slow_meta_batches_are_sharded(kind, x_shape, task_count, is_second_order, expected, monkeypatch):
    monkeypatch.setattr(batching, "get_cpu_count", lambda: 3)
    network = Network(mlp(), keras.losses.mean_squared_error, x_shape, (*x_shape[:-1], 1), seed=0)
    settings = Settings().fill_defaults(get_reptile_defaults(kind))
    assert batching.select_shard_count(network, settings, task_count, is_second_order) == expected


LONG_RUN_SCRIPT = """
import sys
from reptile_nb import Reptile, SineTasks, mlp
from reptile_nb.train import checkpoint
checkpoint.CHECKPOINT_SECONDS = 0
Reptile(mlp(), inner_optimizer="adam", prior=False).fit(SineTasks(), 15_000, sys.argv[1])
"""


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tmp_path):
    path = tmp_path / "run.checkpoint"
    with subprocess.Popen([sys.executable, "-c", LONG_RUN_SCRIPT, path]) as child:
        while child.poll() is None and not read_checkpoint_iterations(path):
            time.sleep(0.01)
        child.kill()
    assert 0 < read_checkpoint_iterations(path) < 15_000
    resumed, uninterrupted = (
        Reptile(mlp(), inner_optimizer="adam", prior=False).fit(SineTasks(), 15_000, p) for p in (path, None)
    )
    assert (get_flat_weights(resumed) == get_flat_weights(uninterrupted)).all() and resumed.history.equals(
        uninterrupted.history
    )


class InterruptCallback(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 4:
            signal.default_int_handler(signal.SIGINT, None)


def test_keyboard_interrupt_keeps_progress_and_propagates(tmp_path):
    existing_path = tmp_path / "good.reptile"
    existing_path.write_text("good")
    interrupted_learner = build_small_learner(outer_step=0.5)
    with pytest.raises(KeyboardInterrupt):
        interrupted_learner.fit(SineTasks(), checkpoint=tmp_path / "c", callbacks=[InterruptCallback()]).save(
            existing_path
        )
    assert interrupted_learner.interrupted and existing_path.read_text() == "good"
    assert (
        get_flat_weights(interrupted_learner)
        == get_flat_weights(build_small_learner(outer_step=0.5).fit(SineTasks(), 10))
    ).all()
    longer = interrupted_learner.fit(SineTasks(), 70, tmp_path / "c")
    assert (
        not longer.interrupted
        and (
            get_flat_weights(longer) == get_flat_weights(build_small_learner(outer_step=0.5).fit(SineTasks(), 70))
        ).all()
    )


@pytest.mark.parametrize("stage", ["meta_train", "train_joint_baseline", "add_task_prior"])
@pytest.mark.parametrize("cause", [KeyboardInterrupt, MemoryError])
def test_interrupted_learner_is_flagged_after_loading(stage, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingPipeline, stage, Mock(side_effect=cause))
    learner = build_small_learner(prior=True)
    with pytest.raises(cause):
        learner.fit(SineTasks())
    learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")
    with pytest.warns(match="training was interrupted"):
        fit = loaded.adapt([1], [2])
    assert loaded.interrupted and fit.interrupted
    assert all(
        "raining was interrupted" in repr(value) for value in (loaded, fit, loaded.evaluate(SineTasks(), episodes=2))
    )


@pytest.mark.parametrize("source", ["list", "function"])
def test_checkpoint_rejects_changed_data(source, tmp_path):
    pairs = [sample_points(60, seed) for seed in range(300)]
    tasks = pairs if source == "list" else lambda k, rng: pairs[rng.integers(300)]
    for iterations in (300, 600):
        build_small_learner(outer_step=0.1).fit(tasks, iterations, tmp_path / "c")
    pairs[217][1][5] += 1e-3
    with pytest.raises(ReptileError, match="from a run with other tasks"):
        build_small_learner(outer_step=0.1).fit(tasks, 600, tmp_path / "c")


@pytest.mark.parametrize("setting", ["loss", "rule"])
def test_checkpoint_rejects_changed_function(setting, tmp_path):
    def build_learner(size):
        functions = {
            "loss": lambda y, prediction: tf.reduce_mean(tf.abs(y - prediction - size), -1),
            "rule": lambda initial_weights, task: size * (task.train(initial_weights) - initial_weights),
        }
        return build_small_learner(**{setting: functions[setting]}, iterations=3)

    build_learner(0.5).fit(SineTasks(), checkpoint=tmp_path / "c")
    with pytest.raises(ReptileError, match="other tasks, loss or rule"):
        build_learner(0.6).fit(SineTasks(), checkpoint=tmp_path / "c")


def test_xla_failure_affects_only_that_call():
    def build_function(jit):
        jit_flags.append(jit)
        return backend.trace_function(lambda x, size: tf.reshape(x, [size, -1]), jit)

    jit_flags = []
    compiled = backend.CompiledFunction(build_function, jit=True)
    with pytest.raises(ReptileError, match="fails on these points"):
        compiled(np.ones(2), np.int32(3))
    assert jit_flags == [True, False] and compiled(np.ones(4), np.int32(4)).sum() == 4 and jit_flags[2:] == [True]


@pytest.mark.parametrize("error_class", ["NotFoundError", "InternalError"])
def test_xla_is_not_retried_after_successful_fallback(error_class):
    error = getattr(tf.errors, error_class)(None, None, "could not find registered platform")
    build_function = Mock(side_effect=[error, tf.square])
    compiled = backend.CompiledFunction(build_function, jit=True)
    with pytest.warns(match="XLA failed.*registered platform") as caught_warnings:
        assert [compiled(np.float32(value)) for value in (2, 3)] == [4, 9]
    assert len(caught_warnings) == 1 and build_function.call_count == 2


def test_failed_joint_baseline_is_reported_and_not_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "shuffle_across_tasks", lambda batch, *_: batch._replace(y=batch.y * np.inf))
    with pytest.warns(match="training the joint baseline failed.*NaN or infinite"):
        build_small_learner().fit(SineTasks()).save(tmp_path / "m.reptile")
    report = load(tmp_path / "m.reptile").evaluate(SineTasks(), episodes=2)
    assert set(report.frame["method"]) == {"gradient", "from_scratch", "no_adaptation"}
    assert "joint_training failed in training" in repr(report)


def test_loaded_learner_fits_other_tasks_as_original(tmp_path):
    original = Reptile(mlp(hidden=(8,)), iterations=3, prior=False).fit(SineTasks(), iterations=30)
    original.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")
    assert loaded.settings.get_scalar_fields() == original.settings.get_scalar_fields()
    for learner in (original, loaded):
        learner.fit(sample_points)
    assert len(loaded.history) == 3 and (get_flat_weights(loaded) == get_flat_weights(original)).all()


def test_batch_norm_momentum_is_restored_after_error(monkeypatch):
    layer = keras.layers.BatchNormalization(momentum=0.9)
    monkeypatch.setattr(adaptation, "call_stateless", Mock(side_effect=ValueError))
    with pytest.raises(ValueError):
        adaptation.compute_batch_statistics(Mock(model=keras.Sequential([layer])), [], [], None)
    assert layer.momentum == 0.9


def test_environment_variables_are_restored():
    code = """
import os
before = dict(os.environ)
from reptile_nb import Reptile, SineTasks, mlp
Reptile(mlp(2), prior=False).fit(SineTasks(), 1)
assert dict(os.environ) == before, os.environ.items() ^ before.items()
"""
    clean_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("KERAS", "TF", "XLA"))
    }
    process = subprocess.run([sys.executable, "-c", code], env=clean_environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    "build_learner, tasks",
    [
        (lambda: build_small_learner(seed=1), SineTasks()),
        (build_small_learner, SineTasks(noise=1)),
        (lambda: build_small_learner(model=mlp((8,), "tanh")), SineTasks()),
    ],
)
def test_checkpoint_of_other_run_is_rejected_and_preserved(tmp_path, build_learner, tasks):
    build_small_learner().fit(SineTasks(), checkpoint=(path := tmp_path / "c"))
    before = path.read_bytes()
    with pytest.raises(ReptileError, match="is from a run with other"):
        build_learner().fit(tasks, checkpoint=path)
    assert path.read_bytes() == before


def test_nan_loss_stops_training_and_keeps_finite_weights():
    def build_learner():
        return build_small_learner(inner_optimizer=keras.optimizers.SGD(0.01), outer_step=500.0, inner_steps=1)

    diverged_learner = build_learner()
    with pytest.raises(ReptileError, match=r"at iteration (\d+).*learning rate") as error:
        diverged_learner.fit(SineTasks(), 500)
    finite_iterations = len(diverged_learner.history)
    assert finite_iterations > 0 and f"iteration {finite_iterations + 1}," in str(error.value)
    assert (
        get_flat_weights(diverged_learner) == get_flat_weights(build_learner().fit(SineTasks(), finite_iterations))
    ).all()


def count_compiled_graphs():
    "Return the number of graphs in the compile cache. The prior's trainer holds two compiled functions."
    cached_objects = [array for value in backend._COMPILE_CACHE.values() for array in (value, *vars(value).values())]
    return sum(len(array.graphs) for array in cached_objects if isinstance(array, backend.CompiledFunction))


def test_new_learners_reuse_compiled_graphs():
    def fit_and_adapt(seed):
        learner = build_small_learner(seed=seed, inner_optimizer=keras.optimizers.Adam()).fit(SineTasks(), 5 + seed)
        for shots in range(1, 40, 1 + seed):
            learner.adapt(np.arange(shots), np.ones(shots)).predict(np.arange(shots))
        return count_compiled_graphs()

    assert fit_and_adapt(0) == fit_and_adapt(1) == fit_and_adapt(2)


def test_second_prior_fit_reuses_compiled_graphs():
    pairs = [sample_points(8, seed) for seed in range(10)]
    counts = []
    for _ in range(2):
        build_small_learner(prior=True).fit(pairs)
        counts.append(count_compiled_graphs())
    assert counts[0] == counts[1]


def test_frozen_layers_and_template_are_unchanged():
    model = mlp(hidden=(8, 8))
    model.build((None, 1))
    model.layers[0].trainable = False
    before = model.get_weights()
    learned = (
        build_small_learner(model=model, inner_optimizer=keras.optimizers.AdamW(weight_decay=0.1))
        .fit(SineTasks())
        .model
    )
    assert [(a == b).all() for a, b in zip(before, learned.get_weights(), strict=True)] == [True] * 2 + [False] * 4
    assert all((a == b).all() for a, b in zip(before, model.get_weights(), strict=True))


def test_gradient_clipping_limits_step_norm():
    model = mlp(hidden=(8,))
    model.build((None, 1))
    optimizer = keras.optimizers.SGD(1.0, global_clipnorm=0.01)
    learner = build_small_learner(
        model=model, inner_optimizer=optimizer, inner_steps=1, meta_batch=1, outer_step=1
    ).fit(SineTasks(), 1)
    displacement = get_flat_weights(learner) - np.concatenate([w.ravel() for w in model.get_weights()])
    assert np.linalg.norm(displacement) == pytest.approx(0.01, rel=1e-3)


def test_list_generator_and_dataset_train_identically():
    pairs = [sample_points(12, seed) for seed in range(6)]
    dataset = tf.data.Dataset.from_tensor_slices(tuple(np.array(array) for array in zip(*pairs, strict=True)))
    columns = [(x[:, None], y[:, None]) for x, y in pairs]
    expected, *others = (
        get_flat_weights(build_small_learner().fit(source)) for source in (pairs, iter(pairs), dataset, columns)
    )
    assert all((other == expected).all() for other in others)
    assert (
        len(build_small_learner().fit(sample_points).history)
        == len(build_small_learner().fit(dataset.repeat().take(9)).history)
        == 40
    )


def test_short_tasks_are_trained_on_and_reported():
    pairs = [sample_points(k, k) for k in (1, 2, 3, 30, 40)]
    for learner_class in (Reptile, MAML):
        report = build_small_learner(learner_class).fit(pairs).evaluate(pairs, shots=5, baselines=False)
        assert "Skipped at 5 shots, as too short: 3 tasks" in repr(report) and (report.frame["tasks"] == 2).all()


def test_early_stopping_restores_best_weights(tmp_path):
    early_stopping = keras.callbacks.EarlyStopping(min_delta=100, patience=2, restore_best_weights=True)
    csv_logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    learner = build_small_learner(outer_step=0.5).fit(
        SineTasks(), validation=SineTasks(), callbacks=[early_stopping, csv_logger]
    )
    assert len(learner.history) == 6 and (tmp_path / "log.csv").read_text().startswith("epoch,loss,val_loss")
    assert (
        get_flat_weights(learner) == get_flat_weights(build_small_learner(outer_step=0.5).fit(SineTasks(), 2))
    ).all()


def test_custom_rule_is_compiled():
    calls = []

    def move_halfway(initial_weights, task):
        calls.append(tf.executing_eagerly())
        return (task.train(initial_weights) - initial_weights) / 2

    settings = {"train_shots": 3, "batch_size": 3, "meta_batch": 2}
    custom_rule_learner = build_small_learner(rule=move_halfway, outer_step=0.4, **settings).fit(TwoFixedTasks())
    assert calls == [False]
    np.testing.assert_allclose(
        get_flat_weights(custom_rule_learner),
        get_flat_weights(build_small_learner(outer_step=0.2, **settings).fit(TwoFixedTasks())),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"inner_steps": 0}, "inner_steps must be an integer"),
        ({"outer_step": -1}, "outer_step must be from 0"),
        ({"outer_step": (1, 2, 3)}, "one number or two"),
        ({"outer_step": float("nan")}, "finite"),
        ({"seed": None}, "seed must be"),
        ({"prior": "no"}, "True or False"),
        ({"loss": "mes"}, "loss is not a valid Keras identifier"),
        ({"loss": lambda y, p: keras.ops.dot(y, p)}, "the loss does not fit"),  # Keras's own message has many lines
        ({"model": keras.Sequential([keras.layers.Reshape((3,))])}, "cannot be copied and run"),
        ({"adapt_layers": ["head"]}, "adapt_layers has"),
        ({"model": "mlp"}, "must be a Keras model"),
        ({"learner_class": MAML, "inner_optimizer": "adam"}, "plain SGD"),
    ],
)
def test_invalid_setting_raises_one_line_error(settings, message):
    with pytest.raises(ReptileError, match=message) as error:
        build_small_learner(**settings).fit(SineTasks())
    assert is_one_line(error.value)

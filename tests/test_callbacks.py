"Every built-in Keras callback works during meta-training, or is rejected by name before it starts."

import importlib.util
import inspect

import numpy as np
import pytest
from conftest import build_small_learner, get_flat_weights

from reptile_nb import ReptileError, SineTasks, load
from reptile_nb.backend import keras, tf
from reptile_nb.train.callbacks import UNSUPPORTED_CALLBACKS

CALLBACK_CLASSES = {
    name: member
    for name, member in vars(keras.callbacks).items()
    if inspect.isclass(member) and member not in (keras.callbacks.Callback, keras.callbacks.CallbackList)
}
# Constructor arguments, by parameter name, with which no callback changes a run whose outer step is 0.5.
NEUTRAL_ARGUMENTS = {"filename": "log.csv", "filepath": "model.keras", "schedule": lambda epoch: 0.5, "patience": 99}


def assert_same_weights(actual_learner, expected_learner):
    "Assert that `actual_learner` has exactly the weights of `expected_learner`."
    assert np.array_equal(get_flat_weights(actual_learner), get_flat_weights(expected_learner))


@pytest.mark.parametrize("name", CALLBACK_CLASSES)
def test_builtin_callback_preserves_weights_or_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("requests.post", lambda *_, **__: None)  # RemoteMonitor sends nothing
    callback_class = CALLBACK_CLASSES[name]
    if name in UNSUPPORTED_CALLBACKS:
        uninitialized_callback = callback_class.__new__(callback_class)
        with pytest.raises(ReptileError, match=f"{name} is not supported"):
            build_small_learner().fit(SineTasks(), callbacks=[uninitialized_callback])
        return
    parameters = inspect.signature(callback_class).parameters
    callback = callback_class(**{key: value for key, value in NEUTRAL_ARGUMENTS.items() if key in parameters})
    learner = build_small_learner(outer_step=0.5).fit(SineTasks(), 4, validation=SineTasks(), callbacks=[callback])
    assert_same_weights(learner, build_small_learner(outer_step=0.5).fit(SineTasks(), 4))


def test_learning_rate_callbacks_set_outer_step():
    reduce_on_plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=1e9)
    history = build_small_learner(outer_step=0.8).fit(SineTasks(), 7, callbacks=[reduce_on_plateau]).history
    np.testing.assert_allclose(history["outer_step"], [0.8, 0.8, 0.8, 0.4, 0.4, 0.2, 0.2])

    constant_scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1.0)
    learner = build_small_learner().fit(SineTasks(), callbacks=[constant_scheduler])
    assert_same_weights(learner, build_small_learner(outer_step=1).fit(SineTasks()))


def test_resume_restores_outer_step_set_by_callback(tmp_path):
    class StopAfterTenEpochs(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = epoch == 9

    path = tmp_path / "run.checkpoint"
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, learning_rate: 0.9 * learning_rate)
    stopped = build_small_learner().fit(SineTasks(), checkpoint=path, callbacks=[scheduler, StopAfterTenEpochs()])
    assert len(stopped.history) == 20

    resumed = build_small_learner().fit(SineTasks(), checkpoint=path, callbacks=[scheduler])
    uninterrupted = build_small_learner().fit(SineTasks(), callbacks=[scheduler])
    assert resumed.history.equals(uninterrupted.history)


def test_model_checkpoint_counts_iterations_as_batches(tmp_path):
    model_checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=25)
    learner = build_small_learner(outer_step=0.5).fit(SineTasks(), 60, callbacks=[model_checkpoint])
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["17-2", "9-1"]  # iterations 50 and 25

    saved_weights = keras.saving.load_model(tmp_path / "17-2.keras").get_weights()
    expected_weights = build_small_learner(outer_step=0.5).fit(SineTasks(), 50).model.get_weights()
    assert all(map(np.array_equal, saved_weights, expected_weights, strict=True))
    assert_same_weights(learner, build_small_learner(outer_step=0.5).fit(SineTasks(), 60))


def test_callback_sets_weights_and_stops_between_iterations():
    class SetWeightsAndStop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                self.model.set_weights([np.full_like(array, 0.25) for array in self.model.get_weights()])
            self.model.stop_training = batch == 2

    learner = build_small_learner(outer_step=0).fit(SineTasks(), 200, callbacks=[SetWeightsAndStop()])
    assert len(learner.history) == 3
    assert (get_flat_weights(learner) == 0.25).all()
    assert not learner.interrupted


def test_tensorboard_logs_epoch_losses(tmp_path):
    learner = build_small_learner().fit(SineTasks(), 3, callbacks=[keras.callbacks.TensorBoard(tmp_path)])
    [log_path] = (tmp_path / "train").iterdir()
    events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(log_path))]
    summaries = [summary for event in events for summary in event.summary.value]
    losses = [tf.make_ndarray(summary.tensor) for summary in summaries if summary.tag == "epoch_loss"]
    np.testing.assert_allclose(losses, learner.history["loss"])


def test_tensorboard_callback_requires_tensorboard_package(tmp_path, monkeypatch):
    callback = keras.callbacks.TensorBoard(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ReptileError, match="pip install tensorboard"):
        build_small_learner().fit(SineTasks(), callbacks=[callback])


def test_callback_can_evaluate_model():
    x = np.ones((2, 1))
    losses = []

    class EvaluateAtEnd(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            losses.append(self.model.evaluate(x, x, verbose=0))

    learner = build_small_learner().fit(SineTasks(), 2, callbacks=[EvaluateAtEnd()])
    assert losses == [pytest.approx(np.mean((learner.model(x) - x) ** 2))]


def test_validation_loss_is_recorded_without_callbacks(tmp_path):
    learner = build_small_learner().fit(SineTasks(), validation=SineTasks())
    history_callback = keras.callbacks.History()
    build_small_learner().fit(SineTasks(), validation=SineTasks(), callbacks=[history_callback])
    validated_rows = learner.history.dropna()
    assert validated_rows["iteration"].tolist() == list(range(2, 41, 2))
    np.testing.assert_allclose(validated_rows["val_loss"], history_callback.history["val_loss"], rtol=1e-6)

    path = tmp_path / "learner.reptile"
    learner.save(path)
    assert load(path).history.equals(learner.history)
    assert "val_loss" not in build_small_learner().fit(SineTasks()).history

"Any Keras model trains, adapts, saves and loads."

import numpy as np
import pytest
from conftest import get_flat_weights, mark_slow_except
from PIL import Image

from reptile_nb import ANIL, MAML, ImageTasks, Reptile, ReptileError, SineTasks, convnet, load, mlp
from reptile_nb.backend import keras, tf


@keras.saving.register_keras_serializable("tests")
class Residual(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.head = keras.layers.Dense(8, "tanh", kernel_regularizer="l2"), keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.hidden(x) + x)


@keras.saving.register_keras_serializable("tests")
class NumpyTanh(keras.layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)

    def compute_output_shape(self, shape):
        return shape


def build_two_head_model():
    x = keras.Input((1,))
    hidden = keras.layers.Dense(8, "tanh")(x)
    return keras.Model(x, [keras.layers.Dense(1)(hidden), keras.layers.Dense(2)(hidden)])


def generate_offset_tasks(x_shape, targets):
    "Return tasks whose targets are the mean input plus a per-task offset."
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(12, 12, *x_shape))
    return [(x, np.tile(x.reshape(12, -1).mean(1, keepdims=True) + rng.normal(), targets)) for x in xs]


MODELS = {
    "subclassed": (Residual, (1,), 1, {}),
    "two heads": (build_two_head_model, (1,), 3, {"loss": ["mse", keras.losses.Huber()]}),
    "dropout and batch norm": (
        lambda: keras.Sequential(
            [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
        ),
        (1,),
        1,
        {},
    ),
    "recurrent": (lambda: keras.Sequential([keras.layers.LSTM(4), keras.layers.Dense(1)]), (3, 2), 1, {}),
    "pooling": (
        lambda: keras.Sequential(
            [keras.layers.Conv2D(2, 3), keras.layers.MaxPool2D(3, 1), keras.layers.Flatten(), keras.layers.Dense(1)]
        ),
        (6, 6, 1),
        1,
        {},
    ),
    "beyond XLA": (lambda: keras.Sequential([NumpyTanh(), keras.layers.Dense(1)]), (1,), 1, {}),
    "outer optimizer": (lambda: mlp(4), (2,), 1, {"outer_optimizer": keras.optimizers.Adam(0.02), "loss": "mae"}),
}


@pytest.mark.parametrize("name", mark_slow_except(MODELS, "subclassed", "dropout and batch norm"))
def test_model_trains_adapts_and_round_trips(name, tmp_path):
    build_model, x_shape, targets, settings = MODELS[name]
    tasks = generate_offset_tasks(x_shape, targets)
    learner = Reptile(build_model(), inner_optimizer=keras.optimizers.Adam(0.02), prior=False, **settings).fit(
        tasks, 15
    )
    x, y = max(tasks, key=lambda task: abs(task[1].mean()))
    before, after = (learner.adapt(x[:8], y[:8], steps=steps).predict(x[8:]).reshape(4, -1) for steps in (0, 50))
    assert np.mean((after - y[8:]) ** 2) < 0.3 * np.mean((before - y[8:]) ** 2)
    learner.save(tmp_path / "m.reptile")
    assert (load(tmp_path / "m.reptile").adapt(x[:8], y[:8]).predict(x[8:]).reshape(4, -1) == after).all()


def test_self_averaging_loss_ignores_padding():
    def compute_squared_loss(y, prediction):
        return tf.reduce_mean((y - prediction) ** 2)

    custom_loss_learner, builtin_loss_learner = (
        Reptile(mlp(4), loss=loss, prior=False).fit(SineTasks(), 5) for loss in (compute_squared_loss, "mse")
    )
    x = np.linspace(-3, 3, 5)
    np.testing.assert_allclose(
        custom_loss_learner.adapt(x, x**2 / 5).predict(x), builtin_loss_learner.adapt(x, x**2 / 5).predict(x), atol=1e-4
    )


class SubclassWithoutConfig(keras.Model):
    "Neither **kwargs nor get_config, as subclasses are often written."

    def __init__(self, width=9, scale=1.0):
        super().__init__()
        self.stack = [keras.layers.Dense(width), keras.layers.Dense(1)]
        self.scale = scale
        self.shift = self.add_weight(shape=(1,), initializer="ones")

    def call(self, x):
        return self.scale * self.stack[1](self.stack[0](x)) + self.shift


class SubclassWithBuild(keras.Model):
    def __init__(self, width=9, **options):
        super().__init__(**options)
        self.width = width

    def build(self, shape):
        self.hidden, self.head = keras.layers.Dense(self.width), keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.hidden(x))


@pytest.mark.parametrize(
    "build_model, size", [(lambda: SubclassWithoutConfig(3, 2.0), 11), (lambda: SubclassWithBuild(3), 10)]
)
def test_subclass_keeps_arguments_and_save_rejects_it(build_model, size, tmp_path):
    assert get_flat_weights(Reptile(build_model(), prior=False).fit(SineTasks(), 2)).size == size
    keras.utils.set_random_seed(0)
    model, x = build_model(), np.float32([[1], [2]])
    expected = model(x)
    learner = Reptile(model, prior=False, outer_step=0).fit(SineTasks(), 1)
    np.testing.assert_allclose([learner.model(x), model(x)], [expected] * 2, rtol=1e-5)
    with pytest.raises(ReptileError, match="get_config"):
        learner.save(tmp_path / "m.reptile")


def test_regularizers_and_constraints_take_effect():
    def measure_largest_weight(**options):
        model = keras.Sequential([keras.layers.Dense(8, "tanh", **options), keras.layers.Dense(1)])
        return np.abs(Reptile(model, prior=False).fit(SineTasks(), 30).model.get_weights()[0]).max()

    assert measure_largest_weight(kernel_regularizer=keras.regularizers.L2(5.0)) < 0.3 * measure_largest_weight()
    assert measure_largest_weight(kernel_constraint=keras.constraints.MaxNorm(0.05)) <= 0.0501


def test_only_adapt_layers_change():
    model = keras.Sequential([keras.layers.Dense(3, "tanh"), keras.layers.Dense(1, name="head")])
    for learner in (Reptile(model, adapt_layers=["head"], prior=False), ANIL(model, prior=False)):
        adapted = learner.fit(SineTasks(), 5).learned.adapter.adapt([(np.ones((2, 1)), np.ones((2, 1)))], 5)
        assert (adapted.weights[0] != get_flat_weights(learner)).tolist() == [False] * 6 + [True] * 4


@pytest.mark.slow
def test_prior_supports_batch_normalization(tmp_path):
    tasks = generate_offset_tasks((1,), 1)
    Reptile(MODELS["dropout and batch norm"][0]()).fit(tasks, 5).save(tmp_path / "m.reptile")
    x, y = tasks[0]
    np.testing.assert_allclose(load(tmp_path / "m.reptile").adapt(x[:2], y[:2], "prior").predict(x), y[:, 0], atol=0.05)


@pytest.fixture(scope="module")
def characters(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("characters"), np.random.default_rng(0)
    for character in range(12):
        (directory / f"c{character}").mkdir()
        pattern = np.kron(rng.random((4, 4)) < 0.5, np.full((4, 4), 200))
        for drawing in range(6):
            Image.fromarray((pattern + rng.integers(50, size=(16, 16))).astype(np.uint8)).save(
                directory / f"c{character}/{drawing}.png"
            )
    return ImageTasks(directory, ways=3, size=16).split(4)


@pytest.mark.slow
def test_image_queries_are_classified_independently(characters):
    train, test = characters
    learner = Reptile(convnet(3, filters=16), train_shots=5).fit(train, 40)
    [episode] = test.episodes(1, 3, np.random.default_rng(0))
    fit = learner.adapt(episode.x, episode.y)
    probabilities = fit.predict(episode.x_new)
    assert fit.method == "gradient" and probabilities.shape == (3, 3) and np.allclose(probabilities.sum(1), 1)
    np.testing.assert_allclose(fit.predict(episode.x_new[:1, ..., 0]), probabilities[:1], atol=1e-5)

    inductive_report, transductive_report = (
        learner.evaluate(test, 3, episodes=16, baselines=False, transductive=flag) for flag in (False, True)
    )
    assert (
        inductive_report.frame["mean"].item() > 0.8
        and "Transductive" in repr(transductive_report)
        and "Transductive" not in repr(inductive_report)
    )
    with pytest.raises(ReptileError, match="class numbers from 0 to 2"):
        learner.adapt(episode.x, episode.y + 1)
    for reveal, message in [("first", "is for series"), ("last", "reveal must be")]:
        with pytest.raises(ReptileError, match=message):
            test.episodes(1, 3, np.random.default_rng(0), reveal)
    test.ways = 4
    with pytest.raises(ReptileError, match="3 outputs, but the tasks have 4 classes"):
        learner.evaluate(test, 1)
    test.ways = 3
    with pytest.raises(ReptileError, match="has 5 outputs"):
        Reptile(convnet(5), train_shots=5).fit(train)


def test_logits_are_converted_to_probabilities(characters):
    learner = MAML(keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3)]), train_shots=2).fit(
        characters[0], 5
    )
    [episode] = characters[1].episodes(1, 2, np.random.default_rng(0))
    assert np.allclose(learner.adapt(episode.x, episode.y).predict(episode.x_new).sum(1), 1)

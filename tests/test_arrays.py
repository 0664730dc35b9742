"Tasks from plain arrays: scaling, point order and class labels."

import itertools

import numpy as np
import pytest
from conftest import get_flat_weights

from reptile_nb import Reptile, ReptileError, Tasks, load, mlp
from reptile_nb.backend import keras, tf
from reptile_nb.learner.pipeline import prepare_tasks
from reptile_nb.learner.predictors import build_predictor
from reptile_nb.tasks import arrays
from reptile_nb.tasks.base import Batch, get_class_indices
from reptile_nb.train.batching import TaskLoader
from reptile_nb.train.config import Settings, get_reptile_defaults

X = np.linspace(-2, 2, 12)


def generate_linear_tasks(count, seed, x_center=0, x_scale=1, y_center=0, y_scale=1):
    "Return `count` noisy random lines at `X`, with `x` and `y` each mapped to `center + scale * value`."
    rng = np.random.default_rng(seed)
    tasks = []
    for _ in range(count):
        y = rng.normal() + rng.normal() * X + rng.normal(0, 0.1, len(X))
        tasks.append((x_center + x_scale * X, y_center + y_scale * y))
    return tasks


@pytest.mark.parametrize(
    "x_center, x_scale, y_center, y_scale", [(1000, 1, 0, 1), (1.7e9, 60, 1e12, 1), (0, 1e-6, 0, 1e-5)]
)
def test_fit_scales_arrays_of_any_magnitude(x_center, x_scale, y_center, y_scale, tmp_path):
    train_tasks = generate_linear_tasks(60, 0, x_center, x_scale, y_center, y_scale)
    test_tasks = generate_linear_tasks(60, 1, x_center, x_scale, y_center, y_scale)
    learner = Reptile(mlp()).fit(train_tasks, 200)
    learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")

    report = loaded.evaluate(test_tasks, 6, level=0.5, baselines=False)
    metrics = report.frame.set_index(["metric", "method"])["mean"]
    assert metrics["mse", "prior"] < 0.02 * y_scale**2
    assert metrics["mse", "gradient"] < 0.15 * y_scale**2
    assert 0.4 < metrics["coverage", "prior"] < 0.6

    if x_center < 1e6:  # the inputs of a Keras model are float32
        x = x_center + x_scale * X
        expected = learner.adapt([], [], steps=0).predict(x)
        np.testing.assert_allclose(loaded.model(x[:, None])[:, 0], expected, atol=1e-3 * y_scale)
        assert (get_flat_weights(loaded.fit(train_tasks, 200)) == get_flat_weights(learner)).all()


def compute_squared_error(y, prediction):
    "Return the mean squared error, as a custom loss whose name the learner does not recognize."
    return keras.ops.mean((y - prediction) ** 2, -1)


@pytest.mark.parametrize("loss", ["mape", compute_squared_error])
def test_targets_are_scaled_for_any_loss(loss, tmp_path):
    tasks = generate_linear_tasks(30, 0, y_center=9000, y_scale=1000)
    learner = Reptile(mlp(), loss=loss, prior=False).fit(tasks, 200)
    learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile", {"compute_squared_error": compute_squared_error})

    x, y = tasks[0]
    prediction = loaded.adapt(x, y).predict(x)
    assert np.abs(prediction - y).mean() < 200
    assert (prediction == learner.adapt(x, y).predict(x)).all()


def test_built_model_receives_unscaled_inputs():
    keras.utils.set_random_seed(0)  # some initial weights leave every unit inactive at these inputs
    model = mlp(4)
    x = 1000 + X[:, None]
    expected = model(x)[:, 0]
    with pytest.warns(match="far from unit scale"):
        learner = Reptile(model, outer_step=0, prior=False).fit(generate_linear_tasks(4, 0, x_center=1000), 1)
    np.testing.assert_allclose(learner.adapt([], [], steps=0).predict(x), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(6, 1), (6,)])
@pytest.mark.parametrize("source", ["list", "function"])
def test_reveal_first_preserves_sliding_window_order(shape, source):
    def sample_windows(k, rng):
        "Return `k` windows of a decreasing series, so that sorting by value would reverse their order."
        series = 100.0 - np.arange(k + 6)
        return np.lib.stride_tricks.sliding_window_view(series[:-1], 6).reshape(k, *shape), series[6:]

    def record_episodes(episodes):
        "Record `episodes`, and predict them with the learner."
        recorded_episodes.extend(episodes)
        return build_predictor(learner.learned, "auto", 0.9)(episodes)

    recorded_episodes = []
    tasks = sample_windows if source == "function" else [sample_windows(20, None)] * 4
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    learner = Reptile(model, prior=False).fit(tasks, 1)
    learner.evaluate(tasks, 3, reveal="first", episodes=4, baselines={"spy": record_episodes})
    assert [episode.y.ravel().tolist() for episode in recorded_episodes] == [[94, 93, 92]] * 4


def generate_classification_tasks(class_count, task_count=6):
    "Return `task_count` identical tasks, whose inputs are the one-hot labels of `class_count` classes."
    labels = np.arange(20) % class_count
    return [(np.eye(5)[labels], labels)] * task_count


def test_out_of_range_label_is_rejected_in_any_task_source():
    def create_learner():
        "Return a learner whose model has three outputs."
        return Reptile(keras.Sequential([keras.layers.Dense(3, "softmax")]), loss="sparse_categorical_crossentropy")

    valid_tasks = generate_classification_tasks(3)
    invalid_tasks = generate_classification_tasks(5)
    many_valid_tasks = generate_classification_tasks(3, 500)
    stream = iter(many_valid_tasks + generate_classification_tasks(5, 5000))
    for call in [
        lambda: create_learner().fit(many_valid_tasks + generate_classification_tasks(4, 1), 1),
        lambda: create_learner().fit(lambda k, rng: next(stream), 1),
        lambda: create_learner().fit(valid_tasks, 1).evaluate(invalid_tasks),
        lambda: create_learner().fit(valid_tasks, 1, validation=invalid_tasks),
    ]:
        with pytest.raises(ReptileError, match="3 outputs, so y must hold class numbers from 0 to 2"):
            call()


@pytest.mark.parametrize(
    "loss, y, expected_accuracy",
    [
        ("binary_crossentropy", [[1, 0], [1, 1]], 0.75),  # each output is a separate binary label
        ("categorical_crossentropy", [[1, 0], [1, 0]], 0.5),
        (keras.losses.SparseCategoricalCrossentropy(ignore_class=-1), [0, -1], 1.0),
    ],
)
def test_accuracy_counts_every_sequence_label(loss, y, expected_accuracy):
    model = keras.Sequential([keras.Input((2, 2)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.eye(2)])
    tasks = [([[[0.9, 0.1], [0.2, 0.8]]] * 4, [y] * 4)] * 2
    learner = Reptile(model, loss=loss, outer_step=0, prior=False).fit(tasks, 1)
    report = learner.evaluate(tasks, 1, steps=0, baselines=False)
    assert report.frame["mean"].item() == pytest.approx(expected_accuracy)


def sample_permuted_classes(k, rng):
    "Return `k` points of a new three-way task, whose inputs are one-hot codes in a random order."
    labels = rng.integers(3, size=k)
    return np.eye(5)[rng.permutation(5)[labels]], labels


class PermutedClassTasks(Tasks):
    "The tasks of `sample_permuted_classes`, with their classes declared."

    kind = "classes"
    ways = 3

    def draw(self, count, points, rng):
        x, y = map(np.array, zip(*(sample_permuted_classes(points, rng) for _ in range(count)), strict=True))
        return Batch(x, y[..., None], np.full(count, points))


def create_classifier(output_count=3):
    "Return a linear classifier that fits one point per class in a few steps."
    model = keras.Sequential([keras.layers.Dense(output_count, "softmax")])
    return Reptile(model, loss="sparse_categorical_crossentropy", inner_optimizer=keras.optimizers.SGD(1.0))


CLASS_SOURCES = {
    "subclass": PermutedClassTasks(),
    "function": sample_permuted_classes,
    "list": [sample_permuted_classes(60, np.random.default_rng(seed)) for seed in range(8)],
}


@pytest.mark.parametrize("source", CLASS_SOURCES)
def test_classifier_counts_shots_per_class(source):
    def predict_uniform(episodes):
        "Record the class sizes of each support set, and return equal probabilities."
        class_sizes.extend(np.bincount(episode.y[:, 0].astype(int)).tolist() for episode in episodes)
        return [np.full((len(episode.x_new), 3), 1 / 3) for episode in episodes]

    class_sizes = []
    tasks = CLASS_SOURCES[source]
    learner = create_classifier().fit(tasks, 1, validation=tasks)
    settings = learner.learned.settings
    assert (settings.inner_steps, settings.train_shots, settings.meta_batch) == (5, 10, 5)
    assert learner.history["val_loss"].item() == 0

    report = learner.evaluate(tasks, 1, episodes=16, baselines={"uniform": predict_uniform})
    scores = report.frame.set_index("method")
    assert class_sizes == [[1, 1, 1]] * 16
    assert scores.loc["gradient", "mean"] == 1 and scores.loc["uniform", "mean"] < 0.5
    assert scores.loc["gradient", "tasks"] == (8 if source == "list" else 16)


@pytest.mark.parametrize("y, ways", [(np.arange(40) % 2, 2), (np.eye(4)[np.arange(40) % 4], 4)])
def test_binary_and_one_hot_tasks_are_balanced(y, ways):
    tasks = arrays.as_tasks([(np.arange(40), y)], has_labels=True)
    [episode] = tasks.episodes(1, 2, np.random.default_rng(0))
    assert np.bincount(get_class_indices(episode.y)).tolist() == [2] * ways
    assert sorted([*episode.x.flat, *episode.x_new.flat]) == list(range(40))

    settings = Settings(train_shots=1, meta_batch=1, inner_steps=1, batch_size=ways)
    for points in TaskLoader(tasks, settings, with_query_set=True).load_block(0, 5):
        assert all(sorted(get_class_indices(labels)) == list(range(ways)) for labels in points.y[:, 0, 0])


def test_short_classes_lower_validation_shots_and_spare_outputs_are_allowed():
    tasks = [(np.eye(5)[np.arange(6) % 2], np.arange(6) % 2)] * 2
    learner = create_classifier(output_count=3).fit(tasks, 1, validation=tasks)
    with pytest.raises(ReptileError, match="no task has 4 points of each class"):
        learner.evaluate(tasks, 4)


def test_integer_regression_targets_are_not_classes():
    tasks, _ = prepare_tasks([(X, np.arange(12) % 3)] * 4, mlp(), Settings())
    assert (tasks.kind, tasks.ways) == ("regression", 1)


def test_finite_generator_is_read_whole():
    assert len(arrays.collect_tasks((X, X) for _ in range(50_000))) == 50_000


@pytest.mark.parametrize("point_count, expected_count", [(1, 200_000), (10_000, 20_000)])
def test_infinite_generator_is_truncated_with_warning(point_count, expected_count):
    with pytest.warns(match=f"only the first {expected_count:,} tasks"):
        assert len(arrays.collect_tasks(itertools.repeat((np.ones(point_count),) * 2))) == expected_count


def test_fit_explains_features_and_targets():
    with pytest.raises(ReptileError, match=r"not X and y: call fit\(\[\(x1, y1\)"):
        Reptile(mlp()).fit(X[:, None], X)


@pytest.mark.parametrize(
    "weight, message",
    [
        (np.ones(11), "weight of task 0 has length 11"),
        (np.ones((12, 2)), r"weight of task 0 has shape \(12, 2\)"),
        (-np.ones(12), "must be 0 or more, not -1"),
        (np.full(12, np.nan), "weight of task 0 has NaN"),
        (np.zeros(12), "every sample weight is 0"),
    ],
)
def test_invalid_sample_weights_are_rejected(weight, message):
    for source in ([(X, X, weight)], lambda k, rng: (X, X, weight)):
        with pytest.raises(ReptileError, match=message):
            arrays.as_tasks(source).draw(1, 12, np.random.default_rng(0))


def load_first_block(source, **loader_options):
    "Return the first point set that an `mlp()` would be trained on for `source`, and its data transformer."
    settings = Settings().fill_defaults(get_reptile_defaults("regression"))
    tasks, transformer = prepare_tasks(source, mlp(), settings)
    return TaskLoader(tasks, settings, **loader_options).load_block(0, 3)[-1], transformer


@pytest.mark.parametrize("weight", [1, 500])
@pytest.mark.parametrize("placeholder", [1e9, np.nan])
def test_equal_weights_and_rows_of_weight_zero_change_nothing(weight, placeholder):
    pairs = generate_linear_tasks(5, 0, y_center=1000)
    triples = [(np.r_[1e6, x], np.r_[placeholder, y], np.r_[0, np.full(12, weight)]) for x, y in pairs]
    triples.insert(1, (X, X, np.zeros(12)))
    np.testing.assert_equal(arrays.as_tasks(triples).data(), arrays.as_tasks(pairs).data())
    np.testing.assert_equal(load_first_block(triples)[0], load_first_block(pairs)[0])


@pytest.mark.parametrize("form", ["list", "generator", "sampler", "dataset"])
@pytest.mark.parametrize("loader_options", [{}, {"with_query_set": True}, {"pooled": True}], ids=str)
def test_sample_weights_stay_with_their_points(form, loader_options):
    task = (X, 1000 + np.arange(12.0), np.arange(12.0))  # the targets need scaling
    source = {
        "list": [task] * 3,
        "generator": (task for _ in range(3)),
        "sampler": lambda k, rng: task,
        "dataset": tf.data.Dataset.from_tensors(task).repeat(3),
    }[form]
    points, transformer = load_first_block(source, **loader_options)
    expected = (transformer.inverse_transform_targets(points.y)[..., 0] - 1000) / 6  # the mean of 1 to 11 is 6
    is_data = points.weight > 0
    actual = points.weight * is_data.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(actual[is_data], expected[is_data], atol=1e-4)


@pytest.mark.parametrize("is_sampler", [False, True])
def test_prior_sample_and_scores_follow_sample_weights(is_sampler):
    task = (np.arange(90), np.repeat([0, 1, 100], 30), np.repeat([3, 1, 1e-9], 30))
    tasks = arrays.as_tasks((lambda k, rng: task) if is_sampler else [task] * 50)
    rng = np.random.default_rng(0)
    assert max(y.max() for _, y in tasks.gather(50, 90, rng)) == 1
    for episode in tasks.episodes(20, 1, rng):
        assert episode.y.max() <= 1
        assert episode.y_new.mean() == pytest.approx(0.25, abs=0.1)
        assert episode.x[0] not in episode.x_new


@pytest.mark.parametrize("weight", [2, 100])
def test_episodes_ignore_weight_differences_between_tasks(weight):
    tasks = arrays.as_tasks([(X, X, np.full(12, weight if index % 2 else 1)) for index in range(40)])
    episodes = tasks.episodes(80, 11, np.random.default_rng(0))
    assert np.bincount([episode.task for episode in episodes]).tolist() == [2] * 40


def test_baseline_may_return_arrays():
    tasks = [(X, np.full(12, 1000.0 * level)) for level in range(4)]
    learner = Reptile(mlp(), prior=False).fit(tasks, 1)

    def evaluate_baseline(function):
        "Return the mean squared error of the baseline `function`."
        report = learner.evaluate(tasks, 6, episodes=16, baselines={"mine": function})
        return report.frame.set_index("method").loc["mine", "mean"]

    assert evaluate_baseline(lambda episodes: [np.full(6, episode.y.mean()) for episode in episodes]) < 1e-9
    for function, message in [
        (lambda episodes: None, "one prediction per episode: 16, not 0"),
        (lambda episodes: np.zeros((16, 5)), r"'mine' returned the shape \(5,\) for an episode; expected \(6, 1\)"),
        (0.5, "must be a function"),
    ]:
        with pytest.raises(ReptileError, match=message):
            evaluate_baseline(function)

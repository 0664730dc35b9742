"Several inputs, text, large ids, frozen backbones and images, with plain Keras as the oracle."

import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, mark_slow_except
from counting_layer import CountingLayer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reptile_nb import MAML, ImageTasks, Reptile, ReptileError, load
from reptile_nb.backend import keras, tf
from reptile_nb.preprocessing.input_spec import InputSpec, pack_input, unpack_input, validate_input
from reptile_nb.train.inner_loop import InnerLoop
from reptile_nb.train.meta_gradients import maml
from reptile_nb.train.network import Network, Points, flatten_weights
from reptile_nb.train.outer_loop import AlgorithmConfig, create_outer_state
from reptile_nb.train.trainer import compile_outer_loop

VOCABULARY = ["red", "grün", "blue", "猫"]
LARGE_ID = 2**60
register_serializable = keras.saving.register_keras_serializable("inputs")


def generate_sentences(rng, count):
    return np.array([" ".join(rng.choice(VOCABULARY, rng.integers(1, 5))) for _ in range(count)])


def build_text_vectorizer(**options):
    layer = keras.layers.TextVectorization(**options)
    layer.adapt(generate_sentences(np.random.default_rng(0), 30))
    return layer


def build_mean_embedding_layers(row_count, **options):
    return [
        keras.layers.Embedding(row_count, 3, **options),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1),
    ]


def build_sequential(*layers):
    return keras.Sequential(list(layers))


def build_dict_model():
    site, dose, colour = (
        keras.Input((1,), dtype="int64", name="site"),
        keras.Input((2,), name="dose"),
        keras.Input((), dtype="string", name="colour"),
    )
    sites = keras.layers.Flatten()(
        keras.layers.Embedding(4, 2)(
            keras.layers.IntegerLookup(vocabulary=[LARGE_ID, LARGE_ID + 1, LARGE_ID + 2])(site)
        )
    )
    colours = keras.layers.StringLookup(vocabulary=VOCABULARY, output_mode="one_hot")(colour)
    features = keras.ops.concatenate([sites, dose, keras.ops.cast(colours, "float32")], 1)
    return keras.Model({"site": site, "dose": dose, "colour": colour}, keras.layers.Dense(1)(features))


def generate_dict_inputs(rng, count):
    site, dose = LARGE_ID + rng.integers(3, size=(count, 1)), rng.normal(size=(count, 2))
    return {"site": site, "dose": dose, "colour": rng.choice(VOCABULARY, count)}


def build_tuple_model():
    curve, flag = keras.Input((4, 1)), keras.Input((1,), dtype="int32")
    return keras.Model(
        [curve, flag],
        keras.layers.Dense(1)(
            keras.layers.Add()([keras.layers.GRU(2)(curve), keras.layers.Flatten()(keras.layers.Embedding(3, 2)(flag))])
        ),
    )


def build_modulo_model():
    ids = keras.Input((2,), dtype="int64")
    return keras.Model(ids, build_sequential(*build_mean_embedding_layers(7))(ids % 7))


@register_serializable
class Subclass(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.words = keras.layers.TextVectorization(vocabulary=VOCABULARY)
        self.rest = build_sequential(*build_mean_embedding_layers(6, mask_zero=True))

    def call(self, x):
        return self.rest(self.words(x[0])) * x[1][:, None]


def build_backbone_model():
    base = build_sequential(
        keras.Input((6, 6, 1)),
        keras.layers.Conv2D(3, 3),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
        keras.layers.GlobalMaxPooling2D(),
    )
    base.trainable = False
    return build_sequential(keras.Input((6, 6, 1)), base, keras.layers.Dense(1))


def build_text_model(*layers):
    return build_sequential(keras.Input((1,), dtype="string"), *layers)


CASES = {
    "a dict": (build_dict_model, generate_dict_inputs, True),
    "a tuple": (build_tuple_model, lambda rng, n: (rng.normal(size=(n, 4, 1)), rng.integers(3, size=(n, 1))), True),
    "large ids": (build_modulo_model, lambda rng, n: LARGE_ID + rng.integers(99, size=(n, 2)), True),
    "text": (
        lambda: build_text_model(build_text_vectorizer(output_sequence_length=4), *build_mean_embedding_layers(6)),
        generate_sentences,
        True,
    ),
    "tf-idf": (
        lambda: build_text_model(build_text_vectorizer(output_mode="tf_idf"), keras.layers.Dense(1)),
        generate_sentences,
        True,
    ),
    "text of open length": (
        lambda: build_text_model(build_text_vectorizer(), *build_mean_embedding_layers(6, mask_zero=True)),
        generate_sentences,
        False,
    ),
    "a subclass": (Subclass, lambda rng, n: (generate_sentences(rng, n), rng.normal(size=n)), False),
    "a frozen backbone": (build_backbone_model, lambda rng, n: rng.normal(size=(n, 6, 6, 1)), True),
}


def to_tensors(x):
    return keras.tree.map_structure(lambda a: tf.constant(np.float32(a) if a.dtype.kind == "f" else a), x)


@pytest.mark.parametrize("name", mark_slow_except(CASES, "a dict", "text", "a frozen backbone"))
def test_steps_match_keras(name, tmp_path):
    build_model, inputs, supports_xla = CASES[name]
    keras.utils.set_random_seed(0)
    model, rng = build_model(), np.random.default_rng(0)
    training_task, support, query = ((inputs(rng, count), rng.normal(size=(count, 1))) for count in (8, 5, 6))
    model(to_tensors(training_task[0]))
    settings = {"inner_steps": 3, "batch_size": 8, "train_shots": 8, "meta_batch": 1, "outer_step": 1, "prior": False}
    learner = Reptile(model, inner_optimizer=keras.optimizers.SGD(0.01), **settings).fit([training_task], 1)
    assert learner.learned.network.traits.supports_xla == supports_xla
    learner.save(tmp_path / "m.reptile")
    learners = [learner, load(tmp_path / "m.reptile"), pickle.loads(pickle.dumps(learner))]

    def train_in_keras(x, y):
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(to_tensors(x), training=True) - np.float32(y)) ** 2)
            for weight, gradient in zip(
                model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True
            ):
                weight.assign_sub(0.01 * tf.convert_to_tensor(gradient))
        return np.ravel(model(to_tensors(query[0])))

    meta_learned_outputs = train_in_keras(*training_task)
    adapted_outputs = train_in_keras(*support)
    for candidate in learners:
        np.testing.assert_allclose(np.ravel(candidate.model(to_tensors(query[0]))), meta_learned_outputs, atol=1e-5)
        np.testing.assert_allclose(candidate.adapt(*support, steps=3).predict(query[0]), adapted_outputs, atol=1e-5)


def sample_site_task(k, rng):
    x = generate_dict_inputs(rng, k)
    return x, rng.normal() + (x["site"][:, 0] - LARGE_ID)


@pytest.mark.slow
def test_all_task_sources_train_identically(tmp_path):
    rng = np.random.default_rng(0)
    tasks = [sample_site_task(12, rng) for _ in range(10)]

    def generate_tasks():
        yield from tasks

    dataset = tf.data.Dataset.from_tensor_slices(keras.tree.map_structure(lambda *arrays: np.stack(arrays), *tasks))
    learner = Reptile(build_dict_model(), inner_optimizer=keras.optimizers.SGD(0.05))
    predictions = []
    for source in (tasks, generate_tasks, dataset):
        learner.fit(source, 200)
        predictions.append(learner.adapt(*tasks[0]).predict(tasks[1][0]))
        assert learner.evaluate(source, episodes=20, baselines=False).frame["mean"].item() < 0.2  # the mean scores 1.67
    assert (predictions[0] == predictions[1]).all() and (predictions[0] == predictions[2]).all()
    assert "no task prior (it needs inputs that are numbers" in repr(learner)

    early_stopping = keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True)
    learner.fit(sample_site_task, 200, tmp_path / "run", validation=sample_site_task, callbacks=[early_stopping])
    assert (
        learner.history["val_loss"].min() < 0.2
        and len(learner.fit(sample_site_task, 200, tmp_path / "run").history) == 200
    )
    assert learner.adapt([], []).predict(tasks[0][0]).shape == (12,)


def test_unbuilt_sequential_distinguishes_large_ids():
    def sample_task(k, rng):
        ids = LARGE_ID + rng.integers(2, size=k)
        return ids, ids - LARGE_ID

    model = build_sequential(
        keras.layers.IntegerLookup(vocabulary=[LARGE_ID, LARGE_ID + 1]),
        keras.layers.Embedding(3, 1),
        keras.layers.Flatten(),
    )
    fit = Reptile(model).fit(sample_task, 200).adapt([LARGE_ID], [0])
    np.testing.assert_allclose(fit.predict([LARGE_ID, LARGE_ID + 1]), [0, 1], atol=0.05)
    with pytest.raises(ReptileError, match='float32, which would merge these ids: give it dtype="int64"'):
        Reptile(build_sequential(keras.Input((1,)), *model.layers)).fit(sample_task, 1)


def test_numeric_multi_input_model_has_prior_and_input_errors(tmp_path):
    def sample_task(k, rng):
        x = {"hour": rng.uniform(-1, 1, k), "load": rng.uniform(-1, 1, k)}
        return x, rng.normal() * x["hour"] + x["load"]

    inputs = [keras.Input((1,), name=name) for name in ("hour", "load")]
    rng = np.random.default_rng(0)
    learner = Reptile(keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(inputs))))
    learner.fit([sample_task(10, rng) for _ in range(12)], 20).save(tmp_path / "m.reptile")
    fit = load(tmp_path / "m.reptile").adapt(([0, 1], [0, 0]), [0, 2], "prior")
    lower, upper = fit.interval(pd.DataFrame({"load": [0.5], "hour": [0.5]}))
    assert 1.4 < lower < upper < 1.6
    for x, expected_text in [
        ({"hour": [1]}, "no input 'load'"),
        (np.ones((2, 2)), "must be a dict or tuple of the model's 2 inputs: hour, load"),
        (([1, 2], [1]), "different numbers of points"),
        (([1], ["heavy"]), "input load, must be an array of numbers"),
    ]:
        with pytest.raises(ReptileError, match=expected_text):
            fit.predict(x)


def test_format_3_learner_predicts_as_before():
    learner, x = load(ROOT / "tests/fixtures/format3.reptile"), generate_dict_inputs(np.random.default_rng(0), 4)
    np.testing.assert_allclose(
        learner.adapt(x, [1, 2, 3, 4]).predict(x), [1.02583, 2.0819, 2.93025, 3.97164], atol=1e-4
    )


def compute_maml_gradient_eagerly(model, support, query, learning_rate, steps):
    "Return the gradient of the query loss after `steps` steps, in eager TensorFlow."

    def compute_loss(weights, x, y):
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, x, training=True)
        return tf.reduce_mean((outputs - y) ** 2)

    weights = initial_weights = [tf.convert_to_tensor(weight) for weight in model.trainable_variables]
    with tf.GradientTape() as outer:
        outer.watch(initial_weights)
        for _ in range(steps):
            with tf.GradientTape() as inner:
                inner.watch(weights)
                support_loss = compute_loss(weights, *support)
            weights = [
                w - learning_rate * gradient
                for w, gradient in zip(weights, inner.gradient(support_loss, weights), strict=True)
            ]
        query_loss = compute_loss(weights, *query)
    return outer.gradient(query_loss, initial_weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_layers, steps, supports_xla",
    [
        (
            lambda: [
                keras.layers.Masking(),
                keras.layers.LSTM(2, return_sequences=True, go_backwards=True),
                keras.layers.GRU(2),
            ],
            1,
            True,
        ),
        (lambda: [keras.layers.LSTM(2)], 4, True),
        (lambda: [keras.layers.RNN(keras.layers.SimpleRNNCell(2))], 1, False),
    ],
)
def test_maml_second_derivatives_of_recurrent_model(build_layers, steps, supports_xla):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(2, 4, 1)) * (rng.random((2, 4, 1)) < 0.8)), np.float32([[2], [-1]])
    model = build_sequential(keras.Input((4, 1)), *build_layers(), keras.layers.Dense(1))
    network = Network(model, keras.losses.mean_squared_error, (4, 1), (1,), 0)
    algorithm = AlgorithmConfig(InnerLoop(network, keras.optimizers.SGD(0.3)), maml, inner_steps=steps)
    block = [
        Points(x[None, None, None], sign * y[None, None, None], np.full((1, 1, 2), 0.5, "float32")) for sign in (1, -1)
    ]
    loop = compile_outer_loop(algorithm, shard_count=1)
    outer_state, _ = loop(create_outer_state(algorithm, network.weights, 1), block, np.float32([1]), np.int32([0, 1]))
    expected = flatten_weights(compute_maml_gradient_eagerly(model, (x, y), (x, -y), 0.3, steps))
    np.testing.assert_allclose(network.weights - outer_state.initial_weights, expected, atol=1e-5)
    assert loop.jit == supports_xla


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.lists(st.text(max_size=9), min_size=1))
def test_input_packing_round_trips(ids, strings):
    for spec, values in [(InputSpec("x", (), "int64"), ids), (InputSpec("x", (), "string", 36), strings)]:
        array = validate_input("x", values, spec)
        assert unpack_input(pack_input(array, spec), spec).numpy().tolist() == array.tolist()


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    "A directory of twelve classes of eight images each; the first has only two."
    root = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    for class_index in range(12):
        pattern = np.kron(rng.random((4, 4)) < 0.5, np.full((6, 6), 200))
        class_directory = root / "all" / f"kind {class_index:02}"
        class_directory.mkdir(parents=True)
        for i in range(8 if class_index else 2):
            Image.fromarray(np.uint8(pattern + rng.integers(50, size=(24, 24)))).save(class_directory / f"{i}.png")
    return root / "all"


def test_image_files_are_classified_by_name(image_directory, tmp_path):
    tasks = ImageTasks(image_directory, ways=3, size=16)
    learner = Reptile(build_sequential(keras.layers.Flatten(), keras.layers.Dense(3)), meta_batch=1).fit(tasks, 100)
    assert f"too few examples: {image_directory / 'kind 00'} (2)" in repr(
        learner.evaluate(tasks, 2, episodes=4, baselines=False)
    )
    learner.save(tmp_path / "m.reptile")
    learner, names = load(tmp_path / "m.reptile"), ["kind 03", "kind 01", "kind 02"]
    support_paths, query = (
        [image_directory / name / f"{i}.png" for name in names for i in numbers] for numbers in ((0, 1), (5,))
    )
    fit = learner.adapt(support_paths, np.repeat(names, 2))
    assert fit.classify(query) == names and fit.classes == sorted(names)

    pixels = np.stack([tasks.classes[str(image_directory / name)][5] for name in names])
    for equivalent_input in (pixels, pixels / 255, pixels[..., 0].astype(float), [Image.open(path) for path in query]):
        np.testing.assert_allclose(fit.predict(equivalent_input), fit.predict(query), atol=1e-6)

    with pytest.raises(ReptileError, match="needs ImageTasks with size=16 and color=False"):
        learner.evaluate(ImageTasks(image_directory, ways=3, size=28))
    default_format_tasks, _ = ImageTasks(image_directory, ways=3).prepared(learner.learned.transformer)
    np.testing.assert_equal(default_format_tasks.classes, tasks.classes)

    for name in names[:2]:
        (tmp_path / name).symlink_to(image_directory / name)
    two_class_fit = learner.adapt(tmp_path)
    assert two_class_fit.classify(query[:2]) == names[:2] and np.allclose(two_class_fit.predict(query).sum(1), 1)
    for arguments, expected_text in [
        ([image_directory], "there are 12 classes, but the model supports at most 3"),
        ([image_directory / "kind 01"], "a subdirectory of images for each of two or more classes"),
        ([np.ones((2, 16, 16), np.uint8), names[:2]], "1 could be white or nearly black"),
        ([support_paths], "the class names are missing"),
        ([support_paths, names], "x has 6 points, but y has 3"),
        ([[*query[:2], "lost.png"], names], "cannot read lost.png"),
    ]:
        with pytest.raises(ReptileError, match=expected_text):
            learner.adapt(*arguments)


@register_serializable
@pytest.mark.parametrize("learner_class", [Reptile, MAML])
def test_frozen_backbone_runs_once_per_image(learner_class, image_directory):
    base = build_sequential(
        keras.Input((8, 8, 1)), CountingLayer(), keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten()
    )
    base.trainable = False
    model, tasks = (
        build_sequential(keras.Input((8, 8, 1)), base, keras.layers.Dense(3)),
        ImageTasks(image_directory, 3, 8, rotations=False),
    )
    CountingLayer.row_counts.clear()
    learner = learner_class(model).fit(tasks, 50)
    assert len(tasks.examples) <= sum(CountingLayer.row_counts) < 2 * len(tasks.examples)
    assert learner.evaluate(tasks, 1, episodes=20, baselines=False).frame["mean"].item() > 0.9
    assert (learner.model.get_weights()[0] == base.get_weights()[0]).all()
    with pytest.raises(ReptileError, match="nothing would adapt"):
        learner_class(model, adapt_layers=[base.name]).fit(tasks, 1)

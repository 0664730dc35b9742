"`PrototypeClassifier` learns classes that it has never seen, with every rule and every kind of example."

import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import is_one_line, mark_slow_except
from counting_layer import CountingLayer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reptile_nb
from reptile_nb import ClassificationTasks, ImageTasks, ProtoNet, PrototypeClassifier, Reptile, ReptileError, load, mlp
from reptile_nb.backend import keras

SIGNAL_COUNT, NUISANCE_COUNT = 6, 10
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(SIGNAL_COUNT + NUISANCE_COUNT,) * 2)).Q


def generate_examples(class_sizes, seed):
    "Return rows whose classes differ in a subspace, and are hidden by larger noise outside it, and their labels."
    rng = np.random.default_rng(seed)
    indices = np.repeat(np.arange(len(class_sizes)), class_sizes)
    signal = rng.normal(size=(len(class_sizes), SIGNAL_COUNT))[indices] + rng.normal(
        0, 0.4, (len(indices), SIGNAL_COUNT)
    )
    x = np.c_[signal, rng.normal(0, 1.5, (len(indices), NUISANCE_COUNT))] @ ROTATION
    return x, np.array([f"class {seed}-{index}" for index in indices])


TRAINING_TASKS = ClassificationTasks(*generate_examples([20] * 60, seed=0))
TEST_TASKS = ClassificationTasks(*generate_examples([20] * 60, seed=1))


def get_accuracies(learner, tasks=TEST_TASKS, shots=5):
    report = learner.evaluate(tasks, shots, episodes=10)
    return report.frame.groupby("method")["mean"].max()


@pytest.fixture(scope="module")
def learner():
    return Reptile(PrototypeClassifier()).fit(TRAINING_TASKS)


def test_meta_training_improves_on_the_initial_projection(learner):
    accuracies = get_accuracies(learner)
    assert accuracies["gradient"] > accuracies["from_scratch"] + 0.05


@pytest.mark.parametrize("shots", [1, 5])
def test_probabilities_are_calibrated_on_new_classes(learner, shots):
    confidences, outcomes = [], []
    for episode in TEST_TASKS.episodes(20, shots, np.random.default_rng(0)):
        probabilities = learner.adapt(episode.x, episode.y).predict(episode.x_new)
        confidences += probabilities.max(1).tolist()
        outcomes += (probabilities.argmax(1) == episode.y_new.ravel()).tolist()
    assert abs(np.mean(confidences) - np.mean(outcomes)) < 0.05


@pytest.mark.parametrize("labels", [["b", "a", "c"], [30, 4, -1], [("x", 1), 2.5, "y"]])
def test_adapt_takes_any_labels_and_unequal_shots(learner, labels):
    x, _ = generate_examples([40] * 3, seed=2)
    y = [label for label in labels for _ in range(40)]
    support = [*range(3), *range(40, 47), *range(80, 110)]
    fit = learner.adapt(x[support], [y[row] for row in support])
    probabilities = fit.predict(x)
    assert set(fit.classes) == set(labels) and np.allclose(probabilities.sum(1), 1)
    assert fit.classify(x) == [fit.classes[column] for column in probabilities.argmax(1)]
    assert np.mean([actual == expected for actual, expected in zip(fit.classify(x), y, strict=True)]) > 0.8


def test_prediction_depends_on_neither_support_order_nor_other_queries(learner):
    x, labels = generate_examples([5] * 20, seed=2)
    order = np.random.default_rng(0).permutation(len(x))
    expected = learner.adapt(x, labels).predict(x)
    np.testing.assert_allclose(learner.adapt(x[order], labels[order]).predict(x[:1]), expected[:1], atol=1e-4)


def test_saved_and_pickled_learners_predict_and_refit_alike(learner, tmp_path):
    x, labels = generate_examples([5] * 20, seed=2)
    expected = learner.adapt(x, labels).predict(x)
    learner.save(path := tmp_path / "m.reptile")
    for copy in (load(path), pickle.loads(pickle.dumps(learner)), load(path).fit(TRAINING_TASKS)):
        np.testing.assert_allclose(copy.adapt(x, labels).predict(x), expected, atol=1e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(learner.adapt(x, labels))).predict(x), expected, atol=1e-6)
    assert b"class 0-" not in path.read_bytes()


@pytest.mark.parametrize("name", mark_slow_except(["ProtoNet", "MAML", "FOMAML", "MetaSGD", "ANIL"], "ProtoNet"))
def test_every_rule_improves_on_the_initial_projection(name, tmp_path):
    getattr(reptile_nb, name)(PrototypeClassifier()).fit(TRAINING_TASKS).save(path := tmp_path / "m.reptile")
    learner = load(path)
    accuracies = get_accuracies(learner)
    assert type(learner).__name__ == name and accuracies["gradient"] > accuracies["from_scratch"] + 0.01


def test_fixed_head_takes_class_names():
    x, labels = generate_examples([12] * 8, seed=0)
    learner = Reptile(mlp(hidden=(8,), outputs=3), iterations=20).fit(ClassificationTasks(x, labels, ways=3))
    assert set(learner.adapt(x[:24], labels[:24]).classify(x[:24])) == set(labels[:24])


@pytest.mark.slow
def test_frozen_model_runs_once_per_example_and_is_saved(tmp_path):
    CountingLayer.row_counts.clear()
    encoder = keras.Sequential([keras.Input((16,)), CountingLayer(), keras.layers.Dense(12, trainable=False)])
    learner = Reptile(PrototypeClassifier(encoder), iterations=20).fit(TRAINING_TASKS)
    assert 0 <= sum(CountingLayer.row_counts) - len(TRAINING_TASKS.examples) < 10  # dummy rows build the copy
    x, labels = generate_examples([5] * 4, seed=2)
    learner.save(path := tmp_path / "m.reptile")
    for copy in (load(path), pickle.loads(pickle.dumps(learner))):
        np.testing.assert_allclose(copy.adapt(x, labels).predict(x), learner.adapt(x, labels).predict(x), atol=1e-6)


@pytest.mark.slow
def test_trainable_text_encoder_classifies_strings(tmp_path):
    words = [f"w{index}" for index in range(12)]
    texts = [f"{word} {filler}" for word in words for filler in ("please", "now", "thanks", "")]
    labels = np.repeat(words, 4)
    vectorizer = keras.layers.TextVectorization(vocabulary=words, output_mode="multi_hot")
    encoder = keras.Sequential([keras.Input((), dtype="string"), vectorizer, keras.layers.Dense(8)])
    ProtoNet(encoder, iterations=4).fit(ClassificationTasks(texts, labels)).save(path := tmp_path / "m.reptile")
    assert load(path).adapt(["w1 now", "w7 now"], ["one", "seven"]).classify(["w7 please", "w1 thanks"]) == [
        "seven",
        "one",
    ]


@pytest.mark.slow
def test_image_files_train_a_network_from_scratch(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        pattern = np.kron(rng.random((4, 4)) < 0.5, np.full((4, 4), 200))
        (tmp_path / "images" / f"c{index}").mkdir(parents=True)
        for number in range(4):
            pixels = (pattern + rng.integers(50, size=pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / f"c{index}" / f"{number}.png")
    files = sorted((tmp_path / "images").glob("*/*.png"))
    labels = [file.parent.name for file in files]
    Reptile(PrototypeClassifier(), iterations=2, adapt_steps=0).fit(ImageTasks(tmp_path / "images", size=16)).save(
        path := tmp_path / "m.reptile"
    )
    assert load(path).adapt(files[::4], labels[::4]).classify(files) == labels

    encoder = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(16)])
    tasks = ClassificationTasks(list(map(str, files)), labels)  # they are decoded at the encoder's size
    ProtoNet(encoder, iterations=2).fit(tasks).save(path)
    assert load(path).fit(tasks).adapt(tmp_path / "images").classify(files[-1]) == ["c7"]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda learner: learner.adapt(np.ones((2, 16)), ["a", "a"]), "two or more classes"),
        (lambda learner: learner.adapt(np.ones((2, 16)), ["a", None]), "row 1 is None"),
        (lambda learner: learner.adapt(np.ones((2, 16))), "labels are missing"),
        (lambda learner: learner.adapt(np.ones((2, 15)), ["a", "b"]), r"expected \(n, 16\)"),
        (lambda learner: learner.adapt(np.ones((3, 16)), ["a", "b"]), "x has 3 points, but y has 2"),
        (lambda learner: learner.adapt(np.ones((2, 16)), np.eye(2)), "argmax"),
        (lambda learner: learner.evaluate(TEST_TASKS, 0), "shots must be 1 or more"),
        (lambda learner: learner.evaluate(TEST_TASKS, 20), "these have too few"),
        (lambda learner: learner.evaluate([(np.ones((4, 16)), [0, 1, 0, 1])]), "needs ClassificationTasks"),
        (lambda _: ClassificationTasks(np.eye(3), ["a", "b", " "]), "row 2 is ' '"),
        (lambda _: ClassificationTasks(np.eye(3), list("abc"), ways=5), "need 5 classes, but there are 3"),
        (lambda _: ClassificationTasks(pd.Series(["a", None]), [1, 2]), "row 1 is nan"),
        (lambda _: Reptile(PrototypeClassifier()).fit(ClassificationTasks(np.eye(7), list("aabbccd"))), "there are 3"),
        (lambda _: Reptile(PrototypeClassifier()).fit(reptile_nb.SineTasks()), "needs ClassificationTasks"),
        (lambda _: PrototypeClassifier(3), "encoder must be"),
    ],
)
def test_invalid_input_names_its_cause(learner, call, message):
    with pytest.raises(ReptileError, match=message) as error:
        call(learner)
    assert is_one_line(error.value)


@given(st.lists(st.integers(1, 15), min_size=2, max_size=25), st.integers(1, 4), st.integers(0, 100))
def test_episodes_are_balanced_and_never_repeat_an_example(class_sizes, shots, seed):
    class_sizes = [*class_sizes, shots + 1, shots + 1]
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    [episode] = ClassificationTasks(np.arange(len(labels)), labels).episodes(1, shots, np.random.default_rng(seed))
    rows = np.r_[episode.x, episode.x_new].ravel().astype(int)
    indices = np.r_[episode.y, episode.y_new].ravel()
    assert len(set(rows)) == len(rows) and set(np.bincount(episode.y.ravel())) == {shots}
    assert len(set(zip(labels[rows], indices, strict=True))) == len(set(labels[rows])) == len(set(episode.y_new.flat))

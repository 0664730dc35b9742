"""Every kind of saved learner and checkpoint: how to create it, and which predictions to compare.

Before a release that changes the format, `python tests/saved_learners.py [NAME ...]` adds files of the current format
to `tests/fixtures`, with their predictions. It uses only the public API, so it also runs on earlier releases.
"""

import json
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image

import reptile_nb
from reptile_nb import Reptile, SineTasks, TableTasks, convnet, mlp
from reptile_nb.backend import keras
from reptile_nb.serialization.archive import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
SUPPORT_X, SUPPORT_Y, QUERY_X = [-4.0, -1.0, 2.0], [1.5, -1.7, 1.8], [-2.0, 0.5, 3.0]

# Tables


def generate_sales(shop_count, seed):
    "Monthly rows with two task columns, a date, a category, a missing-value code and two positive targets."
    rng, months, tables = np.random.default_rng(seed), pd.date_range("2020", periods=40, freq="MS"), []
    for index in range(shop_count):
        sales = np.exp(rng.uniform(3, 5) + 0.3 * np.sin(months.month * np.pi / 6) + rng.normal(0, 0.03, 40))
        columns = {"region": f"r{seed}", "shop": index, "month": months, "kind": ["mall", "street"][index % 2]}
        tables.append(pd.DataFrame(columns | {"sales": sales.round(2), "visits": rng.poisson(3 * sales)}))
    table = pd.concat(tables, ignore_index=True)
    table.loc[5, "sales"] = -1
    return table


def generate_launches(product_count, seed):
    "Weekly rows of products that start on different dates, and follow their own age."
    rng, weeks, tables = np.random.default_rng(seed), np.arange(12), []
    for index in range(product_count):
        dates = pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * (rng.integers(60) + weeks), "D")
        sold = rng.uniform(60, 200) * (weeks + 1) / 4 * np.exp(1 - (weeks + 1) / 4) + rng.normal(0, 2, 12)
        tables.append(pd.DataFrame({"product": f"{seed}-{index}", "date": dates, "sold": sold.round(1)}))
    return pd.concat(tables, ignore_index=True)


def generate_inspections(part_count, seed):
    "A target of two words, and an input with a label, as in `Day 3`."
    rng, days = np.random.default_rng(seed), np.tile(np.arange(8), part_count)
    has_failed = days + rng.normal(0, 1, len(days)) > np.repeat(rng.uniform(2, 6, part_count), 8)
    parts = np.repeat([f"{seed}-{index}" for index in range(part_count)], 8)
    results = np.where(has_failed, "fail", "pass")
    return pd.DataFrame({"part": parts, "day": [f"Day {day}" for day in days], "result": results})


def generate_growth(plant_count, seed):
    "Exponential growth from zero."
    rng, weeks = np.random.default_rng(seed), np.tile(np.arange(8.0), plant_count)
    heights = np.expm1(np.repeat(rng.uniform(0.3, 0.6, plant_count), 8) * weeks) * rng.lognormal(0, 0.03, len(weeks))
    plants = np.repeat([f"{seed}-{index}" for index in range(plant_count)], 8)
    return pd.DataFrame({"plant": plants, "week": weeks, "height": heights.round(2)})


def fit_table(generate_table, task, x, y, **options):
    tasks = TableTasks(generate_table(12, seed=0), task, x, y, **options)
    return Reptile(mlp((8,), outputs=len(y))).fit(tasks, 20)


def predict_table(generate_table, targets, learner, **options):
    "Return the prediction columns, by both methods, for two new tasks with every third target blank."
    table = generate_table(2, seed=1)
    table[targets] = table[targets].mask(pd.Series(table.index % 3 == 1), axis=0)
    predictions = {}
    for method in ("prior", "gradient"):
        result = learner.predict(table, method=method, **options).drop(columns=list(table)).tail(12)
        predictions |= {f"{method} {name}": column.tolist() for name, column in result.items()}
    return predictions


def define_table_case(generate_table, task, x, y, predict_options=None, **options):
    create = partial(fit_table, generate_table, task, x, y, **options)
    return create, partial(predict_table, generate_table, y, **predict_options or {})


# Arrays and images


def fit_sines(class_name="Reptile", **settings):
    return getattr(reptile_nb, class_name)(mlp((8,)), prior=False, **settings).fit(SineTasks(), 10)


def predict_sines(learner):
    return {"prediction": learner.adapt(SUPPORT_X, SUPPORT_Y).predict(QUERY_X).tolist()}


def move_halfway(initial_weights, task):
    return (task.train(initial_weights) - initial_weights) / 2


def raise_after_third_epoch(epoch, logs):
    if epoch == 2:
        raise KeyboardInterrupt


def fit_interrupted():
    learner = Reptile(mlp((8,)))
    callback = keras.callbacks.LambdaCallback(on_epoch_end=raise_after_third_epoch)
    with suppress(KeyboardInterrupt):
        learner.fit(SineTasks(), 40, callbacks=[callback])
    return learner


def fit_scaled_arrays():
    rng, x = np.random.default_rng(0), np.linspace(1000, 1010, 8)
    return Reptile(mlp((8,))).fit(
        [(x, rng.normal(5e4, 1e3) + rng.normal(500, 100) * (x - 1000)) for _ in range(12)], 20
    )


def predict_scaled_arrays(learner):
    predictions = {}
    for method in ("prior", "gradient"):
        fit = learner.adapt([1001, 1004], [50_400, 52_000], method)
        lower, upper = fit.interval([1002, 1009])
        predictions[method] = [*fit.predict([1002, 1009]), *lower, *upper]
    return predictions


def fit_embedding(weight_count):
    "Adam's state is flat below 30,000 weights, and per variable from there on. The zeros keep the file compressible."
    embedding = keras.layers.Embedding(weight_count - 2, 1, embeddings_initializer="zeros")
    model = keras.Sequential([embedding, keras.layers.Flatten(), keras.layers.Dense(1)])
    ids = np.arange(6)[:, None]
    return Reptile(model, prior=False).fit([(ids, ids / 3 + offset) for offset in range(4)], 5)


def predict_embedding(learner):
    return {"prediction": learner.adapt([[0], [4]], [1, 2], steps=5).predict([[0], [2], [4]]).ravel().tolist()}


def generate_images(class_index, count):
    "Return `count` noisy copies of one pattern, as bytes of shape `(count, 16, 16)`."
    rng = np.random.default_rng(class_index)
    pattern = np.kron(rng.random((4, 4)) < 0.5, np.full((4, 4), 200))
    return np.uint8(pattern + rng.integers(50, size=(count, 16, 16)))


def fit_images(build_model):
    with TemporaryDirectory() as directory:
        for class_index in range(4):
            Path(directory, str(class_index)).mkdir()
            for index, pixels in enumerate(generate_images(class_index, 4)):
                Image.fromarray(pixels).save(Path(directory, str(class_index), f"{index}.png"))
        tasks = reptile_nb.ImageTasks(directory, ways=2, size=16)
        return Reptile(build_model(), train_shots=2, meta_batch=1, adapt_steps=3).fit(tasks, 3)


def build_frozen_backbone():
    layers = [keras.Input((16, 16, 1)), keras.layers.Conv2D(2, 4, 4, activation="relu"), keras.layers.Flatten()]
    backbone = keras.Sequential(layers)
    backbone.trainable = False
    return keras.Sequential([keras.Input((16, 16, 1)), backbone, keras.layers.Dense(2)])


def predict_images(learner):
    first, second = generate_images(8, 2), generate_images(9, 2)
    fit = learner.adapt(np.stack([first[0], second[0]]), ["first", "second"])
    return {"probabilities": fit.predict(np.stack([first[1], second[1]])).ravel().tolist()}


# Each has a function that returns a fitted learner, and one that returns its predictions as lists by name.
LEARNERS = {
    "forecaster": define_table_case(
        generate_sales, ["region", "shop"], ["month", "kind"], ["sales", "visits"], {"ahead": 3}, missing=[-1]
    ),
    "aligned": define_table_case(generate_launches, "product", "date", ["sold"]),
    "binary": define_table_case(generate_inspections, "part", "day", ["result"]),
    "log_bounds": define_table_case(generate_growth, "plant", "week", ["height"], log_y=True, bounds=(0, 100)),
    "scaled": (fit_scaled_arrays, predict_scaled_arrays),
    "images": (partial(fit_images, partial(convnet, 2, filters=4)), predict_images),
    "backbone": (partial(fit_images, build_frozen_backbone), predict_images),
    "flat_state": (partial(fit_embedding, 29_999), predict_embedding),
    "per_variable_state": (partial(fit_embedding, 30_000), predict_embedding),
    "interrupted": (fit_interrupted, predict_sines),
    "custom_rule": (partial(fit_sines, rule=move_halfway), predict_sines),
} | {name.lower(): (partial(fit_sines, name), predict_sines) for name in ("FOMAML", "MAML", "MetaSGD", "ANIL")}

# Checkpoints


def build_dropout_learner():
    model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    settings = {"inner_steps": 4, "batch_size": 5, "train_shots": 10, "meta_batch": 2}
    return Reptile(model, inner_optimizer="adam", outer_step=0.5, prior=False, **settings)


def build_meta_sgd_learner():
    return reptile_nb.MetaSGD(mlp((8,)), outer_step=0.5, prior=False)


# The first has inner optimizer state and model state, the second outer optimizer state and learned rates.
CHECKPOINTS = {"dropout_run": build_dropout_learner, "meta_sgd_run": build_meta_sgd_learner}


def resume_checkpoint(name, path):
    "Return the losses and the weights after a copy of the checkpoint at `path` is trained on to iteration 10."
    with TemporaryDirectory() as directory:
        learner = CHECKPOINTS[name]().fit(SineTasks(), 10, shutil.copy(path, directory))
    weights = np.concatenate([array.ravel() for array in learner.model.get_weights()])
    return {"loss": learner.history["loss"].tolist(), "weights": weights.tolist()}


def create_fixture(name):
    "Write one learner or checkpoint and its expected results. An existing fixture is never replaced."
    stem = FIXTURES / f"format{FORMAT_VERSION}_{name}"
    if stem.with_suffix(".json").exists():
        raise FileExistsError(f"{stem.name} is released already")
    if name in CHECKPOINTS:
        path = stem.with_suffix(".checkpoint")
        CHECKPOINTS[name]().fit(SineTasks(), 5, path)
        expected = resume_checkpoint(name, path)
    else:
        create_learner, predict = LEARNERS[name]
        learner = create_learner()
        learner.save(stem.with_suffix(".reptile"))
        expected = predict(learner) | {"class": [type(learner).__name__]}
    stem.with_suffix(".json").write_text(json.dumps(expected) + "\n", "utf-8")


if __name__ == "__main__":
    for argument in sys.argv[1:] or [*LEARNERS, *CHECKPOINTS]:
        create_fixture(argument)

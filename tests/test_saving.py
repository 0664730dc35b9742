"Saved files load completely, and corrupt ones are rejected with a one-line error."

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, generate_query_table, generate_sensor_table, get_flat_weights, is_one_line, rewrite_archive

from reptile_nb import MetaSGD, Reptile, ReptileError, SineTasks, load, mlp
from reptile_nb.backend import keras
from reptile_nb.serialization.archive import write_atomically


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_released_table_learner_predicts_as_before(name):
    expected = pd.read_csv(ROOT / f"tests/fixtures/{name}.csv")
    learner = load(ROOT / f"tests/fixtures/{name}.reptile")
    for method, rows in expected.groupby("method"):
        actual = learner.predict(rows[["sensor", "hour", "make", "drift"]], method=method)
        columns = ["prediction", "lower", "upper", "known_points", "status"]
        pd.testing.assert_frame_equal(actual[columns], rows[columns], rtol=1e-3)


def test_format_1_normalization_predicts_as_before(tmp_path):
    learner = load(ROOT / "tests/fixtures/format1_normalized.reptile")
    learner.save(tmp_path / "m.reptile")
    for candidate in (learner, load(tmp_path / "m.reptile")):
        np.testing.assert_allclose(
            candidate.adapt([0, 1], [1, 2]).predict([-1, 0.5, 2]), [0.2493, 1.5766, 1.6319], atol=1e-3
        )


def test_format_1_checkpoint_resumes(tmp_path):
    def fit_sines(*arguments, **settings):
        return Reptile(mlp(hidden=(8,)), prior=False, outer_step=0.5, **settings).fit(SineTasks(), *arguments)

    path = shutil.copy(ROOT / "tests/fixtures/format1.checkpoint", tmp_path)
    with pytest.raises(ReptileError, match="already at iteration 10"):
        fit_sines(5, path)
    legacy_settings = {
        "inner_optimizer": keras.optimizers.SGD(0.005, global_clipnorm=30),
        "batch_size": 5,
        "train_shots": 60,
    }
    fit_sines(15, path)
    np.testing.assert_allclose(
        get_flat_weights(fit_sines(20, path)), get_flat_weights(fit_sines(20, **legacy_settings)), atol=1e-5
    )


def test_custom_rule_is_required_to_refit(tmp_path):
    def maml(initial_weights, task):
        return (task.train(initial_weights) - initial_weights) / 2

    learner = Reptile(mlp(4), rule=maml, prior=False, iterations=5).fit(SineTasks())
    learner.save(path := tmp_path / "m.reptile")
    load(path).save(path)
    loaded = load(path)
    assert loaded.adapt([1], [2]).predict([0]) == learner.adapt([1], [2]).predict([0])
    with pytest.raises(ReptileError, match="trains by the rule maml.*set learner.rule"):
        loaded.fit(SineTasks())
    loaded.rule = maml
    assert (get_flat_weights(loaded.fit(SineTasks())) == get_flat_weights(learner)).all() and load(
        path, {"maml": maml}
    ).rule is maml


def test_save_rejects_loss_with_incomplete_config(tmp_path):
    class Quantile(keras.losses.Loss):
        def __init__(self, quantile=0.5, **options):
            super().__init__(**options)
            self.quantile = quantile

        def call(self, y, prediction):
            return keras.ops.maximum(self.quantile * (y - prediction), (self.quantile - 1) * (y - prediction))

    with pytest.raises(ReptileError, match="Quantile loses its quantile"):
        Reptile(mlp(4), loss=Quantile(0.9), prior=False).fit(SineTasks(), 1).save(tmp_path / "m.reptile")


def test_table_learner_round_trips(table_learner, tmp_path):
    table_learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")
    table, _ = generate_query_table()
    for method in ("prior", "gradient"):
        assert loaded.predict(table, method=method).equals(table_learner.predict(table, method=method))
    assert loaded.history.equals(table_learner.history) and repr(loaded) == repr(table_learner)


class UserSubclass(MetaSGD):
    pass


@pytest.mark.parametrize("learner_class", [MetaSGD, UserSubclass])
def test_variant_round_trips_rule_rates_and_initial_weights(learner_class, tmp_path):
    learner = learner_class(mlp(4), prior=False, iterations=20).fit(SineTasks())
    learner.save(tmp_path / "m.reptile")
    loaded = load(tmp_path / "m.reptile")
    assert type(loaded) is MetaSGD and loaded.adapt([1], [2]).predict([0]) == learner.adapt([1], [2]).predict([0])
    assert (get_flat_weights(loaded.fit(SineTasks())) == get_flat_weights(learner)).all()


def test_load_requires_custom_layer(tmp_path):
    class Doubler(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    learner = Reptile(keras.Sequential([Doubler(), keras.layers.Dense(1)]), prior=False).fit(SineTasks(), 2)
    learner.save(path := tmp_path / "m.reptile")
    with pytest.raises(ReptileError, match="needs Doubler"):
        load(path)
    assert (get_flat_weights(load(path, custom_objects={"Doubler": Doubler})) == get_flat_weights(learner)).all()


def corrupt_one_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt_file, message",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (corrupt_one_byte, "damaged"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not a reptile_nb learner"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a reptile_nb learner"),
        (lambda path: rewrite_archive(path, lambda contents: contents | {"format": 99}), "newer than this version"),
        (lambda path: rewrite_archive(path, lambda contents: contents | {"starts": {}}), "damaged"),
        (lambda path: path.unlink(), "cannot read"),
    ],
)
def test_load_rejects_corrupt_archive(table_learner, tmp_path, corrupt_file, message):
    table_learner.save(path := tmp_path / "m.reptile")
    corrupt_file(path)
    with pytest.raises(ReptileError, match=message) as error:
        load(path)
    assert is_one_line(error.value)


def test_failed_save_preserves_existing_file(table_learner, tmp_path, monkeypatch):
    (path := tmp_path / "m.reptile").write_text("old")
    original_writestr = zipfile.ZipFile.writestr

    def write_to_full_disk(archive, name, data):
        if "arrays" in str(name):
            raise OSError(28, "No space left on device")
        original_writestr(archive, name, data)

    monkeypatch.setattr(zipfile.ZipFile, "writestr", write_to_full_disk)
    with pytest.raises(ReptileError, match="No space left"):
        table_learner.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_write_deletes_temporary_files_of_killed_writer_only(tmp_path):
    code = """
from reptile_nb.serialization.archive import write_atomically
with write_atomically("killed.reptile"):
    print(flush=True)
    input()
"""
    (tmp_path / ".notes.lock").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        original_paths = set(tmp_path.iterdir())
        with write_atomically(tmp_path / "first.reptile"):
            assert len(original_paths) == 3 and original_paths < set(tmp_path.iterdir())
        process.kill()
    with write_atomically(tmp_path / "second.reptile"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.lock", "first.reptile", "second.reptile"]


def test_archive_contains_no_task_names(table_learner, tmp_path):
    table_learner.save(path := tmp_path / "m.reptile")
    assert b'"s17"' not in path.read_bytes() and np.size(load(path).learned.transformer.training_hashes) == 80


def test_archive_contains_no_training_curves(table_learner, tmp_path):
    table = generate_sensor_table()
    table_learner.save(path := tmp_path / "m.reptile")
    with zipfile.ZipFile(path) as zip_file:
        arrays = [np.load(zip_file.open(name)) for name in zip_file.namelist() if name.endswith(".npy")]
    assert not any(array.shape[:1] == (table["sensor"].nunique(),) for array in arrays)

    state = load(path).learned
    model = state.prior.targets[0].hierarchical_model
    assert len(model.component_means) == table["sensor"].nunique() // 5
    basis = model.evaluate_basis(state.transformer.transform_inputs(table["hour"].unique(), ()))
    transformed = basis.mean.T + model.reference_scores @ basis.modes.T
    stored_curves = state.transformer.inverse_transform_targets(state.prior.inverse_transform(transformed[..., None]))
    training_curves = table["drift"].to_numpy().reshape(-1, 1, stored_curves.shape[1], 1)
    nearest_rmses = np.sqrt(np.mean((training_curves - stored_curves) ** 2, (2, 3))).min(1)
    assert np.median(nearest_rmses) > 2 * 0.1  # a task's own fitted curve is within the noise, 0.1

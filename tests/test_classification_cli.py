"A classifier's baselines, its verdict, and the commands `fit` and `classify`."

import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, is_one_line
from PIL import Image

from reptile_nb import ClassificationTasks, ImageTasks, PrototypeClassifier, Reptile, ReptileError, load, mlp, verdict
from reptile_nb.cli import main
from reptile_nb.evaluation import class_verdict
from reptile_nb.evaluation.class_baselines import CLASS_BASELINES, get_standardization
from reptile_nb.learner import classification
from reptile_nb.preprocessing import pretrained
from reptile_nb.preprocessing.pretrained import IMAGE_PRESET, TEXT_PRESET
from reptile_nb.tables.files import read_table, write
from reptile_nb.train.config import get_reptile_defaults

FEATURE_COUNT = 12
IMAGE_SIZE = 2  # so that an image also has FEATURE_COUNT values
FIT = "fit train.csv --text message --label intent --out new.reptile --iterations 2"
CLASSIFY = "classify m.reptile examples.csv new.csv"
LOAD_REAL_PRESET = pretrained.load_preset


def embed_texts(texts):
    "Return a random vector for each text's first word, plus a smaller one for the whole text."

    def embed_text(text):
        return np.random.default_rng(list(text.encode())).normal(size=FEATURE_COUNT)

    return np.array([embed_text(text.split()[0]) + 0.1 * embed_text(text) for text in texts], np.float32)


def load_fake_preset(preset):
    return {
        TEXT_PRESET: SimpleNamespace(image_size=None, compute_features=embed_texts),
        IMAGE_PRESET: SimpleNamespace(image_size=IMAGE_SIZE, compute_features=lambda x: x.reshape(len(x), -1)),
    }[preset]


def get_quick_defaults(kind):
    return get_reptile_defaults(kind) | {"inner_steps": 1, "meta_batch": 1, "adapt_steps": 0}


TRAINING_TABLE = pd.DataFrame(
    [(f"word{label} number {index}", f"intent {label}") for label in range(10) for index in range(8)],
    columns=["message", "intent"],
)
TASKS = ClassificationTasks(TRAINING_TABLE["message"], TRAINING_TABLE["intent"])


@pytest.fixture(scope="module", autouse=True)
def quick_fits():
    "Use fake presets, and few episodes of one shape, since each shape is compiled."
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pretrained, "load_preset", load_fake_preset)
        for stage in ("VALIDATION", "CALIBRATION"):
            monkeypatch.setattr(classification, f"{stage}_SHOTS", (1,))
            monkeypatch.setattr(classification, f"{stage}_EPISODES", 2)
        monkeypatch.setattr(class_verdict, "VERDICT_EPISODES", 3)
        monkeypatch.setattr(Reptile, "_get_defaults", staticmethod(get_quick_defaults))
        yield


@pytest.fixture(scope="module")
def text_learner(quick_fits):
    return Reptile(PrototypeClassifier(), iterations=2).fit(TASKS)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys, text_learner):
    "A function from a command line to `(status, stdout, stderr)`, in a directory with sample files."
    monkeypatch.chdir(tmp_path)
    TRAINING_TABLE.to_csv("train.csv", index=False)
    Path("examples.csv").write_text("intent,message\n007,spy a\nNA,salt a\nNA,salt b\nNone,void a\n")
    Path("new.csv").write_text('id,message\n01,"salt , c"\n02,\n03,void c\n=1+1,spy c\n')
    Path("empty").mkdir()
    text_learner.save("m.reptile")
    return lambda command_line: (main(command_line.split()), *capsys.readouterr())


def read_cells(csv_text):
    return pd.read_csv(io.StringIO(csv_text), dtype=str, keep_default_na=False)


def test_baselines_standardize_features_before_and_after_saving(text_learner, tmp_path):
    text_learner.save(path := tmp_path / "m.reptile")
    for learner in (text_learner, load(path)):
        scale, offset = get_standardization(learner.learned)
        np.testing.assert_allclose(-offset / scale, embed_texts(TRAINING_TABLE["message"]).mean(0), atol=1e-5)
        report = learner.evaluate(TASKS, 1, episodes=3)
        assert report.frame.set_index("method").loc[list(CLASS_BASELINES), "mean"].min() > 0.98
        assert "same fixed features" in report.caption()
    assert set(text_learner.evaluate(TASKS, 1, episodes=3, baselines=False).frame["method"]) == {"gradient"}


def test_baselines_of_trainable_encoder_use_its_inputs():
    tasks = ClassificationTasks(embed_texts(TRAINING_TABLE["message"]), TRAINING_TABLE["intent"])
    result = verdict(Reptile(PrototypeClassifier(mlp(hidden=(4,))), iterations=2), tasks)
    assert result.frame[list(CLASS_BASELINES)].min(axis=None) > 0.9 and "flattened inputs" in repr(result)


def test_verdict_scores_each_held_out_class(text_learner):
    result = verdict(text_learner, TASKS)
    held_out_classes = text_learner.learned.held_out.tasks.classes
    assert list(result.frame.index) == [(shots, label) for shots in (1, 5) for label in held_out_classes]
    assert "stopping point" in repr(result) and repr(result).endswith(result.conclusion())
    assert "does not help" in result.conclusion()  # the baselines make no errors


def test_verdict_rejects_loaded_learner_other_tasks_and_fixed_head(text_learner, tmp_path):
    text_learner.save(path := tmp_path / "m.reptile")
    other_tasks = ClassificationTasks(TRAINING_TABLE["message"] + "!", TRAINING_TABLE["intent"])
    for learner, tasks, message in [
        (load(path), TASKS, "use evaluate on new classes, or fit again"),
        (text_learner, other_tasks, "pass the tasks that fit was given"),
        (Reptile(mlp()), TASKS, "needs a PrototypeClassifier"),
    ]:
        with pytest.raises(ReptileError, match=message):
            verdict(learner, tasks)


def test_fit_drops_blank_cells_and_prints_verdict(run_cli):
    with open("train.csv", "a") as file:
        file.write(" ,intent 0\nunlabeled text,\nrare text,NA\n")
    status, stdout, stderr = run_cli(f"{FIT} --report report.html")
    assert status == 0 and "11 classes and 81 texts" in stdout and "gain over logistic_regression" in stdout
    assert "1 row with a blank message (first: line 82)" in stderr and "blank intent (first: line 83)" in stderr
    assert "nearest_centroid" in Path("report.html").read_text() and len(load("new.reptile").history) == 2


def test_classify_keeps_cells_and_labels_as_text(run_cli):
    status, stdout, stderr = run_cli(CLASSIFY)
    results = read_cells(stdout)
    assert status == 0 and list(results) == ["id", "message", "prediction", "probability"]
    assert results["id"].tolist() == ["01", "02", "03", "'=1+1"]
    assert results["prediction"].tolist() == ["NA", "", "None", "007"]
    assert results["probability"][1] == "" and 0.5 < float(results["probability"][0]) <= 1
    assert "no prediction for 1 row with a blank message (first: line 3)" in stderr


@pytest.mark.parametrize("suffix", ["tsv", "xlsx", "parquet"])
def test_classify_infers_columns_in_every_format(run_cli, suffix):
    texts = ["spy , a, b", "salt , a, b"]
    write(pd.DataFrame({"id": [1, 2], "Text": texts, "label": ["007", "NA"]}), f"a.{suffix}")
    write(pd.DataFrame({"id": [3, 4], "text": texts[::-1], "prediction": "old"}), f"b.{suffix}")
    assert run_cli(f"classify m.reptile a.{suffix} b.{suffix} --out c.{suffix}") == (0, "", "")
    cells = read_table(f"c.{suffix}", ["prediction"]).cells
    assert cells["prediction"].tolist() == ["NA", "007"] and set(cells["prediction_input"]) == {"old"}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_texts_that_start_with_hash_are_data(run_cli, suffix):
    texts = ["#1 a", "# a", "#urgent", "plain"]
    write(pd.DataFrame({"message": texts, "intent": list("abcd")}), f"a.{suffix}")
    write(pd.DataFrame({"message": texts}), f"b.{suffix}")
    status, stdout, stderr = run_cli(f"classify m.reptile a.{suffix} b.{suffix}")
    assert (status, stderr) == (0, "") and read_cells(stdout)["prediction"].tolist() == list("abcd")


def test_line_of_one_column_file_is_one_text(run_cli):
    Path("new.csv").write_text('message\nsalt , c; d\n"void , c"\n""\nspy c\n\n')
    results = read_cells(run_cli(CLASSIFY)[1])
    assert results["message"].tolist() == ["salt , c; d", "void , c", "", "spy c"]
    assert results["prediction"].tolist() == ["NA", "None", "", "007"]


@pytest.mark.parametrize("id_header", ["id", "#", "Ticket ID"])
def test_id_column_is_neither_text_nor_label(run_cli, id_header):
    Path("examples.csv").write_text(f"{id_header},message,intent\n1,spy a,Pet\n2,salt a,pet\n")
    Path("new.csv").write_text(f"{id_header},message\n3,salt b\n")
    _, stdout, stderr = run_cli(CLASSIFY)
    assert read_cells(stdout)["prediction"].tolist() == ["pet"] and "'Pet' and 'pet' are different classes" in stderr


def test_feature_columns_are_matched_by_name(tmp_path):
    features = pd.DataFrame(embed_texts(TRAINING_TABLE["message"])).add_prefix("e")
    labels = TRAINING_TABLE["intent"]
    Reptile(PrototypeClassifier(), iterations=2).fit(ClassificationTasks(features, labels)).save(tmp_path / "m.reptile")
    learner = load(tmp_path / "m.reptile")
    fit = learner.adapt(features[::8], labels[::8])
    reordered = features[sorted(features)]
    for x in (reordered, features.to_numpy(), pd.Series(list(features.to_numpy()))):
        np.testing.assert_equal(fit.predict(x), fit.predict(features))
    tasks, _ = ClassificationTasks(reordered, labels).prepared(learner.learned.transformer)
    np.testing.assert_equal(tasks.examples, features.to_numpy())
    with pytest.raises(ReptileError, match='no column "e3"'):
        fit.predict(features.rename(columns={"e3": "other"}))


def test_images_are_decoded_in_color_at_the_preset_size(run_cli):
    rng = np.random.default_rng(0)
    for label in range(10):
        Path(f"images/{label:03}").mkdir(parents=True)
        pattern = rng.integers(240, size=(IMAGE_SIZE, IMAGE_SIZE, 3)).repeat(4, 0).repeat(4, 1)
        for index in range(3):
            Image.fromarray((pattern + index).astype(np.uint8)).save(f"images/{label:03}/{index}.png")
    shutil.make_archive("images", "zip", "images")
    status, stdout, stderr = run_cli("fit images.zip --out i.reptile --iterations 2")
    assert (status, stderr) == (0, "") and "30 images of shape (2, 2, 3)" in stdout and "2 shots" in stdout
    for image_tasks, expected_format in [(ImageTasks("images"), (2, True)), (ImageTasks("images", size=4), (4, False))]:
        tasks, transformer, _ = classification.prepare_classes(IMAGE_PRESET, image_tasks.split(5)[0], seed=0)
        assert transformer.image_format == expected_format and len(tasks.classes) == 5
        assert tasks.examples.shape[1] == expected_format[0]
    results = read_cells(run_cli("classify i.reptile images images.zip")[1])
    assert len(results) == 30 and results["prediction"].equals(results["file"].str[:3])
    shutil.copy("images/000/0.png", "images/loose.png")
    Path("images/000/photo.HEIC").touch()
    stderr = run_cli("classify i.reptile images images.zip")[2]
    assert "1 image in an unsupported format" in stderr and "1 image directly in images" in stderr
    for command_line, message in [
        ("classify i.reptile images empty", "empty has no images"),
        ("classify i.reptile images new.csv", "new.csv must be a directory"),
        ("classify i.reptile images images --text message", "--text is for a table of texts"),
        ("fit images --out images/000/0.png", "not an image"),
    ]:
        status, _, stderr = run_cli(command_line)
        assert status == 2 and message in stderr


def test_missing_extra_is_named(run_cli, monkeypatch):
    monkeypatch.setattr(pretrained, "load_preset", LOAD_REAL_PRESET.__wrapped__)
    monkeypatch.setattr(pretrained, "find_spec", lambda name: None)
    for command_line in (FIT, CLASSIFY):
        status, _, stderr = run_cli(command_line)
        assert status == 2 and ".[encoders]" in stderr


@pytest.mark.parametrize(
    "command_line, message",
    [
        (FIT.replace("--label intent", ""), "missing --label"),
        ("fit train.csv --out new.reptile", "missing --task, --x, --y"),
        (FIT.replace("intent", "intnet"), 'did you mean "intent"'),
        (FIT.replace("intent", "message"), "two different columns"),
        (FIT.replace("train", "examples"), "at least 4 classes"),
        (f"{FIT} --log-y", "--log-y is for a table of tasks"),
        (f"{FIT} --no-dayfirst", "--dayfirst is for a table of tasks"),
        (f"{FIT} --encoder none", "texts need a preset"),
        (f"{FIT} --encoder {IMAGE_PRESET}", "is for images"),
        ("fit train.csv --task a --x b --y c --encoder none --out new.reptile", "--encoder is for"),
        ("fit empty --label intent --out new.reptile", "--label is for a table of texts, not for images"),
        ("fit empty --encoder none --out new.reptile", "needs a subdirectory of images"),
        (f"fit empty --encoder {TEXT_PRESET} --out new.reptile", "is for texts"),
        ("classify m.reptile examples.csv train.csv", "(intent, message); name it with --text"),
        ("classify m.reptile examples.csv empty", "empty must be a table"),
        (f"{CLASSIFY} --text intent", 'new.csv has no column "intent"'),
        (f"{CLASSIFY} --out new.csv", "also an input"),
        (f"{CLASSIFY} --out labels.txt", "must end in"),
        (f"classify {ROOT}/tests/fixtures/format3.reptile examples.csv new.csv", "use predict"),
        ("predict m.reptile new.csv", "use reptile-nb classify"),
        ("predict m.reptile empty", "use reptile-nb classify"),
        ("crossing m.reptile new.csv --value 1", "use reptile-nb classify"),
        ("suggest m.reptile new.csv", "use reptile-nb classify"),
    ],
)
def test_error_is_one_line_and_writes_no_file(run_cli, command_line, message):
    paths = set(Path().iterdir())
    status, _, stderr = run_cli(command_line)
    assert status == 2 and message in stderr and is_one_line(stderr) and stderr.count("\n") == 1
    assert set(Path().iterdir()) == paths


@pytest.mark.slow
def test_real_encoder_classifies_new_job_titles(run_cli, monkeypatch):
    monkeypatch.setattr(pretrained, "load_preset", LOAD_REAL_PRESET)
    table = pd.read_csv(ROOT / "nbs/data/job_titles.csv", keep_default_na=False)
    table = table.groupby("label").filter(lambda rows: len(rows) >= 12).groupby("label").sample(12, random_state=0)
    classes = np.random.default_rng(0).permutation(table["label"].unique())
    table[table["label"].isin(classes[:10])].to_csv("train.csv", index=False)
    new_rows = table[table["label"].isin(classes[10:15])]
    is_support = new_rows.groupby("label").cumcount() < 5
    new_rows[is_support].to_csv("examples.csv", index=False)
    new_rows[~is_support].to_csv("new.csv", index=False)
    status, stdout, stderr = run_cli("fit train.csv --text text --label label --out m.reptile --iterations 4")
    assert (status, stderr) == (0, "") and "5 shots" in stdout
    results = read_cells(run_cli(CLASSIFY)[1])
    assert (results["prediction"] == results["label"]).mean() > 0.6  # chance is 0.2

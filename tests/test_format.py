"Files of every released format give the predictions that they gave, and the format has no implicit key."

import json
import zipfile

import numpy as np
import pytest
from conftest import rewrite_archive
from saved_learners import CHECKPOINTS, FIXTURES, LEARNERS, resume_checkpoint

from reptile_nb import ReptileError, load
from reptile_nb.prior.model import NoPriorReason
from reptile_nb.serialization import archive
from reptile_nb.serialization.migrations import NO_PRIOR_IDS, migrate_learner

STEMS = sorted(path.stem for path in FIXTURES.glob("*.json"))


def get_case_name(stem):
    return stem.split("_", 1)[1]


LEARNER_STEMS = [stem for stem in STEMS if get_case_name(stem) in LEARNERS]
CHECKPOINT_STEMS = [stem for stem in STEMS if get_case_name(stem) in CHECKPOINTS]


def assert_matches_expected(actual, stem):
    expected = json.loads((FIXTURES / f"{stem}.json").read_text("utf-8"))
    assert expected.keys() <= actual.keys()
    for name, values in expected.items():
        if isinstance(values[0], str):
            assert actual[name] == values, name
        else:
            np.testing.assert_allclose(actual[name], values, rtol=1e-3, atol=1e-5, err_msg=name)


def test_every_kind_has_a_fixture_of_the_last_released_format():
    assert {f"format3_{name}" for name in [*LEARNERS, *CHECKPOINTS]} <= set(STEMS)
    assert len(LEARNER_STEMS) + len(CHECKPOINT_STEMS) == len(STEMS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this learner's training")
@pytest.mark.parametrize("stem", LEARNER_STEMS)
def test_released_learner_predicts_as_before_and_after_saving_again(stem, tmp_path):
    _, predict = LEARNERS[get_case_name(stem)]
    released = load(FIXTURES / f"{stem}.reptile")
    released.save(tmp_path / "again.reptile")
    for learner in (released, load(tmp_path / "again.reptile")):
        assert_matches_expected(predict(learner) | {"class": [type(learner).__name__]}, stem)


@pytest.mark.slow
@pytest.mark.parametrize("stem", CHECKPOINT_STEMS)
def test_released_checkpoint_resumes_as_before(stem):
    assert_matches_expected(resume_checkpoint(get_case_name(stem), FIXTURES / f"{stem}.checkpoint"), stem)


@pytest.mark.parametrize("name", LEARNERS)
def test_saving_again_keeps_every_key_and_value(name, tmp_path):
    path = FIXTURES / f"format3_{name}.reptile"
    learner = load(path)
    assert learner.interrupted == (name == "interrupted")
    learner.save(tmp_path / "again.reptile")
    with (
        archive.read_archive(path, "learner") as released,
        archive.read_archive(tmp_path / "again.reptile", "learner") as saved,
    ):
        np.testing.assert_equal(saved, migrate_learner(released) | {"format": archive.FORMAT_VERSION})


def test_every_reason_of_an_older_format_is_known():
    assert {NoPriorReason(value) for value in NO_PRIOR_IDS.values() if value} == set(NoPriorReason)


@pytest.mark.parametrize(
    "key_path, value, message",
    [
        (["extra"], 1, "unknown key 'extra'"),
        (["arguments", "extra"], 1, "unknown key 'extra'"),
        (["class"], "Other", "unknown learner class 'Other'"),
        (["rule"], "reptile_nb.other", "unknown built-in rule"),
        (["no_prior"], "other", "'other' is not a valid"),
        (["settings", "extra"], 1, "unknown key 'extra'"),
        (["schema", "extra"], 1, "unknown key 'extra'"),
        (["schema", "columns", "extra"], 1, "unknown key 'extra'"),
        (["future", "clock", "extra"], 1, "unknown key 'extra'"),
        (["prior", "targets", 0, "bands", "extra"], 1, "unknown key 'extra'"),
        (["prior", "targets", 0, "family", "basis", "features", "weights", "extra"], 1, "unknown key 'extra'"),
        (["starts", "learned", "memory"], [], "optimizer state of 'learned'"),
    ],
)
def test_load_rejects_unknown_key_or_value(key_path, value, message, tmp_path):
    def set_value(contents):
        parent = contents
        for key in key_path[:-1]:
            parent = parent[key]
        parent[key_path[-1]] = value
        return contents

    load(FIXTURES / "format3_forecaster.reptile").save(path := tmp_path / "m.reptile")
    rewrite_archive(path, set_value)
    with pytest.raises(ReptileError, match=message):
        load(path).model  # noqa: B018 (the settings and the optimizer state are read with the model)


def test_current_format_stores_an_identifier_for_the_missing_prior(tmp_path):
    load(FIXTURES / "format3_interrupted.reptile").save(path := tmp_path / "m.reptile")
    with zipfile.ZipFile(path) as zip_file:
        assert json.loads(zip_file.read("reptile.json"))["no_prior"] == "interrupted"
    assert load(path).interrupted


def test_format_4_file_without_arguments_loads(tmp_path):
    load(FIXTURES / "format3_forecaster.reptile").save(path := tmp_path / "m.reptile")
    rewrite_archive(path, lambda contents: {key: value for key, value in contents.items() if key != "arguments"})
    assert load(path).learned.scalar_arguments == {}

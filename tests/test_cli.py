"The command line."

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from conftest import ROOT, generate_query_table, generate_sensor_table, is_one_line

from reptile_nb import load
from reptile_nb.cli import main
from reptile_nb.learner.pipeline import TrainingPipeline
from reptile_nb.train.trainer import MetaTrainer

FIT = "fit old.csv --task sensor --x hour --y drift --out new.reptile"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys, table_learner):
    "A function from a command line to `(status, stdout, stderr)`, in a directory with sample files."
    monkeypatch.chdir(tmp_path)
    generate_sensor_table().to_csv("old.csv", index=False)
    generate_sensor_table(5).to_csv("few.csv", index=False)
    generate_query_table()[0].assign(note="007").to_csv("new.csv", index=False, float_format="%.2f")
    table_learner.save("m.reptile")
    return lambda command_line: (main(command_line.split()), *capsys.readouterr())


def test_sine_writes_figures_without_stderr(tmp_path):
    command = [Path(sys.executable).with_name("reptile-nb"), "sine", "--experiment", "textbook", "--out", tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "") and "joint_training" in process.stdout
    assert len(list(tmp_path.glob("*.png"))) == 4 and len(load(tmp_path / "sine.reptile").history) == 200


def test_fit_prints_verdict_and_saves_all_tasks(run_cli):
    status, stdout, stderr = run_cli(f"{FIT} --iterations 200 --bounds 0:")
    assert (status, stderr) == (0, "")
    for expected_text in ("on 40 tasks", "own_points", "90% ", "Filling gaps: meta-learning", "Rest of a curve:"):
        assert expected_text in stdout
    schema = load("new.reptile").learned.transformer
    assert len(schema.training_hashes) == 80 and schema.target_encoder.bounds == [0, None]


def test_predict_preserves_input_cells(run_cli):
    status, stdout, stderr = run_cli("predict m.reptile new.csv --strict")
    assert (status, stderr) == (0, "") and stdout.splitlines()[0].endswith(
        "upper,known_points,status,status_reason,novelty_score"
    )
    for input_line, output_line in zip(Path("new.csv").read_text().splitlines(), stdout.splitlines(), strict=True):
        assert output_line.startswith(input_line + ",")
    expected = pd.read_csv(io.StringIO(stdout))["prediction"]
    for name, read in [("o.xlsx", lambda name: pd.read_excel(name, engine="openpyxl")), ("o.parquet", pd.read_parquet)]:
        assert run_cli(f"predict m.reptile new.csv --out {name}")[0] == 0
        pd.testing.assert_series_equal(read(name)["prediction"], expected)


def test_statuses_are_counted_and_strict_fails(run_cli):
    Path("odd.csv").write_text("sensor,hour,drift\n=1+1,1,9\n=1+1,,\n$a^^$,3,\n../far,1,900\n")
    status, stdout, stderr = run_cli("predict m.reptile odd.csv --at 0:4:2 --plot figures")
    assert status == 0 and len(stdout.splitlines()) == 1 + 4 + 9 and stdout.splitlines()[1].startswith("'=1+1,")
    assert all(
        expected_text in stderr
        for expected_text in ("missing_input: 1 row in 1 task", "no_known_points: 4 rows", "unfamiliar: 4 rows")
    )
    assert len(list(Path("figures").iterdir())) == 3
    assert run_cli("predict m.reptile odd.csv --strict --plot grid.png")[0] == 1 and Path("grid.png").exists()


def test_evaluate_excludes_training_tasks(run_cli):
    pd.concat(
        [
            generate_sensor_table()[:30],
            generate_sensor_table(prefix="copy")[30:50],
            generate_sensor_table(4, seed=7, prefix="n"),
        ]
    ).to_csv("mixed.csv", index=False)
    status, stdout, _ = run_cli("evaluate m.reptile mixed.csv --shots 2 --first")
    assert status == 0 and "Excluded 5 tasks" in stdout and "over 4 tasks" in stdout


def test_keyboard_interrupt_preserves_file_and_flags_predictions(run_cli, monkeypatch):
    Path("new.reptile").write_text("good")
    monkeypatch.setattr(TrainingPipeline, "add_task_prior", Mock(side_effect=KeyboardInterrupt))
    assert run_cli(f"{FIT} --iterations 5")[0] == 130 and Path("new.reptile").read_text() == "good"
    status, stdout, stderr = run_cli("predict new.reptile.interrupted new.csv --strict")
    assert (
        status == 1
        and set(pd.read_csv(io.StringIO(stdout))["status"]) == {"interrupted"}
        and "interrupted: 60" in stderr
    )


@pytest.mark.parametrize(
    "options, is_interrupted", [("", False), ("--checkpoint output/run.checkpoint", True)], ids=["plain", "checkpoint"]
)
def test_learner_is_saved_when_output_directory_is_deleted(run_cli, monkeypatch, tmp_path, options, is_interrupted):
    original_record_progress = MetaTrainer._record_progress

    def record_progress_and_delete_directory(trainer, *args):
        original_record_progress(trainer, *args)
        if trainer.progress.iteration == 5:
            shutil.rmtree("output", ignore_errors=True)

    Path("output").mkdir()
    monkeypatch.setattr(MetaTrainer, "_record_progress", record_progress_and_delete_directory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    status, _, stderr = run_cli(f"{FIT.replace('new.', 'output/new.')} --iterations 5 {options}")
    assert status == 2 and "cannot write output/new.reptile" in stderr and stderr.count("\n") == 1
    learner = load(re.search(r"saved as (.*) instead", stderr)[1])
    assert (len(learner.history), learner.interrupted) == (5, is_interrupted)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_full_disk_and_broken_pipe_set_exit_status(run_cli, unbuffered):
    code = """
import os, resource, sys
from reptile_nb import cli, load
learner = load("m.reptile")
cli.reptile_nb.load = lambda path: learner
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
statuses = [cli.main("predict m.reptile new.csv".split())]
reader, writer = os.pipe()
os.close(reader)
os.dup2(writer, 1)
print(*statuses, cli.main("predict m.reptile new.csv".split()), file=sys.stderr)
"""
    with open("part.csv", "wb") as output_file:
        options = {"env": os.environ | {"PYTHONUNBUFFERED": unbuffered}, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.run([sys.executable, "-c", code], stdout=output_file, **options)
    assert (process.returncode, process.stderr) == (0, "reptile-nb: cannot write the output: File too large\n2 141\n")


def test_predictions_are_complete_when_plot_is_truncated(run_cli):
    generate_query_table(38)[0].to_csv("many.csv", index=False)
    status, _, stderr = run_cli("predict m.reptile many.csv --out o.csv --plot o.png")
    assert (
        status == 0 and pd.read_csv("o.csv")["prediction"].count() == 380 and Path("o.png").exists() and "38" in stderr
    )


@pytest.mark.parametrize("value, message", [("dict(shot=5)", "not 'shot'"), ("dict(level=90)", "level"), ("5", "dict")])
def test_invalid_evaluate_setting_fails_before_training(run_cli, monkeypatch, value, message):
    monkeypatch.setattr(TrainingPipeline, "meta_train", Mock(side_effect=AssertionError))
    Path("settings.ini").write_text(f"[mine]\nevaluate = {value}\n")
    status, _, stderr = run_cli("sine --experiment mine")
    assert status == 2 and "[mine], evaluate" in stderr and message in stderr and is_one_line(stderr)


@pytest.mark.parametrize(
    "command_line, message",
    [
        (FIT.replace("drift", "drif"), 'did you mean "drift"'),
        (FIT.replace("old", "few"), "at least 6 tasks"),
        (FIT.replace("new.reptile", "./old.csv"), "also an input"),
        (FIT.replace("new.reptile", "nowhere/m.reptile"), "directory is missing"),
        (f"{FIT} --checkpoint nowhere/../new.reptile", "another output"),
        (f"{FIT} --checkpoint new.reptile.interrupted", "another output"),
        (f"{FIT} --bounds 10:", "line 2"),
        (f"{FIT} --iterations 0", "iterations must be"),
        ("predict m.reptile new.csv --out new.csv", "also an input"),
        ("predict m.reptile new.csv --out o.txt", "must end in"),
        ("predict m.reptile new.csv --level 90", "between 0 and 1"),
        ("predict m.reptile new.csv --at 0:1e12:1", "limit"),
        ("predict m.reptile new.csv --at 5:1:1", "start:stop:step"),
        ("predict new.csv m.reptile", "not a reptile_nb learner"),
        ("evaluate m.reptile old.csv", "all 40 tasks were used in training"),
        ("sine --experiment textbook --settings lost.ini", "cannot read lost.ini"),
        ("sine --experiment textbok", "must be one of sine, "),
    ],
)
def test_error_is_one_line_and_changes_no_file(run_cli, command_line, message):
    def read_all_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = read_all_files()
    status, _, stderr = run_cli(command_line)
    assert status == 2 and message in stderr and stderr.count("\n") == 1 and read_all_files() == before

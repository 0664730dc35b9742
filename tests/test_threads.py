"Batches, and the stages of `fit`, run concurrently."

import threading
import time
from unittest.mock import Mock

import pytest

from reptile_nb import Reptile, SineTasks, mlp
from reptile_nb.utils import concurrency


def test_batches_run_concurrently(monkeypatch):
    monkeypatch.setattr(concurrency, "get_cpu_count", lambda: 2)
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_batch(batch):
        "Return `batch` once both batches are running."
        barrier.wait()
        return batch

    assert concurrency.map_in_batches(wait_for_other_batch, [0, 1], key=int, max_batch_size=1) == [0, 1]


def test_prior_is_fitted_during_meta_training(monkeypatch):
    prior_has_started = threading.Event()

    def run_until_cancelled(*_):
        prior_has_started.set()
        for _ in range(6000):
            concurrency.raise_if_cancelled()
            time.sleep(0.01)

    def interrupt_training(*_):
        assert prior_has_started.wait(60)
        raise KeyboardInterrupt

    fit_target_prior = Mock(side_effect=run_until_cancelled)
    monkeypatch.setattr("reptile_nb.prior.model.fit_target_prior", fit_target_prior)
    monkeypatch.setattr("reptile_nb.learner.pipeline.TrainingPipeline.meta_train", interrupt_training)
    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        Reptile(mlp()).fit(SineTasks())
    assert fit_target_prior.call_count == 1 and threading.active_count() <= thread_count

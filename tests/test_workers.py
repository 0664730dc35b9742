"Two worker processes on loopback reach the weights of a single process, even after one of them is killed."

import time

import numpy as np
import pytest
from conftest import get_flat_weights, read_checkpoint_iterations
from measuring import start_local_workers

from reptile_nb import Reptile, SineTasks, load, mlp

ITERATIONS = 250
SETTINGS = {"inner_optimizer": "adam", "inner_steps": 100, "meta_batch": 5, "outer_step": 0.01, "prior": False}
TIMEOUT_SECONDS = 300

WORKER_SCRIPT = f"""
import sys
from reptile_nb.backend import tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
from reptile_nb import Reptile, SineTasks, mlp
from reptile_nb.train import checkpoint
checkpoint.CHECKPOINT_SECONDS = 0
output_directory = sys.argv[1]
learner = Reptile(mlp(), **{SETTINGS!r})
learner.fit(SineTasks(), {ITERATIONS}, output_directory + "/checkpoint", strategy=strategy)
learner.save(f"{{output_directory}}/{{strategy.cluster_resolver.task_id}}.reptile")

built_model = mlp()
built_model.build((None, 1))  # with other random weights in each process
learner = Reptile(built_model, **{SETTINGS!r}).fit(SineTasks(), 1, strategy=strategy)
learner.save(f"{{output_directory}}/built{{strategy.cluster_resolver.task_id}}.reptile")
"""


@pytest.mark.slow
def test_resumed_workers_match_single_process(tmp_path):
    checkpoint_path = tmp_path / "checkpoint"
    with start_local_workers(WORKER_SCRIPT, tmp_path) as workers:
        while all(worker.poll() is None for worker in workers) and not read_checkpoint_iterations(checkpoint_path):
            time.sleep(0.01)
        workers[1].kill()
    assert 0 < read_checkpoint_iterations(checkpoint_path) < ITERATIONS

    with start_local_workers(WORKER_SCRIPT, tmp_path) as workers:
        assert [worker.wait(TIMEOUT_SECONDS) for worker in workers] == [0, 0]
    chief_weights = get_flat_weights(load(tmp_path / "0.reptile"))
    second_worker_weights = get_flat_weights(load(tmp_path / "1.reptile"))
    assert (chief_weights == second_worker_weights).all()

    chief, second_worker = (load(tmp_path / f"built{rank}.reptile") for rank in range(2))
    assert (get_flat_weights(chief) == get_flat_weights(second_worker)).all()

    expected_weights = get_flat_weights(Reptile(mlp(), **SETTINGS).fit(SineTasks(), ITERATIONS))
    np.testing.assert_allclose(chief_weights, expected_weights, atol=1e-4)

"""Each framework under its launcher, on two nodes. The programs are the shipped examples."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.beds import FRAMEWORKS, REPOSITORY, eventually, output_of
from tests.lab import processes_of, variables_of
from tests.workloads.parity import shipped

pytestmark = pytest.mark.frameworks
SETUP = [f'export PATH="{FRAMEWORKS}:$PATH" OMP_NUM_THREADS=1 TF_CPP_MIN_LOG_LEVEL=2']
SMALL_RAY = {"type": "ray", "args": ["--num-cpus=1", "--object-store-memory=100000000"]}
FRAMEWORK_NAMES = ["accelerate", "deepspeed", "jax", "tensorflow", "lightning"]
# Runs an example, whose last rank raises in the first attempt where it would report its twentieth step.
FAILING = """
import digits, os, runpy, sys
def report(step, *more, usual=digits.report):
    if step == 20 and os.environ["TRAINFLOW_ATTEMPT"] == "1" and int(os.environ["RANK"]) == 1:
        raise ValueError("the batch is empty")
    usual(step, *more)
digits.report = report
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def expected_loss():
    """After 50 steps in one process, with NumPy alone."""
    table = np.loadtxt(REPOSITORY / "examples/data/digits.csv", delimiter=",")[:1792]
    pixels, wanted, weights = table[:, :64] / 16, np.eye(10)[table[:, 64].astype(int)], np.zeros((64, 10))
    for _ in range(50):
        chances = np.exp(pixels @ weights) / np.exp(pixels @ weights).sum(1, keepdims=True)
        weights -= pixels.T @ (chances - wanted) / len(table)
    return pytest.approx(-np.log(chances[wanted == 1]).mean(), abs=2e-4)


@pytest.fixture
def on_slurm(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(setup=SETUP), slurm_bed.connection)


@pytest.fixture
def on_hosts(lab, slurm_bed):
    lab.cluster(slurm_bed.hosts(setup=SETUP), slurm_bed.connection)


def example(lab, name, **changes):
    return shipped(lab, f"{name}-digits", **({"launcher": SMALL_RAY} if name == "ray" else {}), **changes)


@pytest.mark.parametrize("name", [*FRAMEWORK_NAMES, "ray"])
def test_the_ranks_of_two_nodes_train_as_one_group(lab, on_slurm, expected_loss, name):
    record = lab.train(example(lab, name), {"nodes": 2})

    assert (record.state, record.error) == ("succeeded", None), lab.output()
    assert record.metrics["loss"] == expected_loss
    assert f"ranks {2 if name == 'ray' else 4}\n" in lab.output(rank=0)
    eventually(lambda: not processes_of(record.run_id))


@pytest.mark.parametrize("name", FRAMEWORK_NAMES)
def test_the_rank_that_raises_is_named_and_the_group_forms_again_in_the_same_job(lab, on_hosts, expected_loss, name):
    extra = ' --local_rank "$LOCAL_RANK"' * (name == "deepspeed")
    command = f'python -c "$FAILING" with_{name}.py --data {{{{ data.digits }}}}{extra}'
    rules = [{"log": "the batch is empty", "then": "restart"}]
    model = example(lab, name, command=command, env={"FAILING": FAILING}, recovery={"rules": rules})

    record = lab.train(model, {"nodes": 2, "processes_per_node": 1})

    assert (record.state, record.metrics["loss"]) == ("succeeded", expected_loss), lab.output()
    failed, again = record.attempts
    assert (failed.cause, failed.failed_rank, failed.job_id) == ("program_error", 1, again.job_id)
    assert "ValueError: the batch is empty" in failed.tail


def test_a_ray_node_that_dies_is_named_and_the_head_refuses_a_stranger(lab, on_hosts, slurm_bed):
    run, result = lab.start(example(lab, "ray", recovery={"restarts": 0}), {"nodes": 2, "steps": 100_000})
    lab.await_output("step 10 ", run)
    (raylet,) = (pid for pid in processes_of(run.id) if is_a_raylet_of_rank_1(pid))
    address, token = (variables_of(raylet)[name] for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"))
    ask = f"RAY_AUTH_MODE=token {FRAMEWORKS}/ray status --address={address} >/dev/null 2>&1; echo $?"
    statuses = [slurm_bed.on("login", "bash", "-c", f"RAY_AUTH_TOKEN={each} {ask}") for each in (token, "a-guess")]
    os.kill(raylet, signal.SIGKILL)

    assert statuses == ["0", "1"]
    (attempt,) = result.result(200).attempts
    assert attempt.failed_rank == 1, lab.output()
    eventually(lambda: not processes_of(run.id))


def is_a_raylet_of_rank_1(pid):
    return variables_of(pid).get("TRAINFLOW_NODE_RANK") == "1" and Path(f"/proc/{pid}/comm").read_text() == "raylet\n"


def test_accelerates_configuration_file_reaches_the_ranks_but_its_sizes_do_not(lab, on_slurm):
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 2, "deepspeed_multinode_launcher": "pdsh"},
        "mixed_precision": "bf16",
        "num_machines": 1,
        "num_processes": 8,
    }
    lab.write("code/zero.json", json.dumps(settings))
    command = "echo $RANK $WORLD_SIZE $ACCELERATE_DEEPSPEED_ZERO_STAGE $ACCELERATE_MIXED_PRECISION"
    launcher = {"type": "accelerate", "args": ["--config_file", "zero.json"]}

    record = lab.train(
        code="../../code", command=command, launcher=launcher, resources={"nodes": 2, "accelerators": "gpu:2"}
    )

    assert record.error is None, lab.output()
    assert [lab.output(rank=rank) for rank in range(4)] == [f"{rank} 4 2 bf16\n" for rank in range(4)]


def test_a_rank_gets_the_variables_and_arguments_that_the_deepspeed_command_gives(lab):
    program = """
        import json, os, sys
        names = "RANK LOCAL_RANK WORLD_SIZE CROSS_RANK CROSS_SIZE LOCAL_SIZE".split()
        sys.stdout.write("seen " + json.dumps([sys.argv[1:], [os.environ[name] for name in names]]) + "\\n")
    """
    keys = {"launcher": "deepspeed", "resources": {"processes_per_node": 2}, "setup": SETUP}
    lab.train(program=program, command="train.py --epochs 3", **keys)

    script = lab.folder / "code/model/train.py"
    real = output_of(FRAMEWORKS / "deepspeed", "--num_accelerators=2", script, "--epochs", "3")
    seen = sorted(line for line in real.splitlines() if line.startswith("seen "))
    assert seen == [lab.output(rank=rank).strip() for rank in range(2)]


def test_tensorflows_servers_are_stopped_once_the_chief_has_trained(lab, on_slurm):
    program = """
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if resolver.task_type != "chief":
            tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        with strategy.scope():
            count = tf.Variable(0)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        step = tf.function(lambda: count.assign_add(1, use_locking=True))
        for _ in range(7):
            coordinator.schedule(step)
        coordinator.join()
        print("counted", count.numpy(), "on", count.device)
    """
    launcher = {"type": "tensorflow", "chief": True, "parameter_servers": 1}

    record = lab.train(program=program, launcher=launcher, resources={"nodes": 3})

    assert record.error is None, lab.output()
    assert "counted 7 on /job:ps" in lab.output(rank=0)

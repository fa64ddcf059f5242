"""Hosts with no scheduler: their devices, and spares that are broken."""

import os

import pytest

from trainflow.admin.gc import clean_up
from trainflow.errors import TrainflowError
from trainflow.runs.steps import train

SHOW = 'echo "$CUDA_VISIBLE_DEVICES"'


@pytest.fixture
def four_gpus(lab, monkeypatch):
    names = ["NVIDIA T4", "NVIDIA A100-SXM4-80GB", "NVIDIA T4", "NVIDIA A100-SXM4-80GB"]
    lines = "".join(f"echo 'GPU {index}: {name} (UUID: GPU-{index})'\n" for index, name in enumerate(names))
    (nvidia_smi_double := lab.write("bin/nvidia-smi", f"#!/bin/sh\n{lines}")).chmod(0o755)
    monkeypatch.setenv("PATH", f"{nvidia_smi_double.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("accelerators", "inherited", "env", "given"),
    [
        ("gpu:2", None, {}, "0,1"),
        ("gpu:a100:2", None, {}, "1,3"),
        ("gpu:1", "2,3", {}, "2"),
        ("gpu:1", None, {"CUDA_VISIBLE_DEVICES": "3"}, "3"),
    ],
)
def test_a_job_gets_the_devices_that_it_asks_for(lab, four_gpus, monkeypatch, accelerators, inherited, env, given):
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)

    lab.train(command=SHOW, resources={"accelerators": accelerators}, env=env)

    assert lab.output(rank=0) == f"{given}\n"


def test_more_devices_than_the_host_has_are_refused_before_anything_is_sent(lab, four_gpus):
    with pytest.raises(TrainflowError, match="accelerators asks for 8 gpu, and this machine has 4"):
        lab.stage(command=SHOW, resources={"accelerators": "gpu:8"})


@pytest.mark.parametrize("fault", ["root", "python", "silent"])
@pytest.mark.soak
def test_a_broken_spare_host_fails_no_run(lab, slurm_bed, fault):
    keys = slurm_bed.hosts(hosts=["n1", "n2", "n3"])
    if fault == "root":
        slurm_bed.on("n1", "touch", keys["root"])
    elif fault == "python":
        keys["python"] = f"{keys['root']}-python"
        for node in ("n2", "n3"):
            slurm_bed.on(node, "ln", "-s", "/usr/bin/python3", keys["python"])
    else:
        keys["hosts"][0] = "10.77.0.99"  # Inside the bed's network, where nothing has that address.
    lab.cluster(keys, slurm_bed.connection)
    lab.write("d.txt", "staged")

    record = lab.train(
        program="print('trained')",
        command="touch {{ output_dir }}/step-1",
        data={"d": "../../d.txt"},
        checkpoints={"pattern": "step-{step}"},
        resources={"nodes": 2},
    )

    assert (record.error, record.collected, record.attempts[0].hosts) == (None, True, ("n2", "n3"))
    cleaned = clean_up(lab.run.workspace().backend, [lab.run.store], lab.project.has_model, 0, False, False)
    assert [each.runs for each in cleaned if each.runs] == [[record.run_id]] * 2


@pytest.mark.soak
def test_purged_data_is_staged_again_though_a_spare_host_is_broken(lab, slurm_bed):
    keys = slurm_bed.hosts(hosts=["n1", "n2"])
    slurm_bed.on("n2", "touch", keys["root"])
    lab.cluster(keys, slurm_bed.connection)
    lab.write("d.txt", "staged")
    run = lab.stage(command="cat {{ data.d }}", data={"d": "../../d.txt"})
    slurm_bed.on("n1", "rm", "-r", f"{keys['root']}/trees")

    assert not train.advance(run, train.take_over(run, 0)).submit_at
    assert (lab.drive(run).error, lab.output(run, rank=0)) == (None, "staged\n")

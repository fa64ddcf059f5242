"""Horovod BERT under real Slurm and Open MPI. The recorder stands for Horovod, TensorFlow and the devices."""

import os
import posixpath
import re
import shutil
import uuid

import pytest

from tests.beds import WITH_THIS_PYTHON
from tests.workloads.parity import (
    EXPECTED,
    assert_as_expected,
    fill,
    from_the_manual,
    options_of,
    recorded,
    recorded_in,
    recording_code,
    shipped,
)
from trainflow.errors import TrainflowError
from trainflow.runs.steps import promote

NAME = "horovod-bert"
MODULES = f"{WITH_THIS_PYTHON} LD_LIBRARY_PATH=/opt/rocm/lib"
SHARDS = [f"corpus-{number:02}.tfrecord" for number in range(24)]


@pytest.fixture
def folder(slurm_bed):
    path = f"/srv/shared/{uuid.uuid4().hex[:8]}"
    slurm_bed.ssh(f"mkdir {path}")
    return path


@pytest.fixture
def given(lab, slurm_bed, folder):
    lab.cluster(slurm_bed.slurm(setup=[MODULES]), slurm_bed.connection)
    fill(slurm_bed.path(f"{folder}/corpus"), "notes.txt", *SHARDS)
    fill(slurm_bed.path(f"{folder}/base"), "bert_config.json", "bert_model.ckpt.index")
    code = recording_code(lab.folder / "code", NAME)
    return {"code": str(code), "dataset": f"{folder}/corpus", "pretrained": f"{folder}/base"}


def assert_job_and_ranks(bed, job, ranks, **values):
    fields = dict(re.findall(r"(\S+?)=(\S*)", bed.ssh(f"scontrol show job {job}")))
    assert {name: fields[name] for name in EXPECTED[NAME]["job"]} == EXPECTED[NAME]["job"]
    assert len(ranks) == 4
    user = bed.ssh("whoami")
    for rank, seen in enumerate(ranks):
        assert_as_expected(NAME, seen, rank=rank, user=user, **values)
        assert seen["cpus"] == sorted(os.sched_getaffinity(0))


def test_the_original_batch_script_gives_each_rank_what_is_expected(slurm_bed, reference, folder):
    here = recording_code(slurm_bed.path(folder), NAME)
    shutil.copy(reference / "workloads/horovod-bert.sbatch", here / "job")

    job = slurm_bed.ssh(f"{MODULES} RECORD_TO={folder}; cd {folder}; sbatch --parsable --wait job")

    ranks = recorded_in(here, "OMPI_COMM_WORLD_RANK")
    paths = options_of(ranks[0])  # Its paths are its author's own.
    shards = set(paths["input_file"].split(","))
    assert len(shards) == len(SHARDS)
    assert len({(posixpath.dirname(shard), posixpath.splitext(shard)[1]) for shard in shards}) == 1
    values = {"pretrained": posixpath.dirname(paths["bert_config_file"]), "output": paths["output_dir"]}
    assert_job_and_ranks(slurm_bed, job, ranks, code=folder, shards=paths["input_file"], **values)


def test_each_rank_gets_what_the_original_gave_and_the_checkpoint_comes_home(lab, slurm_bed, given):
    record = lab.train(shipped(lab, NAME), given)

    assert (record.state, record.error) == ("succeeded", None)
    assert_job_and_ranks(
        slurm_bed,
        record.attempts[0].job_id,
        recorded(lab, 4),
        code=lab.run.workspace().folder.code(record.code.sha256),
        shards=",".join(f"{given['dataset']}/{name}" for name in SHARDS),
        pretrained=given["pretrained"],
        output=lab.run.workspace().folder.output,
    )
    assert (record.checkpoint.format, record.checkpoint.step, record.metrics) == ("tensorflow", 1000, {"loss": 2.5})


def test_a_missing_initial_checkpoint_is_named_before_the_queue(lab, slurm_bed, given):
    slurm_bed.path(f"{given['pretrained']}/bert_model.ckpt.index").unlink()

    with pytest.raises(TrainflowError, match=r"data\.weights: .*/base has no files"):
        lab.stage(shipped(lab, NAME), given)


@pytest.mark.soak
def test_the_manuals_bert_builds_tfrecords_once_and_its_sweep_is_won_by_the_best_evaluation(lab, slurm_bed, given):
    fill(slurm_bed.path(given["dataset"]), "train/a.txt", "train/b.txt", "held_out/c.txt")
    fill(slurm_bed.path(given["pretrained"]), "vocab.txt")

    record = lab.sweep(from_the_manual(lab, NAME, "create_pretraining_data.py"), given)

    assert (record.error, record.best.params["learning_rate"], record.metrics["masked_lm_accuracy"]) == (
        None,
        3e-5,
        0.7,
    )
    assert len([stage for stage in lab.stage_records() if stage["key"]]) == 2
    lab.run = promote.candidate(lab.run)
    shard = options_of(recorded(lab, 4)[3])["input_file"]
    assert slurm_bed.path(shard).read_text() == ",".join(f"{given['dataset']}/train/{name}.txt" for name in "ab")

"""Real MindSpore, TensorFlow, Lightning and Orbax, from the environment that `make test-frameworks` builds."""

import contextlib
from pathlib import Path

import pytest

from tests.beds import FRAMEWORKS, output_of
from tests.workloads.inspector import Inspector, without
from tests.workloads.parity import shipped

pytestmark = pytest.mark.frameworks
SAME_WEIGHTS = """
import sys, mindspore
first, *others = map(mindspore.load_checkpoint, sys.argv[1:])
print(all((first[name].asnumpy() == other[name].asnumpy()).all() for other in others for name in first))
"""


@pytest.fixture(scope="module")
def inspector():
    with contextlib.closing(Inspector()) as inspector:
        yield inspector


def written_by(framework, folder):
    output_of(FRAMEWORKS / "python", Path(__file__).with_name("write_checkpoints.py"), framework, folder, cwd=folder)
    return folder


def test_mindspore_trains_through_msrun_on_two_nodes_and_resumes_after_a_crash(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(setup=[f'export PATH="{FRAMEWORKS}:$PATH" OMP_NUM_THREADS=1']), slurm_bed.connection)
    # The first attempt finds a folder where rank 1 is about to save its third epoch.
    obstacle = "{{ output_dir }}/rank_1/digits-3_22.ckpt"
    setup = f'if [ "$TRAINFLOW_ATTEMPT" = 1 ]; then mkdir -p {obstacle}; else rm -rf {obstacle}; fi'

    record = lab.train(
        shipped(lab, "mindspore-digits", setup=setup), {"nodes": 2, "processes_per_node": 1, "epochs": 5}
    )

    assert (record.state, record.error) == ("succeeded", None)
    crashed, resumed = record.attempts
    assert (crashed.cause, crashed.failed_rank) == ("program_error", 1)
    assert resumed.resumed_from.endswith("rank_0/digits-2_22.ckpt")
    assert lab.output(rank=0).count("epoch 1 accuracy") == 1
    assert record.metrics["accuracy"] > 0.9
    assert (record.checkpoint.format, record.checkpoint.epoch) == ("mindspore", 5)
    files = [Path(record.checkpoint.directory, f"rank_{rank}/digits-5_22.ckpt") for rank in (0, 1)]
    assert output_of(FRAMEWORKS / "python", "-c", SAME_WEIGHTS, *files).endswith("True")


def test_mindspores_files_are_found_in_order_and_refused_when_cut(tmp_path, inspector):
    folder = written_by("mindspore", tmp_path)

    for kind, suffix in (("plain", "ckpt"), ("crc", "ckpt"), ("safetensors", "safetensors")):
        names = [f"net-{position}.{suffix}" for position in ("1_3", "2_1", "2_4", "2_5")]
        assert inspector.complete(folder / kind) == [("mindspore", name) for name in names]
        inspector.assert_needs_every_byte(folder / kind, names[-1])
    assert inspector.complete(folder / "named") == [("mindspore", "final.ckpt")]
    inspector.assert_needs_every_byte(folder / "named", "final.ckpt")


def test_tensorflows_checkpoints_need_the_index_and_every_shard_whole(tmp_path, inspector):
    folder = written_by("tensorflow", tmp_path)

    for kind, prefix, count in (("manager", "ckpt", 2), ("saver", "model.ckpt", 1)):
        earlier, newest = (("tensorflow", f"{prefix}-{step}") for step in (9, 10))
        assert inspector.complete(folder / kind) == [earlier, newest]
        for end in ("index", *(f"data-{shard:05}-of-{count:05}" for shard in range(count))):
            inspector.assert_needs_every_byte(folder / kind, name := f"{prefix}-10.{end}")
            with without(folder / kind / name):
                assert inspector.complete(folder / kind) == [earlier]


def test_lightnings_files_are_found_in_order_and_refused_when_cut(tmp_path, inspector):
    folder = written_by("lightning", tmp_path)
    names = [f"epoch={(step - 1) // 4}-step={step}.ckpt" for step in range(1, 11)]

    assert inspector.complete(folder) == [("torch", name) for name in names]
    inspector.assert_needs_every_byte(folder, names[-1])


def test_an_orbax_save_counts_only_once_it_is_committed(tmp_path, inspector):
    folder = written_by("orbax", tmp_path)

    assert inspector.complete(folder / "whole") == [("orbax", "9"), ("orbax", "10")]
    assert inspector.complete(folder / "interrupted") == [("orbax", "9")]
    assert [torn.step for torn in inspector.inventory(folder / "interrupted").torn] == [10]


@pytest.mark.parametrize("launcher", ["nodes", "ranks"])
def test_lightning_finds_all_of_its_ranks_under_slurm(lab, slurm_bed, launcher):
    lab.cluster(slurm_bed.slurm(setup=[f'export PATH="{FRAMEWORKS}:$PATH" OMP_NUM_THREADS=1']), slurm_bed.connection)
    program = """
        import lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel

        class Model(BoringModel):
            def on_train_start(self):
                ranks = self.all_gather(torch.tensor(self.global_rank)).tolist()
                print(f"sees {ranks} from node {self.trainer.node_rank}", flush=True)  # Two ranks share the pipe.

        trainer = lightning.Trainer(accelerator="cpu", devices=2, num_nodes=2, strategy="ddp", max_steps=2)
        trainer.fit(Model())
    """

    record = lab.train(program=program, launcher=launcher, resources={"nodes": 2, "processes_per_node": 2})

    assert record.error is None
    assert [lab.output().count(f"sees [0, 1, 2, 3] from node {node}") for node in (0, 1)] == [2, 2]

"""The examples really train across two nodes, and what comes home loads in the real framework."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.beds import REPOSITORY, WITH_THIS_PYTHON, output_of
from tests.lab import BIN
from tests.workloads.parity import shipped
from trainflow.runs.results.metrics import read_curves

TWO_NODES = {"nodes": 2, "processes_per_node": 1}


@pytest.mark.soak
def test_resnet_learns_on_two_hosts_whose_shards_make_one_checkpoint(lab, slurm_bed):
    from torch.distributed.checkpoint import FileSystemReader

    lab.cluster(slurm_bed.hosts(setup=[WITH_THIS_PYTHON]), slurm_bed.connection)

    record = lab.train(shipped(lab, "resnet"), TWO_NODES | {"steps": 80})

    assert (record.state, record.error) == ("succeeded", None)
    assert record.metrics["accuracy"] > 0.9
    assert (record.checkpoint.format, record.checkpoint.step) == ("torch_distributed", 80)
    assert sorted(record.checkpoint.files) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert "network.6.weight" in FileSystemReader(record.checkpoint.path).read_metadata().state_dict_metadata


@pytest.mark.soak
def test_bert_learns_masked_words_on_two_slurm_nodes(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(setup=[WITH_THIS_PYTHON]), slurm_bed.connection)

    record = lab.train(shipped(lab, "bert-mlm"), TWO_NODES | {"steps": 120})

    assert (record.state, record.error) == ("succeeded", None)
    (_, first), *_, (_, last) = read_curves(lab.run)["loss"]
    assert last < first - 1
    assert (record.checkpoint.format, record.checkpoint.step) == ("huggingface", 120)
    assert {"optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= record.checkpoint.files.keys()
    weights = load_file(Path(record.checkpoint.path, "model.safetensors"))
    assert weights["bert.embeddings.position_embeddings.weight"].shape == (32, 64)


@pytest.mark.parametrize("kind", ["slurm", "hosts"])
def test_four_mpi_ranks_on_two_nodes_reach_the_weights_of_one_process(lab, slurm_bed, kind):
    lab.cluster(getattr(slurm_bed, kind)(setup=[WITH_THIS_PYTHON]), slurm_bed.connection)

    record = lab.train(shipped(lab, "mpi-regression"), {"nodes": 2, "steps": 100})

    assert (record.state, record.error) == ("succeeded", None)
    assert record.metrics["accuracy"] > 0.9
    assert len({lab.output(rank=rank).split()[5] for rank in range(4)}) == 2
    examples = REPOSITORY / "examples"
    alone = [BIN / "python", examples / "mpi_regression/train.py", "--data", examples / "data/digits.csv"]
    output_of(*alone, "--output", lab.folder, "--steps", 50)
    output_of(*alone, "--output", lab.folder, "--steps", 100, "--resume", lab.folder / "step-50.safetensors")
    wanted = load_file(lab.folder / "step-100.safetensors")["weights"]
    np.testing.assert_allclose(load_file(record.checkpoint.path)["weights"], wanted, atol=1e-9)

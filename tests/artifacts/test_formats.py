"""Every checkpoint format: found by itself, and refused when torn.

torch, safetensors and transformers write their own files here, and tests/frameworks has more. The rest are doubles
of the layout.
"""

import os
import struct
import warnings

import pytest
import torch
from safetensors.torch import save_file

from tests.workloads.inspector import cut, without

STEPS = (9, 10)
STATE = {"layer.weight": torch.ones(20, 20), "layer.bias": torch.zeros(20)}
INDEX_DOUBLE = bytes(40) + struct.pack("<Q", 0xDB4775248B80FB57)


def write(folder, *names, data=b"content", mode=0o644):
    """Files named *.pt are real."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(STATE, path) if name.endswith((".pt", ".pth")) else path.write_bytes(data)
        path.chmod(mode)


@pytest.mark.parametrize("name", ["step-{}.pt", "model_{}.pth", "epoch=3-step={}.ckpt", "checkpoint_{}.pth.tar"])
def test_torch_files_are_found_and_refused_when_cut(tmp_path, inspector, name):
    for step in STEPS:
        torch.save(STATE, tmp_path / name.format(step))

    assert inspector.complete(tmp_path) == [("torch", name.format(9)), ("torch", name.format(10))]
    inspector.assert_needs_every_byte(tmp_path, name.format(10))


def test_a_zip_inside_a_cut_torch_file_does_not_make_it_whole(tmp_path, inspector):
    write(tmp_path, "inner.pt")
    inner = (tmp_path / "inner.pt").read_bytes()
    (tmp_path / "inner.pt").unlink()
    torch.save(torch.tensor(list(inner), dtype=torch.uint8), path := tmp_path / "step-1.pt")

    with cut(path, path.read_bytes().index(inner) + len(inner) + 5):
        assert inspector.complete(tmp_path) == []


def test_files_that_no_agent_saw_appear_are_ordered_by_their_time(tmp_path, inspector):
    for age, name in enumerate(("best.pt", "last.pt")):
        write(tmp_path, name)
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))

    assert inspector.complete(tmp_path) == [("torch", "last.pt"), ("torch", "best.pt")]


def test_a_step_needs_the_file_of_every_rank(tmp_path, inspector):
    write(tmp_path, "step-9-rank0.pt", "step-9-rank1.pt", "step-10-rank0.pt")

    assert inspector.complete(tmp_path, 2) == [("torch", "step-9-rank0.pt")]


def test_safetensors_files_are_found_and_refused_when_cut(tmp_path, inspector):
    for step in STEPS:
        save_file(STATE, tmp_path / f"step-{step}.safetensors", metadata={"step": str(step)})

    assert inspector.complete(tmp_path) == [("safetensors", f"step-{step}.safetensors") for step in (9, 10)]
    inspector.assert_needs_every_byte(tmp_path, "step-10.safetensors")


def test_torch_distributed_needs_its_metadata_and_every_shard_whole(tmp_path, inspector):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        for step in STEPS:
            dcp.save(STATE, storage_writer=dcp.FileSystemWriter(tmp_path / f"step-{step}", thread_count=2))
    earlier, newest = ("torch_distributed", "step-9"), ("torch_distributed", "step-10")

    assert inspector.complete(tmp_path) == [earlier, newest]
    for name in (".metadata", "__0_0.distcp", "__0_1.distcp"):
        inspector.assert_needs_every_byte(tmp_path, f"step-10/{name}")
        with without(tmp_path / "step-10" / name):
            assert inspector.complete(tmp_path) == [earlier]
    metadata = tmp_path / "step-10/.metadata"
    with cut(metadata, metadata.read_bytes().rindex(b".distcp") + 1):
        assert inspector.complete(tmp_path) == [earlier]


@pytest.fixture
def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8, "vocab_size": 8}
    return BertForMaskedLM(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))


def test_a_trainers_folders_need_their_state_and_whole_files(tmp_path, inspector, bert):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(tmp_path, max_steps=10, save_steps=9, use_cpu=True, report_to="none")
    Trainer(bert, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
    earlier, newest = ("huggingface", "checkpoint-9"), ("huggingface", "checkpoint-10")
    state = tmp_path / "checkpoint-10/trainer_state.json"

    assert inspector.complete(tmp_path) == [earlier, newest]
    for name in ("model.safetensors", "optimizer.pt", "rng_state.pth"):
        inspector.assert_needs_every_byte(tmp_path, f"checkpoint-10/{name}")
    with cut(state, state.stat().st_size // 2):
        assert inspector.complete(tmp_path) == [earlier]
    with without(state):
        assert inspector.complete(tmp_path) == [earlier]
    write(tmp_path, "checkpoint-9/rng_state_0.pth", "checkpoint-9/rng_state_1.pth", "checkpoint-10/rng_state_0.pth")
    assert inspector.complete(tmp_path, 2) == [earlier]


def test_a_model_saved_in_parts_is_one_checkpoint_that_needs_them_all(tmp_path, inspector, bert):
    bert.save_pretrained(tmp_path / "final", max_shard_size=1000)
    first, _, *_ = sorted(tmp_path.glob("final/model-*.safetensors"))

    assert inspector.complete(tmp_path) == [("safetensors", "final")]
    with without(first):
        assert inspector.complete(tmp_path) == []


def deepspeed_double(folder, step):
    shards = [f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
    write(folder / f"global_step{step}", "mp_rank_00_model_states.pt", *shards)
    write(folder, "latest", data=b"global_step%d" % step)


def megatron_double(folder, step):
    write(folder / f"iter_{step:07}", "mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt")
    write(folder, "latest_checkpointed_iteration.txt", data=b"%d\n" % step)


def tensorflow_double(folder, step):
    write(folder, *(f"model.ckpt-{step}.{end}" for end in ("meta", "data-00000-of-00002", "data-00001-of-00002")))
    write(folder, f"model.ckpt-{step}.index", data=INDEX_DOUBLE)


def mindspore_double(folder, step):
    write(folder, *(f"rank{rank}/net-1_{step}.ckpt" for rank in (0, 1)), data=b"\x0a\x03abc" * 2, mode=0o400)


def oneflow_double(folder, step):
    write(folder / f"snapshot_epoch_{step}", "conv1-weight/out", "conv1-weight/meta")
    write(folder / f"snapshot_epoch_{step}", "snapshot_done", data=b"")


def orbax_double(folder, step):
    write(folder / str(step), "default/manifest.ocdbt", "commit_success.txt")
    write(folder / str(step), "_CHECKPOINT_METADATA", data=b'{"commit_timestamp_nsecs": null}')


DOUBLES = {
    "deepspeed": (deepspeed_double, "global_step{}"),
    "megatron": (megatron_double, "iter_{:07}"),
    "tensorflow": (tensorflow_double, "model.ckpt-{}"),
    "mindspore": (mindspore_double, "rank0/net-1_{}.ckpt"),
    "oneflow": (oneflow_double, "snapshot_epoch_{}"),
    "orbax": (orbax_double, "{}"),
}


def lay_out(folder, format):
    double, path = DOUBLES[format]
    for step in STEPS:
        double(folder, step)
    return [(format, path.format(step)) for step in (9, 10)]


@pytest.mark.parametrize("format", DOUBLES)
def test_a_layout_double_is_found_and_ordered_with_or_without_its_name(tmp_path, inspector, format):
    wanted = lay_out(tmp_path, format)
    write(tmp_path, "events.out.tfevents.1", "logs/1/train.log")

    assert inspector.complete(tmp_path, 2) == wanted
    (tmp_path / "logs/1/train.log").unlink()
    assert inspector.complete(tmp_path, 2, format) == wanted


@pytest.mark.parametrize(
    ("format", "name", "length"),
    [
        ("deepspeed", "global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", None),
        ("deepspeed", "global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", 900),
        ("deepspeed", "global_step10/mp_rank_00_model_states.pt", None),
        ("megatron", "iter_0000010/mp_rank_01/model_optim_rng.pt", 900),
        ("tensorflow", "model.ckpt-10.data-00001-of-00002", None),
        ("tensorflow", "model.ckpt-10.index", None),
        ("tensorflow", "model.ckpt-10.index", 47),
        ("mindspore", "rank1/net-1_10.ckpt", None),
        ("mindspore", "rank1/net-1_10.ckpt", 7),
        ("mindspore", "rank1/net-1_10.ckpt", 5),  # Between two tensors.
        ("oneflow", "snapshot_epoch_10/snapshot_done", None),
        ("orbax", "10/commit_success.txt", None),
    ],
)
def test_a_layout_double_with_a_file_missing_or_cut_is_torn(tmp_path, inspector, format, name, length):
    earlier, _ = lay_out(tmp_path, format)

    with without(tmp_path / name) if length is None else cut(tmp_path / name, length):
        assert inspector.complete(tmp_path, 2) == [earlier]
        assert [torn.step for torn in inspector.inventory(tmp_path, 2).torn] == [10]


def test_a_megatron_double_is_torn_until_its_tracker_reaches_it(tmp_path, inspector):
    earlier, _ = lay_out(tmp_path, "megatron")
    write(tmp_path, "latest_checkpointed_iteration.txt", data=b"9")

    assert inspector.complete(tmp_path, 2) == [earlier]


def test_an_orbax_double_is_torn_under_its_temporary_name(tmp_path, inspector):
    earlier, _ = lay_out(tmp_path, "orbax")
    (tmp_path / "10").rename(tmp_path / "10.orbax-checkpoint-tmp-17")

    assert inspector.complete(tmp_path) == [earlier]


def test_oneflows_last_snapshot_comes_after_the_numbered_doubles(tmp_path, inspector):
    numbered = lay_out(tmp_path, "oneflow")
    oneflow_double(tmp_path, "last")

    assert inspector.complete(tmp_path) == [*numbered, ("oneflow", "snapshot_epoch_last")]


def test_mindspores_safetensors_are_not_taken_for_plain_ones(tmp_path, inspector):
    names = ["net-1_500.safetensors", "net-2_100.safetensors", "net-10_1.safetensors"]
    for name in names:
        save_file(STATE, tmp_path / name)

    assert inspector.complete(tmp_path) == [("mindspore", name) for name in names]


@pytest.mark.parametrize("format", ["auto", "mindspore"])
def test_a_mindspore_double_under_any_name_is_found_once_it_is_read_only(tmp_path, inspector, format):
    write(tmp_path, "final.ckpt", data=b"\x0a\x03abc")
    assert inspector.complete(tmp_path, format=format) == []

    (tmp_path / "final.ckpt").chmod(0o400)
    assert inspector.complete(tmp_path, format=format) == [("mindspore", "final.ckpt")]

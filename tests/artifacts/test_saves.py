"""Which files form a save, which save is the newest and which the result, in layouts as programs write them.

The files in listings/ were recorded from real frameworks that died while saving; tests/frameworks writes them. NeMo,
Megatron-Bridge, verl, and Lightning under DeepSpeed need a GPU, so their layouts here are doubles, from their source.
"""

import io
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save as safetensors_bytes

from trainflow.agent.checkpoints.formats import recognise
from trainflow.agent.checkpoints.reading.probes import Probe
from trainflow.agent.checkpoints.reading.written import Stamp
from trainflow.agent.checkpoints.saves import superseded
from trainflow.spec.keys.results import Checkpoints


def torch_bytes(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


WEIGHTS = torch_bytes({"w": torch.ones(5000)})
CONTENTS = {
    "+optimizer": torch_bytes({"w": torch.ones(5000), "optimizer": {"param_groups": []}}),
    "+tiny": torch_bytes(1),
    "+cut": WEIGHTS[:900],
    "+empty": b"",
    ".safetensors": safetensors_bytes({"w": torch.ones(5000)}),
    ".json": b"{}",
    ".metadata": b"__0_0.distcp b.",
    **dict.fromkeys((".pt", ".pth", ".tar", ".ckpt", ".bin", ".pkl", ".distcp", "+torch"), WEIGHTS),
}
CLOCK = itertools.count(10**9)


def write(folder, files):
    """In order. NAME:=TEXT is a text. Other contents follow the name's end in CONTENTS, dropped if it has a '+'."""
    for entry in files.split() if isinstance(files, str) else files:
        name, is_text, text = entry.partition(":=")
        content = next((data for end, data in CONTENTS.items() if name.endswith(end)), b"text")
        (path := folder / name.partition("+")[0]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if is_text else content)
        os.utime(path, (moment := next(CLOCK), moment))


def each(names, *folders):
    return [f"{folder}/{name}" for folder in folders for name in names.split()]


RECORDED = {
    "torch": (1, "epoch5_step500.pt", "epoch6_step400.pt"),
    "torch_distributed": (2, "epoch_5", "epoch_6"),
    "transformers_weights": (1, "checkpoint-20", "checkpoint-24"),
    "transformers_optimizer": (1, "checkpoint-20", "checkpoint-24"),
    "accelerate": (2, "epoch_5", "epoch_6"),
    "accelerate_deepspeed": (1, "epoch_5", "epoch_6"),
    "accelerate_fsdp": (2, "epoch_5", "epoch_6"),
    "deepspeed": (2, "global_step20", "global_step24"),
    "keras": (1, "05-0.2519.keras", "06-0.4750.keras"),
    "keras_weights": (1, "05-0.2519.weights.h5", "06-0.4750.weights.h5"),
    "orbax": (1, "5", "6.orbax-checkpoint-tmp"),
}


@pytest.mark.parametrize("name", RECORDED)
def test_of_what_a_real_framework_left_when_it_died_the_last_save_is_torn_and_the_one_before_whole(name):
    world_size, whole, torn = RECORDED[name]
    files = json.loads((Path(__file__).parent / f"listings/{name}.json").read_text())
    stamps = {path: Stamp(size, 0, 0, 0, 1, seconds) for path, (size, seconds, *_) in files.items()}

    found = recognise(stamps, {path: Probe(*facts[2:]) for path, facts in files.items()}, Checkpoints(), world_size)

    *_, before, last = sorted((save for save in found if save.role == "state"), key=lambda save: save.order)
    assert (before.path, before.flaw, before.doubt, last.path, bool(last.flaw)) == (whole, None, None, torn, True)
    assert set(before.files) == {path for path in files if f"{path}/".startswith(f"{whole}/")}


@pytest.mark.parametrize(
    ("files", "newest", "result"),
    [
        ("epoch1_step900.pt epoch2_step300.pt", "epoch2_step300.pt", None),
        ("epoch_1/step_900.pt epoch_2/step_300.pt", "epoch_2/step_300.pt", None),
        ("model_0.93.pt model_0.41.pt", "model_0.41.pt", None),
        ("model_1024.pt model_512.pt", "model_512.pt", None),
        ("epoch=0-step=300.ckpt hpc_ckpt_1.ckpt", "hpc_ckpt_1.ckpt", None),
        ("step-300.pt last.pt", "last.pt", None),
        ("model_20240101_7+torch net.pkl", "net.pkl", None),
        ("checkpoint.pth.tar mb0.pth+tiny mb1.pth+tiny", "checkpoint.pth.tar", None),
        ("model.pt test_predictions.pt samples_step9.pt", "model.pt", None),
        ("step-1.pt step-2.pt.tmp", "step-1.pt", None),
        ("checkpoint.pth.tar model_best.pth.tar", "checkpoint.pth.tar", "model_best.pth.tar"),
        ("exp/weights/best.pt exp/weights/last.pt", "exp/weights/last.pt", "exp/weights/best.pt"),
        ("epochs_10/best.pt epochs_10/last.pt", "epochs_10/last.pt", "epochs_10/best.pt"),
        ("best/model.pt last/model.pt last/optimizer.pt", "last", "best"),
        ("step-1.pt final.pt step-2.pt", "step-2.pt", "final.pt"),
        ("ckpt_9.pt+optimizer mnist_cnn.pt", "ckpt_9.pt", "mnist_cnn.pt"),
        ("init/config.json init/model.safetensors step-1.pt", "step-1.pt", None),
        ("step-1.pt config.json adapter_model.safetensors", "step-1.pt", ""),
        ("step-1.pt sd/model_index.json sd/unet/config.json sd/unet/model.safetensors", "step-1.pt", "sd"),
        ("mlruns/0/ab/checkpoints/epoch=0-step=5.ckpt", "mlruns/0/ab/checkpoints/epoch=0-step=5.ckpt", None),
        ("checkpoints/model.pt checkpoints/optimizer.pt", "checkpoints/model.pt", None),
        ("zeta/model.pt zeta/optimizer.pt alpha/model.pt alpha/optimizer.pt", "alpha", None),
        ("zeta/model.pt zeta/optimizer.pt alpha/model.pt", "zeta", None),
        ("G_100.pth D_100.pth G_200.pth D_200.pth G_300.pth", "D_200.pth", None),
        ("epoch_1/model.pt epoch_1/meta.txt epoch_2/meta.txt", "epoch_1", None),
        ("s_1/model.pt s_1/optimizer.bin s_2/model.pt s_2/optimizer.bin+empty", "s_1", None),
        ("step_1/model.pt step_1/state.raw step_2/model.pt step_2/state.raw+empty", "step_1", None),
        ("step-1-rank0.pt step-2-rank0.pt", "step-2-rank0.pt", None),
        (each("config.json model.safetensors", "checkpoint-1", "checkpoint-2"), "checkpoint-2", None),
        ("step-1.pt final.pt step-2.pt step-3.pt", "step-3.pt", "final.pt"),  # A copy of an earlier one.
        ("stage1_final.pt step-1.pt", "step-1.pt", None),
        ("pre/step-1.pt pre/best.pt tune/step-1.pt", "tune/step-1.pt", None),
        ("ckpt_9.pt+optimizer lora.pt+tiny", "ckpt_9.pt", "lora.pt"),
        ("learned_embeds.safetensors", "learned_embeds.safetensors", None),
        ("train_state.pt", "train_state.pt", None),
        ("opt-125m.pt", "opt-125m.pt", None),
        ("fold-1-of-5.pt", "fold-1-of-5.pt", None),
        ("netG.pth netD.pth", "netG.pth", None),
        ("global_step1/model.pt global_step2/model.pt", "global_step2", None),
        ("iter_0000010/model.pt iter_0000020/model.pt", "iter_0000020", None),  # With no tracker, it is not Megatron.
        # An in-place save_state that died between two files.
        (each("optimizer.bin random_states_0.pkl model.safetensors", "state"), None, None),
    ],
)
def test_the_newest_resume_point_and_the_result(tmp_path, inspector, files, newest, result):
    write(tmp_path, files)
    assert inspector.choice(tmp_path, 2) == (newest, newest if result is None else result)


def test_the_final_model_is_the_result_unless_the_goal_is_judged_by_its_best(tmp_path, inspector):
    write(tmp_path, "best_loss.pt best_acc.pt last.pt final.pt")

    def result(**metric):
        return inspector.choice(tmp_path, metrics={"val_loss": {"pattern": "(x)", "goal": "min", **metric}})[1]

    assert (result(), result(use="best")) == ("final.pt", "best_loss.pt")


@pytest.mark.parametrize("name", ["val_loss", "val/loss"])
def test_scores_in_lightnings_names_rank_its_files_of_weights_alone(tmp_path, inspector, name):
    write(tmp_path, [f"epoch={epoch}-{name}={loss}.ckpt" for epoch, loss in enumerate((0.31, 0.12, 0.25))])
    metrics = {"loss": {"pattern": rf"{name} (\S+)", "goal": "min"}}
    assert inspector.choice(tmp_path, metrics=metrics) == (f"epoch=2-{name}=0.25.ckpt", f"epoch=1-{name}=0.12.ckpt")


def test_the_networks_of_one_model_are_one_save(tmp_path, inspector):
    write(tmp_path, "best_encoder.pt best_decoder.pt")
    (save,) = inspector.inventory(tmp_path).complete
    assert set(save.files) == {"best_encoder.pt", "best_decoder.pt"}


def test_a_report_that_is_cut_short_does_not_spoil_a_save_after_exit_zero(tmp_path, inspector):
    write(tmp_path, ["step-1/model.pt", "step-1/timings.json:=[1,"])
    assert [bool(inspector.inventory(tmp_path, finished=done).torn) for done in (False, True)] == [True, False]


def test_a_pattern_or_a_pointer_gives_the_step_whatever_was_written_last(tmp_path, inspector):
    write(tmp_path / "a", "s-10.pt s-9.pt")
    write(tmp_path / "b", [*each("mp_rank_00_model_states.pt", "global_step10"), "latest:=global_step10"])
    write(tmp_path / "b", each("mp_rank_00_model_states.pt", "global_step9"))

    assert inspector.choice(tmp_path / "a")[0] == "s-9.pt"
    assert inspector.choice(tmp_path / "a", checkpoints={"pattern": "s-{step}.pt"})[0] == "s-10.pt"
    assert inspector.choice(tmp_path / "b")[0] == "global_step10"


@pytest.mark.parametrize(
    ("files", "dropped"),
    [
        ("step-2.pt step-1.pt best.pt final.pt", ["step-2.pt"]),
        ("fold1_epoch1.pt fold1_epoch2.pt fold2_epoch1.pt", ["fold1_epoch1.pt"]),
        ("epoch1_acc0.91.pt epoch2_acc0.85.pt", []),
        ("model_128.pt model_256.pt model_batch32.pt model_batch64.pt", []),
        ("checkpoint_0.pt checkpoint_1.pt", []),  # Of two ranks.
        ("model.pt samples_step1.pt samples_step2.pt", []),
        ("step-1.pt step-2.pt+cut", []),
        ("model_epochs=5.pt model_epochs=10.pt", []),
        ("epoch=0-step=5.ckpt epoch=1-step=9.ckpt", []),  # Lightning's best few, with save_weights_only.
        ("epoch=0-step=5.ckpt+optimizer epoch=1-step=9.ckpt+optimizer", ["epoch=0-step=5.ckpt"]),
    ],
)
def test_only_a_later_whole_save_of_the_same_series_supersedes_one(tmp_path, inspector, files, dropped):
    write(tmp_path, files)
    found = inspector.inventory(tmp_path, 2)
    assert [save.name for save in superseded(found.complete, found.torn)] == dropped


DCP = "__0_0.distcp .metadata"
ZERO = "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt zero_pp_rank_1_mp_rank_00_optim_states.pt"
SHARDS = " ".join(
    f"{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "optim", "extra_state") for rank in (0, 1)
)
FOLDERS = {
    "NeMo 2": (
        "gpt--val_loss=1.25-step={}-last",
        [*each(f"common.pt {DCP} metadata.json", "weights"), *each("io.json model.yaml", "context")],
    ),
    "Lightning under DeepSpeed": ("epoch=0-step={}.ckpt", [*each(ZERO, "checkpoint"), "latest:=checkpoint"]),
    "Lightning under FSDP": ("epoch=0-step={}.ckpt", [*DCP.split(), "meta.pt"]),
    "a Trainer under DeepSpeed": (
        "checkpoint-{}",
        ["config.json", *each(ZERO, "global_step{}"), "latest:=global_step{}", "trainer_state.json"],
    ),
    "verl": ("global_step_{}", [*each(f"{SHARDS} huggingface/config.json", "actor", "critic"), "data.pt"]),
    "diffusers": (
        "checkpoint-{}",
        [*each("config.json diffusion_pytorch_model.safetensors", "unet"), "optimizer.bin", "random_states_0.pkl"],
    ),
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_a_folder_double_is_one_save_and_is_torn_until_its_last_file(tmp_path, inspector, layout):
    pattern, names = FOLDERS[layout]
    first, second = ([f"{pattern}/{name}".replace("{}", step) for name in names] for step in ("20", "40"))
    write(tmp_path, first)

    for name in second:
        assert inspector.choice(tmp_path, 2)[0] == pattern.format(20), f"before {name}"
        write(tmp_path, [name])

    newest = max(inspector.inventory(tmp_path, 2).complete, key=lambda save: save.order)
    assert (newest.name, newest.step) == (pattern.format(40), 40)
    assert set(newest.files) == {name.partition(":=")[0] for name in second}


def test_a_nemo_double_is_torn_while_it_is_marked_unfinished(tmp_path, inspector):
    write(tmp_path, [*each(f"{DCP}", "m-step=9/weights"), "m-step=9/context/io.json", "m-step=9-unfinished+empty"])
    assert [save.flaw for save in inspector.inventory(tmp_path).torn] == ["NeMo has marked it unfinished"]


def test_a_megatron_bridge_double_goes_by_its_train_state(tmp_path, inspector):
    write(tmp_path, each(f"{DCP} train_state.pt run_config.yaml", "iter_0000010", "iter_0000020"))
    for step in (10, 20):
        torch.save({"step": torch.tensor(step)}, tmp_path / "latest_train_state.pt")
        assert inspector.choice(tmp_path) == (f"iter_{step:07}",) * 2


def test_a_tracker_that_was_cut_while_it_moved_does_not_spoil_the_earlier_saves(tmp_path, inspector):
    write(tmp_path, [*each(DCP, "iter_0000010", "iter_0000020"), "latest_checkpointed_iteration.txt+empty"])
    assert inspector.choice(tmp_path)[0] == "iter_0000010"


WORDS = st.sampled_from(["step", "epoch", "model", "ckpt", "hpc_ckpt", "last", "run", "net", "acc", "x", "Größe"])
NUMBERS = st.one_of(st.just(""), st.integers(0, 2000).map(str), st.integers(0, 99).map("0.{}".format))
STEMS = st.lists(st.tuples(WORDS, st.sampled_from(["", "-", "_", "="]), NUMBERS).map("".join), min_size=1, max_size=2)
ENCODINGS = [
    (".pt", WEIGHTS),
    (".ckpt", WEIGHTS),
    (".pth", torch_bytes({"w": torch.ones(5000)}, _use_new_zipfile_serialization=False)),
    (".safetensors", CONTENTS[".safetensors"]),
]
SHAPES = [[""], ["/model", "/optimizer"]]


@given(
    stems=st.lists(STEMS.map("_".join), min_size=2, max_size=5, unique_by=str.lower),
    encoding=st.sampled_from(ENCODINGS),
    shape=st.sampled_from(SHAPES),
    written=st.floats(0, 1),
)
def test_any_order_of_saves_under_any_names_cut_at_any_byte_yields_the_last_whole_one(
    tmp_path_factory, inspector, stems, encoding, shape, written
):
    folder, (suffix, content) = tmp_path_factory.mktemp("saves"), encoding
    # A folder with one of these names is where saves are put, and no save.
    stems = [f"{stem}_a" if stem in ("model", "ckpt") else stem for stem in stems]
    size = len(content) * len(shape)
    room = size * (len(stems) - 1) + (cut := int(written * size))
    for stem, part in itertools.product(stems, shape):
        if room >= 0:
            (path := folder / f"{stem}{part}{suffix}").parent.mkdir(exist_ok=True)
            path.write_bytes(content[:room])
            os.utime(path, (moment := next(CLOCK), moment))
        room -= len(content) + (room == len(content))  # Dying between two files leaves none of the second.

    last_whole = stems[-1 if cut == size else -2]
    assert inspector.choice(folder)[0] == (last_whole if len(shape) > 1 else last_whole + suffix)
    shutil.rmtree(folder)

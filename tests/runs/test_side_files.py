"""All that a program left comes back or is listed, and gc loses none of it unasked."""

import json
from pathlib import Path

import pytest

from tests.runs.programs import saving
from trainflow.admin.gc import clean_up
from trainflow.runs.steps import collect


def stored(record):
    """The names of all files in the run's checkpoints/ and files/."""
    folders = (Path(record.directory, name) for name in ("checkpoints", "files"))
    return sorted(path.name for folder in folders for path in folder.rglob("*") if path.is_file())


def gc(lab, dry_run=False, force=False):
    (sweep,) = clean_up(lab.run.workspace().backend, [lab.run.store], lab.project.has_model, 0, False, dry_run, force)
    return sweep


@pytest.mark.parametrize(("ending", "state"), [("", "succeeded"), ("sys.exit(1)", "failed")])
def test_keep_thins_only_the_series_and_everything_else_comes_back(lab, ending, state):
    others = ["best.pt", "final.pt", "runs/events.out.tfevents.1", "tokenizer.model"]
    then = f"save(workdir + '/plots/curve.png', ''); save(workdir + '/../notes.txt', ''); {ending}"
    program = saving("step-1.pt", *others[:1], "step-2.pt", *others[1:], then=then)

    record = lab.train(program=program, checkpoints="auto", recovery={"restarts": 0})

    assert (record.state, record.left, record.checkpoint.name, record.result.name) == (
        state,
        {},
        "step-2.pt",
        "best.pt",
    )
    assert stored(record) == sorted(["step-2.pt", "curve.png", "notes.txt", *(Path(name).name for name in others)])
    assert {"workdir/plots/curve.png", "output_dir/final.pt", "other/notes.txt"} < record.files.keys()
    assert gc(lab).losses == {record.run_id: f"1 superseded checkpoint ({record.checkpoint.bytes} B)"}


def test_the_code_what_setup_installed_caches_credentials_and_ignored_files_are_no_output(lab):
    lab.write("code/model/pretrained/step-9.pt", b"PK")
    litter = ["__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/x.pth", ".netrc", "features/step-3.pt"]
    program = saving(then=f"os.chdir(workdir)\nfor name in {[*litter, 'ckpt/step-1.pt']}: save(name, name)")
    setup = "echo base >base.pt; echo frozen >{{ output_dir }}/packages.txt"

    record = lab.train(program=program, setup=setup, checkpoints="auto", collect={"ignore": "features/"})

    assert (record.state, record.checkpoint.name) == ("succeeded", "ckpt/step-1.pt")
    assert stored(record) == ["packages.txt", "step-1.pt"]


def test_weights_under_the_working_directory_are_a_result_but_are_not_offered_to_resume_from(lab):
    then = (
        "print('given', [resume_from]); save(workdir + '/mnist_cnn.pt', ''); attempt == 1 and os.kill(os.getpid(), 9)"
    )
    record = lab.train(program=saving(then=then), checkpoints="auto")
    assert (record.state, record.result.name, lab.output().count("given ['']")) == ("succeeded", "mnist_cnn.pt", 2)


@pytest.mark.parametrize("name", ["pretrained/resnet.pth", "resnet18-f37072fd.pth"])
def test_a_download_under_the_working_directory_does_not_pass_for_the_runs_model(lab, name):
    record = lab.train(program=saving(then=f"save(workdir + '/{name}', '')"), checkpoints="auto")
    assert (record.state, record.result) == ("failed", None)


def test_a_download_beside_the_code_gives_way_to_the_best_model_further_down(lab):
    names = ["yolov8n.pt", "runs/detect/train/weights/best.pt", "runs/detect/train/weights/last.pt"]
    record = lab.train(
        program=saving(then=f"os.chdir(workdir)\nfor name in {names}: save(name, name)"), checkpoints="auto"
    )
    assert [record.result.name, record.checkpoint.name] == names[1:]


def test_what_is_saved_into_a_folder_from_the_hub_comes_back_without_what_was_downloaded(lab):
    download = ["base/pytorch_model.bin", "base/.cache/huggingface/download/pytorch_model.bin.metadata"]
    assert stored(lab.train(program=saving(*download, "base/tuned.pt"), checkpoints="auto")) == ["tuned.pt"]


def test_samples_and_reports_in_a_superseded_folder_come_back(lab):
    program = saving("step-1/model.pt", "step-1/sample.png", "step-1/eval.csv", "step-2/model.pt")
    record = lab.train(program=program, checkpoints="auto")
    assert set(record.files) == {"output_dir/step-1/sample.png", "output_dir/step-1/eval.csv"}


def test_beyond_the_size_files_are_listed_and_gc_keeps_them_until_they_are_fetched(lab):
    program = saving("last.pt", "small.txt", then="save('best.pt', 'w' * 9000); save('big.dat', 'x' * 5000)")
    record = lab.train(program=program, checkpoints="auto", collect={"max_size": "2Ki"})
    big = Path(lab.run.workspace().folder.output, "big.dat")

    assert (record.state, stored(record)) == ("succeeded", ["best.pt", "last.pt", "small.txt"])
    assert record.left == {str(big): big.stat().st_size}
    assert "beyond the limit of 2.0 KiB (collect.max_size)" in record.warnings[0]
    assert f"kept {record.run_id}: the store lacks output_dir/big.dat (5.0 KiB)" in lab.cli("gc", "local").stdout
    rehearsal = lab.cli("gc", "local", "--dry-run", "--force").stdout
    assert (f"would remove {record.run_id}, losing output_dir/big.dat" in rehearsal, big.exists()) == (True, True)

    record = json.loads(lab.cli("collect", record.run_id, "--all", "--json").stdout)

    assert (record["left"], record["warnings"]) == ({}, [])
    assert Path(record["directory"], "files/output_dir/big.dat").read_bytes() == big.read_bytes()
    assert (gc(lab).losses, big.exists()) == ({record["run_id"]: ""}, False)


def test_gc_keeps_what_an_older_release_left_behind_unless_it_is_forced(lab):
    record = lab.train(program=saving("model.onnx"))
    lab.run.set(files={})

    assert "output_dir/model.onnx" in gc(lab).kept[record.run_id]
    assert "output_dir/model.onnx" in gc(lab, force=True).losses[record.run_id]
    assert "is gone from the cluster" in lab.cli("collect", record.run_id, "--all", status=1).stderr


def test_a_run_whose_last_checkpoint_was_torn_stays_until_gc_is_forced(lab):
    record = lab.train(program=saving("a.pt", then="os.truncate('a.pt', 30)"), checkpoints="auto")
    assert "collecting it failed" in gc(lab).kept[record.run_id]
    assert gc(lab, force=True).losses == {record.run_id: "output_dir/a.pt (torn) (30 B)"}


def test_gc_keeps_a_save_that_was_set_aside_if_nothing_has_replaced_it(lab):
    then = "attempt == 2 and sys.exit(1); save('step-1.pt', ''); os.truncate('step-1.pt', 30); os.kill(os.getpid(), 9)"
    record = lab.train(program=saving(then=then), checkpoints="auto")

    assert "torn/1/step-1.pt (torn)" in gc(lab).kept[record.run_id]
    assert list(collect.collect_the_rest(lab.run).files) == ["torn/1/step-1.pt"]
    assert gc(lab).runs == [record.run_id]


def test_gc_keeps_the_output_of_a_collected_run_whose_copy_in_the_store_is_gone(lab):
    record = lab.train(program=saving("last.pt"), checkpoints="auto")
    lab.run.store.remove(lab.run.path)
    assert "only the cluster has" in gc(lab).kept[record.run_id]

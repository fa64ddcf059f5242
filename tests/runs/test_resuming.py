"""What counts as progress, where a relaunch resumes, and when relaunching ends."""

import zipfile
from pathlib import Path

import pytest
import torch

from tests.lab import targets_in_ci
from tests.runs.programs import saving

KILL = "os.kill(os.getpid(), 9)"


def history(record):
    return [(each.cause, each.resumed_from and Path(each.resumed_from).name) for each in record.attempts]


def test_progress_goes_by_the_order_of_saves_and_not_by_their_numbers(lab):
    then = "save('epoch%d_step%d.pt' % (attempt, 1000 - 300 * attempt), ''); attempt < 3 and sys.exit(1)"
    record = lab.train(program=saving(then=then), checkpoints="auto")
    assert [name for _, name in history(record)] == [None, "epoch1_step700.pt", "epoch2_step400.pt"]


@pytest.mark.parametrize(
    ("name", "ending", "attempts", "said"),
    [
        ("last.pt", KILL, 4, "it has had 4 attempts, which is recovery.max_attempts"),
        ("last.pt", "sys.exit(1)", 2, "2 attempts in a row failed after writing last.pt again"),
        ("step-5.pt", KILL, 3, "2 attempts in a row saved no new checkpoint"),
    ],
)
def test_a_program_that_saves_under_one_name_for_ever_is_not_relaunched_for_ever(lab, name, ending, attempts, said):
    recovery = {"restarts": 1, "max_attempts": 4}
    record = lab.train(program=saving(name, then=ending), checkpoints="auto", recovery=recovery)
    assert (record.state, len(record.attempts), said in record.error) == ("failed", attempts, True)


def test_a_clear_starts_the_count_of_attempts_afresh(lab):
    lab.train(program=saving("last.pt", then=KILL), checkpoints="auto", recovery={"max_attempts": 2})
    assert len(lab.drive(lab.run, generation=1).attempts) == 4


@targets_in_ci("local", "ssh")
def test_a_checkpoint_that_only_the_program_can_see_is_bad_gives_way_to_the_one_before(lab, target):
    then = f"""
        if attempt == 1:
            if os.environ["RANK"] == "0":
                save("step-1.pt", "good"); save("step-2.pt", "bad"); {KILL}
            time.sleep(600)
        print("sees", sorted(name for name in os.listdir() if name < "step-3"))
        assert zipfile.ZipFile(resume_from).read("data") == b"good"
        os.environ["RANK"] == "0" and save("step-3.pt", "good")
    """
    record = lab.train(program=saving(then=then), checkpoints={"keep": 2}, resources={"nodes": target})

    assert history(record) == [("killed", None), ("program_error", "step-2.pt"), ("completed", "step-1.pt")]
    assert lab.output().count("sees ['step-1.pt']") == target
    assert ([save.name for save in record.checkpoints], record.left) == (["step-1.pt", "step-3.pt"], {})


def test_if_the_one_before_fails_too_the_run_stops_and_keeps_its_newest(lab):
    then = f"attempt == 1 or sys.exit(attempt < 4); [save('step-%d.pt' % n, '') for n in (1, 2, 3)]; {KILL}"
    record = lab.train(program=saving(then=then), checkpoints="auto")

    assert history(record)[1:] == [("program_error", "step-3.pt"), ("program_error", "step-2.pt")]
    assert (record.state, record.checkpoint.name, record.left) == ("failed", "step-3.pt", {})
    assert history(lab.drive(lab.run, generation=1))[-1] == ("completed", "step-3.pt")


def test_the_one_before_may_be_an_earlier_version_of_the_same_file(lab):
    then = f"""
        if attempt < 3:
            save("last.pt", ("good", "bad")[attempt - 1]); {KILL}
        assert zipfile.ZipFile(resume_from).read("data") == b"good"
    """
    record = lab.train(program=saving(then=then), checkpoints="auto")
    assert [cause for cause, _ in history(record)] == ["killed", "killed", "program_error", "completed"]
    assert zipfile.ZipFile(record.checkpoint.path).read("data") == b"good"


def test_a_best_model_that_was_torn_by_being_overwritten_is_put_back(lab):
    then = f"""
        save("step-%d.pt" % attempt, "")
        if attempt < 3:
            save("best.pt", "first") if attempt == 1 else os.truncate("best.pt", 30)
            {KILL}
        print("best is", zipfile.ZipFile("best.pt").read("data"))
    """
    record = lab.train(program=saving(then=then), checkpoints="auto")
    assert (record.state, record.result.name, "best is b'first'" in lab.output()) == ("succeeded", "best.pt", True)


def test_a_folder_that_was_half_overwritten_is_not_resumed_from_though_each_file_is_whole(lab):
    then = f"""
        if attempt < 3:
            save("last/model.pt", str(attempt))
            attempt == 1 and save("last/optimizer.pt", "1")
            {KILL}
        print([zipfile.ZipFile("%s/%s.pt" % (resume_from, name)).read("data") for name in ("model", "optimizer")])
    """
    lab.train(program=saving(then=then), checkpoints="auto")
    assert lab.output(rank=0) == "[b'1', b'1']\n"


def test_a_programs_own_note_of_its_last_checkpoint_follows_when_that_one_is_torn(lab):
    then = f"""
        if attempt == 1:
            save("model_1.pth", ""); save("model_2.pth", ""); os.truncate("model_2.pth", 30)
            with open("last_checkpoint", "w") as note:
                note.write("model_2.pth")
            {KILL}
        print(open("last_checkpoint").read())
    """
    lab.train(program=saving(then=then), checkpoints="auto")
    assert lab.output(rank=0) == "model_1.pth\n"


def test_an_empty_folder_of_a_save_that_had_just_begun_is_gone_when_the_program_looks_for_its_latest(lab):
    then = f"print(os.listdir()) if attempt == 2 else (save('step-1/w.pt', ''), os.mkdir('step-2'), {KILL})"
    lab.train(program=saving(then=then), checkpoints="auto")
    assert lab.output(rank=0) == "['step-1']\n"


def test_a_megatron_bridge_doubles_pointers_are_put_back_to_the_whole_save_and_stored_with_it(lab):
    for step in (10, 20):
        torch.save({"step": torch.tensor(step)}, lab.write(f"code/model/state{step}", b""))
    then = f"""
        for step in (10, 20) if attempt == 1 else ():
            save("iter_%07d/model.pt" % step, "")
            for path in ("iter_%07d/train_state.pt" % step, "latest_train_state.pt"):
                shutil.copyfile("%s/state%d" % (workdir, step), path)
        if attempt == 1:
            os.truncate("iter_0000020/model.pt", 30); {KILL}
    """
    record = lab.train(program=saving(then=then), checkpoints="auto")

    assert history(record)[-1] == ("completed", "iter_0000010")
    for folder in (Path(lab.run.workspace().folder.output), Path(record.checkpoint.path).parent):
        assert torch.load(folder / "latest_train_state.pt")["step"] == 10

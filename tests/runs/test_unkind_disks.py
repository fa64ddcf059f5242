"""Files that cannot be read for a moment, that a purge takes, or that another run writes to."""

import os
import shutil
from pathlib import Path

import pytest

from tests.artifacts.test_credentials import web
from tests.beds import eventually
from tests.lab import in_background, targets_in_ci
from tests.runs.test_housekeeping import gc
from trainflow.admin import gc as gc_module
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.steps import collect, stage, train

STEPS = {"pattern": "step-{step}"}


def until_released(lab):
    return f"echo up; until [ -e {lab.folder}/go ]; do sleep .1; done"


def started(lab, **keys):
    run = lab.stage(**{"command": until_released(lab), **keys})
    job = train.advance(run, train.take_over(run, 0)).job
    lab.await_output("up", run)
    return run, job


def causes(record):
    return [attempt.cause for attempt in record.attempts]


@pytest.fixture
def data(lab):
    for name in "abc":
        lab.write(f"set/{name}", name)
    return {"d": "../../set"}


def test_an_io_error_on_the_stop_file_does_not_end_the_job(lab):
    run, job = started(lab, recovery={"lease": "6s"})
    heartbeat = Path(job.folder.heartbeat(0))

    os.symlink("/proc/self/mem", job.folder.stop)  # Reading it gives a real EIO.
    for _ in range(2):
        eventually(lambda before=heartbeat.stat().st_mtime: heartbeat.stat().st_mtime > before)  # noqa: B008
    os.unlink(job.folder.stop)
    lab.write("go", "")

    assert causes(lab.drive(run)) == ["completed"]


@pytest.mark.parametrize("content", [b"", b"\0\0\0"])
@pytest.mark.parametrize("name", ["shown", "stop.json", "diagnosis.json"])
def test_a_file_that_a_crash_left_empty_wedges_nothing(lab, name, content):
    run, job = started(lab)

    Path(job.path, name).write_bytes(content)

    assert causes(in_background(lambda: ending.cancel(run)).result(25)) == ["cancelled"]
    assert collect.collect(run).collected


@targets_in_ci("local", "ssh")
def test_what_a_purge_takes_between_attempts_is_staged_again(lab, target, data):
    command = """
        echo "sees $(cat {{ data.d }}/* train.py)."
        [ $TRAINFLOW_ATTEMPT = 2 ] && exit
        sleep 1; rm -rf {{ data.d }}/b train.py {{ data.d }}/../../contents {{ data.d }}/../*/model.zip; kill -9 $$
    """

    record = lab.train(program="code", command=command, data=data, resources={"nodes": target})

    assert (causes(record), lab.output().count("sees abccode.")) == (["killed", "completed"], 2 * target)


def test_a_job_whose_data_was_purged_while_it_waited_starts_no_rank(lab, data):
    run = lab.stage(command="cat {{ data.d }}/*", data=data)

    Path(run.read().data["d"].path, "b").unlink()

    assert (causes(lab.drive(run)), lab.output(run, rank=0)) == (["data_lost", "completed"], "abc\n")


def test_a_job_whose_code_was_purged_while_it_waited_starts_no_rank(lab, monkeypatch):
    run = lab.stage(program="print('trained')")
    backend, code = run.workspace().backend, run.workspace().folder.code(run.read().code.sha256)
    submit, purges = backend.submit, [Path(code, "train.py")]
    monkeypatch.setattr(backend, "submit", lambda *args: [purges and purges.pop().unlink(), submit(*args)][1])

    assert (causes(lab.drive(run)), lab.output(run, rank=0)) == (["data_lost", "completed"], "trained\n")


def test_code_that_was_purged_while_the_cluster_had_no_room_is_sent_again(lab):
    run = lab.stage(program="print('trained')")

    Path(run.workspace().folder.root.tree(run.read().code.tree), "model.zip").unlink()

    assert causes(lab.drive(run)) == ["data_lost", "completed"]


def test_the_source_of_purged_data_is_waited_for_without_a_worker(lab, monkeypatch):
    with web([]) as server:
        run = lab.stage(command="true", data={"d": f"{server.url}/a"})
    shutil.rmtree(Path(run.read().data["d"].path).parent)
    monkeypatch.setattr("trainflow.runs.retrying.STAGING_SECONDS", 0.1)

    assert in_background(lambda: train.advance(run, train.take_over(run, 0))).result(20).submit_at
    assert "cannot fetch" in run.read().waiting.reason


@pytest.mark.parametrize("lost", ["the journal", "the root"])
def test_checkpoints_outside_the_root_outlive_what_it_loses(lab, lost):
    command = f'[ "$TRAINFLOW_RESUME_FROM" ] || {{ touch {lab.folder}/saves/step-5; kill -9 $$; }}'
    recovery = {"restarts": 1, "in_place": False}
    run = lab.stage(command=command, checkpoints={**STEPS, "path": str(lab.folder / "saves")}, recovery=recovery)
    watch = train.advance(run, owner := train.take_over(run, 0))
    Watcher(watch, lab.credentials).wait()
    if lost == "the journal":
        Path(watch.job.folder.journal).write_text("")
    else:
        ending.conclude(run, run.read().attempts[0], owner)
        shutil.rmtree(run.config.cluster.root)

    train.advance(run, owner)

    assert run.read().attempts[1].resumed_from == f"{lab.folder}/saves/step-5"
    assert lab.drive(run).checkpoint.step == 5


def test_a_run_whose_whole_root_was_purged_resumes_from_the_store(lab, data):
    command = "cat {{ data.d }}/* $TRAINFLOW_RESUME_FROM; echo ' saved' >{{ output_dir }}/step-1"
    command += "; [ $TRAINFLOW_ATTEMPT = 2 ]"
    assert lab.train(program="code", command=command, data=data, checkpoints=STEPS, recovery={"restarts": 0}).error

    shutil.rmtree(lab.run.config.cluster.root)

    assert lab.drive(lab.run, generation=1).error is None
    assert "abc saved" in lab.output()


def test_purged_data_is_not_quietly_replaced_by_other_data(lab, data):
    run = lab.stage(command="cat {{ data.d }}/*", data=data)
    Path(run.read().data["d"].path, "b").unlink()
    lab.write("set/b", "B")

    assert "its source has changed; clear 'stage_data'" in lab.drive(run).error
    stage.stage_data(run)
    assert (lab.drive(run, generation=1).state, lab.output(run, rank=0)) == ("succeeded", "aBc\n")


def test_data_in_place_that_has_lost_files_is_not_trained_on(lab, data):
    in_place = {"d": {"source": str(lab.folder / "set"), "in_place": True}}

    record = lab.train(command="rm {{ data.d }}/b; kill -9 $$", data=in_place)

    assert (causes(record), "has 2 of its 3 files" in record.error) == (["killed"], True)


@pytest.mark.parametrize("change", ["echo x >extra", "rm b", "chmod u+w b; printf B >b", "mkdir cache", "mv b z"])
def test_what_one_run_does_to_its_data_does_not_reach_the_next(lab, data, change):
    assert lab.train(command=f"cd {{{{ data.d }}}}; {change}", data=data).state == "succeeded"

    lab.train(command="cd {{ data.d }}; echo * $(cat *)", data=data)

    assert lab.output(rank=0) == "a b c abc\n"


def test_runs_that_share_a_checkpoint_folder_take_turns_and_keep_to_their_own(lab):
    keys = {"checkpoints": {**STEPS, "path": str(lab.folder / "saves")}}
    first, _ = started(lab, command=f"touch {lab.folder}/saves/step-9; {until_released(lab)}", **keys)

    refused = lab.train(command=f"touch {lab.folder}/saves/step-2", **keys)
    lab.write("go", "")

    assert (refused.attempts, f"run {first.id} saves its checkpoints in" in refused.error) == ([], True)
    assert lab.drive(first).checkpoint.step == 9
    assert lab.drive(lab.run, generation=1).checkpoint.step == 2


def test_a_setup_that_hangs_is_ended_and_tried_again(lab):
    setup = ["echo loading", '[ "$TRAINFLOW_ATTEMPT" = 2 ] || sleep 600']

    record = lab.train(command="true", setup=setup, recovery={"setup_timeout": "3s"})

    assert (causes(record), record.attempts[0].tail) == (["stalled", "completed"], "loading")
    assert "raise recovery.setup_timeout" in record.attempts[0].message


def test_gc_leaves_a_run_that_is_started_again_after_it_was_judged(lab, data, monkeypatch):
    assert lab.train(command="cat {{ data.d }}/*; [ $TRAINFLOW_ATTEMPT = 2 ]", data=data).collected
    judge = gc_module._by_output
    monkeypatch.setattr(gc_module, "_by_output", lambda *args: [judge(*args), train.take_over(lab.run, 1)][0])

    cleanup = gc(lab, lab.run)

    assert (cleanup.kept, cleanup.trees) == ({lab.run.id: "it was started again meanwhile"}, 0)
    assert causes(lab.drive(lab.run, generation=1)) == ["program_error", "completed"]


def test_logs_that_could_not_be_stored_keep_the_run_from_counting_as_collected(lab):
    run = lab.stage(command="echo trained")
    (obstacle := Path(run.read().directory, "logs")).touch()

    record = lab.drive(run)

    assert (record.state, record.collected, run.id in gc(lab, run).kept) == ("succeeded", False, True)
    assert "could not collect the logs" in record.warnings[0]
    obstacle.unlink()
    assert (collect.collect(run).collected, run.read().warnings, lab.output(run, rank=0)) == (True, [], "trained\n")


def test_a_hand_written_dags_purged_data_names_the_task_to_clear(lab, data):
    staged = lab.stage(command="true", data=data).read().data
    run = lab.stage(command="true", data={"d": {"source": staged["d"].path, "in_place": True}})
    run.set(data=staged)
    shutil.rmtree(staged["d"].path)

    with pytest.raises(TrainflowError, match="clear the task that stages it"):
        train.advance(run, train.take_over(run, 0))

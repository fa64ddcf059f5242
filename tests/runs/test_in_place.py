"""Restarts inside one job, while no controller is looking."""

import json
import zipfile

import pytest

from tests.beds import FRAMEWORKS, WITH_THIS_PYTHON, eventually
from tests.lab import processes_of, targets_in_ci
from tests.runs.programs import saving
from tests.workloads.parity import rank_table
from trainflow.report.pages import run_page
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.plan import unused_settings
from trainflow.runs.steps import train

SHARDED = {"pattern": "step-{step}", "complete_when": "done-{rank}"}
# Each attempt saves one step and tears the next. In the first two, the last rank then dies.
THREE_ATTEMPTS = """
    cd "$TRAINFLOW_OUTPUT_DIR"; n=$TRAINFLOW_ATTEMPT
    {% if resume_from %}echo "attempt $n has" $(cat {{ resume_from }}/shard-*) and $(ls -d step-*){% endif %}
    sleep 1; mkdir -p step-$n; echo $n.$RANK >step-$n/shard-$RANK; touch step-$n/done-$RANK
    [ $n = 3 ] && exit
    mkdir -p step-9; echo torn >step-9/shard-$RANK
    [ $RANK = $((WORLD_SIZE - 1)) ] && { sleep 1; kill -9 $$; }
    sleep 600
"""
DIES_ONCE = '[ "$TRAINFLOW_ATTEMPT" != 1 ] || kill -9 $$'
STEPS = {"pattern": "step-{step}"}


def unwatched(lab, **keys):
    """Submit a run, and let no controller see its job until that has ended."""
    run = lab.run = lab.stage(**keys)
    job = train.advance(run, train.take_over(run, 0)).job
    eventually(lambda: ending.is_over(run.workspace().backend, job), 150)
    assert len(run.read().attempts) == 1
    return lab.drive(run)


def assert_one_job(record, *causes):
    assert [attempt.cause for attempt in record.attempts] == list(causes), record.attempts
    assert len({attempt.job_id for attempt in record.attempts}) == 1, record.attempts


def test_the_job_restarts_itself_from_the_newest_whole_checkpoint(lab, target):
    keys = {"resources": {"nodes": target}, "checkpoints": SHARDED, "setup": "echo set up"}

    record = unwatched(lab, command=THREE_ATTEMPTS, **keys)

    assert_one_job(record, "killed", "killed", "completed")
    assert (record.state, record.checkpoint.step, record.attempts[1].failed_rank) == ("succeeded", 3, target - 1)
    assert [(each.resumed_from or "")[-6:] for each in record.attempts] == ["", "step-1", "step-2"]
    assert lab.output().count("] set up") == target
    for number, folders in ((2, "step-1"), (3, "step-1 step-2")):
        shards = " ".join(f"{number - 1}.{rank}" for rank in range(target))
        for rank in range(target):
            log = lab.run.store.read(f"{lab.run.path}/logs/attempt-{number}/rank-{rank}.log").decode()
            assert log.startswith(f"attempt {number} has {shards} and {folders}\n")
    assert "restarted in place" in run_page(lab.run)
    eventually(lambda: not processes_of(record.run_id))


@targets_in_ci("slurm")
@pytest.mark.parametrize("launcher", ["torchrun", "mpi", "nodes", "script"])
def test_every_launcher_restarts_in_place(lab, target, launcher):
    command = f'echo "up in $TRAINFLOW_ATTEMPT"; sleep 2; {DIES_ONCE}'
    keys = {"launcher": launcher, "resources": {"nodes": target}, "setup": WITH_THIS_PYTHON}
    assert_one_job(lab.train(command=command, **keys), "killed", "completed")
    assert lab.output().count("up in 2") == (1 if launcher == "script" else target)


@targets_in_ci("local")
def test_ascend_restarts_in_place_with_its_table_and_its_ranks_folders(lab, target):
    table = lab.write("table.json", json.dumps(rank_table(*[range(2)] * target)))
    command = f'test -s "$RANK_TABLE_FILE" && echo "up in $TRAINFLOW_ATTEMPT in $(basename "$PWD")"; {DIES_ONCE}'
    resources = {"nodes": target, "processes_per_node": 2}
    record = lab.train(command=command, launcher={"type": "ascend", "rank_table": str(table)}, resources=resources)
    assert_one_job(record, "killed", "completed")
    for rank in range(2 * target):
        assert f"up in 2 in rank{rank}" in lab.output(rank=rank)


@pytest.mark.frameworks
def test_msrun_restarts_in_place_and_its_ranks_find_each_other_again(lab, target):
    program = """
        import os, mindspore, mindspore.communication as group
        mindspore.set_device("CPU"), group.init()
        attempt = os.environ["TRAINFLOW_ATTEMPT"]
        if (attempt, group.get_rank()) == ("1", 1):
            os.kill(os.getpid(), 9)
        total = mindspore.ops.AllReduce()(mindspore.Tensor([1.0], mindspore.float32))
        print(f"attempt {attempt} counts {int(total[0])}", flush=True)
    """
    keys = {"launcher": "msrun", "resources": {"nodes": target, "processes_per_node": 2 // target}}
    record = lab.train(program=program, command="python train.py", setup=f'export PATH="{FRAMEWORKS}:$PATH"', **keys)
    assert_one_job(record, "killed", "completed")
    assert lab.output().count("attempt 2 counts 2") == 2


def test_tasks_that_a_scripts_own_srun_started_are_gone_before_the_next_attempt(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection)
    command = """
        [ $TRAINFLOW_ATTEMPT = 2 ] && exec srun sh -c 'echo "left: $(pgrep -cx sleep)"'
        srun bash -c 'trap "" TERM; sleep 600' & sleep 2; kill -9 $! $$
    """
    record = lab.train(command=command, launcher="script", resources={"nodes": 2}, recovery={"grace": "1s"})
    assert_one_job(record, "killed", "completed")
    assert lab.output().count("left: 1\n") == 2  # The one that keeps the bed's node up.


def test_what_setup_left_lasts_for_the_job_and_what_a_rank_left_does_not(lab):
    command = f"""
        kill -0 $DAEMON; [ ! -e stray ] || ! kill -0 $(cat stray) || exit 1
        setsid sleep 600 & echo $! >stray; {DIES_ONCE}
    """
    record = lab.train(command=command, setup="sleep 600 >/dev/null 2>&1 & export DAEMON=$!")
    assert_one_job(record, "killed", "completed")
    eventually(lambda: not processes_of(record.run_id))


@pytest.mark.parametrize("name", ["a b; touch hit", "it's $(touch hit)"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_checkpoints_name_stays_text(lab, name, as_list):
    lab.write("code/train.py", saving(f"{name}/step-1.pt", then="print(sys.argv[1:]); attempt > 1 or os.abort()"))
    command = ["python3", "train.py", "{{ resume_from }}"] if as_list else 'python3 train.py "{{ resume_from }}"'
    record = lab.train(command=command, code="../../code", checkpoints="auto")
    assert str([f"{lab.run.workspace().folder.output}/{name}/step-1.pt"]) in lab.output()
    assert (record.state, list(lab.folder.rglob("hit"))) == ("succeeded", [])
    assert bool(record.attempts[1].in_job_of) == ("$" not in name)


def test_a_path_in_a_script_for_another_shell_is_filled_in(lab):
    command = f"touch {{{{ output_dir }}}}/step-1; bash -c 'echo got:{{{{ resume_from or \"none\" }}}}'; {DIES_ONCE}"
    assert_one_job(lab.train(command=command, checkpoints=STEPS), "killed", "completed")
    assert f"got:{lab.run.workspace().folder.output}/step-1\n" in lab.output()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"env": {"FROM": "{{ resume_from[-6:] }}"}}, "a template computes with resume_from"),
        ({"setup": "export FROM=${TRAINFLOW_RESUME_FROM##*/}"}, "'setup' uses the checkpoint's path"),
        ({"setup": "export FROM=$(ls {{ output_dir }})"}, "'setup' may look for checkpoints"),
        ({"setup": "export FROM=step-$((TRAINFLOW_ATTEMPT - 1))"}, "'setup' uses TRAINFLOW_ATTEMPT"),
        ({"env": {"P": "{{ resume_from }}"}, "setup": "export FROM=${P##*/}"}, "'setup' uses the checkpoint's path"),
    ],
)
def test_what_only_a_new_job_can_do_gets_one_and_the_plan_says_why(lab, keys, said):
    command = f'touch "$TRAINFLOW_OUTPUT_DIR/step-1"; echo "from $FROM"; {DIES_ONCE}'
    record = lab.train(command=command, checkpoints=STEPS, **keys)
    assert (record.state, record.attempts[1].in_job_of) == ("succeeded", None)
    assert "from step-1" in lab.output()
    assert said in "".join(unused_settings(lab.run.config))


def test_in_place_can_be_turned_off(lab):
    first, second = lab.train(command=DIES_ONCE, recovery={"in_place": False}).attempts
    assert first.job_id != second.job_id


def test_the_job_counts_restarts_as_the_controller_does(lab):
    record = unwatched(lab, command="kill -9 $$", recovery={"restarts": 2})
    assert_one_job(record, "killed", "killed", "killed")
    assert "3 attempts in a row saved no new checkpoint" in record.error


def test_a_checkpoint_that_cannot_be_resumed_from_gives_way_to_the_one_before(lab):
    then = """
        if attempt == 1:
            save("step-1.pt", "good"), save("step-2.pt", "bad"), os.kill(os.getpid(), 9)
        assert zipfile.ZipFile(resume_from).read("data") == b"good" and not os.path.exists("step-2.pt")
        save("step-3.pt", "last")
    """
    record = unwatched(lab, program=saving(then=then), checkpoints="auto")
    assert_one_job(record, "killed", "program_error", "completed")


@targets_in_ci("local", "ssh")
def test_a_file_that_is_overwritten_and_torn_comes_back_with_no_store_at_hand(lab, target):
    then = """
        if attempt > 1:
            print("found", zipfile.ZipFile(resume_from).read("data").decode())
        time.sleep(1)
        if os.environ["RANK"] == "0":
            open("last.pt", "wb").write(b"PK torn") if attempt == 2 else save("last.pt", str(attempt))
            attempt == 3 or os.kill(os.getpid(), 9)
    """
    record = unwatched(lab, program=saving(then=then), checkpoints="auto", resources={"nodes": target})
    assert_one_job(record, "killed", "killed", "completed")
    assert lab.output().count("found 1") == 2 * target
    assert zipfile.ZipFile(record.checkpoint.path).read("data") == b"3"


def test_a_cancel_reaches_an_attempt_that_the_record_has_not_heard_of(lab):
    run = lab.stage(command=f"{DIES_ONCE}; touch {lab.folder}/second; sleep 600")
    train.advance(run, train.take_over(run, 0))
    eventually((lab.folder / "second").exists)
    assert_one_job(ending.cancel(run), "killed", "cancelled")
    eventually(lambda: not processes_of(run.id))


def test_goodput_splits_the_wall_time(lab):
    command = f"""
        sleep 1; echo step 1 loss 1
        sleep 2; touch $TRAINFLOW_OUTPUT_DIR/step-$TRAINFLOW_ATTEMPT
        sleep 1; {DIES_ONCE}
    """
    record = unwatched(lab, command=command, checkpoints=STEPS, metrics={"loss": r"step (?P<step>\d+) loss (\S+)"})
    found = record.goodput
    assert min(found.start, found.recovery, found.lost) > 0.9
    assert found.training > 4.8
    total = found.queue + found.start + found.training + found.lost + found.recovery
    assert found.ratio == pytest.approx(found.training / total, abs=0.01)
    assert f"Goodput: {100 * found.ratio:.1f}%" in run_page(lab.run)


def test_a_large_jobs_middle_nodes_keep_their_output_and_their_metrics_are_found(lab, crowd):
    command = 'echo "I am $RANK"; [ $RANK != 4 ] || echo loss 7'
    record = lab.train(command=command, resources={"nodes": 9}, metrics={"loss": r"loss (\S+)"})
    assert sorted(line for line in lab.output().splitlines() if "I am" in line) == [
        "[rank 0] I am 0",
        "[rank 8] I am 8",
    ]
    assert (lab.output(rank=4), record.metrics) == ("I am 4\nloss 7\n", {"loss": 7})


def test_goodput_is_in_the_record_while_the_job_goes_on(lab):
    run, result = lab.start(command=f"{DIES_ONCE}; sleep 600")
    assert eventually(lambda: run.read().goodput, 20).ratio == 0
    ending.cancel(run)
    assert_one_job(result.result(60), "killed", "cancelled")

"""What is particular to Slurm, on a real one."""

import json
import os
import re

import pytest

from tests.beds import TOOLS, WITH_THIS_PYTHON, eventually, output_of
from tests.beds.slurm import SlurmBed
from tests.runs.test_recovery import assert_no_line_lost, assert_resumed, start, start_counting
from tests.servers import program
from trainflow.backends.slurm.states import Row, interpret
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.plan import plan, rehearsal
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.steps import train


@pytest.fixture
def bed(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(scratch="/srv/scratch"), slurm_bed.connection)
    return slurm_bed


def job_id(run):
    return eventually(lambda: (attempts := run.read().attempts) and attempts[-1].job_id)


def test_resources_become_directives_and_a_value_cannot_add_one(lab, bed):
    comment = 'it\'s "quoted" \\ # --uid=0 --partition=low hetjob'
    resources = {
        "nodes": 2,
        "processes_per_node": 4,
        "accelerators": "dcu:4",
        "cpus_per_process": 2,
        "memory": "1Gi",
        "time_limit": "26h",
    }
    run = lab.stage(command="true", resources=resources, slurm={"comment": comment, "hold": True, "exclusive": False})
    watch = train.advance(run, train.take_over(run, 0))

    shown = bed.ssh(f"scontrol show job {watch.job.id}")
    ending.cancel(run)

    wanted = [
        "NumNodes=2",
        "NumTasks=8",
        "CPUs/Task=2",
        "gres:dcu:4",
        "MinMemoryNode=1G",
        "TimeLimit=1-02:00:00",
        "Requeue=0",
    ]
    assert [
        text
        for text in (*wanted, "Partition=normal", f"Comment={comment} \n", f"JobName={run.id}-1")
        if text not in shown
    ] == []
    planned = plan(rehearsal(run.config)).files["job.sbatch"]
    assert bed.path(f"{watch.job.path}/job.sbatch").read_text() == planned


@pytest.mark.services
@pytest.mark.parametrize(("launcher", "scratch"), [("ranks", False), ("script", False), ("script", True)])
def test_the_batch_script_passes_shellcheck(lab, launcher, scratch):
    lab.cluster({"type": "slurm", "root": "/it's a/root", "scratch": "/tmp"})
    config = lab.resolve(command="true", launcher=launcher, data={"d": {"source": "x", "scratch": scratch}})
    assert output_of(program("shellcheck"), "-", input=plan(rehearsal(config)).files["job.sbatch"]) == ""


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"slurm": {"partition": "nowhere"}}, "invalid partition specified: nowhere"),
        ({"resources": {"accelerators": "dcu:64"}}, "Requested node configuration is not available"),
        ({"slurm": {"partition": "short"}, "resources": {"time_limit": "2h"}}, "PartitionTimeLimit|PartitionConfig"),
        ({"resources": {"nodes": 9}}, "PartitionNodeLimit|Node count specification invalid|PartitionConfig"),
    ],
)
def test_a_request_that_will_never_be_granted_fails_at_once_in_slurms_words(lab, bed, keys, said):
    try:
        error = lab.train(command="true", **keys).error
        assert bed.ssh(f"squeue -h -n {lab.run.id}-1") == ""
    except TrainflowError as early:
        error = str(early)
    assert re.search(said, error)


def test_the_log_says_which_job_waits_and_why(lab, bed, caplog):
    caplog.set_level("INFO", "trainflow")
    run, result = lab.start(command="true", slurm={"hold": True})
    eventually(lambda: f"job {job_id(run)} is waiting: PENDING (JobHeldUser)" in caplog.text)
    bed.ssh(f"scancel {job_id(run)}")
    assert result.result(60).state == "cancelled"


def test_every_documented_state_is_known_and_no_other_is_guessed_at():
    ended = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"
    alive = "CONFIGURING COMPLETING PENDING RUNNING RESV_DEL_HOLD REQUEUE_FED REQUEUE_HOLD"
    alive += " REQUEUED RESIZING SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED SUSPENDED"
    assert {interpret(Row("1", state, "None")).phase for state in ended.split()} == {"ended"}
    assert {interpret(Row("1", state, "None")).phase for state in alive.split()} == {"queued", "running"}
    assert interpret(Row("1", "HIBERNATING", "None")).phase == "unknown"


def test_jobs_on_one_cluster_share_a_connection_and_a_poll(lab, bed, monkeypatch):
    runs = [lab.stage(command="true", slurm={"hold": True}) for _ in range(4)]
    watchers = [Watcher(train.advance(run, train.take_over(run, 0)), lab.credentials) for run in runs]
    backend, polls = runs[0].workspace().backend, []
    monkeypatch.setattr(backend, "_read_queue", lambda read=backend._read_queue: polls.append(1) or read())

    for watcher in watchers:
        watcher.changed -= 1000
        assert watcher.backend is backend
        assert watcher.poll() > 0

    assert len(polls) == 1
    monkeypatch.undo()
    for run in runs:
        ending.cancel(run)


def test_a_lost_reply_to_sbatch_does_not_start_a_second_job(lab, bed):
    bed.lose_replies_to_sbatch()
    record = lab.train("lost-reply", command="echo trained")
    unheard = bed.path(f"{lab.run.workspace().folder.attempt(1).path}/lost").read_text().strip()
    assert (record.state, record.attempts[0].job_id) == ("succeeded", unheard)
    assert bed.ssh(f"squeue -h -t all -n {record.run_id}-1 -o %i") == unheard


@pytest.mark.parametrize("partition", ["low", "lowcancel"])
def test_a_preempted_job_resumes(lab, bed, partition):
    run, result = start(lab, 2, slurm={"partition": partition, "exclusive": True})
    nodes = bed.ssh(f"squeue -h -j {job_id(run)} -o %N")
    bed.ssh(f"sbatch -w '{nodes}' --exclusive -o /dev/null --wrap 'sleep 1'")
    assert_resumed(lab, result, 2, "preempted")


def test_scancel_gives_the_ranks_time_to_save_and_is_final(lab, bed):
    command = (
        "trap 'trap \"\" TERM; sleep 1; touch $TRAINFLOW_OUTPUT_DIR/step-4; exit 0' TERM; echo up; sleep 600 & wait"
    )
    run, result = lab.start(command=command, checkpoints={"pattern": "step-{step}"}, resources={"nodes": 2})
    lab.await_output("up", run, 2)
    bed.ssh(f"scancel {job_id(run)}")
    record = result.result(90)
    assert (record.state, len(record.attempts), record.checkpoint and record.checkpoint.step) == ("cancelled", 1, 4)


@pytest.mark.soak
def test_a_job_longer_than_the_partitions_limit_goes_on_as_a_chain(lab, bed):
    first = "rm step-1/done-$RANK; trap 'save 1; exit 0' TERM; sleep 600 & wait"
    assert_resumed(
        lab, start(lab, 1, first, slurm={"partition": "short"}, recovery={"grace": "50s"})[1], 1, "time_limit"
    )


def test_running_out_of_memory_is_called_that(lab, bed):
    record = lab.train(
        command="python3 -c \"import time; x = b'x' * (400 << 20); time.sleep(60)\"", resources={"memory": "100M"}
    )
    assert [attempt.cause for attempt in record.attempts] == ["out_of_memory"]


def test_a_script_calls_srun_itself_and_its_tasks_get_the_signal_and_their_scratch(lab, bed):
    lab.write("d.txt", "local copy")
    task = "trap 'sleep 1; echo saved; exit' TERM; echo $(cat $TRAINFLOW_DATA_D) on $(hostname); sleep 600 & wait"
    data = {"d": {"source": "../../d.txt", "scratch": True}}
    run, result = lab.start(command=["srun", "bash", "-c", task], launcher="script", resources={"nodes": 2}, data=data)
    lab.await_output("local copy on", run, 2)
    ending.cancel(run)
    assert result.result(60).state == "cancelled"
    assert lab.output().count("saved") == 2
    eventually(lambda: not list(bed.state.glob(f"*/scratch/trainflow-{run.id}*")))


def test_modules_and_conda_reach_every_rank_on_every_node(lab, bed):
    bed.path("/srv/shared/modules").mkdir(exist_ok=True)
    bed.path("/srv/shared/modules/rocm").write_text("#%Module\nsetenv ROCM_PATH /opt/rocm-[exec hostname]\n")
    setup = [
        "module use /srv/shared/modules",
        "module load rocm",
        f'PATH="$PATH:{TOOLS}/conda/bin"',
        f"conda activate {TOOLS}/services",
    ]
    command = 'test "$ROCM_PATH" = "/opt/rocm-$(hostname)"; command -v weed'
    record = lab.train(command=command, setup=setup, launcher="mpi", resources={"nodes": 2, "processes_per_node": 2})
    assert (record.error, lab.output().count(f"{TOOLS}/services/bin/weed")) == (None, 4)


@pytest.mark.parametrize("kind", ["slurm", "hosts"])
def test_mpich_ranks_reduce_across_nodes(lab, bed, kind):
    lab.cluster(getattr(bed, kind)(), bed.connection)
    source = r"""
        #include <mpi.h>
        #include <stdio.h>
        #include <unistd.h>
        int main() {
            int one = 1, sum;
            MPI_Init(0, 0);
            MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%d\n", sum);
            /* MPICH 4.0 over UCX's TCP can hang in MPI_Finalize under any launcher, unless the ranks are at rest. */
            sleep(1);
            return MPI_Finalize();
        }
    """
    output_of("mpicc.mpich", "-o", lab.write("code/sum", ""), lab.write("sum.c", source))
    launcher = {"type": "mpi", "program": "mpirun.mpich"}
    # The bed's nodes share a kernel but no memory, which UCX would otherwise try.
    record = lab.train(
        code="../../code",
        command="./sum; echo node $TRAINFLOW_NODE_RANK",
        launcher=launcher,
        env={"UCX_TLS": "tcp"},
        resources={"nodes": 2, "processes_per_node": 2},
    )
    assert record.error is None
    assert [lab.output(rank=rank) for rank in range(4)] == [f"4\nnode {rank // 2}\n" for rank in range(4)]


@pytest.mark.parametrize("launcher", ["ranks", "mpi"])
def test_ranks_run_in_the_models_image_under_apptainer(lab, bed, launcher):
    bed.path("/srv/shared/public").mkdir(exist_ok=True)
    bed.path("/srv/shared/public/base.txt").write_text("in-place ")
    lab.cluster(bed.slurm(container="apptainer", setup=f'PATH="$PATH:{TOOLS}/services/bin"'), bed.connection)
    lab.write("d.txt", "staged ")
    data = {"d": "../../d.txt", "base": {"source": "/srv/shared/public/base.txt", "in_place": True}}
    command = 'cat {{ data.d }} {{ data.base }} /etc/image-name; echo " $RANK $TEXT"; touch {{ output_dir }}/step-1'
    keys = {"data": data, "env": {"TEXT": "$(id)"}, "launcher": launcher, "checkpoints": {"pattern": "step-{step}"}}

    record = lab.train(
        command=command, image=str(TOOLS / "rootfs/python"), resources={"nodes": 2, "accelerators": "gpu:1"}, **keys
    )

    assert record.error is None
    assert lab.output(rank=1).endswith("staged in-place python 1 $(id)\n")
    assert "--nv" in plan(rehearsal(lab.run.config)).launch.container.argv


@pytest.mark.soak
def test_airflow_on_the_login_node_needs_no_connection(lab, bed):
    project = f"/srv/shared/{lab.folder.name}-{os.getpid()}"
    script = f"""{WITH_THIS_PYTHON} TRAINFLOW_HOME=/tmp/home-{os.getpid()}
        trainflow init {project} >/dev/null && cd {project} &&
        printf 'type: slurm\\nroot: {project}/root\\n' >configs/clusters/here.yaml &&
        trainflow run example --cluster here --json"""
    record = json.loads(bed.ssh(script))
    assert (record["state"], record["attempts"][0]["job_id"].isdigit()) == ("succeeded", True)


@pytest.mark.parametrize("accounting", ["0", "1"])
def test_the_outcome_is_known_after_slurm_has_forgotten_the_job(lab, main_slurm_bed, accounting):
    with SlurmBed.temporary("forgetful", ACCOUNTING=accounting, MIN_JOB_AGE="2") as own:
        lab.cluster(own.slurm(), own.connection)
        runs = [lab.stage(command=command) for command in ("true", "exit 7", "echo up; sleep 600")]
        jobs = [train.advance(run, train.take_over(run, 0)).job for run in runs]
        lab.await_output("up", runs[2])
        own.ssh(f"scancel {jobs[2].id}")
        eventually(lambda: own.ssh("squeue -h -t all") == "", 150)

        assert ("forgotten" in runs[1].workspace().backend.observe(jobs[1]).detail) == (accounting == "0")
        causes = [[attempt.cause for attempt in lab.drive(run).attempts] for run in runs]

    assert causes == [["completed"], ["program_error"], ["cancelled"]]


@pytest.mark.soak
def test_with_slurmctld_down_the_task_waits_says_so_and_loses_no_line(lab, breakable, caplog):
    lab.cluster(breakable.slurm(), breakable.connection)
    run, result = start_counting(lab, caplog)
    breakable.on("login", "sh", "-c", "kill $(cat /run/slurmctld.pid)")
    eventually(lambda: "the job's state is unknown, so waiting" in caplog.text)
    breakable.on("login", "slurmctld")

    assert_no_line_lost(caplog, result, breakable.path(run.workspace().folder.output))


@pytest.mark.soak
def test_ranks_on_a_node_that_slurm_gave_up_on_stop_before_the_next_attempt(lab, breakable):
    lab.cluster(breakable.slurm(), breakable.connection)
    run, result = start(lab, 1, "while true; do echo alive >>beats; sleep .1; done")
    node = breakable.ssh(f"squeue -h -j {job_id(run)} -o %N")
    breakable.on(node, "sh", "-c", "kill -KILL $(cat /run/slurmd.pid)")

    record = assert_resumed(lab, result, 1, "node_failure")

    last_beat = breakable.path(f"{run.workspace().folder.output}/beats").stat().st_mtime
    assert last_beat < record.attempts[1].submitted_at.timestamp()

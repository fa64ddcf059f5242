"""Slurm as sites run it: what srun gives a task, limits, several partitions and clusters, and users' variables."""

import json
from pathlib import Path

import pytest

from tests.backends.test_slurm import bed, job_id  # noqa: F401
from tests.beds import TOOLS, eventually, output_of
from tests.beds.slurm import SlurmBed
from tests.lab import rank_processes
from tests.runs.test_recovery import assert_resumed, kill, start
from trainflow.runs.attempts import ending
from trainflow.runs.steps import train

# ruff: noqa: F811

SHOW = """
    import json, os
    names = "PROCID LOCALID NODEID GTIDS NTASKS NPROCS NNODES CPUS_PER_TASK"
    names += " NTASKS_PER_NODE TASKS_PER_NODE STEP_NUM_TASKS"
    wanted = ["CUDA_VISIBLE_DEVICES", *("SLURM_" + name for name in names.split())]
    print(json.dumps({name: os.environ.get(name) for name in wanted}))
"""


@pytest.fixture
def accounted(main_slurm_bed):
    """A bed that enforces limits. Its user may have one job at a time."""
    with SlurmBed.temporary("accounted", ACCOUNTING="1", ENFORCE="limits") as own:
        own.open_account()
        own.limit_submitted_jobs(1)
        yield own


@pytest.mark.parametrize(
    "options", [{"gpus-per-task": 1}, {"gres": "gpu:2"}, {"gres": "gpu:2", "gpu-bind": "single:1"}], ids=" ".join
)
def test_a_rank_gets_what_srun_would_have_given_it(lab, bed, options):
    resources = {"nodes": 2, "processes_per_node": 2, "cpus_per_process": 3}
    record = lab.train(program=SHOW, resources=resources, slurm=options)
    flags = " ".join(f"--{name}={value}" for name, value in options.items())
    program, out = f"{lab.run.workspace().folder.code(record.code.sha256)}/train.py", f"/srv/shared/{record.run_id}"

    bed.ssh(f"sbatch --wait -N2 --ntasks-per-node=2 -c3 {flags} -o {out} --wrap 'srun -c3 python3 {program}'")

    assert record.error is None
    by_srun = sorted(map(json.loads, bed.path(out).read_text().splitlines()), key=lambda seen: seen["SLURM_PROCID"])
    assert [json.loads(lab.output(rank=rank)) for rank in range(4)] == by_srun
    assert by_srun[1]["CUDA_VISIBLE_DEVICES"] == ("0,1" if options == {"gres": "gpu:2"} else "1")


@pytest.mark.parametrize(("keys", "threads"), [({}, 3), ({"env": {"OMP_NUM_THREADS": "7"}}, 7)])
def test_omp_num_threads_follows_the_cpus_unless_the_user_sets_it(lab, keys, threads):
    lab.train(command="echo $OMP_NUM_THREADS", resources={"cpus_per_process": 3}, **keys)

    assert lab.output(rank=0) == f"{threads}\n"


def test_a_job_waits_for_the_partition_that_can_take_it(lab, breakable, caplog):
    caplog.set_level("INFO", "trainflow")
    lab.cluster(breakable.slurm(), breakable.connection)
    blocker = breakable.ssh("sbatch --parsable -N3 --exclusive -o /dev/null --wrap 'sleep 600'")
    run, result = lab.start(command="true", slurm={"partition": "normal,short"}, resources={"time_limit": "2h"})
    ask = f"squeue -h -j {job_id(run)} -o %r"
    backend, job = run.workspace().backend, run.workspace().job(run.read().attempts[0])

    eventually(lambda: breakable.ssh(ask) == "PartitionTimeLimit" and backend.observe(job).detail.endswith("Limit)"))
    breakable.ssh(f"scancel {blocker}")

    assert [attempt.cause for attempt in result.result(90).attempts] == ["completed"]


def test_a_relaunch_waits_for_a_partition_that_is_drained(lab, breakable, caplog):
    lab.cluster(breakable.slurm(), breakable.connection)
    run, result = start(lab, 1, recovery={"in_place": False})

    breakable.on("login", "scontrol", "update", "PartitionName=normal", "State=DRAIN")
    kill(rank_processes(run.id, 0))
    eventually(lambda: "Slurm has no room for the job now" in caplog.text)
    breakable.on("login", "scontrol", "update", "PartitionName=normal", "State=UP")

    assert_resumed(lab, result, 1, "killed")


def test_a_limit_on_submitted_jobs_is_waited_out_on_a_named_cluster(lab, accounted, caplog):
    lab.cluster(accounted.slurm(slurm={"clusters": "testbed"}), accounted.connection)
    blocker = eventually(lambda: accounted.ssh("sbatch --parsable --hold --wrap true", check=False))

    run, result = lab.start(command="echo up; sleep 600")
    eventually(lambda: "QOSMaxSubmitJobPerUserLimit" in caplog.text)
    accounted.ssh(f"scancel {blocker}")
    lab.await_output("up", run)

    assert run.workspace().backend.observe(run.workspace().job(run.read().attempts[0])).phase == "running"
    assert [attempt.cause for attempt in ending.cancel(run).attempts] == ["cancelled"]
    assert (result.result(60).state, accounted.ssh("squeue -h")) == ("cancelled", "")


def test_a_users_variables_hide_no_job_and_override_no_directive(lab, breakable):
    variables = {
        "SQUEUE_PARTITION": "short",
        "SQUEUE_STATES": "PD",
        "SQUEUE_FORMAT": "%i",
        "SCANCEL_PARTITION": "short",
        "SBATCH_JOB_NAME": "mine",
        "SBATCH_TIMELIMIT": "1",
        "SBATCH_WAIT": "1",
        "SBATCH_ARRAY_INX": "1-2",
        "SBATCH_PARTITION": "low",
    }
    for name in (".profile", ".bashrc"):
        exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
        breakable.path(f"/srv/shared/home/trainer/{name}").write_text(exports)
    lab.cluster(breakable.slurm(), breakable.connection)
    run = lab.stage(command="echo up; sleep 600", resources={"time_limit": "2h"}, slurm={"mail_type": "NONE"})

    job = train.advance(run, train.take_over(run, 0)).job
    lab.await_output("up", run)

    assert breakable.on("login", "squeue", "-h", "-o", "%j %l %P") == f"{run.id}-1 2:00:00 low"
    assert run.workspace().backend.observe(job).phase == "running"
    run.workspace().backend.cancel(job)
    eventually(lambda: breakable.on("login", "squeue", "-h") == "")


def test_an_option_is_taken_with_underscores(lab, bed):
    options = {"cpus_per_task": 2, "mem_per_cpu": "100M"}

    lab.train(command="echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_CPU", slurm=options)

    assert lab.output(rank=0) == "2 100\n"


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["slurm", "hosts"])
def test_intel_mpi_spreads_its_ranks_even_with_a_newer_slurms_variables(lab, bed, kind):
    intel = TOOLS / "intel-mpi"
    source = r"""
        #include <mpi.h>
        #include <stdio.h>
        int main() {
            int one = 1, sum;
            MPI_Init(0, 0);
            MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%d\n", sum);
            return MPI_Finalize();
        }
    """
    built = ["-o", lab.write("code/sum", ""), lab.write("sum.c", source)]
    # The package has no headers. MPICH's serve, since the two share one binary interface.
    (headers,) = Path("/usr/include").glob("*/mpich")
    output_of("gcc", *built, f"-I{headers}", f"{intel}/lib/libmpi.so.12", f"-Wl,-rpath,{intel}/lib")
    newer_slurm = {
        "I_MPI_HYDRA_BOOTSTRAP": "slurm",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "--external-launcher",
        "HYDRA_BOOTSTRAP": "slurm",
        "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher",
    }
    setup = [f'PATH="$PATH:{TOOLS}/conda/bin"', f"conda activate {intel}"]
    lab.cluster(getattr(bed, kind)(env={**newer_slurm, "I_MPI_FABRICS": "ofi", "FI_PROVIDER": "tcp"}), bed.connection)

    record = lab.train(
        code="../../code",
        command="./sum; echo node $TRAINFLOW_NODE_RANK",
        setup=setup,
        launcher="mpi",
        resources={"nodes": 2, "processes_per_node": 2},
    )

    assert record.error is None
    assert [lab.output(rank=rank) for rank in range(4)] == [f"4\nnode {rank // 2}\n" for rank in range(4)]

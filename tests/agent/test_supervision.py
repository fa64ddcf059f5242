"""The agent on one node, under this Python and under the oldest that it supports."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.beds import eventually
from tests.lab import agent_processes, processes_of
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import relay
from trainflow.runs.steps import train


@pytest.fixture(params=["current", "3.8"], autouse=True)
def python(request, lab):
    found = sys.executable if request.param == "current" else request.getfixturevalue("oldest_python")
    lab.cluster(
        {"type": "local", "python": found, "scratch": str(lab.folder / "scratch"), "setup": "export ORDER=cluster"}
    )
    return "{}.{}".format(*sys.version_info) if request.param == "current" else request.param


def test_the_agent_runs_under_the_clusters_python(lab, python):
    lab.train(command=["sh", "-c", "$(readlink /proc/$PPID/exe) -V"])
    assert lab.output(rank=0).startswith(f"Python {python}.")


def test_a_whole_run_with_setup_scratch_archives_and_metrics(lab):
    lab.write("set/a", "alpha")
    shutil.make_archive(lab.folder / "set", "gztar", lab.folder / "set")
    command = 'echo "$ORDER $(ulimit -n) $(umask) $(cat {{ data.d.files }}) {{ data.d }}"'
    command += "; echo loss 2; touch {{ output_dir }}/step-1"
    setup = ['export ORDER="$ORDER,model,$GIVEN"', "ulimit -Sn 300", "umask 027"]
    data = {"d": {"source": "../../set.tar.gz", "extract": True, "scratch": True}}

    record = lab.train(
        command=command,
        setup=setup,
        env={"GIVEN": "env"},
        data=data,
        metrics={"loss": r"loss (\S+)"},
        checkpoints={"pattern": "step-{step}"},
    )

    assert (record.state, record.metrics) == ("succeeded", {"loss": 2})
    assert lab.output(rank=0).startswith(f"cluster,model,env 300 0027 alpha {lab.folder}/scratch/")
    eventually(lambda: not list((lab.folder / "scratch").iterdir()))


def test_a_string_stops_at_its_first_failure_unless_it_has_a_shebang(lab):
    assert lab.train(command="false | true; echo reached").state == "failed"
    assert lab.train(command="#!/bin/bash\nfalse; echo reached").state == "succeeded"


def test_children_left_running_are_stopped_with_a_warning(lab):
    record = lab.train(
        command="sleep 600 & (setsid env -i TRAINFLOW_RUN_ID=$TRAINFLOW_RUN_ID sleep 600 &); echo done",
        launcher="script",
    )
    assert record.state == "succeeded"
    eventually(lambda: not processes_of(record.run_id))
    assert "warning: rank 0 returned with 1 of its processes still running" in lab.output()


def test_a_rank_that_only_lost_its_peer_is_not_blamed(lab):
    command = 'if [ $RANK = 0 ]; then echo "Connection reset by peer"; exit 1; fi; echo ValueError; sleep 1; exit 1'
    assert lab.train(command=command, resources={"processes_per_node": 2}).attempts[0].failed_rank == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "cannot_start"),
        ("no-such-program", "cannot_start"),
        ("echo CUDA out of memory; exit 1", "out_of_memory"),
        ("kill -SEGV $$", "program_error"),
    ],
)
def test_a_failure_gets_its_cause(lab, command, cause):
    assert [attempt.cause for attempt in lab.train(command=command).attempts] == [cause]


def test_a_rank_that_ignores_the_signal_is_killed_after_its_grace(lab):
    command = "trap '' TERM; [ $RANK = 0 ] && { sleep 1; exit 1; }; sleep 600"
    record = lab.train(command=command, resources={"processes_per_node": 2}, recovery={"grace": "1s"})
    assert record.attempts[0].failed_rank == 0
    eventually(lambda: not processes_of(record.run_id))


@pytest.mark.parametrize("victim", ["keeper", "agent"])
def test_ranks_do_not_outlive_their_agent_even_with_nobody_watching(lab, victim):
    run = lab.stage(command="setsid sleep 600 & echo up; wait")
    train.advance(run, train.take_over(run, 0))
    lab.await_output("up", run)
    os.kill(agent_processes(run.id, 0)[victim == "agent"], signal.SIGKILL)
    eventually(lambda: not processes_of(run.id))


def test_a_duplicate_agent_exits_without_training(lab):
    lab.train(command="echo trained")
    folder = lab.run.workspace().folder.attempt(1)
    assert subprocess.run([lab.run.config.cluster.python, folder.agent, "node", folder.path]).returncode == 75
    assert Path(folder.output).read_text().count("trained") == 1


def test_two_jobs_on_one_node_get_different_ports_and_none_of_airflows_settings(lab, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "private")
    command = f'echo "port $MASTER_PORT$AIRFLOW__CORE__FERNET_KEY"; until [ -e {lab.folder}/go ]; do sleep .1; done'
    started = [lab.start(command=command) for _ in range(2)]
    for run, _ in started:
        lab.await_output("port", run)
    lab.write("go", "")
    assert [result.result(60).state for _, result in started] == ["succeeded"] * 2
    assert len({int(lab.output(run, rank=0).split()[1]) for run, _ in started}) == 2


def test_a_tool_that_fails_after_every_rank_has_succeeded_undoes_nothing(lab):
    tool = lab.write("tool-double", '#!/bin/bash\nRANK=0 "${@: -1}"; exit 1')
    tool.chmod(0o755)
    assert lab.train(command="true", launcher={"type": "torchrun", "program": str(tool)}).state == "succeeded"


def test_an_agent_that_is_told_to_stop_before_it_starts_leaves_by_itself(lab):
    run = lab.stage(command="echo trained")
    lab.write(run.workspace().folder.attempt(1).stop, '{"cause": "cancelled", "message": "too late"}')
    train.advance(run, train.take_over(run, 0))
    eventually(Path(run.workspace().folder.attempt(1).exit_record(0)).exists, 30)
    assert (lab.drive(run).state, lab.output(run)) == ("cancelled", "")


def test_a_flood_of_output_is_shown_once_even_by_a_watcher_that_starts_afresh(lab, caplog):
    caplog.set_level("INFO", "trainflow")
    run = lab.stage(command="seq 400000")
    job = train.advance(run, train.take_over(run, 0)).job
    eventually(lambda: ending.is_over(run.workspace().backend, job))
    assert relay(run.workspace().backend.remotes()[0], job, None).more
    lab.drive(run)
    assert re.findall(r"\[rank 0\] (\d+)", caplog.text) == [str(number + 1) for number in range(400_000)]

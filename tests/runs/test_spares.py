"""A spare takes the place of a node that is lost, and never trains beside it."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.beds import eventually
from tests.beds.kubernetes import faults
from tests.lab import agent_processes, in_background, processes_of, rank_processes
from tests.runs.test_in_place import SHARDED, assert_one_job
from tests.runs.test_recovery import kill
from trainflow.agent import processes
from trainflow.agent.checkpoints import kept
from trainflow.runs.steps import train

# The first attempt saves, and waits for what the test does to it.
SAVES_AND_WAITS = """
    cd "$TRAINFLOW_OUTPUT_DIR"
    save() { mkdir -p step-$1; echo $1.$RANK >step-$1/shard-$RANK; touch step-$1/done-$RANK; }
    if [ $TRAINFLOW_ATTEMPT = 1 ]; then save 1; echo ready; sleep 600; fi
    echo "rank $RANK of $WORLD_SIZE has" $(cat {{ resume_from }}/shard-*); sleep 1; save 2
"""


@pytest.fixture(params=["slurm", "ssh", "shared-ssh", "kubernetes"])
def three(request, lab):
    """A cluster with room for two nodes and a spare."""
    if request.param == "kubernetes":
        place = request.getfixturevalue("shared_namespace")
        lab.cluster(place.cluster(), place.connection)
    else:
        place = request.getfixturevalue("slurm_bed")
        hosts = place.hosts(request.param == "shared-ssh", hosts=list(place.NODES))
        lab.cluster(place.slurm() if request.param == "slurm" else hosts, place.connection)
    return place


def on(*names, soak=()):
    params = [*names, *(pytest.param(name, marks=pytest.mark.soak) for name in soak)]
    return lambda test: pytest.mark.cluster(pytest.mark.parametrize("three", params, indirect=True)(test))


def start_with_a_spare(lab, **recovery):
    keys = {"resources": {"nodes": 2}, "checkpoints": SHARDED, "recovery": {"spares": 1, **recovery}}
    run, result = lab.start(command=SAVES_AND_WAITS, **keys)
    lab.await_output("ready", run, 2)
    if not run.config.cluster.has_one_filesystem:
        spare = run.workspace().backend.machines["n3"]
        eventually(lambda: spare.call(kept.listed, run.workspace().folder.path))
    return run, result


def assert_replaced(lab, result, node, cause="node_failure"):
    record = result.result(200)
    assert_one_job(record, cause, "completed")
    first, second = record.attempts
    assert (len(second.nodes), first.nodes[node] in second.nodes) == (2, False)
    assert [lab.output(rank=rank).count(f"rank {rank} of 2 has 1.0 1.1\n") for rank in (0, 1)] == [1, 1]
    assert (record.state, record.checkpoint.step, record.collected) == ("succeeded", 2, True)
    eventually(lambda: not processes_of(record.run_id))
    return record


@on("slurm", "ssh", "kubernetes", soak=["shared-ssh"])
@pytest.mark.parametrize("node", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_a_spare_takes_the_place_of_a_node_whose_agent_died(lab, three, node):
    run, result = start_with_a_spare(lab)
    kill(agent_processes(run.id, node)[-1:])
    first, _ = assert_replaced(lab, result, node).attempts
    assert first.failed_node == first.nodes[node]


@on("kubernetes")
def test_a_spare_takes_the_place_of_the_first_pod_when_it_is_evicted(lab, three):
    run, result = start_with_a_spare(lab)
    (pod,) = [pod for pod in three.objects("pods") if pod["spec"].get("hostname") == f"{run.id}-1-0"]
    three.evict(pod["metadata"]["name"])
    assert_replaced(lab, result, 0, "preempted")


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["slurm", "ssh", "shared-ssh"])
@pytest.mark.parametrize("node", [0, 1])
def test_a_spare_takes_the_place_of_a_node_that_drops_off_the_network(lab, breakable, kind, node):
    connection = replace(breakable.connection, extra={**breakable.connection.extra, "conn_timeout": 4})
    hosts = breakable.hosts(kind == "shared-ssh", hosts=list(breakable.NODES))
    lab.cluster(breakable.slurm() if kind == "slurm" else hosts, connection)
    run, result = start_with_a_spare(lab, lease="6s")
    lost = f"n{node + 1 + (kind == 'slurm')}"  # Slurm's first node runs the batch script, so it is the spare.
    with breakable.unplugged(lost):
        if kind != "slurm" and (session := run.workspace().backend.machines[lost]._session):
            session.channel.interrupt()
        record = result.result(300)
    assert_one_job(record, "node_failure", "completed")
    assert (record.state, record.attempts[0].failed_node, record.checkpoint.step) == ("succeeded", lost, 2)
    assert record.attempts[1].resumed_from.endswith("step-1")


@on("ssh")
@pytest.mark.soak
def test_hosts_whose_disks_are_broken_do_not_hide_what_the_job_did(lab, three):
    keys = lab.cluster(three.hosts(hosts=["login", *three.NODES]), three.connection)
    three.on("login", "touch", keys["root"])
    run, result = start_with_a_spare(lab)
    three.on("n3", "sh", "-c", f"mv {keys['root']} {keys['root']}.lost; touch {keys['root']}")
    kill([pid for pid in three.processes_of_user("n3") if pid in processes_of(run.id)])
    kill(rank_processes(run.id, 0))
    assert_one_job(result.result(100), "killed", "completed")


@on("kubernetes")
@pytest.mark.parametrize("refused", [0, 1])
def test_a_pod_that_never_starts_does_not_leave_the_others_waiting(lab, three, refused):
    run = lab.stage(command="sleep 3", resources={"nodes": 2}, recovery={"spares": 1, "lease": "5s"})
    with faults.refused_by_a_kubelet(three, f"{run.id}-1-{refused}"):
        train.advance(run, train.take_over(run, 0))
        eventually(lambda: len(processes_of(run.id)) >= 2 and time.sleep(3) is None)
    causes = [attempt.cause for attempt in in_background(lambda: lab.drive(run)).result(60).attempts]
    assert causes == (["completed"] if refused else ["node_failure", "completed"])


def test_leaders_can_be_lost_until_the_spares_are_used_up(lab, crowd):
    command = "echo up in $TRAINFLOW_ATTEMPT; [ $TRAINFLOW_ATTEMPT = 4 ] || sleep 600"
    run, result = lab.start(command=command, resources={"nodes": 2}, recovery={"spares": 2})
    for attempt in (1, 2, 3):
        lab.await_output(f"up in {attempt}", run, 2)
        kill(agent_processes(run.id, 0)[-1:])
    record = result.result(100)
    assert [(each.nodes, each.in_job_of) for each in record.attempts] == [
        (("h0", "h1"), None),
        (("h1", "h2"), 1),
        (("h2", "h3"), 1),
        (("h0", "h1"), None),
    ]


def start_holding_a_lock(lab):
    command = f"""
        flock -n {lab.folder}/lock true || echo DUPLICATE
        [ $TRAINFLOW_ATTEMPT != 1 ] || exec flock -F {lab.folder}/lock sh -c 'echo up; exec sleep 600'
    """
    run, result = lab.start(command=command, recovery={"spares": 1, "lease": "5s"})
    lab.await_output("up", run)
    return run, result


def test_the_ranks_of_an_agent_that_freezes_are_killed_before_a_spare_trains(lab, crowd):
    run, result = start_holding_a_lock(lab)
    os.kill(agent_processes(run.id, 0)[-1], signal.SIGSTOP)
    assert_one_job(result.result(60), "node_failure", "completed")
    assert "DUPLICATE" not in lab.output()


@pytest.mark.soak
def test_a_node_with_a_rank_that_cannot_be_killed_is_replaced(lab, crowd):
    command = "echo up; [ $TRAINFLOW_ATTEMPT = 2 ] || exec sleep 600"
    run, result = lab.start(command=command, resources={"nodes": 2}, recovery={"spares": 1})
    lab.await_output("up", run, 2)
    (group := Path("/sys/fs/cgroup/freezer", run.id)).mkdir()
    (group / "cgroup.procs").write_text(str(*rank_processes(run.id, 1)))
    (group / "freezer.state").write_text("FROZEN")
    try:
        kill(rank_processes(run.id, 0))
        lab.await_output("up", run, 4)
    finally:
        (group / "freezer.state").write_text("THAWED")
        eventually(lambda: not (group / "tasks").read_text())
        group.rmdir()
    assert result.result(100).attempts[1].nodes == ("h0", "h2")


@pytest.mark.parametrize(("broken", "nodes"), [("0", ("h1", "h2")), ("2", ("h0", "h1")), ("[12]", ())])
def test_a_spare_stands_in_where_setup_fails(lab, crowd, broken, nodes):
    setup = f"if printenv | grep 'NODE_RANK={broken}'; then false; fi"
    (attempt,) = lab.train(command="true", setup=setup, resources={"nodes": 2}, recovery={"spares": 1}).attempts
    assert (attempt.cause, attempt.nodes) == ("completed" if nodes else "cannot_start", nodes)


@pytest.mark.soak
def test_no_spare_trains_while_a_silent_leaders_ranks_still_may(lab, crowd):
    run, result = start_holding_a_lock(lab)
    # The node is cut off, but something goes on renewing its heartbeat.
    (keeper, agent), heartbeat = agent_processes(run.id, 0), run.workspace().folder.attempt(1).heartbeat(0)
    processes.send([keeper, agent], signal.SIGSTOP)
    spare_gave_up = run.workspace().folder.attempt(1).exit_record(1)
    eventually(lambda: os.utime(heartbeat) or os.path.exists(spare_gave_up))
    assert (len(run.read().attempts), len(rank_processes(run.id, 0))) == (1, 1)
    kill([agent])
    os.kill(keeper, signal.SIGCONT)
    assert (result.result(100).state, "DUPLICATE" in lab.output()) == ("succeeded", False)

"""Health checks, spares, and nodes that are blamed."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.beds import eventually
from tests.beds.kubernetes import faults
from tests.lab import agent_processes, in_background, processes_of, rank_processes
from tests.runs.test_in_place import SHARDED, assert_one_job
from tests.runs.test_recovery import kill
from trainflow.agent import processes
from trainflow.agent.checkpoints import kept
from trainflow.errors import ConfigError
from trainflow.report.pages import run_page
from trainflow.runs.attempts.plan import plan, rehearsal
from trainflow.runs.steps import train

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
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


def test_the_dump_that_faulthandler_prints_after_an_abort_hides_nothing(lab):
    program = f"""
        import os, threading, time
        for _ in range(60):
            threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        print("{ECC}"), os.abort()
    """
    (attempt,) = lab.train(program=program, recovery={"stall_timeout": "10m"}).attempts
    assert (attempt.cause, ECC in attempt.tail) == ("node_failure", True)


def test_an_exception_is_the_cause_though_its_rank_is_slow_to_exit(lab):
    program = """
        import atexit, torch, torch.distributed as dist, time
        dist.init_process_group("gloo")
        try:
            if dist.get_rank():
                atexit.register(time.sleep, 60)
                raise ValueError("a bug")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
    """
    (attempt,) = lab.train(program=program, command="python train.py", resources={"processes_per_node": 2}).attempts
    assert (attempt.cause, attempt.failed_rank, "ValueError: a bug" in attempt.tail) == ("program_error", 1, True)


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


@pytest.mark.parametrize("check", ["echo no device; exit 3", "sleep 600"])
def test_a_node_that_fails_its_health_check_is_not_used(lab, crowd, check):
    recovery = {"spares": 1, "health_timeout": "2s", "health_check": f"[ $TRAINFLOW_NODE_RANK != 0 ] || {{ {check}; }}"}
    (attempt,) = lab.train(command="true", resources={"nodes": 2}, recovery=recovery).attempts
    reason = "did not end within 2 s" if "sleep" in check else "exited with status 3: no device"
    assert (attempt.nodes, attempt.blamed) == (("h1", "h2"), {"h0": f"its health check {reason}"})
    assert reason in run_page(lab.run)


def test_the_clusters_health_check_runs_before_every_attempt(lab):
    lab.cluster({"type": "local", "recovery": {"health_check": f"test ! -e {lab.folder}/broken"}})
    record = lab.train(command=f"touch {lab.folder}/broken; kill -9 $$")
    assert [list(attempt.blamed) for attempt in record.attempts] == [["localhost"]]
    assert "without localhost, the cluster has too few hosts" in record.error


def test_a_health_check_that_does_not_exist_blames_no_node(lab):
    (attempt,) = lab.train(command="true", recovery={"health_check": "nvidia-smy -L"}).attempts
    assert (attempt.cause, attempt.blamed) == ("cannot_start", {})


@on("slurm", "ssh", "kubernetes")
def test_a_blamed_node_is_left_out_of_the_next_job(lab, three):
    command = (
        f"echo on ${{TRAINFLOW_MACHINE:-$(</proc/sys/kernel/hostname)}}; [ $TRAINFLOW_ATTEMPT = 2 ] || ! echo {ECC}"
    )
    first, second = (record := lab.train(command=command)).attempts
    bad, good = (line.split()[1] for line in lab.output(rank=0).splitlines() if line.startswith("on "))
    assert (first.cause, list(first.blamed), second.cause) == ("node_failure", [bad], "completed")
    assert good != bad
    assert ECC in record.attempts[0].blamed[bad]
    assert f"<b>{bad}</b> is left out" in run_page(lab.run)


def test_the_node_that_caused_a_failure_is_replaced_and_not_the_one_that_failed_first(lab, crowd):
    command = f"""
        [ $TRAINFLOW_ATTEMPT = 2 ] && exit
        [ $RANK = 0 ] && echo "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer" && exit 1
        sleep 1; echo {ECC}; exit 1
    """
    record = lab.train(command=command, resources={"nodes": 2}, recovery={"spares": 1})
    assert_one_job(record, "node_failure", "completed")
    assert (list(record.attempts[0].blamed), record.attempts[1].nodes) == (["h1"], ("h0", "h2"))


@pytest.mark.parametrize(
    ("failure", "causes", "last_host"),
    [
        ("echo dataloader worker 3 killed; exit 1", ["program_error", "completed"], "h0"),
        ("exit 75", ["node_failure", "completed"], "h1"),
        ("kill -9 $$", ["killed"], "h0"),
        ("python3 -c 'raise ValueError'", ["program_error"], "h0"),
    ],
)
def test_the_users_rules_come_first_and_a_plain_exception_fails_at_once(lab, crowd, failure, causes, last_host):
    rules = [
        {"log": "dataloader worker .* killed", "then": "restart"},
        {"exit_code": 75, "then": "replace_node"},
        {"exit_code": 137, "then": "stop"},
    ]
    record = lab.train(
        command=f"[ $TRAINFLOW_ATTEMPT = 2 ] || {{ {failure}; }}", recovery={"spares": 1, "rules": rules}
    )
    assert_one_job(record, *causes)
    assert record.attempts[-1].nodes == (last_host,)


def test_blamed_nodes_are_added_to_what_the_user_excludes(lab):
    def submitted(**keys):
        attempt = replace(rehearsal(lab.resolve(command="true", **keys)), excluded=["n7"])
        return next(iter(plan(attempt).scheduler_files.values()))

    lab.cluster({"type": "slurm", "root": "/r"})
    script = submitted(slurm={"exclude": "n[1-2]"}, recovery={"spares": 1})
    assert {'#SBATCH --exclude="n[1-2],n7"', "#SBATCH --nodes=1-2", "#SBATCH --no-kill"} <= set(script.splitlines())

    lab.cluster({"type": "kubernetes", "root": "/r", "image": "i", "storage": {"emptyDir": {}}})
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": name, "operator": "Exists"}]} for name in ("a100", "h100")]
    template = {"affinity": {"nodeAffinity": {key: {"nodeSelectorTerms": terms}}}}
    _, job = yaml.safe_load_all(submitted(kubernetes={"pod_template": template}))
    apart = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n7"]}]}
    found = job["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][key]["nodeSelectorTerms"]
    assert found == [term | apart for term in terms]


@pytest.mark.parametrize(
    ("cluster", "keys", "said"),
    [
        ("ssh", {"recovery": {"spares": 2}}, "has 1 host.s. left for spares"),
        ("slurm", {"recovery": {"spares": 1}, "launcher": "script"}, "would train on the spares too"),
        ("slurm", {"recovery": {"spares": 1}, "setup": "echo $TRAINFLOW_NODE_RANK"}, "move that line to 'command'"),
        ("slurm", {"recovery": {"health_check": "test -d {{ output_dir }}"}}, "not a template"),
        ("slurm", {"recovery": {"rules": [{"then": "stop"}]}}, "with 'log' or 'exit_code'"),
        ("slurm", {"recovery": {"rules": [{"log": "(", "then": "stop"}]}}, "not a valid regular expression"),
        ("slurm", {"recovery": {"rules": [{"log": "x", "then": "replace"}]}}, "replace_node"),
    ],
)
def test_recovery_that_cannot_work_is_refused_with_its_line(lab, cluster, keys, said):
    lab.cluster({"type": cluster, "root": "/r", **({"hosts": ["a", "b"]} if cluster == "ssh" else {})})
    with pytest.raises(ConfigError, match=rf"model.yaml:\d+: .*{said}"):
        lab.resolve(command="true", **keys)

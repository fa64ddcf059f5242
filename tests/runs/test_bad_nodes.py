"""Health checks, rules, and which node is blamed."""

from dataclasses import replace

import pytest
import yaml

from tests.runs.test_in_place import assert_one_job
from tests.runs.test_spares import on, three  # noqa: F401
from trainflow.errors import ConfigError
from trainflow.report.pages import run_page
from trainflow.runs.attempts.plan import plan, rehearsal

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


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
def test_a_blamed_node_is_left_out_of_the_next_job(lab, three):  # noqa: F811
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

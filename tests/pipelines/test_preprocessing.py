"""A step's output is a dataset that is made once, kept on the cluster, and never taken for whole before it is."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.beds import eventually, output_of
from tests.lab import in_background, processes_of, targets_in_ci
from trainflow.admin.gc import clean_up
from trainflow.agent import processes
from trainflow.runs.attempts import ending
from trainflow.runs.children import Driver
from trainflow.runs.stages import turns
from trainflow.runs.steps import preprocess

TASK = "preprocess_tokens"
UPPER = "tr a-z A-Z < {{ data.corpus }} > {{ output_dir }}/part"


def keys(lab, command=UPPER, **step):
    if not (lab.folder / "corpus").exists():
        lab.write("corpus", "words")
    return {
        "data": {"corpus": "../../corpus"},
        "params": {"rate": 0.1, "size": 1},
        "preprocess": {"tokens": {"command": command, **step}},
        "command": "cat {{ data.tokens }}/part; echo ' at' {{ params.rate }}",
    }


def gated(lab, then=UPPER):
    return f"echo waiting; until [ -e {lab.folder}/go ]; do sleep .1; done; {then}"


def jobs(lab):
    return sum(len(record["attempts"]) for record in lab.stage_records())


def step_of(lab, run):
    child = eventually(lambda: run.child(TASK))
    lab.await_output("waiting", child)
    return child


def gc(lab, run, min_age=0):
    return list(clean_up(run.workspace().backend, [run.store], lab.project.has_model, min_age, False, False))


@targets_in_ci("local", "slurm", cached=True)
def test_a_later_run_with_other_params_skips_both_steps(lab, target):
    model = keys(lab, resources={"nodes": target}, command=f"{UPPER}-$RANK")
    model["preprocess"] = {"joined": "cat {{ data.tokens.files }} > {{ output_dir }}/all", **model["preprocess"]}
    model |= {"command": "cat {{ data.joined }}/all; echo ' at' {{ params.rate }}", "resources": {"nodes": target}}

    first = lab.train(**model)
    second = lab.train(given={"rate": 0.2})

    assert (first.error, second.error, jobs(lab), second.children) == (None, None, 2, {})
    assert [lab.output(rank=rank) for rank in range(target)] == ["WORDS" * target + " at 0.2\n"] * target
    assert (second.data["joined"], second.data["joined"].origin) == (
        first.data["joined"],
        first.children["preprocess_joined"],
    )
    assert [path.name for path in lab.store.rglob("*") if path.name.startswith(("part-", "all"))] == []


@pytest.mark.parametrize(
    ("change", "again"),
    [
        ("data", True), ("code", True), ("command", True), ("used param", True), ("env", True), ("setup", True),
        ("ranks", True), ("other data", False), ("memory", False), ("model's name", False),
    ],
)  # fmt: skip
def test_the_key_is_the_code_the_inputs_the_command_and_the_environment(lab, change, again):
    def run(name="model", given=None, **more):
        model = keys(lab, UPPER + "; echo {{ params.size }} {{ run.id }}" + more.pop("tail", ""), **more)
        model["data"]["other"] = "../../other"
        assert lab.train(name, given, code="../../code", **model).error is None

    for name in ("other", "code/tool.py"):
        lab.write(name, "1")
    run()
    if path := {"data": "corpus", "code": "code/tool.py", "other data": "other"}.get(change):
        lab.write(path, "changed")
    differences = {
        "command": {"tail": "; true"},
        "used param": {"given": {"size": 2}},
        "env": {"env": {"A": "1"}},
        "setup": {"setup": "true"},
        "ranks": {"resources": {"processes_per_node": 2}},
        "memory": {"resources": {"memory": "1G"}},
        "model's name": {"name": "another"},
    }
    run(**differences.get(change, {}))

    assert jobs(lab) == 1 + again


@targets_in_ci("local", "slurm", cached=True)
def test_two_runs_that_need_a_step_at_once_compute_it_once(lab, target):
    lab.model(**keys(lab, f"sleep 3; {UPPER}"))
    runs = [lab.stage(given={"rate": rate}) for rate in (0.1, 0.2)]

    records = [future.result(380) for future in [in_background(lambda run=run: lab.drive(run)) for run in runs]]

    assert ([record.error for record in records], jobs(lab)) == ([None, None], 1)
    assert records[0].data["tokens"] == records[1].data["tokens"]


@pytest.mark.parametrize("job_survives", [True, False])
def test_a_run_goes_on_when_the_controller_of_the_step_that_it_waits_for_is_gone(lab, monkeypatch, job_survives):
    monkeypatch.setattr(turns, "RELAUNCH_SECONDS", 1)
    abandoned = lab.stage(**keys(lab, gated(lab)))
    preprocess.advance(abandoned, TASK, Driver.new())
    step = step_of(lab, abandoned)
    _, waiting = lab.start()
    if not job_survives:
        processes.kill_all(lambda: processes_of(step.id))
    lab.write("go", "")

    assert (waiting.result(100).error, lab.output(rank=0)) == (None, "WORDS at 0.1\n")
    assert jobs(lab) == (1 if job_survives else 2)


def test_cancelling_the_run_that_waits_spares_the_job_and_cancelling_the_other_hands_the_step_over(lab, monkeypatch):
    monkeypatch.setattr(preprocess, "_LOOK_UP_SECONDS", 0.5)
    owner, owners_end = lab.start(**keys(lab, gated(lab)))
    step = step_of(lab, owner)
    (leaver, leavers_end), (heir, heirs_end) = lab.start(), lab.start()

    ending.cancel(leaver)
    assert (leavers_end.result(60).state, bool(processes_of(step.id))) == ("cancelled", True)
    ending.cancel(owner)
    assert (owners_end.result(60).state, step.read().state, processes_of(step.id)) == ("cancelled", "cancelled", [])
    step_of(lab, heir)
    lab.write("go", "")
    assert heirs_end.result(60).state == "succeeded"


@targets_in_ci("local", "ssh")
def test_a_relaunched_step_finds_nothing_of_the_attempt_that_was_killed(lab, target):
    skips_what_is_there = """
        [ -e {{ output_dir }}/part ] && exit 0
        printf half > {{ output_dir }}/part
        [ $TRAINFLOW_ATTEMPT != 1 ] || kill -9 $$
        printf whole > {{ output_dir }}/part
    """
    assert lab.train(**keys(lab, skips_what_is_there)).error is None
    assert (lab.output(rank=0), jobs(lab)) == ("whole at 0.1\n", 2)


@pytest.mark.parametrize(
    ("command", "said"),
    [("echo half > {{ output_dir }}/part; echo bad line; exit 3", "| bad line"), ("true", "wrote no file")],
)
def test_a_step_that_fails_fails_the_run_before_training_and_is_not_kept(lab, command, said):
    first, second = lab.train(**keys(lab, command)), lab.train()

    for record in (first, second):
        assert (record.state, record.attempts, record.data.keys()) == ("failed", [], {"corpus"})
        assert (record.error.startswith(f"{TASK} failed: "), said in record.error) == (True, True)
    assert [(record["state"], record["collected"]) for record in lab.stage_records()] == [("failed", True)] * 2


def test_a_retry_goes_on_with_the_same_job_and_a_clear_starts_another(lab):
    run = lab.stage(**keys(lab, gated(lab)))
    steps = []
    for generation in (0, 0, 1):
        preprocess.begin(run, TASK, driver := Driver.new(generation))
        preprocess.advance(run, TASK, driver)
        steps.append(step_of(lab, run).id)
    lab.write("go", "")

    assert (steps[0] == steps[1] != steps[2], processes_of(steps[0])) == (True, [])
    assert (lab.drive(run, generation=1).state, jobs(lab)) == ("succeeded", 2)


def test_absolute_paths_links_and_empty_folders_in_the_output_survive_gc_until_the_dataset_goes(lab):
    step = """cd {{ output_dir }}; mkdir empty; printf deep > shard; ln -s shard alias; echo "$PWD/alias" > list"""
    model = keys(lab, step) | {"command": "cd {{ data.tokens }}; test -d empty; cat $(cat list); stat -c ' %a' shard"}
    listed = Path(lab.train(**model).data["tokens"].path, "list").read_text().strip()

    gc(lab, lab.run, min_age=3600)
    assert Path(listed).read_text() == "deep"
    assert (lab.train().error, lab.output(rank=0), jobs(lab)) == (None, "deep 444\n", 1)
    gc(lab, lab.run)
    root = Path(lab.run.config.cluster.root)
    assert [*root.glob("runs/*"), *root.glob("trees/*")] == []
    assert (lab.train().error, jobs(lab)) == (None, 2)


def test_an_output_that_a_purge_has_thinned_is_made_again(lab):
    first = lab.train(**keys(lab))
    os.unlink(f"{first.data['tokens'].path}/part")
    assert (lab.train().error, lab.output(rank=0), jobs(lab)) == (None, "WORDS at 0.1\n", 2)


def test_a_relaunch_never_trains_on_a_part_of_the_output(lab):
    model = keys(lab) | {"command": "[ $TRAINFLOW_ATTEMPT != 1 ] || { rm {{ data.tokens }}/part; kill -9 $$; }"}
    record = lab.train(**model, recovery={"in_place": False})
    assert (record.state, f"clear '{TASK}' to make it again" in record.error) == ("failed", True)
    assert (lab.drive(lab.run, generation=1).state, jobs(lab)) == ("succeeded", 2)


def test_a_host_that_lacks_the_output_gets_it_from_one_that_has_it(lab, slurm_bed):
    cluster = lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    step = f"{UPPER}; cd {{{{ output_dir }}}}; mkdir empty; ln -s part alias; install /bin/true tool"
    command = "cd {{ data.tokens }}; test -d empty; ./tool; cat alias; echo"
    lab.train(**keys(lab, step) | {"command": command, "resources": {"nodes": 2}})
    shutil.rmtree(slurm_bed.path(cluster["root"], "n1"))

    assert (lab.train().error, jobs(lab)) == (None, 1)
    assert [lab.output(rank=rank) for rank in (0, 1)] == ["WORDS\n"] * 2


def test_hosts_that_wrote_different_files_under_one_name_fail_the_step(lab, slurm_bed):
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    record = lab.train(**keys(lab, "echo $RANK > {{ output_dir }}/part", resources={"nodes": 2}))
    assert "part has different contents on n1 and n2" in record.error


def test_a_signed_address_in_a_step_reaches_its_job_and_not_the_store(lab):
    command = "echo 'https://example.org/x?sig={{ params.token }}' | wc -c > {{ output_dir }}/part"
    record = lab.train(**keys(lab, command) | {"params": {"rate": 0.1, "token": "SECRET-7"}})

    assert (record.error, lab.output(rank=0)) == (None, "35\n at 0.1\n")
    assert [path for path in lab.store.rglob("*.json") if "SECRET-7" in json.dumps(path.read_text())] == []


@pytest.mark.parametrize("harm", ["rm {}/b", "rm {}/*", "touch {}/index"])
def test_the_input_that_an_output_links_to_is_kept_whole(lab, harm):
    for name in "ab":
        lab.write(f"corpus/{name}", name)
    lab.cluster({"type": "local", "scratch": str(lab.folder / "scratch")})
    model = keys(lab, "ln -s {{ data.corpus }} {{ output_dir }}/train") | {"command": "cat {{ data.tokens }}/train/?"}
    first = lab.train(**model | {"data": {"corpus": {"source": "../../corpus", "scratch": True}}})
    output_of("sh", "-c", harm.format(first.data["corpus"].path))

    second = lab.stage()
    lab.run_stage(second, TASK)
    gc(lab, second)

    assert (first.error, lab.drive(second).error, lab.output(second, rank=0).strip()) == (None, None, "ab")
    assert jobs(lab) == 1


def test_a_relaunch_finds_the_purged_input_that_an_output_links_to_put_back(lab):
    for name in "ab":
        lab.write(f"corpus/{name}", name)
    command = (
        "cat {{ data.tokens }}/train/?; echo; [ $TRAINFLOW_ATTEMPT != 1 ] || { rm {{ data.corpus }}/b; kill -9 $$; }"
    )
    record = lab.train(**keys(lab, "ln -s {{ data.corpus }} {{ output_dir }}/train") | {"command": command})
    assert (record.error, lab.output(rank=0), jobs(lab)) == (None, "ab\nab\n", 1)


def test_a_step_whose_writers_had_to_be_stopped_fails_and_one_whose_writers_end_soon_does_not(lab):
    def writing_for(seconds):
        return keys(lab, f"(printf half; sleep {seconds}; printf rest) > {{{{ output_dir }}}}/part & sleep .3")

    assert "End a script with 'wait'" in lab.train(**writing_for(600)).error
    assert (lab.train(**writing_for(3)).error, lab.output(rank=0)) == (None, "halfrest at 0.1\n")


def test_a_step_keeps_the_other_lines_of_a_setup_block_that_names_its_output(lab):
    setup = "export WORD=kept\nif true; then\n  ln -s \\\n    {{ data.tokens }} here\nfi\n"
    model = keys(lab, "echo $WORD > {{ output_dir }}/part") | {"command": "cat here/part"}
    assert (lab.train(**model, setup=setup).error, lab.output(rank=0)) == (None, "kept\n")

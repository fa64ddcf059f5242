"""Params as Hydra's users write them, and the arguments after `--`."""

import json

import pytest

from trainflow.errors import ConfigError
from trainflow.runs.attempts.plan import plan, rehearsal
from trainflow.spec.hiding import FOR_LAUNCHING, hidden, is_hidden_in

PARAMS = """\
params:
  model: resnet
  model.depth: 50
  trainer:
    steps: 100
    precision: {default: bf16, enum: [bf16, fp32]}
  optimizer: {type: adam, lr: 1e-3, betas: [0.9, 0.99]}
  schedule_args: {default: {warmup: 10}}
"""
AWKWARD = ["a b", "$(touch pwned)", "{{ params.x }}", "", "it's", "--lr=1e-3", "line\nbreak", "*"]
SHOW = "python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))'"


def words(lab, template, given=None, params=PARAMS):
    lab.write("configs/models/model.yaml", f"{params}command: [echo, {json.dumps(template)}]")
    return plan(rehearsal(lab.resolve(given=given))).processes[0]["argv"][1:]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ params.trainer.steps }}", ["100"]),
        ("{{ params['trainer.steps'] + 1 }}", ["101"]),
        ("{{ params['trainer']['steps'] }}", ["100"]),
        ("{{ params.model }}-{{ params.model.depth }}", ["resnet-50"]),
        ("{{ params.optimizer.betas }}", ["0.9", "0.99"]),
        ("optimizer={{ params.optimizer }}", ["optimizer={type: adam, lr: 0.001, betas: [0.9, 0.99]}"]),
        ("{{ params.schedule_args.warmup }}", ["10"]),
        ("{{ params.schedule_args | tojson }}", ['{"warmup": 10}']),
        ("{{ params.trainer | overrides('+trainer.') }}", ["+trainer.steps=100", "+trainer.precision=bf16"]),
    ],
)
def test_a_template_reaches_a_param_by_its_dotted_name_or_through_its_group(lab, template, expected):
    assert words(lab, template) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"trainer.steps": "3", "optimizer.betas": "[0.8,0.9]", "schedule_args.floor": "1e-5"},
        {"trainer": "{steps:3}", "optimizer": "{betas: [0.8, 0.9]}", "schedule_args": "{warmup:10,floor:1e-5}"},
        {"trainer": {"steps": 3}, "optimizer": {"betas": [0.8, 0.9]}, "schedule_args": {"warmup": 10, "floor": 1e-5}},
    ],
    ids=["dotted", "as text", "as JSON"],
)
def test_every_way_to_give_nested_values_gives_the_same_overrides(lab, given):
    assert words(lab, "{{ params | overrides }}", given) == [
        "model=resnet", "model.depth=50", "trainer.steps=3", "trainer.precision=bf16", "optimizer.type=adam",
        "optimizer.lr=0.001", "optimizer.betas=[0.8, 0.9]", "schedule_args.warmup=10", "schedule_args.floor=1e-5",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("params", "template", "given", "said"),
    [
        (PARAMS, "{{ params.trainer.stpes }}", {}, "yaml:9: .*'params.trainer.stpes'; did you mean 'steps'"),
        (PARAMS, "x", {"trainer.stpes": "3"}, "did you mean 'trainer.steps'"),
        (PARAMS, "x", {"trainer": "{precision: int8}"}, "param 'trainer.precision': 'int8' is not allowed"),
        (PARAMS, "x", {"schedule_args": "{oops"}, "expected a mapping"),
        ("params:\n  lr:\n    defualt: 3\n", "x", {}, "yaml:3: .*did you mean 'default'"),
        ("params:\n  a:\n    b: {default: 1, minimum: 2}\n", "x", {}, "yaml:3: params.a.b: .*below the minimum"),
        ("params:\n  a: {b: 1}\n  a.b: 2\n", "x", {}, "yaml:3: 'a.b' is declared twice"),
    ],
)
def test_a_mistake_in_nested_params_is_named(lab, params, template, given, said):
    with pytest.raises(ConfigError, match=said):
        words(lab, template, given, params)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["trainer.clip=null", "ckpt=5"]),
        ({"trainer.clip": "0.5", "ckpt": "null"}, ["trainer.clip=0.5", "ckpt=null"]),
        ({"trainer.clip": "auto", "ckpt": None}, ["trainer.clip=auto", "ckpt=null"]),
    ],
)
def test_null_in_a_group_is_an_optional_value_of_any_type(lab, given, expected):
    params = "params:\n  trainer: {clip: null}\n  ckpt: {type: any, default: 5}\n"
    assert words(lab, "{{ params | overrides }}", given, params) == expected


def test_groups_may_have_keys_that_resemble_those_of_a_declaration(lab):
    params = "params:\n  optimizer: {type: adam}\n  aug: {num: 2}\n"
    assert words(lab, "{{ params | overrides }}", params=params) == ["optimizer.type=adam", "aug.num=2"]


def test_a_mapping_in_a_list_is_still_written_as_python_writes_it(lab):
    assert words(lab, "{{ params.stages }}", params="params:\n  stages: [{name: warm}]\n") == ["{'name': 'warm'}"]


def test_a_sweep_searches_nested_params(lab):
    sweep = {"params": {"optimizer": {"lr": [3, 1]}, "model.depth": [2]}}
    record = lab.sweep(
        command="echo loss {{ params.optimizer.lr * params.model.depth }}",
        params={"optimizer": {"lr": 9}, "model.depth": 9},
        metrics={"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
        sweep=sweep,
    )
    assert (record.best.params, record.metrics) == ({"optimizer.lr": 1, "model.depth": 2}, {"loss": 2})


@pytest.mark.parametrize(
    "command",
    [
        SHOW,
        f"cd . && export A=1\n{SHOW} \\\n  2>&1  # the end; | of it\n\n",
        f'true; {SHOW} "$@" | cat',
        f"#!/bin/sh\n{SHOW}",
        "#!/usr/bin/env python3\nimport json, sys; print(json.dumps(sys.argv[1:]))",
        ["python3", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"],
        ["bash", "-c", SHOW],
    ],
    ids=["plain", "after preparations", "where it says", "shell script", "Python script", "list", "list for a shell"],
)
def test_extra_arguments_reach_the_program_as_text_and_the_record_keeps_them(lab, command):
    record = lab.train(command=command, given={"--": AWKWARD})

    assert json.loads(lab.output(rank=0)) == record.arguments == AWKWARD


@pytest.mark.parametrize(
    "command",
    [
        "a | tee log",
        "a && b",
        "a\necho done",
        "a &",
        "for i in 1; do a; done",
        'bash -c "a"',
        ". a.sh\necho done",
        'a | b  # no "$@"',
    ],
)
def test_extra_arguments_are_refused_where_it_is_not_clear_which_command_takes_them(lab, command):
    with pytest.raises(ConfigError, match=r'model.yaml:2: command: .* write "\$@" after'):
        lab.stage(command=command, given={"--": ["x"]})


def test_an_evaluation_does_not_get_the_extra_arguments(lab):
    config = lab.resolve(command="a", evaluate="b", checkpoints="auto", given={"--": ["x"]})
    assert [job.model.arguments for job in config.jobs.values()] == [("x",), ()]


@pytest.mark.parametrize("given", [{"--": ["url=https://u:secret@h/x"]}, {"data.url": "https://u:secret@h/x"}])
def test_a_password_in_an_argument_or_a_nested_param_is_not_stored_and_is_known_to_be_missing(lab, given):
    config = lab.resolve(command="a {{ params | overrides }}", params={"data": {"url": "x"}}, given=given)
    stored = hidden(config.model_dump(mode="json"))
    assert "secret@" not in json.dumps(stored)
    assert is_hidden_in(stored, FOR_LAUNCHING)


def test_the_command_line_passes_what_follows_two_dashes_through_airflow(airflow_lab):
    lab = airflow_lab
    lab.model(command=SHOW + " {{ params | overrides }}", params={"trainer": {"steps": 1, "clip": None}})

    done = lab.cli("run", "model", "-p", "trainer.steps=2", "--json", "--", "--json", "+a={{ ds }}", "1e-3")

    record = json.loads(done.stdout)
    assert (record["params"], record["arguments"]) == (
        {"trainer.steps": 2, "trainer.clip": None},
        ["--json", "+a={{ ds }}", "1e-3"],
    )
    assert '["trainer.steps=2", "trainer.clip=null", "--json", "+a={{ ds }}", "1e-3"]' in done.stderr
    assert "after --" in lab.cli("run", "model", "trainer.steps=2", status=2).stderr

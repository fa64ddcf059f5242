"""`preprocess`, `evaluate` and `sweep` in a model's file."""

import pytest

from trainflow.errors import ConfigError
from trainflow.runs import preflight
from trainflow.runs.sweeps.opening import resolve_sweep
from trainflow.spec.config import RunStamp
from trainflow.spec.loading.stages import outline

HEAD = """\
command: train
checkpoints: auto
params: {rate: 0.1, layers: {default: 2, maximum: 8}, kind: adam}
metrics: {loss: {pattern: 'loss (\\S+)', goal: min}, speed: 'speed (\\S+)'}
data: {corpus: ../../corpus}
"""


def problems(lab, text):
    lab.write("corpus", "words")
    lab.write("configs/models/m.yaml", HEAD + text)
    with pytest.raises(ConfigError) as caught:
        preflight.check(lab.project.model("m").preview())
    return list(caught.value.problems)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("preprocess:\n  a: x {{ data.b }}\n  b: x {{ data.a }}", 7, "cycle (a needs b needs a)"),
        ("preprocess:\n  a: x $TRAINFLOW_DATA_A", 7, "a step writes to {{ output_dir }}"),
        ("preprocess:\n  a: x {{ data.corpsu }}", 7, "did you mean 'corpus'?"),
        ("preprocess:\n  a: x {{ params.rat }}", 7, "did you mean 'rate'?"),
        ("preprocess:\n  a: x {{ checkpoint }}", 7, "unknown name 'checkpoint'"),
        ("preprocess:\n  corpus: x", 7, "has this name; rename one"),
        ("preprocess:\n  my-step: x", 7, "letters, digits and '_'"),
        ("preprocess: {command: x}", 6, "name each step"),
        ("preprocess: [x]", 6, "name each step"),
        ("preprocess:\n  a: {env: {}}", 7, "'command' is required"),
        ("preprocess:\n  a:\n    command: x\n    resource: {}", 9, "in preprocess.a; did you mean 'resources'?"),
        ("preprocess:\n  a:\n    command: x\n    resources: {nodes: 0}", 9, "resources.nodes"),
        ("cluster: local\npreprocess:\n  a: {command: x, resources: {nodes: 2}}", 8, "this machine is one node"),
        ("cluster: local\nevaluate: python evalute.py", 7, "nothing brings 'evalute.py'"),
        ("evaluate: {command: x, metrics: {top1: '(.+)'}}\npromote: top1", 6, "say which way is better"),
        ("evaluate: {command: x, metrics: {top1: '(.+)'}}\npromote: top", 7, "did you mean 'top1'?"),
        ("evaluate: true", 6, "give the command to run"),
        ("sweep:\n  params:\n    rate: {minimum: -1e308, maximum: 1}", 8, "should be greater than"),
        ("evaluation: x", 6, "did you mean 'evaluate'?"),
        ("sweep:\n  params:\n    rat: [1]", 8, "did you mean 'rate'?"),
        ("sweep:\n  params:\n    rate: []", 8, "the list is empty"),
        ("sweep:\n  params:\n    rate: [1, 1]", 8, "listed twice"),
        ("sweep:\n  params:\n    rate: {minimum: 1, maximum: 1}", 8, "from 1 to 1 is empty"),
        ("sweep:\n  params:\n    rate: {minimum: 1}", 8, "both 'minimum' and 'maximum'"),
        ("sweep:\n  params:\n    rate: {minimum: 0, maximum: 1, log: true}", 8, "must start above 0"),
        ("sweep:\n  params:\n    rate: [fast]", 8, "expected a number"),
        ("sweep:\n  params:\n    layers: [2, 16]", 8, "16 is above the maximum"),
        ("sweep:\n  params:\n    layers: {minimum: 0.5, maximum: 2}", 8, "set 'type: number'"),
        ("sweep:\n  params:\n    kind: {minimum: 0, maximum: 2}", 8, "has no range"),
        ("sweep:\n  params:\n    rate: {minimum: 0, maximum: 2}\n  method: grid", 8, "a grid needs a list"),
        ("sweep:\n  params: {}", 7, "at least one param"),
        (f"sweep:\n  params: {{rate: {list(range(1001))}}}", 7, "at most 1,000 trials"),
        ("sweep:\n  params: {rate: [1]}\n  metric: los", 8, "did you mean 'loss'?"),
        ("sweep:\n  params: {rate: [1]}\n  metric: speed", 8, "does not say which way is better"),
        ("sweep:\n  params: {rate: [1]}\n  method: bayes", 8, "choose from grid, random, tpe"),
        ("sweep:\n  params: {rate: [1]}\n  prune: loss", 8, "expected true, false or a mapping"),
        (
            "evaluate: {command: x, metrics: {top1: {pattern: '(.+)', goal: max}}}\n"
            "sweep:\n  params: {rate: [1]}\n  prune: {metric: top1}",
            9,
            "'top1' is not in training's 'metrics'",
        ),
    ],
)
def test_a_mistake_is_named_once_with_its_line_and_cure(lab, text, line, said):
    (problem,) = problems(lab, text)
    assert (problem.split(": ")[0], said in problem) == (f"configs/models/m.yaml:{line}", True), problem


def test_a_mistake_in_an_inherited_key_is_reported_once(lab):
    assert len(problems(lab, "env: {1A: x}\npreprocess: {a: x, b: x}\nevaluate: x")) == 1


def test_there_is_nothing_to_evaluate_without_checkpoints(lab):
    with pytest.raises(ConfigError, match=r"model.yaml:3: evaluate: there is nothing to evaluate"):
        lab.resolve(command="x", evaluate="y")


def test_a_stage_inherits_the_environment_and_not_the_size_of_training(lab):
    cluster = {"type": "slurm", "root": "/r", "setup": "site", "slurm": {"qos": "high"}, "recovery": {"grace": "7s"}}
    lab.cluster(cluster)
    config = lab.resolve(
        given={"nodes": 3},
        command="x",
        checkpoints="auto",
        image="big",
        launcher="torchrun",
        resources={"processes_per_node": 8, "accelerators": "gpu:8"},
        recovery={"spares": 1},
        slurm={"account": "team", "exclusive": True, "gpus_per_task": 1, "mem-per-cpu": "4G", "nodelist": "n1"},
        setup=["activate", "ln -s {{ data.tokens }} here"],
        env={"A": "1", "B": "2", "TOKENS": "{{ data.tokens }}"},
        preprocess={"tokens": {"command": "y", "env": {"B": None, "C": "3"}, "slurm": {"partition": "cpu"}}},
        evaluate={"command": "z", "image": "small", "setup": "other"},
    )

    step, evaluation = (job.model for job in config.stages.values())
    assert (step.world_size, step.resources.devices, step.launcher.type, step.image) == (1, None, "ranks", "big")
    assert (step.setup, step.env) == (("site", "activate"), {"A": "1", "C": "3"})
    assert step.slurm == {"qos": "high", "account": "team", "nodelist": "n1", "partition": "cpu"}
    assert (step.recovery.spares, step.recovery.grace) == (0, 7)
    assert (evaluation.image, evaluation.setup, list(evaluation.env)) == (
        "small",
        ("site", "other"),
        ["A", "B", "TOKENS"],
    )


def test_steps_are_ordered_by_the_datasets_that_they_name(lab):
    steps = {"c": "x {{ data['b'] }} {{ data.a.files }}", "b": ["x", "{{ data.raw }}", "{{ data.a }}"], "a": "x"}
    overrides = {"local": {"preprocess": {"d": {"command": "x", "env": {"IN": "{{ data.c }}"}}}}}
    config = lab.resolve(command="x", data={"raw": "/a", "other": "/b"}, preprocess=steps, overrides=overrides)

    given = {job.makes: (list(job.model.data), job.made) for job in config.stages.values()}
    assert list(given.items()) == [
        ("a", (["raw", "other"], ())),  # It names none, so it may read any.
        ("b", (["raw"], ("a",))),
        ("c", ([], ("b", "a"))),
        ("d", ([], ("c",))),
    ]
    assert outline(lab.project.model("model").document)["preprocess_d"] == ["preprocess_c"]


def test_the_method_and_the_number_of_trials_follow_from_the_params(lab):
    def settled(given=None, **sweep):
        keys = {
            "params": {"a": 1, "b": 0.5, "c": {"type": "string"}},
            "metrics": {"m": {"pattern": "(.)", "goal": "min"}},
        }
        lab.model(command="x", sweep=sweep, **keys)
        found = resolve_sweep(lab.project.model("model"), given or {}, RunStamp.new("model")).model.sweep
        return found.search, found.total

    lists = {"a": [1, 2, 3], "c": ["x", "y"]}
    mixed = {**lists, "b": {"minimum": 0, "maximum": 1}}
    assert [settled(params=lists), settled(params=lists, trials=99), settled(params=mixed)] == [
        ("grid", 6), ("grid", 6), ("tpe", 20)
    ]  # fmt: skip
    assert settled({"b": "0.2", "c": "z"}, params=mixed) == ("grid", 3)
    with pytest.raises(ConfigError, match="every param to search was given a value"):
        settled({"a": 1, "c": "x"}, params=lists)


def test_a_value_that_the_cluster_cannot_take_is_refused_before_the_first_trial(lab):
    keys = {"params": {"n": 1}, "resources": {"nodes": "{{ params.n }}"}, "sweep": {"params": {"n": [1, 2]}}}
    lab.model(command="x", metrics={"m": {"pattern": "(.)", "goal": "min"}}, **keys)
    with pytest.raises(ConfigError, match=r"model.yaml:\d+: resources.nodes: this machine is one node, not 2"):
        lab.stage_sweep()


def test_an_override_turns_a_stage_off(lab):
    off = {"local": {"evaluate": False, "preprocess": {"a": None, "b": False}}}
    assert lab.resolve(command="x", preprocess={"a": "x", "b": "x"}, evaluate="x", overrides=off).stages == {}


def test_parallel_trials_may_not_save_in_one_folder_and_each_values_data_must_exist(lab):
    keys = {"command": "x", "params": {"n": 1}, "metrics": {"m": {"pattern": "(.)", "goal": "min"}}}
    keys["sweep"] = {"params": {"n": [1, 2]}, "parallel": 2}
    with pytest.raises(
        ConfigError, match=r"yaml:\d+: checkpoints.path: a sweep's trials would all save in /saves; put"
    ):
        lab.resolve(**keys, checkpoints={"path": "/saves"})
    for present, missing in ("12", "21"):
        lab.write(f"{present}/part{present}", "x")
        with pytest.raises(ConfigError, match=f"part{missing} does not exist"):
            lab.stage_sweep(
                **keys, checkpoints={"path": "/{{ run.id }}"}, data={"d": f"../../{present}/part{{{{ params.n }}}}"}
            )


def test_validate_notes_a_schedule_that_follows_no_known_model(lab):
    lab.model("tok", command="x")
    lab.model(command="x", schedule={"assets": ["tok", "tokk", "s3://bucket/key"]})
    (note,) = lab.cli("validate").stderr.splitlines()
    assert note.endswith("there is no model 'tokk' here, so it may never start this; did you mean 'tok'?")

"""Model and cluster files: what is refused, and how it is said."""

import pytest

from trainflow.errors import ConfigError
from trainflow.spec.config import Config

MODEL = "configs/models/m.yaml"


def problems(lab, text, **given):
    lab.write(MODEL, text)
    with pytest.raises(ConfigError) as caught:
        lab.resolve("m", given)
    return list(caught.value.problems)


def test_every_error_is_reported_at_once_with_its_line(lab):
    text = """\
        command: python train.py {{ params.step }}
        params: {steps: 10}
        resources:
          node: 2
          memory: lots
        launcher: mpii
        env: {A: 1}
        env: {A: 2}
        nodes: 3
    """
    assert problems(lab, text) == [
        f"{MODEL}:8: 'env' is repeated (first on line 7); keep one",
        f"{MODEL}:1: command: unknown name 'params.step'; did you mean 'steps'?",
        f"{MODEL}:4: unknown key 'node' in resources; did you mean 'nodes'?",
        f"{MODEL}:5: resources.memory: 'lots' is not a size; write it with a unit, such as 512Mi or 16G",
        f"{MODEL}:6: launcher.type: unknown value 'mpii'; did you mean 'mpi'?",
        f"{MODEL}:9: unknown key 'nodes'; it belongs under 'resources'",
    ]


@pytest.mark.parametrize(
    ("second_line", "said"),
    [
        ("image: {{IMAGE}}", "'{{ IMAGE }}' is an unfilled placeholder"),
        ('image: "{{IMAGE}}"', "unknown name 'IMAGE'; fill in the placeholder"),
        ('image: "{{ output_dir }}"', "unknown name 'output_dir'"),
        ("setup: '{% if false %}{{ data.x }}{% endif %}'", "unknown name 'data.x'"),
        ("setup: docker inspect -f '{{.State}}'", "{% raw %}"),
        ("setup: [echo a: b]", "put text that holds ': '"),
        ("\tenv: {}", "indent with ordinary spaces"),
        ("env: {A: 1", "not valid YAML"),
        ("```", "remove the Markdown fence"),
        ("env: {MY-NAME: 1}", "use letters, digits and '_'"),
        ("cluster: hcp", "no cluster 'hcp'"),
        ("schedule: 0 2 * *", "is not a cron line"),
        ("schedule: {cron: '@daily', timezone: Mars/Olympus}", "unknown time zone"),
        ("params: {nodes: 2}", "every form already offers 'nodes'"),
        ("params: {n: {default: 0, minimum: 1}}", "0 is below the minimum, 1"),
        ("params: {n: {defualt: 1}}", "did you mean 'default'?"),
        ("resources: {time_limit: 12:00}", "not a clear duration"),
        ("resources: {nodes: 0}", "greater than or equal to 1"),
        ("resources: {nodes: 2}", "this machine is one node"),
        ("resources: {bind_cpus: true}", "needs a whole number in cpus_per_process"),
        ("secrets: {KEY: hunter2}", "a secret is named, not written"),
        ("data: {d: 'https://me:hunter2@example.org/x'}", "the address holds a password"),
        ("promote: loss", "'loss' is not in 'metrics'"),
        ("metrics: {loss: 'loss = .*'}", "put the number in brackets"),
        ("slurm: {job-na: x}", "trainflow sets 'job-na' itself"),
        ('slurm: {comment: "a\\n#SBATCH --uid=0"}', "takes one line"),
        ("slurm: {array: 1-3}", "exactly one job"),
        ("launcher: {type: mpi, args: [-np, 4]}", "trainflow sets '-np' itself"),
        ("launcher: {type: mpi, rank_table: x}", "belongs to the ascend launcher"),
        ("overrides: {lcoal: {}}", "did you mean 'local'?"),
        ("outputs: [../x]", "inside output_dir"),
        ("env: !!python/object/apply:os.system [id]", "are not read"),
        ("extends: _absent.yaml", "no file"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_cure(lab, second_line, said):
    found = problems(lab, f"command: 'true'\n{second_line}\n")
    assert found[0].startswith(f"{MODEL}:2: ")
    assert said in found[0]
    assert "hunter2" not in "".join(found)


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        pytest.param("command: x\n" + "#" * (1 << 20), "over 1 MiB", id="size"),
        pytest.param("env: " + "[" * 400_000, "nested more than 50 deep", id="depth"),
        pytest.param(BOMB, "use fewer aliases", id="aliases"),
        pytest.param("a: &a [*a]", "names no finished anchor", id="cycle"),
        pytest.param("extends: m.yaml", "never ends (m.yaml -> m.yaml)", id="extends"),
        pytest.param("command: x\nimage: '{{ 9 ** (9 ** 9) }}'", "exponent", id="power"),
        pytest.param("command: x\nimage: '{{ \"x\" * 9999999999 }}'", "takes numbers", id="repeat"),
        pytest.param("command: x\nimage: '{{ \"%9999999999d\" | format(1) }}'", "width", id="width"),
        pytest.param(
            "command: x\nimage: '" + "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3 + "'",
            "loops more",
            id="loops",
        ),
        pytest.param(
            'command: x\nimage: \'{{ "aaaa"' + ' | replace("a", "aaaaaaaaaa")' * 12 + " }}'", "expands", id="replace"
        ),
        pytest.param("command: x\nimage: '{{ \"\".__class__ }}'", "unsafe", id="sandbox"),
        pytest.param("command: '{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}'", "too deeply nested", id="brackets"),
    ],
)
def test_a_runaway_file_is_refused(lab, text, said):
    assert said in "".join(problems(lab, text))


def test_values_stay_as_people_type_them(lab):
    lab.write(
        MODEL,
        """\
        params: {rate: 2e-5, version: "1.10", count: 1_000, quick: false, layers: [1, 2]}
        resources: {time_limit: 12:00:00, memory: 16GB}
        env: &common {A: 1.10, B: 010, C: no, D: True}
        command: [echo, 1.10, 010, no, True, null]
        kubernetes:
          labels: {<<: *common, D: other}
          tolerations: [{key: k, value: 1, tolerationSeconds: 5}]
          volumes: [{name: v, secret: {defaultMode: 0400, optional: true}}]
        """,
    )
    config = lab.resolve("m")
    model = config.model

    assert config.params == {"rate": 2e-5, "version": "1.10", "count": 1000, "quick": False, "layers": [1, 2]}
    assert (model.resources.time_limit, model.resources.memory) == (12 * 3600, 16 << 30)
    assert model.env == {"A": "1.10", "B": "010", "C": "no", "D": "True"}
    assert model.command == ("echo", "1.10", "010", "no", "True", "null")
    assert model.kubernetes.labels == {**model.env, "D": "other"}
    assert model.kubernetes.tolerations == ({"key": "k", "value": "1", "tolerationSeconds": 5},)
    assert model.kubernetes.volumes[0]["secret"] == {"defaultMode": 0o400, "optional": True}
    assert Config.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_saved_on_another_system_reads_the_same(lab, encoding, newline):
    lab.write(
        "configs/models/m.yml", "---\ndescription: café\ncommand: |\n  a\n  b\n".replace("\n", newline).encode(encoding)
    )
    model = lab.resolve("m").model
    assert (model.description, model.command) == ("café", "a\nb\n")


@pytest.mark.parametrize("content", [b"command: x\ndescription: caf\xe9 au lait\n", b"command: x\r\n\x1a"])
def test_a_file_that_is_not_plain_text_is_refused_with_its_line_and_cure(lab, content):
    (problem,) = problems(lab, content)
    assert problem.startswith(f"{MODEL}:2: ")
    assert problem.endswith("save the file as plain UTF-8 text")


def test_extends_merges_mappings_and_paths_start_from_the_file_that_holds_them(lab):
    lab.write(
        "shared/base.yaml", "command: a\ncode: src\nenv: {A: 1, B: 1}\nsetup: [x, y]\ndata: {d: one, gone: two}\n"
    )
    lab.write(MODEL, "extends: ../../shared/base.yaml\nenv: {B: 2}\nsetup: [z]\ndata: {e: three, gone: null}\n")
    model = lab.resolve("m").model

    assert (model.env, model.setup, model.code.path) == ({"A": "1", "B": "2"}, ("z",), str(lab.folder / "shared/src"))
    assert {name: dataset.source for name, dataset in model.data.items()} == {
        "d": str(lab.folder / "shared/one"),
        "e": str(lab.configs / "models/three"),
    }


def test_the_cluster_gives_defaults_then_the_model_its_override_and_the_form_decide(lab):
    lab.cluster({"type": "slurm", "root": "/r", "setup": "first", "env": {"A": "c", "B": "c"}, "slurm": {"qos": "low"}})
    resources = {"nodes": 4, "accelerators": "gpu:2"}
    lab.model(
        command="x",
        setup="second",
        env={"B": "m"},
        resources=resources,
        overrides={"local": {"resources": {"nodes": 1, "accelerators": None}}},
    )

    there, here = lab.resolve(given={"nodes": "2"}).model, lab.resolve(given={"cluster": "local"}).model

    assert (there.setup, there.env, there.slurm, there.nodes) == (
        ("first", "second"),
        {"A": "c", "B": "m"},
        {"qos": "low"},
        2,
    )
    assert (here.setup, here.nodes, here.resources.accelerators) == (("second",), 1, None)


def test_params_are_typed_and_bounded_however_they_are_given(lab):
    text = "command: x\nparams: {steps: {default: 5, minimum: 1}, size: {enum: [s, m], default: s},"
    text += " path: {description: Your data}}\n"
    assert problems(lab, text, steps="0", size="xl", stepz=1, nodes="two") == [
        f"{MODEL}: unknown param 'stepz'; did you mean 'steps'?",
        f"{MODEL}: param 'steps': 0 is below the minimum, 1",
        f"{MODEL}: param 'size': 'xl' is not allowed; choose from m, s",
        f"{MODEL}: param 'path' is required (Your data); give it in the form, or as -p path=...",
        f"{MODEL}: param 'nodes': expected a whole number, not 'two'",
    ]
    assert lab.resolve("m", {"steps": "1e3", "path": "010"}).params == {"steps": 1000, "size": "s", "path": "010"}


def test_a_model_with_a_required_param_can_be_checked_but_not_scheduled(lab):
    keys = {"command": "x", "params": {"memory": {}}, "resources": {"memory": "{{ params.memory }}"}}
    assert lab.project.model(lab.model(**keys)).preview().guessed == ("memory",)
    with pytest.raises(ConfigError, match="nobody is there to give param 'memory'"):
        lab.project.model(lab.model(**keys, schedule="@daily")).preview()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("type: slurm\nroot: ~/work\n", ":2: root: '~/work' will not do; give an absolute path"),
        ("type: ssh\nroot: /r\n", "needs 'hosts'"),
        ("type: ssh\nroot: /r\nhosts: [-oProxyCommand=x]\n", ":3: hosts[0]"),
        ("type: slurm\nroot: /r\nnamespace: x\n", "'namespace' means nothing"),
        ("type: k8s\nroot: /r\n", ":1: type: unknown value 'k8s'"),
    ],
)
def test_a_cluster_file_is_checked_as_strictly(lab, text, said):
    lab.write("configs/clusters/c.yaml", text)
    with pytest.raises(ConfigError) as caught:
        lab.project.cluster("c")
    assert str(caught.value).startswith("configs/clusters/c.yaml:")
    assert said in str(caught.value)


def test_a_key_whose_param_is_empty_is_left_out(lab):
    blank = "{{ params.blank }}"
    model = lab.resolve(
        command="true",
        params={"blank": ""},
        image=blank,
        resources={"accelerators": blank, "time_limit": blank},
        launcher={"type": "ascend", "rank_table": blank},
        slurm={"reservation": blank},
    ).model
    assert (model.image, model.resources.devices, model.resources.time_limit) == (None, None, None)
    assert (model.launcher.rank_table, model.slurm) == (None, {})

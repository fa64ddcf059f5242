import pytest


@pytest.fixture
def task(sample):
    return lambda old="", new="": sample("ranker.yaml", old, new)


def test_a_task_becomes_a_model_with_its_resources_data_and_secrets(lab, imported, task):
    model = imported(task())

    assert {key: model.keys[key] for key in ("code", "data", "resources", "image", "secrets", "recovery")} == {
        "code": str(lab.folder),
        "data": {"clicks": "s3://logs/clicks-small"},
        "resources": {"nodes": 2, "accelerators": "gpu:4", "cpus_per_process": 16, "memory": "64Gi"},
        "image": "registry.example.com/ranker:2",
        "secrets": {"WANDB_API_KEY": {"connection": "wandb_api_key"}},
        "recovery": {"restarts": 2, "rules": [{"exit_code": 33, "then": "restart"}]},
    }
    assert model.keys["command"].endswith(
        "--clicks {{ data.clicks }}/day-1 --old /clicks2 --save {{ output_dir }}/out --also $PWD/out\n"
    )
    assert model.plan("slurm", seed="7").processes[0]["env"]["SEED"] == "7"
    assert "hunter2" not in model.text + str(model.notes)


def test_each_node_runs_the_scripts_as_skypilot_would(lab, imported, slurm_bed):
    lab.write("project/inputs/words.txt", "mounted")
    imported(
        """
        num_nodes: 2
        workdir: project
        file_mounts:
          ~/in: project/inputs
          /results: {name: bucket}
        setup: |
          false
          export LEAKED=yes; cd /
          echo $SKYPILOT_SETUP_NODE_RANK >/results/set-up
        run: |
          false
          echo $SKYPILOT_NODE_RANK $(cat /results/set-up) of $SKYPILOT_NUM_NODES ${LEAKED:-kept} $(cat $HOME/in/*)
          echo "$SKYPILOT_NODE_IPS" | sed -n "$((SKYPILOT_NODE_RANK + 1))p" | grep -cFx "$(hostname -i)"
          ls
        """
    )
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)

    assert lab.train(given={"cluster": "target"}).error is None, lab.output()

    assert [lab.output(rank=rank) for rank in (0, 1)] == [f"{n} {n} of 2 kept mounted\n1\ninputs\n" for n in (0, 1)]


@pytest.mark.parametrize("line", ["echo 'password: !x'", "python -c 'print(f\"{{x}}\")'", "ls */clicks $(pwd)/out"])
def test_a_script_stays_as_it_was_written(imported, task, line):
    (process, _) = imported(task("python rank.py", f"{line}; true")).plan("slurm", seed="1").processes

    assert f"\n{line}; true " in process["script"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("workdir: .", "workdir: {url: 'https://hunter2@git.example.com/a.git'}"),
        ("SIZE: small", "DATABASE: postgresql://me:hunter2@db/a"),
        ("KEY: hunter2", "KEY: *hunter2"),
        ("~/.netrc: ~/.netrc", "/keys: /home/hunter2/.aws"),
        ("~/.netrc: ~/.netrc", "/keys: /home/me/.aws/hunter2"),
    ],
)
def test_a_secret_is_not_copied(imported, task, old, new):
    model = imported(task(old, new))

    assert "hunter2" not in model.text + str(model.notes)


@pytest.mark.parametrize(
    ("written", "devices"),
    [("V100", "gpu:1"), ("A100-80GB:8", "gpu:8"), ("{L4:2, T4:4}", "gpu:2"), ('["H100:4", "A100:8"]', "gpu:4")],
)
def test_accelerators_are_read_in_each_of_their_forms(imported, task, written, devices):
    assert imported(task("{A100: 4}", written)).keys["resources"]["accelerators"] == devices


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("", "", "line 5: resources.infra is not carried over"),
        ("", "", "line 6: any kind of GPU will now do; for A100:4"),
        ("", "", "line 18: file_mounts.~/.netrc is not carried over: a hidden file may hold keys"),
        ("s3://logs", "r2://logs", "line 16: file_mounts./clicks is not carried over"),
        ("workdir: .", "workdir: elsewhere", "line 3: elsewhere is not here, so it is now a required param"),
        ("--old", "$SKYPILOT_JOB_ID --old", "line 21: SKYPILOT_JOB_ID is not set in run"),
        ("envs", "service: {replicas: 2}\nenvs", "line 11: service is not carried over"),
        ("  infra: aws", "  any_of: [{infra: aws}, {infra: gcp}]", "line 5: only the first of any_of"),
    ],
)
def test_what_is_not_carried_over_is_named(imported, task, old, new, note):
    assert imported(task(old, new)).note(note)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{A100: 4}", "A100:0.5", "source:6: resources.accelerators: cannot import 'A100:0.5'"),
        ("16+", "many", "source:7: resources.cpus: SkyPilot does not accept 'many'"),
        ("run:", "runs:", "source:21: runs: unknown key; did you mean 'run'?"),
        ("run: |", "run: 'true'\n---\nrun: |", "source:23: a second job starts here"),
    ],
)
def test_a_wrong_task_is_refused_at_its_line(refusal, task, old, new, message):
    assert refusal(task(old, new)).startswith(message)

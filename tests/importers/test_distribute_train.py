import pytest

PARAMS = {"trainer_image": "registry.example.com/seg:1", "filer": "filer.example.com"}


@pytest.fixture
def resource(sample):
    return lambda old="", new="": sample("segmenter.yaml", old, new)


def test_the_pods_get_what_the_operator_gave_them(imported, resource):
    model = imported(resource())
    master, workers = model.pods(**PARAMS)

    for pod in (master, workers):
        (container,) = pod["spec"]["containers"]
        assert (container["image"], container["imagePullPolicy"]) == (PARAMS["trainer_image"], "Always")
        assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        assert {"/src", "/dev/shm", "/home/hostfile.json"} <= {
            mount["mountPath"] for mount in container["volumeMounts"]
        }
        assert {"name": "source", "nfs": {"server": PARAMS["filer"], "path": "/export/segmenter"}} in pod["spec"][
            "volumes"
        ]
        assert pod["spec"]["nodeSelector"] == {"pool": "training"}
        assert pod["spec"]["tolerations"] == [{"key": "dedicated", "operator": "Exists"}]
        assert pod["metadata"]["labels"]["team"] == "maps"
    assert master["spec"]["containers"][0]["resources"]["limits"] == {
        "cpu": "1.5",
        "memory": "8Gi",
        "nvidia.com/gpu": "1",
    }
    assert workers["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1.5", "memory": "1953125Ki"}


def test_the_master_and_the_workers_run_their_own_commands_with_the_same_variables(imported, resource):
    planned = imported(resource()).plan("kubernetes", **PARAMS)

    assert [process["argv"][-1].split()[6] for process in planned.processes] == ["chief", "helper", "helper", "helper"]
    for process in planned.processes:
        assert [process["env"][name] for name in ("NODE_NUM", "TILE", "TILES")] == ["4", "010", "/tiles/010"]
    assert planned.launch.stop_workers
    assert planned.launch.placement.ssh


@pytest.mark.parametrize("size", ["{{NODES}}", '"{{ .Values.nodes }}"', "<nodes>"])
def test_placeholders_become_required_params(imported, resource, size):
    model = imported(resource("size: 4", f"size: {size}"))

    assert {name for name, param in model.keys["params"].items() if "default" not in param} == {*PARAMS, "nodes_value"}
    assert len(model.plan("kubernetes", nodes_value="2", **PARAMS).processes) == 2


def test_braces_that_are_no_placeholder_stay_text(imported, resource):
    model = imported(resource("--role chief", "--format '{{.Id}} {%x'"))

    assert "--format '{{.Id}} {%x'" in model.plan("kubernetes", **PARAMS).processes[0]["argv"][-1]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--save_dir=/tmp/weights", "/tmp/weights is on no volume"),
        ("--save_dir /src/weights", "stay on its volume"),
        ("--save_dir /src2", "/src2 is on no volume"),
        ("", "outside output_dir are not collected"),
    ],
)
def test_a_note_says_what_becomes_of_the_snapshots(imported, resource, option, words):
    assert "output_dir" in imported(resource("--save_dir=/tmp/weights", option)).note(words)


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        (
            "nodeSelector",
            "nodeSelecter",
            "line 23: spec.nodeSelecter is not carried over; did you mean 'nodeSelector'?",
        ),
        ("  labels", "  finalizers", "line 6: metadata.finalizers is not carried over"),
        ("      memory: 2G\n", "", "line 19: workers had no memory of their own"),
        ("    limits", "    requests: {cpu: 1}\n    limits", "line 15: the request for cpu is raised"),
        ("$(TILE)", "$(LATER)", "line 30: $(LATER) is not expanded"),
        ("apiVersion", "kind: Service\n---\napiVersion", "line 1: this document is not a training job"),
        ("", "", "line 5: write 'namespace: vision' in the cluster file"),
    ],
)
def test_what_is_not_carried_over_is_named(imported, resource, old, new, note):
    assert imported(resource(old, new)).note(note)


def test_what_only_kubernetes_can_give_goes_through_the_pod_template(imported, resource):
    source = {"secretKeyRef": {"name": "hub", "key": "token"}}
    text = resource("value: 010", f"valueFrom: {source}").replace("memory: 8Gi", "rdma/hca: 1")
    (container,) = imported(text).pods(**PARAMS)[0]["spec"]["containers"]

    assert {"name": "TILE", "valueFrom": source} in container["env"]
    assert container["resources"]["limits"]["rdma/hca"] == 1


def test_a_password_among_the_variables_becomes_a_connection(imported, resource):
    model = imported(resource("name: TILE\n      value: 010", "name: DB_PASSWORD\n      value: hunter2"))

    assert model.keys["secrets"] == {"DB_PASSWORD": {"connection": "db_password"}}
    assert model.note("connection 'db_password'")
    assert "hunter2" not in model.text + "".join(model.notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size: 4", "size: four", "source:9: spec.size: 'four' will not do"),
        ("  size: 4\n", "", "source:8: spec.size: this is required"),
        ("masterCmd", "mastercmd", "source:12: spec.mastercmd: unknown key; did you mean 'masterCmd'?"),
        ("8Gi", "8GB", "source:17: spec.masterResources.limits.memory: Kubernetes does not accept '8GB'"),
        ("Always", "always", "source:11: kubernetes.image_pull_policy: unknown value 'always'"),
        ("- name: source", "- name: src", "source:33: kubernetes.volume_mounts[0]: no volume is named 'src'"),
        ("size: 4", "size: 4\n  size: 5", "source:10: 'size' is repeated"),
        ("apiVersion", "kind: DistributeTrain\n---\napiVersion", "source:3: a second job starts here"),
    ],
)
def test_a_mistake_is_reported_at_its_line_in_the_resource(refusal, resource, old, new, message):
    assert refusal(resource(old, new)).startswith(message)

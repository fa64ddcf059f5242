import json
import re
import sys

import pytest
import yaml

from tests.beds import WITH_THIS_PYTHON

SAYS_ITS_PLACE = """
import json, os, sys
import torch, torch.distributed as group
group.init_process_group("gloo")
group.all_reduce(ranks := torch.ones(1))
sys.stdout.write(json.dumps([int(ranks), *sys.argv[1:]]) + "\\n")
"""
TF_ROLES = {"Chief": 1, "Worker": 2, "PS": 1, "Evaluator": 1}


def replica(count, *command, **container):
    keys = {"name": "main", "image": "example:1", **({"command": list(command)} if command else {}), **container}
    return {"replicas": count, "template": {"spec": {"containers": [keys]}}}


def resource(kind, **spec):
    return yaml.safe_dump({"kind": kind, "metadata": {"name": "job"}, "spec": spec}, sort_keys=False)


def pytorch_job(*command, **spec):
    roles = {"Master": replica(1, *command), "Worker": replica(1, *command)}
    return resource("PyTorchJob", **{"pytorchReplicaSpecs": roles, **spec})


def mpi_job(*command, **spec):
    roles = {"Launcher": replica(1, *command), "Worker": replica(2, "/usr/sbin/sshd", "-De")}
    return resource("MPIJob", slotsPerWorker=2, mpiReplicaSpecs=roles, **spec)


def train_job(*command, runtime="torch-distributed", trainer=(), **spec):
    keys = {"image": "example:1", "numNodes": 2, "command": list(command), **dict(trainer)}
    return resource("TrainJob", runtimeRef={"name": runtime}, trainer=keys, **spec)


@pytest.fixture
def recogniser(sample):
    return lambda old="", new="": sample("recogniser.yaml", old, new)


@pytest.fixture
def trained(lab, imported, slurm_bed):
    """Imports a resource and trains it on two hosts. Returns each line that a rank printed as JSON."""

    def run(text):
        imported(text)
        lab.cluster(slurm_bed.hosts(setup=WITH_THIS_PYTHON), slurm_bed.connection)
        record = lab.train(given={"cluster": "target"})
        assert record.error is None, lab.output()
        lines = (line.partition("] ")[2] for line in lab.output().splitlines())
        return [json.loads(line) for line in lines if line.startswith(('["', "[2", "[4")) and line.endswith("]")]

    return run


def test_a_pytorch_jobs_pods_keep_their_settings_and_torchrun_becomes_the_launcher(imported, recogniser):
    model = imported(recogniser())
    (pod,) = model.pods()
    (container,) = pod["spec"]["containers"]

    assert container["resources"]["limits"] == {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "2"}
    assert container["image"] == "registry.example.com/asr:3"
    assert {"name": "audio", "mountPath": "/audio"} in container["volumeMounts"]
    assert (pod["spec"]["priorityClassName"], pod["spec"]["imagePullSecrets"]) == ("research", [{"name": "registry"}])
    assert pod["metadata"]["annotations"] == {"sidecar.istio.io/inject": "false"}
    assert {key: model.keys[key] for key in ("launcher", "workdir", "recovery", "secrets")} == {
        "launcher": "torchrun",
        "workdir": "/src",
        "recovery": {"restarts": 5},
        "secrets": {"HF_TOKEN": {"connection": "hf_token"}},
    }
    config = model.lab.resolve(given={"cluster": "target"}).model
    assert (config.nodes, config.world_size, config.resources.time_limit) == (4, 8, 7200)
    assert config.kubernetes.suspend
    assert "hunter2" not in model.text + str(model.notes)


def test_a_command_gets_the_words_that_kubernetes_would_give_it(lab, imported):
    words = ["$(A)/it's", "$$(A)", "$(UNSET)", "$A", "{{ x", "", "a b", "$(RANK)", "*"]
    program = "import json, sys; print(json.dumps(sys.argv[1:]))"
    master = replica(1, sys.executable, "-c", program, args=words, env=[{"name": "A", "value": "x y"}])
    imported(resource("PyTorchJob", pytorchReplicaSpecs={"master": master}))

    lab.train()

    assert json.loads(lab.output(rank=0)) == ["x y/it's", "$(A)", "$(UNSET)", "$A", "{{ x", "", "a b", "0", "*"]


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (pytorch_job("python", "-c", SAYS_ITS_PLACE), 2),
        pytest.param(
            pytorch_job("sh", "-c", 'torchrun --no-python python -c "$0"', SAYS_ITS_PLACE, nprocPerNode="2"),
            4,
            marks=pytest.mark.soak,
        ),
        pytest.param(train_job("torchrun", "--no-python", "python", "-c", SAYS_ITS_PLACE), 2, marks=pytest.mark.soak),
        pytest.param(
            train_job("bash", "-c", 'torchrun --no-python python -c "$0"', SAYS_ITS_PLACE), 2, marks=pytest.mark.soak
        ),
    ],
    ids=["one rank in a pod", "torchrun in a script", "TrainJob", "TrainJob with a script"],
)
def test_imported_pytorch_ranks_join_one_group(trained, text, ranks):
    assert trained(text) == [[ranks]] * ranks


@pytest.mark.parametrize("before", [[], ["nice"]], ids=["taken apart", "left whole"])
def test_imported_mpi_ranks_join_one_group(trained, before):
    program = "import os; from mpi4py import MPI; os.write(1, b'[%d]\\n' % MPI.COMM_WORLD.allreduce(1))"
    options = ["--allow-run-as-root", "-np", "4", "-bind-to", "none", "-x", "PATH", "-mca", "btl", "^openib"]

    assert trained(mpi_job(*before, "mpirun", *options, "python", "-c", program)) == [[4]] * 4


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        (["mpirun", "-n", "4", "-x", "A=1", "/bin/pi"], {"type": "mpi", "args": ["-x", "A=1"]}),
        (["/opt/mpiexec", "/bin/pi"], {"type": "mpi", "program": "/opt/mpiexec"}),
        (["mpirun", "-npernode", "1", "/bin/pi"], "script"),
        (["mpirun", "--map-by", "ppr:1:node", "/bin/pi"], "script"),
        (["mpirun", "-n", "3", "/bin/pi"], "script"),
        (["mpirun", "--an-unknown-option", "x", "/bin/pi"], "script"),
        (["mpirun", "-n", "1", "/bin/a", ":", "-n", "3", "/bin/b"], "script"),
        (["horovodrun", "-np", "4", "/bin/pi"], "script"),
    ],
)
def test_a_call_of_mpirun_is_taken_apart_only_if_the_launcher_would_make_the_same(imported, command, launcher):
    assert imported(mpi_job(*command)).keys["launcher"] == launcher


@pytest.mark.parametrize("option", ["--standalone", "--nproc_per_node=$(N)", "--log-dir=$(OUT)", "--unknown"])
def test_a_call_of_torchrun_that_the_launcher_would_change_is_left_whole(imported, option):
    assert imported(pytorch_job("torchrun", option, "/train.py")).keys["launcher"] == "nodes"


def test_a_launchers_variables_do_not_take_the_workers_devices_or_values(imported):
    own = {"A": "launcher's", "B": "kept", "CUDA_VISIBLE_DEVICES": ""}
    roles = {
        "Launcher": replica(1, "mpirun", "/pi", env=[{"name": name, "value": value} for name, value in own.items()]),
        "Worker": replica(2, env=[{"name": "A", "value": "worker's"}]),
    }
    model = imported(resource("MPIJob", mpiReplicaSpecs=roles))

    assert model.keys["env"] == {"A": "worker's", "B": "kept"}
    assert model.note("the Launcher's CUDA_VISIBLE_DEVICES is not carried over")


def test_a_train_job_for_mpi_has_a_rank_for_each_gpu(imported):
    trainer = {"resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}}}
    model = imported(train_job("mpirun", "/train", runtime="deepspeed-distributed", trainer=trainer))

    assert (model.keys["launcher"], model.keys["resources"]["processes_per_node"]) == ("mpi", 4)


def test_a_patch_replaces_a_volume_and_does_not_give_the_trainer_another_containers_variables(imported):
    def override(**spec):
        return {"targetJobs": [{"name": "node"}], **spec}

    logger = {"name": "logger", "env": [{"name": "QUIET", "value": "1"}]}
    overrides = [override(volumes=[{"name": "v", kind: {}}], containers=[logger]) for kind in ("emptyDir", "nfs")]
    model = imported(train_job("torchrun", "/train.py", podSpecOverrides=overrides))

    assert (model.keys["kubernetes"], model.keys.get("env")) == ({"volumes": [{"name": "v", "nfs": {}}]}, None)
    assert model.note("podSpecOverrides[1].containers[0].env is not carried over")


def test_workers_that_differ_from_the_master_keep_their_command_and_resources(imported):
    roles = {
        "Master": replica(1, "python", "/a.py"),
        "Worker": replica(2, "python", "/b.py", resources={"limits": {"nvidia.com/gpu": 1}}, image="other:1"),
    }
    model = imported(resource("PyTorchJob", pytorchReplicaSpecs=roles))

    master, workers = (pod["spec"]["containers"][0]["resources"]["limits"] for pod in model.pods())
    assert (master, workers) == ({}, {"nvidia.com/gpu": "1"})
    assert [each["argv"][-1].split()[-1] for each in model.plan("kubernetes").processes] == ["/a.py", "/b.py", "/b.py"]
    assert model.note("Worker.template.spec.containers[0].image differs")


def test_each_replica_of_a_tf_job_gets_its_role_and_its_command(lab, imported, crowd):
    show = 'echo "$0 $TF_CONFIG"; [ "$0" != Chief ] || sleep 2'
    imported(resource("TFJob", tfReplicaSpecs={k: replica(n, "sh", "-c", show, k) for k, n in TF_ROLES.items()}))

    assert lab.train(given={"cluster": lab.default_cluster}).error is None

    names, configs = zip(*(lab.output(rank=rank).split(" ", 1) for rank in range(5)), strict=True)
    assert names == ("Chief", "Worker", "Worker", "PS", "Evaluator")
    tasks = [tuple(json.loads(config)["task"].values()) for config in configs]
    assert tasks == [("chief", 0), ("worker", 0), ("worker", 1), ("ps", 0), ("evaluator", 0)]
    (cluster,) = {json.dumps(json.loads(config)["cluster"]) for config in configs}
    assert len({address for addresses in json.loads(cluster).values() for address in addresses}) == 5


@pytest.mark.parametrize(
    ("resources", "ranks"),
    [
        ({"limits": {"nvidia.com/gpu": 4, "cpu": 16}}, 4),
        ({"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}, 3),
        ({}, 1),
    ],
)
def test_a_train_job_has_a_rank_for_each_gpu_or_else_for_each_cpu(imported, resources, ranks):
    model = imported(train_job("torchrun", "/train.py", trainer={"resourcesPerNode": resources}))

    assert model.plan("kubernetes").launch.slots == ranks


def test_a_train_job_adds_to_the_runtime_in_its_file(imported):
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}]
    pod = replica(1, "python", "/own.py", name="node", env=env)["template"]
    jobs = [{"name": "node", "template": {"spec": {"template": pod}}}]
    runtime = resource(
        "ClusterTrainingRuntime", mlPolicy={"numNodes": 3, "jax": {}}, template={"spec": {"replicatedJobs": jobs}}
    )
    job = resource(
        "TrainJob",
        runtimeRef={"name": "job"},
        trainer={"args": ["--data=/workspace/dataset/train"], "env": [{"name": "B", "value": "2"}]},
        initializer={"dataset": {"storageUri": "hf://team/clicks"}},
        podTemplateOverrides=[{"targetJobs": [{"name": "node"}], "spec": {"nodeSelector": {"pool": "a"}}}],
    )

    keys = imported(f"{runtime}---\n{job}").keys

    assert {key: value for key, value in keys.items() if key != "description"} == {
        "data": {"dataset": "hf://datasets/team/clicks"},
        "resources": {"nodes": 3},
        "launcher": "jax",
        "image": "example:1",
        "env": {"A": "1", "B": "2"},
        "command": "python /own.py --data={{ data.dataset }}/train",
        "kubernetes": {"node_selector": {"pool": "a"}},
    }


def test_what_only_the_image_knows_becomes_a_required_param(imported):
    roles = {"Worker": replica(1, args=["train.py"])}
    model = imported(resource("TFJob", tfReplicaSpecs=roles))

    (process,) = model.plan("kubernetes", entrypoint='["python", "-u"]', workdir="/src").processes

    assert (process["argv"][-1], process["cwd"]) == ("python -u train.py", "/src")


def test_the_number_of_replicas_may_be_a_placeholder(imported, recogniser):
    model = imported(recogniser("replicas: 3", "replicas: {{ .Values.workers }}"))

    assert model.plan("kubernetes", workers="2").launch.agents == 3


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("  runPolicy", "  elasticPolicy: {minReplicas: 1}\n  runPolicy", "line 9: the job is no longer elastic"),
        ("backoffLimit", "schedulingPolicy: {queue: a}, backoffLimit", "line 9: spec.runPolicy.schedulingPolicy is"),
        ("workingDir", "livenessProbe: {}\n              workingDir", "Master.template.spec.containers[0].liveness"),
        ("  nprocPerNode", "  nprocPerNod", "line 8: spec.nprocPerNod is not carried over; did you mean"),
        (
            "          containers",
            "          initContainers: [{name: a, image: b, env: [{name: TOKEN, value: hunter2}]}]\n"
            "          containers",
            "line 20: spec.pytorchReplicaSpecs.Master.template.spec.initContainers[0].env[0].value is not",
        ),
    ],
)
def test_what_is_not_carried_over_is_named(imported, recogniser, old, new, note):
    model = imported(recogniser(old, new))

    assert model.note(note)
    assert "hunter2" not in model.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Worker:", "Wroker:", "source:32: spec.pytorchReplicaSpecs.Wroker: unknown role; did you mean 'Worker'"),
        ("replicas: 3", "replicas: many", "source:33: spec.pytorchReplicaSpecs.Worker.replicas: 'many' will not do"),
        ("pytorchReplicaSpecs", "replicaSpecs", "source:7: spec.pytorchReplicaSpecs: this is required"),
        ("command: [torchrun,", "command: torchrun #", "source:24: .*command: expected a list of words"),
        ("image:", "imge:", "source:22: .*imge: unknown key; did you mean 'image'"),
    ],
)
def test_a_wrong_resource_is_refused_at_its_line(refusal, recogniser, old, new, message):
    assert re.match(message, refusal(recogniser(old, new)))

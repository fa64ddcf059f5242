import pytest

from tests.beds import WITH_THIS_PYTHON
from trainflow.errors import ConfigError
from trainflow.runs.attempts.plan import plan, rehearsal


@pytest.mark.parametrize("unset", [{"ssh": 0}, {"ssh": "n"}, {"stop_workers": False}, {"args": []}, {"program": None}])
def test_another_launchers_key_is_allowed_while_it_is_unset(lab, unset):
    assert lab.resolve(command="true", launcher={"type": "ranks", **unset}).model.launcher.type == "ranks"


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        (
            {"program": "off"},
            "'program' belongs to the torchrun or msrun or mpi or accelerate or srun launcher, not to ranks",
        ),
        ({"worker_resources": {}}, "'worker_resources' belongs to the nodes launcher"),
        ({"program": ""}, "launcher.program: '' will not do"),
        ({"type": "nodes", "worker_resources": {"memry": "1G"}}, "did you mean 'memory'"),
        ("", "choose from accelerate, ascend"),
    ],
)
def test_a_wrong_launcher_key_is_named_with_its_cure(lab, launcher, message):
    with pytest.raises(ConfigError, match=message):
        lab.resolve(command="true", launcher=launcher)


@pytest.mark.parametrize(
    ("command", "right"),
    [
        ("accelerate launch --mixed_precision bf16 train.py", "accelerate"),
        ("cd src && NCCL_DEBUG=INFO /opt/bin/torchrun --standalone train.py", "torchrun"),
        ("echo starting\npython3 -m torch.distributed.run \\\n train.py", "torchrun"),
        (["deepspeed", "train.py"], "deepspeed"),
        (["bash", "-c", "exec uv run deepspeed train.py"], "deepspeed"),
        ("#!/bin/bash\nhorovodrun -np 4 python train.py", "mpi"),
        ("srun python train.py", "srun"),
        ("deepspeed --num_gpus $GPUS train.py --rank $LORA_RANK {% if resume_from %}--resume{% endif %}", "deepspeed"),
        ('timeout 1h conda run -n ml torchrun train.py --output "{{ output_dir }}"', "torchrun"),
    ],
)
def test_a_launcher_under_one_that_starts_ranks_is_refused_with_the_right_one(lab, command, right):
    with pytest.raises(ConfigError, match=rf"model.yaml:\d+: command: .* ranks launcher .*; write 'launcher: {right}'"):
        lab.resolve(command=command, resources={"processes_per_node": 2})


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "torchrun --standalone --nproc_per_node 2 train.py", "resources": {}},
        {"command": "accelerate launch train.py", "launcher": "script"},
        {"command": "torchrun --nnodes 2 --node_rank $RANK --master_addr $MASTER_ADDR train.py"},
        {"command": "torchrun --nnodes 2 --rdzv-endpoint $MASTER_ADDR train.py"},
        {"command": "torchrun train.py", "env": {"PET_RDZV_ENDPOINT": "head"}},
        {"command": 'if [ "$RANK" = 0 ]; then mpirun -np 2 ./check; fi'},
        {"command": "mpirun -version; ./train", "launcher": "mpi"},
        {"command": 'torchrun "$OPTIONS" train.py'},
        {"command": "torchrun --node-rank 0 train.py"},
        {"command": "(( RANK )) || mpirun ./check"},
        {"command": 'if [ -z "$WORLD_SIZE" ]; then\n  torchrun train.py\nelse ./train; fi'},
        {"command": "{% if nodes > 9 %}\ntorchrun x\n{% endif %}{# \ntorchrun x #}./train"},
        {"command": "wanted=(deepspeed transformers); ./train"},
        {"command": "python -m train --strategy deepspeed --name 'a; torchrun b' # srun it"},
        {"command": "cat >notes <<END\ntorchrun x\nEND\n./train"},
        {"command": "#!/usr/bin/env python\ndeepspeed = 1"},
    ],
)
def test_a_command_that_joins_its_launchers_itself_or_only_names_one_is_left_alone(lab, keys):
    assert lab.resolve(**{"resources": {"processes_per_node": 2}, **keys}).model.command == keys["command"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"launcher": "srun"}, "srun needs a Slurm cluster"),
        ({"launcher": {"type": "tensorflow", "parameter_servers": 1}}, "none is left to train"),
        ({"launcher": "tensorflow", "env": {"TF_CONFIG": "{}"}}, "the launcher gives each rank its own"),
        ({"launcher": "ray", "resources": {"processes_per_node": 2}}, "Ray starts a node's processes itself"),
        ({"launcher": "jax", "resources": {"processes_per_node": 2, "accelerators": "gpu:3"}}, "cannot share 3"),
        ({"launcher": {"type": "accelerate", "args": ["--num_processes=8"]}}, "trainflow sets '--num_processes=8'"),
    ],
)
def test_what_a_launcher_cannot_work_with_is_refused(lab, keys, message):
    with pytest.raises(ConfigError, match=message):
        lab.resolve(command="true", **keys)


def test_jax_ranks_share_their_nodes_devices(lab):
    config = lab.resolve(command="true", launcher="jax", resources={"processes_per_node": 2, "accelerators": "gpu:4"})

    assert [each["env"]["JAX_LOCAL_DEVICE_IDS"] for each in plan(rehearsal(config)).processes] == ["0,1", "2,3"]


@pytest.mark.parametrize(
    ("command", "launcher", "expected"),
    [
        ("train.py {{ params.text }}", {}, "--local_rank=1 a b"),
        ("A=1 python3 -u -m train --seed 1", {}, "--local_rank=1 --seed 1"),
        ("python3 train.py", {"no_local_rank": True}, ""),
        ("python3 train.py --local_rank $LOCAL_RANK", {}, "--local_rank 1"),
    ],
)
def test_deepspeed_ranks_get_their_local_rank_as_an_argument_once(lab, command, launcher, expected):
    keys = {"params": {"text": "a b"}, "resources": {"processes_per_node": 2}, "setup": WITH_THIS_PYTHON}

    lab.train(
        program="import sys; print(*sys.argv[1:])", command=command, launcher={"type": "deepspeed", **launcher}, **keys
    )

    assert lab.output(rank=1) == f"{expected}\n"


def test_a_jax_rank_that_raises_does_not_wait_for_the_others_and_keeps_its_sitecustomize(lab):
    lab.write("code/model/sitecustomize.py", "print('customised')")
    lab.write("code/model/jax.py", "import atexit, time; atexit.register(time.sleep, 600)  # A double of its barrier.")
    keys = {"launcher": "jax", "setup": "export PYTHONPATH=$PWD", "recovery": {"stall_timeout": "60s", "restarts": 0}}

    (attempt,) = lab.train(program="import jax; raise ValueError('no batch')", **keys).attempts

    assert (attempt.cause, attempt.tail.split("\n")[-1]) == ("program_error", "ValueError: no batch")
    assert lab.output(rank=0).startswith("customised\n")

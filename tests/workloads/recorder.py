"""A double for the five workloads' programs, none of which can run here. It is copied to each one's file name.

It records what it was given, and leaves what that program would leave. Standard library only.
"""

import json
import os
import resource
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path


def option(name):
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    return words[words.index(f"--{name}") + 1]


def write(path, data=b"weights"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def record(**more):
    seen = {
        "program": Path(sys.argv[0]).name,
        "arguments": sys.argv[1:],
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "files": sorted(str(path) for path in Path().rglob("*") if path.is_file()),
        "cpus": sorted(os.sched_getaffinity(0)),
        "process_limit": resource.getrlimit(resource.RLIMIT_NPROC),
        "host": socket.gethostname(),
        **more,
    }
    if folder := os.environ.get("RECORD_TO"):
        write(Path(folder, f"{socket.gethostname()}-{os.getpid()}.json"), json.dumps(seen).encode())
    print("RECORDED", json.dumps(seen), flush=True)


def mindspore():
    write(path := "network-1_10.ckpt", b"\x0a\x03abc")
    os.chmod(path, 0o400)
    record(table=Path(os.environ["RANK_TABLE_FILE"]).read_text())


def tfrecords():
    record()
    write(option("output_file"), option("input_file").encode())


def mindspore_evaluation():
    record(weights=Path(option("checkpoint_path")).read_bytes().hex())
    print("result:", {"top_5_accuracy": 0.94, "top_1_accuracy": 0.78}, "ckpt=", option("checkpoint_path"))


def horovod():
    output = Path(option("output_dir"))
    record()
    if "--do_train=False" in sys.argv:
        rate = float(Path(option("init_checkpoint") + ".data-00000-of-00001").read_text())
        print("INFO:tensorflow:  masked_lm_accuracy =", 0.7 - abs(rate - 3e-5))
        return
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0" and output.is_dir():
        print("loss = 2.5, step = 1000")
        write(output / "model.ckpt-1000.data-00000-of-00001", option("learning_rate").encode())
        write(output / "model.ckpt-1000.index", bytes(40) + struct.pack("<Q", 0xDB4775248B80FB57))


def oneflow():
    hostfile = Path("/home/hostfile.json").read_text()
    master, *workers = option("node_ips").split(",")
    address = socket.gethostbyname(socket.gethostname())
    if address != master:  # A worker serves until it is stopped.
        record(hostfile=hostfile, address=address)
        write("/tmp/serving")
        time.sleep(600)
    greet = "until [ -e /tmp/serving ]; do sleep 0.1; done; hostname"
    # Programs that log in to their peers do so with and without naming the usual port.
    logins = [
        subprocess.check_output(["ssh", *port, worker, greet], text=True).strip()
        for worker in workers
        for port in ([], ["-p", "22"])
    ]
    record(hostfile=hostfile, address=address, logins=logins)
    for name in ("conv1-weight/out", "conv1-weight/meta", "snapshot_done"):
        write(Path(option("model_save_dir"), "snapshot_epoch_0", name))


def ffdl():
    import zipfile

    results = Path(os.environ["RESULT_DIR"])
    folders = [name for name, value in os.environ.items() if name.endswith("_DIR") and os.path.isdir(value)]
    archive = zipfile.ZipFile(results / "_submitted_code/model.zip").namelist()
    record(archive=archive, folders=folders, data=sorted(os.listdir(os.environ["DATA_DIR"])))
    write(results / f"model/learner-{os.environ['LEARNER_ID']}.pb")


{
    "train.py": mindspore,
    "run_pretrain.py": mindspore,
    "eval.py": mindspore_evaluation,
    "create_pretraining_data.py": tfrecords,
    "run_pretraining_hvd.py": horovod,
    "of_cnn_train_val.py": oneflow,
    "convolutional_network.py": ffdl,
    "tensorflow_mnist.py": ffdl,
}[Path(sys.argv[0]).name]()

"""Fetching weights and outputs, and finding a run by its name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import trainflow
from tests.day_two import S3_IN_THE_SOAK, SCORED, contents_of, scored
from tests.runs.programs import saving
from trainflow.admin.fetching import fetch
from trainflow.admin.listing import find_run
from trainflow.errors import ConfigError, TrainflowError

FOLDER = "cd {{ output_dir }}; echo t > 'a table.csv'; mkdir -p step-1/inner; cd step-1; echo a > a; echo b > inner/b"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@S3_IN_THE_SOAK
def test_a_models_name_means_its_best_run_in_any_store(lab, store):
    best, _ = (scored(lab, loss, store=store) for loss in (1, 2))
    before = contents_of(best)

    found = json.loads(lab.cli("get", "model", "--json").stdout)

    assert (found["run_id"], found["path"]) == (best.id, str(lab.folder / best.id / "step-1"))
    with open(found["path"], "a+") as file:
        file.write("edited")
    assert (Path(found["path"]).read_text(), contents_of(best)) == ("loss 1\nedited", before)


def test_a_serving_job_needs_only_the_buckets_address_and_no_airflow(lab, s3):
    lab.credentials.connections["s3"] = s3.connection
    scored(lab, 1, store={"url": (url := f"{s3.bucket()}/models"), "connection": "s3"})
    keys = {"AWS_ACCESS_KEY_ID": s3.connection.login, "AWS_SECRET_ACCESS_KEY": s3.connection.password}
    env = os.environ | keys | {"AWS_ENDPOINT_URL": s3.connection.extra["endpoint_url"], "TRAINFLOW_CONFIGS": "/none"}
    weights = f"open(trainflow.get('model', 'w', store={url!r})).read()"
    program = f"import sys, trainflow; print({weights}, 'airflow' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "loss 1\n False\n"


def test_a_folder_arrives_as_the_target_and_other_files_are_never_overwritten_unasked(lab):
    lab.train(command=FOLDER, checkpoints={"pattern": "step-{step}"}, outputs="*.csv")

    found = trainflow.get("model", "weights", store=lab.store)
    assert (os.fspath(found), files_in("weights")) == (str(lab.folder / "weights"), ["a", "inner/b"])
    assert str(found) == found.path
    kept = os.stat("weights/inner/b").st_ino
    Path("weights/a").write_text("mine")
    with pytest.raises(ConfigError, match="weights/a holds something else; name another folder, or add --force"):
        fetch(lab.run, "weights")
    fetch(lab.run, "weights", force=True)
    assert (Path("weights/a").read_text(), os.stat("weights/inner/b").st_ino) == ("a\n", kept)
    assert files_in(fetch(lab.run, "tables", "outputs").path) == ["a table.csv"]
    with pytest.raises(ConfigError, match="is inside the store"):
        fetch(lab.run, lab.run.read().result.directory, force=True)
    with pytest.raises(TrainflowError, match="cannot write"):
        fetch(lab.run, "weights/a/below")


def test_a_damaged_file_is_named_and_nothing_is_left_of_the_copy(lab):
    record = lab.train(command=FOLDER, checkpoints={"pattern": "step-{step}"})
    Path(record.result.path, "inner/b").write_text("x\n")
    assert "inner/b is damaged" in lab.cli("get", record.run_id, "weights", status=1).stderr
    assert files_in("weights") == []


def test_a_pointer_stays_beside_its_checkpoint(lab):
    shards = ("global_step5/mp_rank_00_model_states.pt", "global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    lab.train(program=saving(*shards, then="open('latest', 'w').write('global_step5')"), checkpoints="auto")
    found = fetch(lab.run, "weights")
    assert (files_in("weights"), os.path.exists(found.path)) == ([*shards, "latest"], True)


def test_what_a_model_lacks_is_said(lab):
    lab.train(**SCORED)
    lab.train("bare", command="true")
    for name, problem in {
        "model": "no best run, since no run has been promoted",
        "bare": "its model has no 'checkpoints'",
    }.items():
        with pytest.raises(ConfigError, match=problem):
            trainflow.get(name, store=lab.store)


def test_a_wrong_or_ambiguous_name_gets_the_nearest_among_many_runs(lab):
    ids = [f"resnet-20260101-{index:06}-{index * 7919:08x}" for index in range(1, 300)]
    for run_id in ids:
        lab.write(f"home/store/resnet/runs/{run_id}/run.json", "")
    store = lab.stage(command="true").store

    def answer(name):
        with pytest.raises(ConfigError) as error:
            find_run([store], name, lab.credentials)
        return str(error.value)

    assert answer("resnte") == "no run 'resnte'; did you mean 'resnet'?"
    for wrong in (ids[77][:-2], ids[77][:-1] + "z", ids[77][-8:-1] + "z", ids[77].upper()):
        assert f"did you mean '{ids[77]}'" in answer(wrong)
    assert answer("f").startswith("more than one run 'f'; did you mean '")
    assert answer("") == answer("qqq").replace("qqq", "") == "no run ''; see 'trainflow runs'"

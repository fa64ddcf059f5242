"""gc and doctor."""

import shutil

import pytest

from tests.beds import eventually
from tests.lab import processes_of
from trainflow.admin.doctor import examine
from trainflow.admin.gc import clean_up
from trainflow.runs.attempts import ending
from trainflow.runs.steps import train


def gc(lab, run, min_age=0, orphans=False, dry_run=False):
    first, *_ = clean_up(run.workspace().backend, [run.store], lab.project.has_model, min_age, orphans, dry_run)
    return first


def with_data(lab, text, command):
    lab.write("data.txt", text)
    return lab.stage(command=command, data={"d": "../../data.txt"})


def test_gc_frees_finished_runs_and_keeps_what_live_and_uncollected_ones_need(lab, target):
    lab.drive(done := with_data(lab, "x" * 5000, "true"))
    staged = with_data(lab, "staged", "cat {{ data.d }}")
    live = with_data(lab, "live", "echo up; sleep 600")
    train.advance(live, train.take_over(live, 0))
    lab.await_output("up", live)

    rehearsed, swept = gc(lab, done, dry_run=True), gc(lab, done)

    assert (swept.runs, swept.trees, set(swept.kept), swept.bytes > 5000) == ([done.id], 1, {staged.id, live.id}, True)
    assert (rehearsed.runs, rehearsed.trees) == (swept.runs, swept.trees)
    ending.cancel(live)
    assert "trainflow collect" in gc(lab, done).kept[live.id]
    assert (lab.drive(staged).state, lab.output(staged, rank=0)) == ("succeeded", "staged\n")
    assert with_data(lab, "x" * 5000, "true").read().data["d"].bytes_sent >= 5000


def test_gc_keeps_recently_used_data_and_the_runs_of_other_stores(lab):
    lab.drive(ours := with_data(lab, "x", "true"))
    theirs = lab.train(command="true", store="../../theirs")
    swept = gc(lab, ours, min_age=3600)
    assert (swept.runs, swept.trees) == ([ours.id], 0)
    assert [path.name for path in (lab.home / "clusters/local/runs").iterdir()] == [theirs.run_id]


def test_gc_finds_a_job_whose_model_or_run_is_gone_and_stops_it_only_when_asked(lab):
    run = lab.stage(command="echo up; sleep 600")
    train.advance(run, train.take_over(run, 0))
    lab.await_output("up", run)

    (lab.configs / "models/model.yaml").unlink()
    assert "its job is alive, but there is no model file" in gc(lab, run).kept[run.id]
    shutil.rmtree(run.read().directory)
    assert "STILL RUNNING" in gc(lab, run).kept[run.id]
    assert gc(lab, run, orphans=True).runs == [run.id]
    eventually(lambda: not processes_of(run.id))


def findings(lab):
    return list(examine(lab.project.cluster(lab.default_cluster).cluster, lab.credentials))


def test_doctor_passes_a_working_cluster(lab, target):
    found = findings(lab)
    assert [finding for finding in found if finding.level == "problem"] == []
    assert {"connection", "python", "root", "shell", "mpi"} <= {finding.label.split()[0] for finding in found}


@pytest.mark.parametrize(
    ("kind", "keys", "said"),
    [
        ("slurm", {"root": "/usr/nope"}, "cannot write under /usr/nope: Permission denied; check the cluster's 'root'"),
        ("slurm", {"python": "python2.1"}, "set the cluster's 'python'"),
        ("slurm", {"connection": "absent"}, "no Airflow connection 'absent'"),
        ("slurm", {"setup": "module load absent"}, "correct the cluster's 'setup'"),
        ("slurm", {"container": "singularity"}, "no singularity"),
        ("hosts", {"shared_filesystem": True}, "n2 does not see the files of n1; set 'shared_filesystem: false'"),
    ],
)
def test_doctor_names_the_cure(lab, slurm_bed, kind, keys, said):
    lab.cluster(getattr(slurm_bed, kind)() | keys, slurm_bed.connection)
    assert said in "\n".join(finding.text for finding in findings(lab) if finding.level == "problem")

"""A real Airflow is upgraded from release 1 while its tasks are deferred. tests/stored has more cases, without one."""

import zipfile

import pytest

from tests.airflow.deployment import deployed
from tests.airflow.test_failures import Training
from tests.beds import REPOSITORY, eventually
from tests.lab import processes_of
from tests.runs.test_recovery import kill


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_tasks_that_release_1_deferred_are_finished_by_this_release(lab, slurm_bed, release_1):
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection)
    with deployed(lab, REPOSITORY / "dags", release_1) as airflow:
        healthy, lost = Training(airflow, "healthy"), Training(airflow, "lost", cluster="local")
        for training in [healthy.start(), lost.start()]:
            record = training.running().record
        agent = f"{record['config']['cluster']['root']}/runs/{record['run_id']}/attempts/1/agent.pyz"
        old_leader = (release_1 / "operators/trainflow/agent/leader.py").read_bytes()
        assert zipfile.ZipFile(agent).read("trainflow_agent/leader.py") == old_leader

        with airflow.stopped_for_upgrade():
            kill(processes_of(record["run_id"]))

        eventually(lambda: lost.run.log("train").count("[rank 0] started from") == 2, 240)
        healthy.finish(slurm_bed)
        lost.finish()
        assert (healthy.run.causes, lost.run.causes) == (["completed"], ["killed", "completed"])
        assert [healthy.run.log("train").count(f"[rank 0] {line}") for line in ("started", "finished")] == [1, 1]
        link = airflow.api("GET", f"{healthy.run.path}/taskInstances/train/links")["extra_links"]["Training run"]
        assert healthy.run.record["run_id"] in airflow.http.get(link, follow_redirects=True).text

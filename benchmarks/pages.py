"""The list of 10,000 runs in a real Airflow, on a disk and on S3, and fetching 1 GiB of weights."""

import json
import shutil

import psutil
import sqlalchemy

from benchmarks.measure import compare, laboratory, report, timed
from tests.airflow.deployment import deployed
from tests.beds import output_of
from tests.day_two import SCORED, scored
from tests.servers import s3_server
from trainflow.admin.fetching import fetch
from trainflow.agent.processes import in_parallel

RUNS, MODELS = 10_000, 100
DAG_RUNS = f"""
    INSERT INTO dag_run (dag_id, run_id, state, run_type, run_after, log_template_id, clear_number, triggered_by)
    SELECT 'first', 'manual__' || n, 'success', 'manual', now(), 1, 0, 'CLI' FROM generate_series(1, {RUNS}) n
"""


def fill(run):
    """With copies of a real record, each with params and a metric of its own."""
    record = json.loads(run.store.read(f"{run.path}/run.json"))

    def write(index):
        model, run_id = f"m{index % MODELS}", f"m-20260101-{index:06}-00000000"
        params = {"rate": index * 7919 % RUNS / RUNS, **{f"knob{each}": index % (each + 2) for each in range(9)}}
        own = {"model": model, "run_id": run_id, "params": params, "metrics": {"loss": index * 31 % 997 / 997}}
        run.store.write(f"{model}/runs/{run_id}/run.json", json.dumps(record | own, indent=1).encode())

    in_parallel(write, range(RUNS))


def lists(airflow, where):
    def seconds(path):
        return timed(lambda: airflow.http.get(path).raise_for_status())

    report(f"The first list {where}, which makes the catalog", f"{seconds('/trainflow/runs'):.1f} s")
    assert f"{RUNS + 1:,} run(s)" in airflow.http.get("/trainflow/runs").text
    for label, query in (("", ""), (", filtered and sorted by params", "?q=rate>0.5+knob1=2&sort=-params.rate")):
        compare(
            f"The list {where}{label}",
            lambda query=query: seconds(f"/trainflow/runs{query}"),
            lambda: seconds("/api/v2/dags/~/dagRuns?limit=50&order_by=-run_after"),
            rounds=9,
        )


def weights(lab, airflow):
    command = "echo loss 1; head -c 1G /dev/urandom > {{ output_dir }}/step-1"
    run = scored(lab, 1, "large", command=command)

    def into(work):
        seconds = timed(lambda: work(lab.folder / "weights"))
        shutil.rmtree(lab.folder / "weights")
        return seconds

    by_hand = 'mkdir "$1"; tee "$1/step-1" < "$0" | openssl sha256'
    stored = run.read().result.path
    compare(
        "`get` of 1 GiB, beside `tee` into `openssl sha256`",
        lambda: into(lambda target: fetch(run, target)),
        lambda: into(lambda target: output_of("bash", "-c", by_hand, stored, target)),
    )
    server = psutil.Process(airflow.services.running["api-server"].pid)
    before = peak = server.memory_info().rss
    with airflow.http.stream("GET", f"/trainflow/runs/large/{run.id}/get") as answer:
        for _ in answer.raise_for_status().iter_raw(1 << 24):
            peak = max(peak, server.memory_info().rss)
    report("Downloading that from its page", f"{(peak - before) / 1e6:.0f} MB more memory in the API server")


def main():
    for where in ("on a disk", "on S3"):
        with laboratory() as lab, s3_server(lab.write("s3/log", "").parent) as s3:
            lab.credentials.connections["s3"] = s3.connection
            store = {"store": {"url": s3.bucket(), "connection": "s3"}} if where == "on S3" else {}
            lab.train("first", **SCORED, **store)
            fill(lab.run)
            with deployed(lab) as airflow:
                airflow.await_dag("first")
                engine = sqlalchemy.create_engine(airflow.services.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])
                with engine.begin() as connection:
                    connection.exec_driver_sql(DAG_RUNS)
                lists(airflow, where)
                if not store:
                    weights(lab, airflow)

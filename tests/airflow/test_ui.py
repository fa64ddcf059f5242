"""Airflow's UI in a real browser, and `trainflow ui`."""

import contextlib
import json
import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.airflow.browsing import press, screenshot, signed_in
from tests.beds import eventually, output_of
from tests.day_two import SCORED
from tests.lab import BIN
from tests.servers import free_port
from trainflow.agent import processes

pytestmark = pytest.mark.services

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"


@pytest.mark.xdist_group("airflow")
def test_someone_triggers_a_model_watches_it_and_sees_why_it_failed(airflow, browser):
    command = f"""for i in $(seq {{{{ params.steps }}}}); do echo "loss $((100 / i))"; done
        touch "$TRAINFLOW_OUTPUT_DIR/step-1"; until [ -e {airflow.lab.folder}/fail ]; do sleep .2; done
        echo {{{{ params.note }}}} "$@"; exit 3"""
    params = {"steps": {"default": 5, "minimum": 1, "maximum": 50, "description": "How long to train"}, "note": MARKUP}
    typed = {"rate": "1e-4", "decay": "2e-5", "shift": "-3", "model.dropout": "0.105"}
    params |= dict.fromkeys(typed, 0.5) | {"seed": 2**60 + 1, "layers": {"default": 2, "enum": [2, 4]}}
    params |= {"trainer": {"clip": None, "limit": None}, "model_args": {"default": {"depth": 2}}}
    keys = {"metrics": {"loss": r"loss (\S+)"}, "checkpoints": {"pattern": "step-{step}"}, "recovery": {"restarts": 0}}
    airflow.lab.model("watched", description="A model to watch", command=command, params=params, **keys)
    airflow.await_dag("watched")

    page = signed_in(browser, airflow.address, "/dags/watched")
    page.get_by_role("button", name="Dag Docs").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"A model to watch\s+Runs on local"))
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Trigger").first.click()
    expect(page.get_by_text("How long to train")).to_be_visible()
    for name, text in {"steps": "20", "trainer.clip": "0.5", **typed}.items():
        (field := page.locator(f"input[name='element_{name}']")).clear()
        field.press_sequentially(text)
    page.get_by_text("Where and how").click()
    expect(page.get_by_text("Where to train")).to_be_visible()
    page.locator("textarea[name='element_--']").fill("+a=1\n007")
    screenshot(page, "form")
    page.get_by_role("dialog").get_by_role("button", name="Trigger", exact=True).click()

    (run,) = eventually(lambda: airflow.dag_runs("watched"))
    eventually(lambda: run.record and run.record["metrics"], 180)
    numbers = {name: float(text) for name, text in typed.items()} | {"steps": 20, "seed": 2**60 + 1, "layers": 2}
    nested = {"trainer.clip": 0.5, "trainer.limit": None, "model_args": {"depth": 2}}
    assert (run.record["params"].items() >= (numbers | nested).items(), run.record["arguments"]) == (
        True,
        ["+a=1", "007"],
    )
    page.goto("/plugin/training-runs")
    frame = page.frame_locator("iframe")
    frame.get_by_title(run.record["run_id"], exact=True).click()
    expect(frame.locator("h1 .state")).to_have_text("running")
    assert frame.locator(".drawing path").get_attribute("d").count("L") == 19
    expect(frame.locator("pre.log")).to_contain_text("[rank 0] loss 5\n", use_inner_text=True)

    airflow.lab.write("fail", "")
    assert run.wait() == "failed"
    expect(frame.locator("pre.error")).to_contain_text("exited with status 3\nIts last lines:", use_inner_text=True)
    expect(frame.locator("pre.error")).to_contain_text(MARKUP)
    expect(frame.get_by_text(run.record["checkpoint"]["path"])).to_be_visible()
    assert frame.locator("#injected").count() == 0
    expect(frame.get_by_text("goes on with the old code")).to_be_visible()
    screenshot(page, "failed")
    frame.get_by_role("link", name="Airflow run").click()
    page.wait_for_url("**/dags/watched/runs/*")

    page.goto(airflow.api("GET", f"{run.path}/taskInstances/train/links")["extra_links"]["Training run"])
    expect(page.locator("h1")).to_contain_text(run.record["run_id"])
    report = Path(run.record["directory"], "report.html").read_text()
    assert ("<svg" in report, re.findall(r"<script|<link|<img|href=|url\(", report)) == (True, [])


@pytest.mark.xdist_group("airflow")
def test_what_is_no_number_or_out_of_range_is_refused_by_name(airflow):
    airflow.lab.model("ranged", command="true", params={"rate": {"default": 0.5, "minimum": 0}})
    as_the_form_sends_it = airflow.trigger("ranged", rate="-3")

    for value in ("1e-4x", -3):
        answer = airflow.http.post("/api/v2/dags/ranged/dagRuns", json={"logical_date": None, "conf": {"rate": value}})
        assert (answer.status_code, "param rate" in answer.text) == (400, True)
    assert (as_the_form_sends_it.wait(), as_the_form_sends_it.record) == ("failed", None)
    assert "param 'rate': -3 is below the minimum, 0" in as_the_form_sends_it.log("prepare")
    assert "-3 is below the minimum, 0" in airflow.http.get("/trainflow/runs/ranged").text


@pytest.mark.xdist_group("airflow")
def test_every_route_needs_a_login_and_honours_per_dag_access(airflow, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(airflow.lab.home))
    ids = {name: airflow.lab.train(name, command="true").run_id for name in ("public_model", "private_model")}
    guest = airflow.client("guest")

    for name, run_id in ids.items():
        for path in (
            f"/trainflow/runs/{name}",
            f"/trainflow/runs/{name}/{run_id}",
            f"/trainflow/dag-runs/{name}?run_id=x",
        ):
            assert httpx.get(airflow.address + path).status_code == 401
            assert guest.get(path, follow_redirects=True).status_code == (200 if name == "public_model" else 403)
    assert httpx.get(f"{airflow.address}/trainflow/runs").status_code == 401
    assert [run_id in guest.get("/trainflow/runs").text for run_id in ids.values()] == [True, False]
    assert (
        guest.get(f"/trainflow/runs/public_model/..%2F..%2Fprivate_model%2Fruns%2F{ids['private_model']}").status_code
        == 404
    )


@contextlib.contextmanager
def local_ui(lab):
    """Yields its process, its password and a client that is signed in."""
    argv = [BIN / "trainflow", "ui", "--port", str(free_port())]
    with subprocess.Popen(argv, env=lab.environment(), stdout=subprocess.PIPE, text=True) as ui:
        try:
            said = dict(ui.stdout.readline().split(maxsplit=1) for _ in range(4))
            address, login = said["address"].strip(), {"username": "admin", "password": said["password"].strip()}
            token = httpx.post(f"{address}/auth/token", json=login, timeout=60).json()["access_token"]
            yield (
                ui,
                login["password"],
                httpx.Client(base_url=address, headers={"Authorization": f"Bearer {token}"}, timeout=60),
            )
        finally:
            ui.send_signal(signal.SIGINT)
            ui.communicate()


@pytest.mark.soak
def test_ui_starts_on_loopback_with_one_command_and_stops_cleanly(airflow_lab):
    airflow_lab.cli("init")
    with local_ui(airflow_lab) as (ui, _, http):
        eventually(lambda: http.post("/api/v2/dags/example/dagRuns", json={"logical_date": None}).is_success)
        eventually(lambda: (airflow_lab.store / "example/best.json").exists(), 180)
        assert "succeeded" in http.get("/trainflow/runs").text
        family = processes.descendants(ui.pid)
        sockets = [
            line for line in output_of("ss", "-Hltnp").splitlines() if any(f"pid={pid}," in line for pid in family)
        ]
        assert {line.split()[3] for line in sockets} == {http.base_url.netloc.decode()}
    assert (ui.returncode, [pid for pid in family if processes.birth(pid)]) == (0, [])


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_runs_of_the_terminal_can_be_cleared_cancelled_approved_and_rolled_back_in_the_ui(airflow_lab, browser):
    lab = airflow_lab
    waits = f"; echo saved; f={lab.folder}/{{{{ params.loss }}}}; until [ -e $f ]; do sleep .2; done; [ -s $f ]"
    keys = {"command": SCORED["command"] + waits, "promote": {"metric": "loss", "approval": True}}
    lab.model(**SCORED | keys, recovery={"restarts": 0, "grace": "1s"})
    lab.model("follower", command="true", schedule={"assets": ["model"]})
    lab.write("3", ""), lab.write("2", "passes")
    failed = json.loads(lab.cli("run", "model", "-p", "loss=3", "--json", status=1).stdout)
    pending = json.loads(lab.cli("run", "model", "-p", "loss=2", "--json").stdout)
    orphan = lab.cli("run", "model", "-p", "loss=4", "--detach").stdout.strip()

    def record_of(run_id):
        return json.loads((lab.store / f"model/runs/{run_id}/run.json").read_text())

    eventually(lambda: "saved" in lab.cli("logs", orphan).stdout, 120)
    lock = str(lab.home / f"airflow/terminal/{orphan}.lock")
    processes.send(
        [each.pid for each in psutil.process_iter(["open_files"]) if lock in str(each.info["open_files"])],
        signal.SIGKILL,
    )

    with local_ui(lab) as (_, password, http):

        def dag_runs(dag_id):
            found = http.get(f"/api/v2/dags/{dag_id}/dagRuns").json().get("dag_runs", ())
            return {run["dag_run_id"]: run["state"] for run in found}

        ids = [record_of(each)["airflow"]["run_id"] for each in (failed["run_id"], pending["run_id"], orphan)]
        eventually(lambda: dag_runs("model") == dict(zip(ids, ("failed", "success", "running"), strict=True)), 180)
        lab.write("4", "passes")
        eventually(lambda: dag_runs("model")[ids[2]] == "running" and record_of(orphan)["promotion"], 180)
        assert (record_of(orphan)["state"], len(record_of(orphan)["attempts"])) == ("succeeded", 1)

        lab.cli("promote", orphan)  # Its task is asking for an approval, and holds the DAG's one place.
        eventually(lambda: dag_runs("model")[ids[2]] == "success" and len(dag_runs("follower")) == 1, 120)
        page = signed_in(browser, str(http.base_url), f"/trainflow/runs/model/{pending['run_id']}", password=password)
        page.get_by_role("button", name="Approve").dblclick()
        expect(page.locator("h1")).to_contain_text("best")
        eventually(lambda: len(dag_runs("follower")) == 2, 120)

        lab.write("3", "passes")
        clear = {
            "dry_run": False,
            "dag_run_id": ids[0],
            "task_ids": ["train"],
            "include_downstream": True,
            "only_failed": False,
        }
        http.post("/api/v2/dags/model/clearTaskInstances", json=clear).raise_for_status()
        eventually(lambda: record_of(failed["run_id"])["state"] == "succeeded", 180)

        live = lab.cli("run", "model", "-p", "loss=5", "--detach").stdout.strip()
        page.goto(f"/trainflow/runs/model/{live}")
        expect(page.locator("pre.log")).to_contain_text("saved")
        press(page, "Cancel", "Cancel the run")
        eventually(lambda: len(dag_runs("model")) == 4, 120)
        assert (record_of(live)["state"], record_of(live)["checkpoint"]["step"]) == ("cancelled", 1)

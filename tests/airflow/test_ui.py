"""The pages, in a real browser against real Airflow. TRAINFLOW_SCREENSHOTS names a folder to keep pictures in."""

import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.airflow.deployment import PASSWORDS
from tests.beds import eventually, output_of
from tests.lab import BIN
from tests.servers import free_port, program
from trainflow.agent import processes

pytestmark = pytest.mark.services

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest.fixture
def page(airflow):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 900}, base_url=airflow.address, locale="en-US")
        page.set_default_timeout(40_000)
        expect.set_options(timeout=40_000)
        page.goto("/")
        page.fill("input[name=username]", "admin")
        page.fill("input[name=password]", PASSWORDS["admin"])
        page.click("button[type=submit]")
        page.wait_for_url(lambda url: "login" not in url)
        yield page
        browser.close()


def screenshot(page, name):
    if folder := os.environ.get("TRAINFLOW_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.mark.xdist_group("airflow")
def test_someone_triggers_a_model_watches_it_and_sees_why_it_failed(airflow, page):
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

    page.goto("/dags/watched")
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
    assert frame.locator("svg path:not(.best)").get_attribute("d").count("L") == 19

    airflow.lab.write("fail", "")
    assert run.wait() == "failed"
    expect(frame.locator("pre.error")).to_contain_text("exited with status 3\nIts last lines:", use_inner_text=True)
    expect(frame.locator("pre.error")).to_contain_text(MARKUP)
    expect(frame.get_by_text(run.record["checkpoint"]["path"])).to_be_visible()
    assert frame.locator("#injected").count() == 0
    screenshot(page, "failed")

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


@pytest.mark.soak
def test_ui_starts_on_loopback_with_one_command_and_stops_cleanly(airflow_lab):
    airflow_lab.cli("init")
    argv = [BIN / "trainflow", "ui", "--port", str(free_port())]
    with subprocess.Popen(argv, env=airflow_lab.environment(), stdout=subprocess.PIPE, text=True) as ui:
        try:
            said = dict(ui.stdout.readline().split(maxsplit=1) for _ in range(4))
            address, login = said["address"].strip(), {"username": "admin", "password": said["password"].strip()}
            token = httpx.post(f"{address}/auth/token", json=login, timeout=60).json()["access_token"]
            http = httpx.Client(base_url=address, headers={"Authorization": f"Bearer {token}"}, timeout=60)
            eventually(lambda: http.post("/api/v2/dags/example/dagRuns", json={"logical_date": None}).is_success)
            eventually(lambda: (airflow_lab.store / "example/best.json").exists(), 180)
            assert "succeeded" in http.get("/trainflow/runs").text
            family = processes.descendants(ui.pid)
            sockets = [
                line for line in output_of("ss", "-Hltnp").splitlines() if any(f"pid={pid}," in line for pid in family)
            ]
            assert {line.split()[3] for line in sockets} == {address.removeprefix("http://")}
        finally:
            ui.send_signal(signal.SIGINT)
            ui.communicate()
    assert (ui.returncode, [pid for pid in family if processes.birth(pid)]) == (0, [])

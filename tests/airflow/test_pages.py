"""The run pages and their buttons, against real Airflow with the store on S3."""

import io
import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from tests.airflow.browsing import press, screenshot, signed_in
from tests.beds import eventually
from tests.day_two import COUNTING, SCORED, contents_of, edit_code, scored, words_in
from tests.lab import processes_of
from trainflow.runs.state.best import read_history
from trainflow.runs.state.run import Run

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(1200)]

BUTTONS = ("cancel", "approve", "reject", "resume", "rerun", "promote")


@pytest.fixture
def lab(airflow, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(airflow.lab.home))
    return airflow.lab


@pytest.fixture(scope="module")
def bucket(s3):
    return {"url": f"{s3.bucket()}/models", "connection": "s3"}


def page_of(run):
    return f"/trainflow/runs/{run.model}/{run.id}"


def buttons_on(text):
    return re.findall(r'method="post" action=".*/(\w+)"', text)


@pytest.mark.soak
def test_someone_sorts_compares_reads_a_chart_downloads_and_rolls_back(airflow, lab, bucket, browser):
    curve = "for i in 1 2 3; do echo loss $((i * 100)); done; "
    lab.model("shop_follower", command="true", schedule={"assets": ["public_shop"]})
    keys = {"store": bucket, "command": curve + SCORED["command"]}
    old, best, _ = (scored(lab, loss, "public_shop", **keys) for loss in (2, 1, 30))
    before = contents_of(old)
    airflow.await_dag("shop_follower")
    airflow.api("PATCH", "dags/shop_follower", {"is_paused": False})
    assert airflow.http.get(page_of(old)).status_code == 200

    page = signed_in(browser, airflow.address, "/trainflow/runs/public_shop", "member", color_scheme="light")
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.get_by_role("link", name="loss", exact=True).click()
    expect(page.locator("td code")).to_have_text(["1", "2", "30"])
    expect(page.locator("tr", has=page.get_by_title(best.id))).to_contain_text("best")
    screenshot(page, "list")
    page.get_by_label("Filter").fill("loss<10")
    page.keyboard.press("Enter")
    expect(page.locator("td code")).to_have_text(["1", "2"])
    for run in (old, best):
        page.get_by_label(f"Compare {run.id}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".scatterlayer .trace")).to_have_count(2)
    page.locator(".nsewdrag").hover(force=True, position={"x": 3, "y": 50})
    expect(page.locator(".hoverlayer")).to_contain_text(f"{old.id} : 100")
    screenshot(page, "compare")
    page.get_by_label("Log scale").check()
    page.wait_for_function("() => document.querySelector('.plot').layout.yaxis.type === 'log'")

    page.evaluate("localStorage.setItem('theme', 'dark')")  # As Airflow's own switch does.
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_title(old.id).click()
    expect(page.locator(".scatterlayer .trace")).to_have_count(2)
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 23, 38)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    screenshot(page, "small")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the weights").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("step-1", "loss 2\n")
    press(page, "Promote", text="the new one <b>regressed")
    expect(page.locator("h1")).to_contain_text("best")

    assert [(each.by, each.why) for each in read_history(old.store, old.model)[2:]] == [
        ("member", "the new one <b>regressed")
    ]
    (event,) = airflow.api("GET", "assets/events?name_pattern=public_shop")["asset_events"]
    assert (event["extra"]["run_id"], errors) == (old.id, [])
    assert len(eventually(lambda: airflow.dag_runs("shop_follower"))) == 1
    assert all(content == before[name] for name, content in contents_of(old).items() if name.startswith("checkpoints/"))


def test_buttons_logs_code_and_files_follow_each_users_rights(airflow, lab):
    command = "cd {{ output_dir }}; mkdir step-1; echo a > step-1/a; echo b > 'step-1/b #%'; echo $((6 * 7))x"
    lab.write("code/rights/train.py", "secret_code")
    keys = {"command": command, "checkpoints": {"pattern": "step-{step}"}, "code": "../../code/rights"}
    public, private = (
        lab.run.sibling(record.run_id) for name in ("public_rights", "rights") if (record := lab.train(name, **keys))
    )
    guest, member, model = airflow.client("guest"), airflow.client("member"), page_of(private)

    assert (
        buttons_on(member.get(page_of(public)).text)
        == buttons_on(airflow.http.get(model).text)
        == ["resume", "rerun", "promote"]
    )
    assert buttons_on(guest.get(page_of(public)).text) == buttons_on(member.get(model).text) == []
    for button in BUTTONS:
        assert [
            guest.post(f"{page_of(public)}/{button}").status_code,
            member.post(f"{model}/{button}").status_code,
        ] == [403] * 2
        assert httpx.post(f"{airflow.address}{model}/{button}").status_code == 401
        for header in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}):
            assert airflow.http.post(f"{model}/{button}", headers=header).status_code == 403
    assert (read_history(private.store, private.model), "42x" in airflow.http.get(model).text) == ([], True)
    assert "42x" not in member.get(model).text

    links = set(re.findall(rf'href="({model}/files/[^"]+)"', airflow.http.get(model).text))
    assert sorted(airflow.http.get(link).content for link in links) == sorted(
        content for name, content in contents_of(private).items() if not name.startswith(".")
    )
    allowed = {link.partition("/files/")[2].partition("/")[0] for link in links if member.get(link).status_code == 200}
    assert (allowed, member.get(f"{model}/log").status_code, guest.get(f"{model}/get").status_code) == (
        {"checkpoints"},
        403,
        403,
    )
    for path in ("..%2F..%2F..%2Fstore.json", "%2Fetc%2Fpasswd", ".run.json.lock"):
        assert airflow.http.get(f"{model}/files/{path}").status_code == 404
    archive = zipfile.ZipFile(io.BytesIO(member.get(f"{model}/get").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {"a": b"a\n", "b #%": b"b\n"}

    lab.write("code/rights/train.py", "edited")
    both = f"/trainflow/compare?run=rights/{private.id}&run=rights/{lab.train('rights').run_id}"
    assert ["secret_code" in client.get(both).text for client in (airflow.http, member, guest)] == [True, False, False]
    private.store.write(f"{private.checkpoints}/{private.read().result.label}/step-1/a", b"x\n")
    assert "is damaged" in airflow.http.get(next(link for link in links if link.endswith("/a"))).text
    assert not zipfile.is_zipfile(io.BytesIO(airflow.http.get(f"{model}/get").content))
    large = lab.train("large", **SCORED | {"command": "head -c 9000000 /dev/zero > {{ output_dir }}/step-1"})
    Path(large.result.path).write_bytes(b"x" * 9_000_000)
    with pytest.raises(httpx.RemoteProtocolError):
        airflow.http.get(f"{page_of(lab.run)}/get")


def test_a_failure_opens_at_its_rank_and_a_wrong_address_gets_a_page(airflow, lab):
    command = 'echo "rank $RANK in attempt $TRAINFLOW_ATTEMPT."; [ $RANK = 1 ] || sleep 60; sleep .5; exit 3'
    keys = {
        "resources": {"processes_per_node": 2},
        "recovery": {"restarts": 1, "rules": [{"exit_code": 3, "then": "restart"}]},
    }
    lab.train("ranks", command=command, **keys)

    def log(query=""):
        return re.search(r'<pre class="log">(.*?)</pre>', airflow.http.get(page_of(lab.run) + query).text, re.DOTALL)[1]

    assert (log(), log("?attempt=1&rank=0")) == ("rank 1 in attempt 2.\n", "rank 0 in attempt 1.\n")
    wrong = airflow.http.get(page_of(lab.run)[:-1])
    assert (wrong.status_code, "There is no such run" in wrong.text, f'href="{page_of(lab.run)}"' in wrong.text) == (
        404,
        True,
        True,
    )
    for path in ("/trainflow/nowhere", "/trainflow/runs?page=0", f"{page_of(lab.run)}?attempt=9", "/trainflow/compare"):
        answer = airflow.http.get(path)
        assert (answer.is_client_error, answer.headers["content-type"]) == (True, "text/html; charset=utf-8")


@pytest.mark.soak
def test_a_member_cancels_resumes_approves_reruns_and_rejects_inside_airflows_frame(airflow, lab, bucket, browser):
    hold = "; [ {{ params.steps }} != 2 ] || sleep 600"
    keys = {"command": COUNTING["command"] + hold, "promote": {"metric": "loss", "approval": True}, "store": bucket}
    lab.model("public_buttons", **COUNTING | keys)
    airflow.trigger("public_buttons", steps=2)
    page = signed_in(browser, airflow.address, "/plugin/training-runs", "member")
    failures = []
    page.on("response", lambda response: response.status >= 500 and failures.append(response.url))
    frame = page.frame_locator("iframe")

    def shown():
        run_id = frame.locator("h1").inner_text().split()[0]
        lab.run = Run.at({"store": bucket, "model": "public_buttons", "run_id": run_id}, lab.credentials)
        return lab.run.read()

    def answer(button):
        expect(frame.get_by_text("waiting for approval")).to_be_visible()
        (dag_run,) = [run for run in airflow.dag_runs("public_buttons") if run.run_id == shown().airflow["run_id"]]
        dag_run.await_question()
        frame.get_by_role("button", name=button).dblclick()
        assert dag_run.wait() == "success"

    frame.get_by_title(re.compile("^public-buttons")).click()
    expect(frame.locator("pre.log")).to_contain_text("step 2 loss")
    press(frame, "Cancel", "Cancel the run")
    expect(frame.get_by_text("Resume…")).to_be_visible()
    assert ((cancelled := shown()).state, "cancelled by member" in cancelled.error, processes_of(cancelled.run_id)) == (
        "cancelled",
        True,
        [],
    )

    edit_code(lab, "public_buttons")
    press(frame, "Resume", text="stpes=4")
    expect(frame.get_by_text("unknown param 'stpes'; did you mean 'steps'?")).to_be_visible()
    page.go_back()
    frame.locator("body").evaluate("() => document.querySelectorAll('details').forEach(each => each.open = false)")
    press(frame, "Resume", text="steps = 4")
    answer("Approve")
    expect(frame.locator("h1")).to_contain_text("best")
    assert ((resumed := shown()).resume_of, words_in(lab, resumed.result)) == (
        cancelled.run_id,
        ["old", "old", "new", "new"],
    )
    with page.expect_download() as download:
        frame.get_by_role("link", name="Download the weights").click()
    assert download.value.path().read_text() == "old old new new\n"
    screenshot(page, "resumed")

    lab.write("code/public_buttons/train.py", "raise SystemExit(1)")
    press(frame, "Rerun", text="steps=5")
    answer("Reject")
    expect(frame.get_by_text("not promoted: member rejected it")).to_be_visible()
    assert (shown().rerun_of, shown().code.sha256) == (resumed.run_id, resumed.code.sha256)
    assert [(each.run_id, each.by) for each in read_history(lab.run.store, "public_buttons")] == [
        (resumed.run_id, "member")
    ]
    assert (len(airflow.dag_runs("public_buttons")), failures) == (3, [])


@pytest.mark.soak
@pytest.mark.parametrize("cluster", ["slurm", "k8s"])
def test_the_page_reads_a_live_log_from_a_cluster_and_cancels_its_job(airflow, lab, cluster):
    lab.model(name := f"live_{cluster}", command="echo $((6 * 7))x; sleep 600", cluster=cluster)
    run = airflow.trigger(name)
    path = f"/trainflow/runs/{name}/{eventually(lambda: run.record)['run_id']}"
    eventually(lambda: "[rank 0] 42x" in airflow.http.get(f"{path}/log").text, 240)

    assert airflow.http.post(f"{path}/cancel").status_code == 303
    assert (run.wait(), run.record["state"], processes_of(run.record["run_id"])) == ("failed", "cancelled", [])


@pytest.mark.soak
def test_cancel_goes_through_the_task_where_the_api_server_cannot_reach_the_cluster(airflow, lab):
    python = lab.write(
        "picky-python", f'#!/bin/sh\ngrep -q api.server /proc/$PPID/cmdline || exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    lab.write("configs/clusters/walled.yaml", f"{{type: local, python: {python}}}")
    lab.model("walled", command="sleep 600", cluster="walled")
    (run := airflow.trigger("walled")).await_task("train", "deferred")
    path = f"/trainflow/runs/walled/{run.record['run_id']}"

    assert [airflow.http.get(f"{path}/log").status_code, airflow.http.post(f"{path}/cancel").status_code] == [502, 303]
    assert (run.wait(), run.record["state"], processes_of(run.record["run_id"])) == ("failed", "cancelled", [])


@pytest.mark.soak
def test_a_double_click_on_airflows_own_approve_button_is_one_answer(airflow, lab, browser):
    lab.model("clicked", **SCORED | {"promote": {"metric": "loss", "approval": True}})
    (run := airflow.trigger("clicked")).await_question()
    assert "needs approval" in airflow.http.get("/trainflow/runs/clicked").text
    page = signed_in(browser, airflow.address, f"/dags/clicked/runs/{quote(run.run_id)}/tasks/promote/required_actions")
    statuses = []
    page.on("response", lambda response: statuses.append((response.request.method, response.status)))

    page.get_by_role("button", name="Approve").evaluate("button => { button.click(); button.click(); }")

    assert (run.wait(), run.record["promotion"]) == ("success", "promoted")
    page.title()  # Lets the browser's events through.
    assert (statuses.count(("PATCH", 200)), [each for each in statuses if each[1] >= 500]) == (1, [])

"""`--detach`: opens the run, and leaves the rest to a process of its own, which runs this module."""

import subprocess
import sys

from trainflow.airflow.terminal import TerminalRun
from trainflow.backends import close_backends
from trainflow.cli.foreground import run_in_foreground
from trainflow.cli.options import credentials
from trainflow.cli.terminal import complain, print_json
from trainflow.errors import TrainflowError
from trainflow.runs.request import open_request
from trainflow.runs.state.patient_store import check_answers
from trainflow.runs.state.run import Run
from trainflow.runs.steps.collect import collect


def run_in_background(job: TerminalRun, as_json: bool) -> None:
    keys = credentials(embedded=True)
    check_answers(job.request.config.store, keys)
    run = open_request(job.request, keys, {}, packs=True)  # So that a person can go on editing the code.
    # Through a pipe, since the request may hold credentials.
    driver = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert driver.stdin
    with driver.stdin:
        driver.stdin.write(job.model_dump_json().encode())
    complain(f"follow it with 'trainflow logs -f {run.id}', or stop it with 'trainflow cancel {run.id}'")
    if as_json:
        print_json(run.read().model_dump(mode="json"))
    else:
        print(run.id)


def _drive(job: TerminalRun) -> None:
    """Nobody sees this process fail, so the record must say why."""
    try:
        run_in_foreground(job, as_json=True)
    except (TrainflowError, OSError) as error:
        run = Run.at(job.request.config.reference, credentials(embedded=True))
        if run.read().state == "running" and not run.read().attempts:
            run.set(error=str(error))
            collect(run)
    finally:
        close_backends()


if __name__ == "__main__":
    _drive(TerminalRun.model_validate_json(sys.stdin.buffer.read()))

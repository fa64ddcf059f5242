"""The trigger in an event loop of its own, where the moment of each cancellation can be chosen."""

import asyncio
from dataclasses import replace

import pytest

from tests.beds import eventually
from tests.lab import processes_of
from trainflow.runs.steps import train


def test_jobs_are_stopped_though_airflow_does_not_wait_and_the_cluster_is_away(lab, breakable, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(lab.home))
    from trainflow.airflow.trigger import TrainingTrigger

    connection = breakable.connection
    lab.cluster(breakable.slurm(), connection)
    runs = [lab.stage(command="sleep 300") for _ in range(6)]
    watches = [train.advance(run, train.take_over(run, 0)) for run in runs]
    assert len(breakable.ssh("squeue -h -o %i").split()) == 6
    runs[0].workspace().backend.close()
    lab.credentials.connections[connection.id] = replace(connection, extra={**connection.extra, "conn_timeout": 1})

    async def mark_all_failed():
        with breakable.unplugged("client"):
            for watch in watches:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(TrainingTrigger(watch.model_dump_json(), {}).on_kill(), 0.1)
            await asyncio.sleep(3)  # The first tries time out.
        lab.credentials.connections[connection.id] = connection
        await asyncio.to_thread(eventually, lambda: not breakable.ssh("squeue -h"), 60, "an empty queue")

    asyncio.run(mark_all_failed())


def test_a_killed_trigger_stops_its_job_though_a_busy_triggerer_never_calls_on_kill(lab, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(lab.home))
    from airflow.jobs.triggerer_job_runner import _USER_ACTION_CANCEL_MSG

    from trainflow.airflow.trigger import TrainingTrigger

    async def cancel_trigger(run, message):
        watch = train.advance(run, train.take_over(run, 0))
        await asyncio.to_thread(lab.await_output, "up", run)
        task = asyncio.ensure_future(anext(TrainingTrigger(watch.model_dump_json(), {}).run()))
        await asyncio.sleep(0)
        task.cancel(message)
        with pytest.raises(asyncio.CancelledError):
            await task

    async def shut_down_one_and_kill_another():
        await cancel_trigger(kept, None)
        await cancel_trigger(killed, _USER_ACTION_CANCEL_MSG)
        await asyncio.to_thread(eventually, lambda: not processes_of(killed.id), 30, "the job's end")

    kept, killed = (lab.stage(command="echo up; sleep 300") for _ in range(2))
    asyncio.run(shut_down_one_and_kill_another())

    assert processes_of(kept.id)

"""A back end that runs a job's many agents on this machine, for tests and benchmarks of the leader."""

import contextlib
from importlib.metadata import EntryPoint
from unittest import mock

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.launch import Placement
from trainflow.agent.serve import attempts
from trainflow.backends.base import Backend
from trainflow.plugins import BACKENDS
from trainflow.transport.channel import LocalTransport
from trainflow.transport.remote import Remote


class Crowd(Backend):
    def __init__(self, cluster, credentials, start_timeout):
        super().__init__(cluster, credentials, start_timeout)
        self.remote = Remote(LocalTransport(), cluster.python)

    @staticmethod
    def render(attempt, hosts):
        model = attempt.config.model
        return Placement([f"h{index}" for index in range(model.nodes + model.recovery.spares)]), {}

    def addresses(self, hosts):
        return ["127.0.0.1"]

    def remotes(self, required=()):
        return [self.remote]

    def submit(self, job, files, secrets):
        self.remote.write_json(job.folder.secrets, secrets, 0o600, replace=False)
        for index in range(job.nodes + job.spares):
            argv = job.folder.agent_command(self.cluster.python, "node", job.path, str(index))
            self.remote.call(attempts.start, job.path, index, argv)
        return job.name

    def observe(self, job, max_age=0):
        is_alive = any(self.remote.call(attempts.alive, job.path, index) for index in range(job.nodes + job.spares))
        return JobState("running") if is_alive else JobState("ended", saw_exit=True)

    def cancel(self, job, gently=False):
        for index in () if gently else range(job.nodes + job.spares):
            self.remote.call(attempts.end, job.path, index, job.name, gently)

    def close(self):
        self.remote.close()


@contextlib.contextmanager
def crowd_in(lab):
    with mock.patch.dict(BACKENDS._installed, crowd=EntryPoint("crowd", "tests.crowd:Crowd", BACKENDS.group)):
        yield lab.cluster({"type": "crowd", "root": str(lab.folder / "crowd")})

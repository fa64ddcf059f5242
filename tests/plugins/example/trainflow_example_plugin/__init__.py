"""A package that adds a launcher, a back end and a checkpoint format to trainflow."""

from trainflow.agent.checkpoints.formats import Found
from trainflow.agent.observations import JobState
from trainflow.agent.protocol.launch import Placement
from trainflow.agent.serve import attempts
from trainflow.backends.base import Backend
from trainflow.launchers.ranks import ranks
from trainflow.launchers.tool import Tool
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.loading.validation import at
from trainflow.transport.channel import LocalTransport
from trainflow.transport.remote import Remote


class Shards(Launcher):
    """Tells each rank which shard of the data is its own."""

    first_shard: int = 0
    """The shard of rank 0."""

    def problems(self, model):
        if model.world_size % 2:
            yield at(("resources",), "the shards launcher needs an even number of ranks")

    def configure(self, launch, config, folder):
        processes = [
            process._replace(env={**process.env, "SHARD": str(self.first_shard + process.rank)})
            for process in ranks(config.model)
        ]
        return launch._replace(processes=processes)


class Fan(Tool):
    """For a tool that is called as `fan COPIES PROGRAM`."""

    tool_name = "fan"
    rank_variables = ("FAN_RANK",)

    def options(self, model):
        return [[str(model.world_size)]]


class LowPriority(Backend):
    """This machine, with every job under `nice`."""

    def __init__(self, cluster, credentials, start_timeout):
        super().__init__(cluster, credentials, start_timeout)
        self.remote = Remote(LocalTransport(), cluster.python)

    @staticmethod
    def render(attempt, hosts):
        return Placement(hosts=["localhost"]), {}

    def remotes(self, required=()):
        return [self.remote]

    def submit(self, job, files, secrets):
        self.remote.write_json(job.folder.secrets, secrets, 0o600, replace=False)
        agent = job.folder.agent_command(self.cluster.python, "node", job.path, "0")
        argv = ["nice", f"-n{self.cluster.options['niceness']}", *agent]
        return str(self.remote.call(attempts.start, job.path, 0, argv))

    def observe(self, job, max_age=0):
        return JobState("running") if self.remote.call(attempts.alive, job.path, 0) else JobState("ended")

    def cancel(self, job, gently=False):
        self.remote.call(attempts.end, job.path, 0, job.name, gently)

    def close(self):
        self.remote.close()


def find_ledgers(listing):
    """N.ledger is a checkpoint, and is whole once N.sealed exists."""
    for match in listing.matching(r"^(\d+)\.ledger$"):
        seal = f"{match[1]}.sealed"
        if seal in listing.stamps:
            yield Found("ledger", match[0], (match[0], seal), int(match[1]), series="ledger")
        else:
            yield Found("ledger", match[0], (match[0],), int(match[1]), series="ledger", flaw=f"{seal} is missing")

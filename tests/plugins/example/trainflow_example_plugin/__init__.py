"""A package that adds a launcher, a back end and a checkpoint format to trainflow."""

from trainflow.agent.checkpoints.formats import Found
from trainflow.backends.local import LocalBackend
from trainflow.launchers.ranks import ranks
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.loading.validation import at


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


class LowPriority(LocalBackend):
    """This machine, with every job under `nice`."""

    def agent_command(self, job, node):
        return ["nice", f"-n{self.cluster.options['niceness']}", *super().agent_command(job, node)]


def find_ledgers(listing):
    """N.ledger is a checkpoint, and is whole once N.sealed exists."""
    for match in listing.matching(r"^(\d+)\.ledger$"):
        seal = f"{match[1]}.sealed"
        if seal in listing.stamps:
            yield Found("ledger", match[0], (match[0], seal), int(match[1]), series="ledger")
        else:
            yield Found("ledger", match[0], (match[0],), int(match[1]), series="ledger", flaw=f"{seal} is missing")

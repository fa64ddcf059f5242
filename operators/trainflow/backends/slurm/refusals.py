"""Sorts sbatch's complaints into those that pass and those that do not. The words are from Slurm's slurm_errno.c."""

import re

from trainflow.agent.protocol.replies import Completed
from trainflow.errors import Busy, TrainflowError, Unreachable

_NO_ANSWER = re.compile(
    r"Unable to contact|timed out|Zero Bytes|Connection re|standby|Communication|Message (send|receive) failure"
    r"|Protocol authentication error|Munge encode failed|problem talking to the database",
    re.IGNORECASE,
)
_NO_ROOM = re.compile(
    r"(Max|Grp)SubmitJob|MaxJobCount|queue full|temporarily (unable|unavailable|disabled)|Rate limit exceeded"
    r"|partition not available \(inactive or drain\)|System submissions disabled|I/O error writing script"
    r"|Required node not available|nodes are busy|not available now|Partition in DOWN state|not usable now"
    r"|Licenses currently unavailable|ports are in use|can't be reached now"
)
# These mean a wrong request, unless Slurm took the same one before and its nodes have been taken out since.
_NO_SUCH_NODES = re.compile(
    r"node configuration is not available|Node count specification invalid|More processors requested"
    r"|Memory specification can not be satisfied|No partition specified"
)
_WRONG = re.compile(r"invalid|unrecognized|ambiguous|not found|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin", re.IGNORECASE)


def refusal(done: Completed, accepted_before: bool = False) -> TrainflowError:
    words = _words(done)
    if _NO_ANSWER.search(words):
        return Unreachable(f"Slurm does not answer: {words}")
    if _NO_ROOM.search(words) or (accepted_before and _NO_SUCH_NODES.search(words)):
        return Busy(f"Slurm has no room for the job now: {words}")
    return _final(words)


def refusal_of_test(done: Completed) -> TrainflowError | None:
    """For sbatch --test-only, which also complains of what would only make the job wait."""
    words = _words(done)
    passes = _NO_ANSWER.search(words) or _NO_ROOM.search(words)
    return _final(words) if done.code and _WRONG.search(words) and not passes else None


def _final(words: str) -> TrainflowError:
    is_sruns = re.search(r"unrecognized option '--cpu[-_]bind", words)
    cure = "only srun has that option; use resources.bind_cpus" if is_sruns else "check 'resources' and 'slurm'"
    return TrainflowError(f"Slurm refused the job: {words}; {cure}")


def _words(done: Completed) -> str:
    return " ".join(done.err.replace("sbatch: error: ", "").split()) or f"sbatch exited with status {done.code}"

"""Reads the state of Jobs and their pods as a `JobState`. Each problem comes with its cure.

Only trainflow's own container counts. A sidecar may run on after it, and the Job then neither completes nor fails.
"""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Cause
from trainflow.agent.protocol.pods import EXIT_VOLUME, ROOM_SECONDS
from trainflow.backends.kubernetes.manifests import CONTAINER
from trainflow.transport.kubernetes.api import Object
from trainflow.transport.kubernetes.refusals import passes

_PULL = "check the image's name, and kubernetes.image_pull_secrets"
_HOPELESS = {
    "ImagePullBackOff": _PULL,
    "InvalidImageName": _PULL,
    "ErrImageNeverPull": "load the image onto the nodes, or change kubernetes.image_pull_policy",
    "CreateContainerConfigError": "check kubernetes.pod_template",
}
_CURES = {
    "Unschedulable": "ask for less in 'resources', check selectors and tolerations, or raise recovery.start_timeout",
    "FailedMount": "check the cluster's 'storage' and kubernetes.volumes",
    "FailedAttachVolume": "use a volume that several nodes can mount (ReadWriteMany)",
    "FailedCreate": "ask for less in 'resources', or have the namespace's quota raised",
}
_JUDGED = re.compile(r"is forbidden|is invalid|denied the request")
"""The API server looked at the pod and said no, as opposed to failing to answer."""
# A mount that has failed for this long is misconfigured, not slow.
_MOUNT_PATIENCE = 120
SLACK = 5
"""Seconds by which Kubernetes' timestamps and its reports may lag."""


def age(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def state_of(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == CONTAINER), {})


def is_abandoned(pod: Object) -> bool:
    """Past its grace period, which happens when its node does not answer."""
    return age(pod["metadata"]["deletionTimestamp"]) > SLACK if "deletionTimestamp" in pod["metadata"] else False


def assess(
    jobs: list[Object],
    pods: list[Object],
    size: int,
    events: Callable[[], list[Object]],
    patience: float,
    relaunch: bool = False,
    spares: int = 0,
) -> JobState:
    """A `relaunch` asks for what an earlier attempt got, so what it lacks is expected back."""
    if not jobs:
        return JobState("ended", "the Job was deleted", "cancelled", lingers=bool(pods))
    states = [state_of(pod) for pod in pods]
    running = sum("running" in state and not is_abandoned(pod) for state, pod in zip(states, pods, strict=True))
    suspended = any(job["spec"].get("suspend") for job in jobs)
    if spares and running >= size and not suspended:
        return JobState("running")
    for pod in pods:
        if trouble := _fatal(pod, patience if relaunch else 0):
            return JobState("ended", trouble[1], trouble[0], lingers=True)
    conditions = [{c["type"] for c in job["status"].get("conditions", ()) if c["status"] == "True"} for job in jobs]
    ends = [state["terminated"] for state in states if "terminated" in state]
    failed = any(kinds & {"Failed", "FailureTarget"} for kinds in conditions)
    complete = all(kinds & {"Complete", "SuccessCriteriaMet"} for kinds in conditions)
    if not suspended:  # Suspending a Job ends its pods too.
        failed, complete = failed or any(end["exitCode"] for end in ends), complete or len(ends) >= size
    if (failed or complete) and not running:
        log = next((end["message"] for end in ends if end.get("message")), "")
        return JobState("ended", log=log, lingers=True, saw_exit=len(ends) == size + spares)
    if suspended:
        return JobState("queued", "the Job is suspended until its queue admits it")
    if failed or running + len(ends) >= size:
        return JobState("running")
    return _starting(jobs, pods, size, f"{running} of {size} pods are up", events, patience, relaunch)


def _starting(
    jobs: list[Object],
    pods: list[Object],
    size: int,
    detail: str,
    events: Callable[[], list[Object]],
    patience: float,
    relaunch: bool,
) -> JobState:
    queued = min(age(job["status"]["startTime"]) if "startTime" in job["status"] else 0 for job in jobs)
    names = {item["metadata"]["name"] for item in (*jobs, *(pod for pod in pods if "running" not in state_of(pod)))}
    too_few = len(pods) < size
    reason, message = next(_delays(pods, events if queued > 1 else list, names, too_few), ("", ""))
    detail += f"; {reason}: {message}" if reason else ""
    if reason == "FailedCreate":
        waits_for_room = passes(message, size) or not _JUDGED.search(message)
        if not waits_for_room and "exceeded quota" not in message:
            cure = "change 'resources' or 'kubernetes' to suit"
            return JobState("ended", f"{detail}; {cure}", "cannot_start", lingers=True)
    else:
        waits_for_room = relaunch if reason == "Unschedulable" else too_few and not reason
    if waits_for_room:
        if queued > max(patience, ROOM_SECONDS):
            return JobState("ended", f"no room after {queued / 3600:.0f} hours: {detail}", "preempted", lingers=True)
        return JobState("queued", detail)
    waited = min([queued, *map(_since_placed, pods)])  # A wait for room does not count against pulling the image.
    if waited > (min(patience, _MOUNT_PATIENCE) if reason == "FailedMount" else patience):
        cure = _CURES.get(reason, "raise recovery.start_timeout if the image is slow to pull")
        return JobState("ended", f"after {waited:.0f} s, {detail}; {cure}", "cannot_start", lingers=True)
    return JobState("queued", detail)


def _since_placed(pod: Object) -> float:
    """Since it got a node, or else since it was made."""
    placed = (c for c in pod["status"].get("conditions", ()) if (c["type"], c["status"]) == ("PodScheduled", "True"))
    return age(next((c["lastTransitionTime"] for c in placed), None) or pod["metadata"]["creationTimestamp"])


def _fatal(pod: Object, pull_patience: float) -> tuple[Cause, str] | None:
    name, status, state = pod["metadata"]["name"], pod["status"], state_of(pod)
    ended = state.get("terminated", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        why = container["state"].get("waiting", {}).get("reason")
        may_pass = why == "ImagePullBackOff" and pull_patience and _since_placed(pod) < pull_patience
        # Once ours has started, a sidecar's trouble is no reason to end it.
        if why in _HOPELESS and not (may_pass or ended or "running" in state):
            return "cannot_start", f"{why} for {container['image']}; {_HOPELESS[why]}"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        said = re.sub(r".*(?=exec:)", "", ended.get("message", ""), count=1)
        cure = "the image needs Python 3.8 or later, under the name in the cluster's 'python'"
        return "cannot_start", f"pod {name} cannot start ({said}); {cure}"
    if ended.get("reason") == "OOMKilled" and ended.get("exitCode"):
        return "out_of_memory", f"pod {name} was OOMKilled; raise resources.memory"
    if EXIT_VOLUME in status.get("message", ""):  # It had itself evicted, to end its sidecars.
        return None
    conditions = status.get("conditions", ())
    disruption = next((c for c in conditions if c["type"] == "DisruptionTarget" and c["status"] == "True"), None)
    evicted = disruption or status.get("reason") in ("Evicted", "Preempting")
    if evicted and ("running" not in state or is_abandoned(pod)):
        reason = (disruption or status)["reason"]
        lost = reason in ("DeletionByTaintManager", "DeletionByPodGC")
        return "node_failure" if lost else "preempted", f"pod {name} was evicted ({reason})"
    # A kubelet gives a reason when it refuses or drops a pod: UnexpectedAdmissionError, OutOfcpu, NodeShutdown, ...
    if status.get("phase") == "Failed" and status.get("reason") not in (None, "DeadlineExceeded") and not evicted:
        node = pod["spec"].get("nodeName")
        return "node_failure", f"node {node} gave up pod {name} ({status['reason']}): {status.get('message', '')}"
    return None


def _delays(
    pods: list[Object], events: Callable[[], list[Object]], names: set[str], too_few: bool
) -> Iterator[tuple[str, str]]:
    for pod in pods:
        for condition in pod["status"].get("conditions", ()):
            if condition.get("reason") == "Unschedulable":
                yield "Unschedulable", condition.get("message", "").partition(" preemption:")[0]
    for event in reversed(events()):
        is_ours = event["involvedObject"].get("name") in names
        if is_ours and event["reason"] in _CURES and (too_few or event["reason"] != "FailedCreate"):
            yield event["reason"], " ".join(event["message"].split())[:500]

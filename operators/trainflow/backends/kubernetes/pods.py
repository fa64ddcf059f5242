"""Reads the state of Jobs and their pods as a `JobState`. Each problem comes with its cure."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from trainflow.agent.observations import JobState
from trainflow.agent.protocol.documents import Cause
from trainflow.backends.kubernetes.manifests import CONTAINER
from trainflow.transport.kubernetes import Object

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
# A mount that has failed for this long is misconfigured, not slow.
_MOUNT_PATIENCE = 120


def age(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def state_of(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == CONTAINER), {})


def is_abandoned(pod: Object) -> bool:
    """Past its grace period, which happens when its node does not answer."""
    return age(pod["metadata"]["deletionTimestamp"]) > 5 if "deletionTimestamp" in pod["metadata"] else False


def assess(
    jobs: list[Object], pods: list[Object], size: int, events: Callable[[], list[Object]], patience: float
) -> JobState:
    if not jobs:
        return JobState("ended", "the Job was deleted", "cancelled", lingers=bool(pods))
    for pod in pods:
        if trouble := _fatal(pod):
            return JobState("ended", trouble[1], trouble[0], lingers=True)
    conditions = [{c["type"] for c in job["status"].get("conditions", ()) if c["status"] == "True"} for job in jobs]
    states = [state_of(pod) for pod in pods]
    failed = any(kinds & {"Failed", "FailureTarget"} for kinds in conditions)
    running = sum("running" in state and not is_abandoned(pod) for state, pod in zip(states, pods, strict=True))
    if (failed or all(kinds & {"Complete", "SuccessCriteriaMet"} for kinds in conditions)) and not running:
        ends = [state["terminated"] for state in states if "terminated" in state]
        log = next((end["message"] for end in ends if end.get("message")), "")
        return JobState("ended", log=log, lingers=True, saw_exit=len(ends) == size)
    if any(job["spec"].get("suspend") for job in jobs):
        return JobState("queued", "the Job is suspended until its queue admits it")
    if failed or sum("running" in state or "terminated" in state for state in states) >= size:
        return JobState("running")
    waited = min(age(job["status"]["startTime"]) if "startTime" in job["status"] else 0 for job in jobs)
    names = {item["metadata"]["name"] for item in (*jobs, *(pod for pod in pods if "running" not in state_of(pod)))}
    reason, message = next(_delays(pods, events if waited > 1 else list, names, len(pods) < size), ("", ""))
    detail = f"{running} of {size} pods are up" + (f"; {reason}: {message}" if reason else "")
    # A quota frees up as other jobs end; any other refusal to create a pod is final.
    if reason == "FailedCreate" and "exceeded quota" not in message:
        return JobState("ended", f"{detail}; change 'resources' or 'kubernetes' to suit", "cannot_start", lingers=True)
    if waited > (min(patience, _MOUNT_PATIENCE) if reason == "FailedMount" else patience):
        cure = _CURES.get(reason, "raise recovery.start_timeout if the image is slow to pull")
        return JobState("ended", f"after {waited:.0f} s, {detail}; {cure}", "cannot_start", lingers=True)
    return JobState("queued", detail)


def _fatal(pod: Object) -> tuple[Cause, str] | None:
    name, status, state = pod["metadata"]["name"], pod["status"], state_of(pod)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _HOPELESS:
            return "cannot_start", f"{waiting['reason']} for {container['image']}; {_HOPELESS[waiting['reason']]}"
    ended = state.get("terminated", {})
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        said = re.sub(r".*(?=exec:)", "", ended.get("message", ""), count=1)
        cure = "the image needs Python 3.8 or later, under the name in the cluster's 'python'"
        return "cannot_start", f"pod {name} cannot start ({said}); {cure}"
    if ended.get("reason") == "OOMKilled" and ended.get("exitCode"):
        return "out_of_memory", f"pod {name} was OOMKilled; raise resources.memory"
    conditions = status.get("conditions", ())
    disruption = next((c for c in conditions if c["type"] == "DisruptionTarget" and c["status"] == "True"), None)
    if (disruption or status.get("reason") == "Evicted") and ("running" not in state or is_abandoned(pod)):
        reason = (disruption or status)["reason"]
        lost = reason in ("DeletionByTaintManager", "DeletionByPodGC")
        return "node_failure" if lost else "preempted", f"pod {name} was evicted ({reason})"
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

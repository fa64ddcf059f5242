"""Compares the stacks of a hung job's ranks, and names the one that the others are waiting for."""

from __future__ import annotations

import collections
import re
from typing import Iterator, Sequence

from trainflow.agent.observations import Event, Stack

_FRAMES_IN_MESSAGE = 3
_WAITING_FRAME = re.compile(
    r"/torch/distributed/(distributed_c10d|_functional_collectives)|/torch/nn/parallel/distributed|/horovod/"
    r"|/deepspeed/comm/|/mpi4py/|multihost_utils"
    r"|^_engine_run_backward |^backward \(.*/torch/autograd/"  # DDP waits for its gradients here.
)
_WAITING_LINE = re.compile(
    r"\.(all_?(reduce|gather|to_?all)|reduce_?scatter|barrier|bcast|broadcast)\w*\(", re.IGNORECASE
)


def explain(problem: str, stacks: Sequence[Stack]) -> Event:
    for suspects, reason in _suspects(stacks):
        if suspects and (len(suspects) < len(stacks) or len(stacks) == 1):
            first = min(suspects, key=lambda stack: stack.rank)
            more = f" (one of {len(suspects)} such ranks)" if len(suspects) > 1 else ""
            message = f"{problem}; rank {first.rank} on {first.host}{more} {reason}{_place(first)}"
            return Event("no_activity", message, first.host, "\n".join(first.frames[::-1]) or None, first.rank)
    if known := [stack for stack in stacks if stack.frames]:
        return Event("no_activity", f"{problem}; no rank stands out, and rank {known[0].rank} is{_place(known[0])}")
    return Event("no_activity", problem)


def _suspects(stacks: Sequence[Stack]) -> Iterator[tuple[Sequence[Stack], str]]:
    """The surest evidence first."""
    yield [stack for stack in stacks if stack.is_frozen], "is stopped, or stuck in the kernel,"
    if len(stacks) == 1:
        yield [stack for stack in stacks if stack.frames], "is"
        return
    furthest: dict[str, int] = {}
    for stack in stacks:
        furthest.update({group: max(count, furthest.get(group, 0)) for group, count in stack.collectives.items()})
    behind = [stack for stack in stacks if any(count < furthest[group] for group, count in stack.collectives.items())]
    yield (
        [stack for stack in behind if not stack.is_waiting],
        "has not entered the collective that others are in, and is",
    )
    if any(map(_is_waiting, stacks)):
        elsewhere = [stack for stack in stacks if not _is_waiting(stack)]
        yield [stack for stack in elsewhere if stack.frames] or elsewhere, "is not waiting in a collective, but is"
    places = collections.Counter(tuple(stack.frames) for stack in stacks if stack.frames)
    for usual, count in places.most_common(1):
        if 2 * count > sum(places.values()):
            yield (
                [stack for stack in stacks if stack.frames and tuple(stack.frames) != usual],
                "is apart from the rest,",
            )


def _is_waiting(stack: Stack) -> bool:
    in_a_library = any(map(_WAITING_FRAME.search, stack.frames[:1]))
    return bool(stack.is_waiting or in_a_library or _WAITING_LINE.search(stack.line))


def _place(stack: Stack) -> str:
    return (
        f" in {', called by '.join(stack.frames[:_FRAMES_IN_MESSAGE])}"
        if stack.frames
        else " in a place that it did not show"
    )

"""Makes the move that a run's record asks for, or finds that the run stays."""

from trainflow.errors import TrainflowError, Unreachable
from trainflow.events import log
from trainflow.runs.moves import asking, leaving
from trainflow.runs.moves.arriving import Arrival, prepare_arrival
from trainflow.runs.results.metrics import last_steps, read_curves
from trainflow.runs.state.parts import Move, now
from trainflow.runs.state.record import Record
from trainflow.runs.state.run import Run, assign


def make_move(run: Run, move: Move) -> str | None:
    """Returns what the run must wait for, if it can neither go nor stay."""
    errors: dict[str, TrainflowError] = {}
    if move.to and not _has_left(run, move):  # First, since its cluster may soon be down.
        return None
    for cluster in [move.to] if move.to else asking.candidates(run.read(), move.why):
        log.info("%s: %s; getting ready to go on at %s", move.source, move.reason, cluster)
        try:
            arrival = prepare_arrival(run, cluster)
        except TrainflowError as error:
            errors[cluster] = error
            continue
        if move.why == "queued" and _has_started(run):
            stay(run, move, "its job has started meanwhile")
        elif _has_left(run, move.model_copy(update={"to": cluster})):
            _switch(run, move, arrival)
        return None
    if move.why in ("asked", "refused") and any(isinstance(error, Unreachable) for error in errors.values()):
        return asking.none_takes_it(errors)
    stay(run, move, asking.none_takes_it(errors))
    return None


def _has_started(run: Run) -> bool:
    jobs = [(each, attempt) for each in (run, *run.opened_children()) if (attempt := each.read().unfinished)]
    return bool(jobs) and not any(asking.is_queued(*job) for job in jobs)


def _has_left(run: Run, move: Move) -> bool:
    try:
        warnings = leaving.leave(run, move)
    except Unreachable as error:
        cure = f"To go on without it: trainflow move {run.id} {move.to} --abandon"
        raise Unreachable(f"the run cannot leave {move.source} in order ({error}). {cure}") from None
    except TrainflowError as error:
        stay(run, move, f"its files cannot be collected: {error}")
        return False
    record = run.update(lambda record: (record.move or move).warnings.extend(warnings))
    if has_just_finished := record.trained and not record.verified:
        stay(run, move, "it has finished training meanwhile")
    return not has_just_finished


def stay(run: Run, move: Move, why: str) -> None:
    """Give a move up."""

    def change(record: Record) -> None:
        if _is_pending(record, move):
            failed = move.model_copy(update={"at": now(), "warnings": [why]})
            assign(record, move=None, failed_move=failed, waiting=None)

    for each in (*run.opened_children(), run):
        each.update(change)
    log.warning("the run stays on %s: %s", move.source, why)


def _switch(run: Run, move: Move, arrival: Arrival) -> None:
    cluster, points = arrival.config.model.cluster, last_steps(read_curves(run))

    def change(record: Record) -> None:
        if not (record.move and _is_pending(record, move)):
            return
        record.moves.append(
            record.move.model_copy(update={"to": cluster, "after": len(record.attempts), "points": points})
        )
        # The record's own copy, since this worker's may name files in its own checkout.
        frozen = run.frozen(record.config)
        record.freeze(frozen.on(cluster) if cluster in frozen.others else arrival.config)
        assign(record, move=None, failed_move=None, waiting=None, children={}, left={})
        assign(record, inputs=arrival.inputs, data=arrival.data, code=arrival.code)
        if not record.trained:
            record.start_from = None
        if move.why == "refused" and record.has_given_up and not (record.is_called_off or record.trained):
            record.attempts[-1].verdict, record.error = "relaunch", None

    if run.update(change).cluster == cluster:
        run.config = arrival.config
        log.info("the run has moved from %s to %s", move.source, cluster)


def _is_pending(record: Record, move: Move) -> bool:
    """A person may have asked for another since."""
    return bool(record.move and record.move.at == move.at)

"""Takes one trial through the steps of an ordinary run, and stops it if its curve is poor."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trainflow.errors import TrainflowError
from trainflow.runs import children
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.submission import expire_at
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.children import Driver
from trainflow.runs.inputs import WARM_START, choose_warm_start
from trainflow.runs.results.metrics import collect_metrics, read_curves
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.stages.lifecycle import check_wanted
from trainflow.runs.state.record import Trial
from trainflow.runs.state.run import Run
from trainflow.runs.steps import evaluate, preprocess, stage, train
from trainflow.runs.steps.collect import collect
from trainflow.runs.steps.prepare import open_child, recording_failure
from trainflow.runs.sweeps import outcome, pruning
from trainflow.runs.sweeps.opening import resolve_trial

_COMPARABLE = ("running", "succeeded", "pruned")
_RIVALS = 50
"""A trial is compared with this many of the latest others."""


@dataclass
class Trials:
    """Shared by the threads of one sweep's slots."""

    sweep: Run
    driver: Driver
    with_files: Callable[[Run], Run] = lambda run: run
    """Lets a trial find its model's files on this worker."""
    on_end: Callable[[Run], object] = lambda run: None
    _ended_curves: dict[str, pruning.Points] = field(default_factory=dict)

    def advance(self, trial: Trial) -> Watch | None:
        """Do whatever the trial needs now. Returns what to wait for, or None once its end is in the sweep's record."""
        run = outcome.trial_run(self.sweep, trial)
        try:
            self.check_owner()
            run = until_reachable(lambda: self._opened(trial))
            if (watch := self._step(run)) and not self.review(trial, refresh=False):
                return watch.model_copy(update={"relays": False})
        except TrainflowError as error:
            self.check_owner()
            if not run.exists():
                outcome.note_trial(self.sweep, self.driver.owner, trial.number, state="failed", error=str(error))
                return None
            if not run.read().error:
                run.set(error=str(error))
        outcome.note_end(self.sweep, self.driver.owner, trial, collect(run))
        self.on_end(run)
        return None

    def check_owner(self) -> None:
        if until_reachable(self.sweep.read).owner != self.driver.owner:
            raise TrainflowError(f"a newer try of this task has taken over sweep {self.sweep.id}")

    def next_review(self, watch: Watch) -> float:
        """Often enough that a poor trial runs on for a twentieth of its age."""
        assert self.sweep.config.model.sweep
        shortest = 0.5 if self.sweep.config.model.sweep.prune else 5
        return time.time() + min(max((time.time() - watch.submitted_at) / 20, shortest), 600)

    def review(self, trial: Trial, refresh: bool = True) -> bool:
        """Note a training trial's metrics so far. Returns whether it was pruned."""
        run, config = outcome.trial_run(self.sweep, trial), self.sweep.config
        if not (config.model.metrics and (attempt := run.read().unfinished)):
            return False
        reason = None
        with only_warning("could not read its metrics"):
            if refresh:
                collect_metrics(run, run.workspace(attempt).backend.remotes())
            facts: dict[str, object] = {"metrics": run.read().metrics}
            if (name := config.model.pruned_by(config.metrics)) and (own := read_curves(run).get(name)):
                assert config.model.sweep and config.model.sweep.prune
                metric, step = config.model.metrics[name], own[-1][0]
                facts["reached"] = (step, pruning.best_until(metric, own, step))
                reason = pruning.objection(name, metric, own, self._rivals(trial, name), config.model.sweep.prune.after)
            outcome.note_trial(self.sweep, self.driver.owner, trial.number, **facts)
        return bool(reason) and until_reachable(lambda: ending.cancel(run, reason or "", "pruned")).state == "pruned"

    def _rivals(self, trial: Trial, name: str) -> list[pruning.Rival]:
        trials = self.sweep.read().trials or ()
        others = [each for each in trials if each.number != trial.number and each.state in _COMPARABLE]
        found = []
        for other in others[-_RIVALS:]:
            points = self._ended_curves.get(other.run_id) or read_curves(outcome.trial_run(self.sweep, other)).get(
                name, []
            )
            if other.has_ended:
                self._ended_curves[other.run_id] = points
            found.append(pruning.Rival(points, other.state == "succeeded"))
        return found

    def _opened(self, trial: Trial) -> Run:
        run, driver = outcome.trial_run(self.sweep, trial), self.driver
        record = run.read() if run.exists() else None
        if record and (record.owner == driver.owner or record.state == "pruned"):
            return self.with_files(run)
        if not record or record.generation != driver.generation:
            run = open_child(self.sweep, f"trial-{trial.number}", lambda stamp: resolve_trial(self.sweep, trial, stamp))
            if self.sweep.read().is_called_off:  # A cancel that came before this run was there has not reached it.
                check_wanted(run.set(state="cancelled", error=self.sweep.read().error))
            with recording_failure(run):
                self._give_inputs(self.with_files(run), trial)
        run = self.with_files(run)
        for task in run.config.steps:
            preprocess.begin(run, task, driver)
        for task in run.config.evaluations:
            evaluate.begin(run, task, driver)
        train.take_over(run, driver.generation, driver.owner)
        return run

    def _give_inputs(self, run: Run, trial: Trial) -> None:
        if stage.is_fixed(run):
            return
        children.inherit_data(run, self.sweep)
        children.inherit_code(run, self.sweep)
        sweep = self.sweep.read()
        if run.config.model.start_from == self.sweep.config.model.start_from:
            warm = {name: chosen for name, chosen in sweep.inputs.items() if name == WARM_START}
            run.set(slot=trial.slot, start_from=sweep.start_from, inputs=run.read().inputs | warm)
        else:
            run.set(slot=trial.slot, inputs=run.read().inputs | choose_warm_start(run))
            stage.stage_warm_start(run)

    def _step(self, run: Run) -> Watch | None:
        driver = self.driver
        for task in run.config.steps:
            if watch := preprocess.advance(run, task, driver):
                return watch
        until_reachable(lambda: expire_at(run, driver.times_out_at))
        if watch := train.advance(run, driver.owner, driver.deadline):
            return watch
        return next(filter(None, (evaluate.advance(run, task, driver) for task in run.config.evaluations)), None)

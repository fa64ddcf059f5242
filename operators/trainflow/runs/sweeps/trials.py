"""Takes one trial through the steps of an ordinary run."""

import contextlib
from collections.abc import Callable

from trainflow.errors import TrainflowError, Unreachable
from trainflow.runs import children
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.children import Driver
from trainflow.runs.inputs import WARM_START, choose_warm_start
from trainflow.runs.moves.asking import Moving
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.stages.lifecycle import check_wanted
from trainflow.runs.state.parts import Trial
from trainflow.runs.state.run import Run
from trainflow.runs.steps import evaluate, move, preprocess, stage, train
from trainflow.runs.steps.collect import collect
from trainflow.runs.steps.prepare import open_child, recording_failure
from trainflow.runs.sweeps import outcome
from trainflow.runs.sweeps.opening import resolve_trial
from trainflow.runs.sweeps.reviews import Reviewer


class Trials:
    """Shared by the threads of one sweep's slots. `with_files` lets a trial find its model's files on this worker."""

    def __init__(
        self,
        sweep: Run,
        driver: Driver,
        with_files: Callable[[Run], Run] = lambda run: run,
        on_end: Callable[[Run], object] = lambda run: None,
    ) -> None:
        self.sweep = sweep
        self.driver = driver
        self.with_files = with_files
        self.on_end = on_end
        self.reviewer = Reviewer(sweep, driver.owner)

    def advance(self, trial: Trial) -> Watch | None:
        """Do whatever the trial needs now. Returns what to wait for, or None once its end is in the sweep's record."""
        return until_reachable(lambda: self._advance(trial))

    def _advance(self, trial: Trial) -> Watch | None:
        run, owner = outcome.trial_run(self.sweep, trial), self.driver.owner
        try:
            self.check_owner()
            if (watch := self._step(self._opened(trial))) and not self.reviewer.review(trial, refresh=False):
                return watch.model_copy(update={"relays": False})
        except Unreachable:
            raise
        except TrainflowError as error:
            self.check_owner()
            if not run.exists():
                outcome.note_trial(self.sweep, owner, trial.number, state="failed", error=str(error))
                return None
            if not run.read().error:
                run.set(error=str(error))
        outcome.note_end(self.sweep, owner, trial, collect(run))
        with only_warning("could not store its page"):
            self.on_end(run)
        return None

    def check_owner(self) -> None:
        if until_reachable(self.sweep.read).owner != self.driver.owner:
            raise TrainflowError(f"a newer try of this task has taken over sweep {self.sweep.id}")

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
        if sweep.move and sweep.move.to != run.config.model.cluster:  # A sweep stays, and sends each trial away.
            run.set(move=sweep.move)
        if run.config.model.start_from == self.sweep.config.model.start_from:
            warm = {name: chosen for name, chosen in sweep.inputs.items() if name == WARM_START}
            run.set(slot=trial.slot, start_from=sweep.start_from, inputs=run.read().inputs | warm)
        else:
            run.set(slot=trial.slot, inputs=run.read().inputs | choose_warm_start(run))
            stage.stage_warm_start(run)

    def _step(self, run: Run) -> Watch | None:
        driver = self.driver
        with contextlib.suppress(Moving):  # After a move, the steps are training's to see to.
            for task in () if run.read().moves else run.config.steps:
                if watch := preprocess.advance(run, task, driver):
                    return watch
        if watch := move.advance_training(run, driver):
            return watch
        return next(filter(None, (move.advance_evaluation(run, task, driver) for task in run.config.evaluations)), None)

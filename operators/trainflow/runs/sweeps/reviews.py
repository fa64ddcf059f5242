"""Looks at a trial while it trains: notes its metrics so far, and stops it if its curve is poor."""

import time

from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watch
from trainflow.runs.results.metrics import collect_metrics, read_curves
from trainflow.runs.retrying import only_warning, until_reachable
from trainflow.runs.state.parts import Trial
from trainflow.runs.state.run import Run
from trainflow.runs.sweeps import outcome, pruning

_COMPARABLE = ("running", "succeeded", "pruned")
_RIVALS = 50
"""A trial is compared with this many of the latest others."""


class Reviewer:
    def __init__(self, sweep: Run, owner: str) -> None:
        self.sweep = sweep
        self.owner = owner
        self.config = until_reachable(lambda: sweep.config)
        self.prune = self.config.model.sweep.prune if self.config.model.sweep else None
        self._ended_curves: dict[str, pruning.Points] = {}

    def next_time(self, watch: Watch) -> float:
        """Often enough that a poor trial runs on for a twentieth of its age."""
        return time.time() + min(max((time.time() - watch.submitted_at) / 20, 0.5 if self.prune else 5), 600)

    def review(self, trial: Trial, refresh: bool) -> bool:
        """Returns whether the trial was pruned. With `refresh`, its curves are first read from the cluster."""
        run, reason = outcome.trial_run(self.sweep, trial), None
        with only_warning("could not read its metrics"):
            if self.config.model.metrics and (attempt := run.read().unfinished):
                if refresh:
                    collect_metrics(run, run.workspace(attempt).backend.remotes())
                reason = self._judge(trial, run)
        if not reason:
            return False
        return until_reachable(lambda: ending.cancel(run, reason, "pruned")).state == "pruned"

    def _judge(self, trial: Trial, run: Run) -> str | None:
        name, reason, reached = self.config.model.pruned_by(self.config.metrics), None, None
        if self.prune and name and (own := read_curves(run).get(name)):
            metric, step = self.config.model.metrics[name], own[-1][0]
            reached = (step, pruning.best_until(metric, own, step))
            reason = pruning.objection(name, metric, own, self._rivals(trial, name), self.prune.after)
        outcome.note_trial(self.sweep, self.owner, trial.number, metrics=run.read().metrics, reached=reached)
        return reason

    def _rivals(self, trial: Trial, name: str) -> list[pruning.Rival]:
        others = [each for each in self.sweep.read().trials or () if each.state in _COMPARABLE]
        others = [each for each in others if each.number != trial.number][-_RIVALS:]
        return [pruning.Rival(self._curve(each, name), each.state == "succeeded") for each in others]

    def _curve(self, trial: Trial, name: str) -> pruning.Points:
        points = self._ended_curves.get(trial.run_id) or read_curves(outcome.trial_run(self.sweep, trial)).get(name, [])
        if trial.has_ended:
            self._ended_curves[trial.run_id] = points
        return points

"""A thread that drives one trial, so that collecting or stopping it holds up no other."""

import functools
import threading
import time
from contextvars import copy_context

from trainflow.events import speaker
from trainflow.runs.attempts.watch import Watch, Watcher
from trainflow.runs.state.parts import Trial
from trainflow.runs.sweeps.trials import Trials


class Slot:
    """It ends with its trial, or when it is only waiting and `leaving` is set. A worker that stops abandons it."""

    def __init__(self, trials: Trials, trial: Trial, leaving: threading.Event, changed: threading.Event) -> None:
        self.trials, self.trial = trials, trial
        self.leaving, self.changed = leaving, changed
        self.watch: Watch | None = None
        """What it is waiting for. None while it works, and once its trial has ended."""
        self.error: BaseException | None = None
        self.is_over = False
        self.thread = threading.Thread(target=copy_context().run, args=(self._run,), daemon=True)
        self.thread.start()

    def _run(self) -> None:
        speaker.set(f"trial {self.trial.number}")
        try:
            while (watch := self.trials.advance(self.trial)) and self._wait(watch):
                pass
        except BaseException as error:
            self.error = error
        self.is_over = True
        self.changed.set()

    def _wait(self, watch: Watch) -> bool:
        """Returns whether the trial needs a worker. False means that the slot is leaving."""
        watcher = Watcher(watch, self.trials.sweep.credentials)
        while True:
            self.watch = watch
            self.changed.set()
            is_needed = watcher.wait(until=functools.partial(self._is_time, self.trials.reviewer.next_time(watch)))
            if self.leaving.is_set() and not is_needed:
                return False
            self.watch = None
            if is_needed or (watcher.has_run and self.trials.reviewer.review(self.trial, refresh=True)):
                return True

    def _is_time(self, to_review: float) -> bool:
        return self.leaving.is_set() or time.time() > to_review

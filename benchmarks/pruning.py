"""What pruning saves on the digits-tuning example, and what it costs. Both sweeps try the same values."""

from benchmarks.measure import laboratory, report
from tests.workloads.parity import shipped
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.sweeps.outcome import trial_run

TRIALS = 24
SEEDS = (1, 2)


def swept(lab, seed, prune):
    """The best held-out accuracy, and the steps that all trials took."""
    shipped(lab, "digits-tuning", sweep={"method": "random", "seed": seed, "trials": TRIALS, "prune": prune})
    record = lab.sweep("digits-tuning")
    assert record.state == "succeeded", record.error
    steps = sum(read_curves(trial_run(lab.run, trial))["loss"][-1][0] for trial in record.trials)
    return record.best.metrics["accuracy"], steps


def main():
    with laboratory() as lab:
        for seed in SEEDS:
            (pruned, fewer), (whole, all_steps) = swept(lab, seed, True), swept(lab, seed, False)
            finding = f"best accuracy {pruned:.4f} against {whole:.4f}, for {fewer / all_steps:.0%} of the steps"
            report(f"Pruning {TRIALS} random trials, seed {seed}", finding)

"""The parts of the fault campaign that `benchmarks.faults` runs."""

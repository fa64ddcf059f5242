"""A short run of the campaign in benchmarks/faults.py."""

import sys

import pytest

from tests.beds import REPOSITORY, output_of


@pytest.mark.timeout(600)
def test_two_faults_on_each_back_end_change_nothing(slurm_bed, kubernetes_bed):
    said = output_of(sys.executable, "-m", "benchmarks.faults", "--faults", "2", "--seed", "2", cwd=REPOSITORY)
    assert "\nruns: 3\n" in said
    assert "\nruns with other weights: 0\n" in said

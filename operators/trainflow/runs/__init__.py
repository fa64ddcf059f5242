"""A run's life, step by step, with no Airflow in it: prepare, stage, package, train, collect, promote.

Every step may be killed and run again. What it has done is in the run's record or on the cluster, never in memory.
"""

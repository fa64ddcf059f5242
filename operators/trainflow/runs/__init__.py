"""What a run does, independent of Airflow: prepare, stage, package, train, collect, promote.

Every step may be killed and run again. What it has done is in the run's record or on the cluster, never in memory.
"""

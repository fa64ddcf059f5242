"""One file for each task of the DAG: prepare, stage, package, train, collect and promote."""

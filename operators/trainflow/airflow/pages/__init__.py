"""The run pages' routes in Airflow's API server. `trainflow.report` renders what they show."""

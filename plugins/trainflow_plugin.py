"""Adds the run pages to Airflow's UI. Installing the package does the same, so this folder is optional."""

from trainflow.airflow.plugin import TrainflowPlugin

__all__ = ["TrainflowPlugin"]

"""Run records as pages. They hold no script and load nothing, so the stored report is the page in Airflow's UI."""

from trainflow.report.pages import run_page, runs_page, store_report

__all__ = ["run_page", "runs_page", "store_report"]

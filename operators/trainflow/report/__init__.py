"""Renders runs as HTML. A page has no script and loads nothing, so it works both in Airflow's UI and as a file."""

from trainflow.report.pages import run_page, runs_page, store_report

__all__ = ["run_page", "runs_page", "store_report"]

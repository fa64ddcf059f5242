"""Renders runs as HTML. A page that is saved as a file has no script and loads nothing; a served one adds both."""

from trainflow.report.pages import run_page, store_report, store_reports_of_promotion

__all__ = ["run_page", "store_report", "store_reports_of_promotion"]

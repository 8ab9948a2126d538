"""The files that the evaluator and the callback add to a user's own run."""

from dataclasses import replace
from functools import partial

from mlflow import MlflowClient

from bitexp.records import Record
from bitexp.reports.publish import write_analysis
from bitexp.tracking.artifacts import write_record
from bitexp.tracking.runs import log_files


def log_analysis_files(client: MlflowClient, run_id: str, record: Record) -> None:
    """Logs an analysis and its report in the run's folder ``bitexp``."""
    named = replace(record, name="bitexp analysis")
    writers = partial(write_record, named), partial(write_analysis, named)
    log_files(client, run_id, *writers, under="bitexp")

"""Logging one run of 8 parameters, 40 metrics and three small files."""

import tempfile
from pathlib import Path

import mlflow
import numpy as np

from benchmarks.measuring import Contender, Row
from bitexp.records import FINDING_TAG, Record
from bitexp.tracking.tracker import Tracker


def logging(options):
    record = Record(
        "run",
        tags={FINDING_TAG: "Nothing."},
        params={f"p{i}": str(i) for i in range(8)},
        metrics={f"m{i}": i / 7 for i in range(40)},
        arrays={"a/x": np.ones(400), "b/x": np.ones(400)},
    )
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "file")).write_bytes(bytes(3200))
        mlflow.set_tracking_uri(f"sqlite:///{folder}/ours.db")
        tracker = Tracker("dropout", "study", None)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/theirs.db")
        experiment = mlflow.create_experiment("plain", Path(folder).as_uri())

        def one_call_a_value():
            with mlflow.start_run(experiment_id=experiment) as run:
                for item in record.params.items():
                    mlflow.log_param(*item)
                for item in record.metrics.items():
                    mlflow.log_metric(*item)
                for name in "abc":
                    mlflow.log_artifact(file, name)
            return run.info.run_id

        def agree(ours, theirs):
            first, second = tracker.client.get_run(ours).data, mlflow.get_run(theirs).data
            np.testing.assert_equal((first.params, first.metrics), (second.params, second.metrics))

        ours = Contender("", lambda: tracker.log_run(tracker.experiment_id, record, {}, {}))
        yield Row(
            "Logging a run, 40 metrics",
            10,
            ours,
            [Contender("one MLflow call a value", one_call_a_value)],
            agree,
        )

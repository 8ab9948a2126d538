"""What the MLflow UI shows: links, descriptions, and the list of sweeps."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote

from bitexp.records import FINDING_TAG

DESCRIPTION_TAG = "mlflow.note.content"
_VIEW = "bitexp-sweeps"
_TRAINING_VIEW = "workflowType=machine_learning"
_SWEEPS = "tags.`bitexp.level` = 'sweep'"
# What could start markup, or make a link of a bare address.
_MARKDOWN = re.compile(r"[][<>&*_`~#\\|!@]|:(?=/)|(?<=www)\.")
_NAME, _FINDING = "attributes.`Run Name`", f"tags.`{FINDING_TAG}`"

# The name and the finding fill a window of 1280 px.
LIST_VIEW_TAGS = {
    f"mlflow.sharedViewState.{_VIEW}": json.dumps(
        {
            "searchFilter": _SWEEPS,
            "selectedColumns": [_FINDING, "attributes.`Dataset`", "params.`model`"],
            "columnOrder": [_NAME, _FINDING, "attributes.`Dataset`", "params.`model`"],
            "columnWidths": {_NAME: 240, _FINDING: 680},
        }
    )
}


def list_link(experiment_id: str) -> str:
    """The experiment's sweeps with their findings, relative to the UI's address."""
    return f"#/experiments/{experiment_id}/runs?{_TRAINING_VIEW}&viewStateShareKey={_VIEW}"


def run_link(experiment_id: str, run_id: str, file: str = "") -> str:
    """A run's page, or one of its files."""
    place = f"/artifacts/{file}" if file else ""
    return f"#/experiments/{experiment_id}/runs/{run_id}{place}?{_TRAINING_VIEW}"


def tagged_link(experiment_id: str, tag: str, value: str) -> str:
    """The experiment's runs that have a tag."""
    query = quote(f"tags.`{tag}` = '{value}'")
    return f"#/experiments/{experiment_id}/runs?{_TRAINING_VIEW}&searchFilter={query}"


def description(finding: str, links: Mapping[str, str]) -> str:
    """Markdown of a sentence and its links. The sentence may hold a user's text, and stays text."""
    text = _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", " ".join(finding.split()))
    return f"{text}\n\n" + " \N{MIDDLE DOT} ".join(f"[{n}]({link})" for n, link in links.items())

"""Networks that have not learnt enter no verdict, and no mean beside those that have."""

import numpy as np
import pytest

from bitexp.analysis.convergence import has_converged, learning_notes
from bitexp.records import Record
from bitexp.reports.claims import claims
from bitexp.reports.networks import sample

VERDICTS = {"supported", "contradicted", "inconclusive"}


def trial(rate, accuracies, control_accuracy=0.9):
    """Robustness is 0.3 + rate where the network has learnt, and 9 where it has not."""
    rng, networks = np.random.default_rng(0), []
    for accuracy in accuracies:
        metrics = {"converged": 1}
        for prefix, reached in (("", accuracy), ("control_", control_accuracy)):
            robustness = (0.3 + rate if reached > 0.7 else 9) + rng.random() / 1000
            own = {"robustness": robustness, "smearing": rng.random(), "h_c": rng.random()}
            metrics |= {prefix + k: v for k, v in (own | {"test_accuracy": reached}).items()}
        networks.append(Record(metrics=metrics))
    return Record(params={"rate": rate, "width": 20, "weight_decay": 0.0}, children=networks)


def verdicts(trials, prefix=""):
    return {claim.name: claim.verdict for claim in claims(trials, prefix)}


@pytest.mark.parametrize(("final", "control"), [(0.5, 0.9), (0.9, 0.5), (0.5, 0.5), (0.9, 0.9)])
def test_the_final_and_the_control_weights_are_judged_apart(final, control):
    trials = [trial(rate, [final] * 6, control) for rate in (0, 0.05, 0.3)]
    notes = " ".join(learning_notes(trials[0].children))
    for prefix, accuracy, remedy in (("", final, "--epochs"), ("control_", control, "--control")):
        given = set(verdicts(trials, prefix).values()) - {"not tested"}
        if accuracy == 0.9:
            assert given <= VERDICTS and remedy not in notes
        else:
            assert given == {"too few networks have learnt"} and remedy in notes


def test_only_the_networks_that_have_not_learnt_are_left_out():
    trials = [trial(0, [0.9] * 5 + [0.6]), trial(0.05, [0.9] * 6), trial(0.3, [0.5] * 6)]
    assert [sum(map(has_converged, each.children)) for each in trials] == [5, 6, 0]
    assert sample(trials[0], "robustness") == pytest.approx([0.3] * 5, abs=0.001)
    found = verdicts(trials)
    assert (found["gain"], found["fall"]) == ("supported", "too few networks have learnt")
    (note,) = learning_notes(trials[0].children)
    assert note.startswith("1 of 6 networks have not learnt") and "left out" in note

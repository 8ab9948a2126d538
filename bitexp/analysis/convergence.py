"""Which networks of a sweep count, judged from their logged metrics.

A network has *finished* if it met the stop rule or ran its fixed epochs. It has *learnt* if its
balanced accuracy on held-out images is nearer to perfect than to chance, which is 0.5 for any
number of classes. A user's network, whose task may be far harder, need only beat chance, and says
so in its metric ``learnt``. A network has *converged* if it has both finished and learnt. The
prefix ``control_`` asks about the weights kept for the control, which need no stop rule.
"""

from collections.abc import Sequence

from bitexp.records import Record

CONTROL = "control_"
LEARNT_ACCURACY = 0.75


def has_failed(network: Record) -> bool:
    """Whether it raised an error or diverged, so that it has no measures."""
    return "failed" in network.metrics


def has_finished(network: Record) -> bool:
    """Whether it met the stop rule or ran its fixed epochs."""
    # Training knows nothing of held-out images, so its own ``converged`` means only this.
    return bool(network.metrics.get("finished", network.metrics.get("converged")))


def has_learnt(network: Record, prefix: str = "") -> bool:
    """False where its logged accuracy is too near to chance."""
    if "learnt" in network.metrics:
        return bool(network.metrics["learnt"])
    return network.metrics.get(f"{prefix}test_accuracy", 1.0) >= LEARNT_ACCURACY


def has_converged(network: Record) -> bool:
    """Whether it has both finished and learnt."""
    return has_finished(network) and has_learnt(network)


def counted(networks: Sequence[Record], prefix: str = "") -> list[Record]:
    """The networks that a mean is over: those that have finished and learnt.

    Where none has learnt, a short run still shows what was measured, on all that have finished.
    """
    finished = _finished(networks, prefix)
    return [network for network in finished if has_learnt(network, prefix)] or finished


def learning_notes(networks: Sequence[Record]) -> list[str]:
    """Says how many have not learnt, at the end and in the control, and what follows from it."""
    notes = []
    for prefix, which, remedy in (
        ("", "networks", "raise --epochs or --stop-accuracy"),
        (CONTROL, "control networks", "raise --control-steps"),
    ):
        finished = _finished(networks, prefix)
        failed = sum(not has_learnt(network, prefix) for network in finished)
        if failed:
            outcome = "get no verdict" if failed == len(finished) else "are left out"
            notes.append(
                f"{failed} of {len(networks)} {which} have not learnt (balanced accuracy below "
                f"{LEARNT_ACCURACY}; chance is 0.5) and {outcome}; {remedy}."
            )
    return notes


def _finished(networks: Sequence[Record], prefix: str) -> list[Record]:
    scored = [network for network in networks if not has_failed(network)]
    return [network for network in scored if prefix == CONTROL or has_finished(network)]

import math

import pytest

from autoguard.record.incidents import CALM_STEPS, find_incidents
from autoguard.record.segments import Segments
from autoguard.record.types import Metrics
from tests.record.runs import at, notice


def incidents(*decisions, last_step=1000):
    (run,) = Segments.of([*decisions, Metrics(step=last_step)]).by_run()
    return find_incidents(run)


ROLLBACK = at(100, "rollback", evidence={"to_step": 60, "discarded_steps": 40})
AGAIN = at(111, "rollback", evidence={"to_step": 60})
UNDO = at(132, "undo_rollback", evidence={"restored_steps": 40})


def test_calm_or_a_resume_ends_an_incident_and_remarks_are_none():
    found = incidents(
        notice(0, "r"),
        at(10, "skip"),
        at(10 + CALM_STEPS, "skip"),
        at(11 + 2 * CALM_STEPS, "clip"),
        at(12 + 2 * CALM_STEPS, "relax"),
        at(13 + 2 * CALM_STEPS, "skip", segment=1),
    )
    assert [[d.action for d in i.decisions] for i in found] == [["skip"] * 2, ["clip"], ["skip"]]


@pytest.mark.parametrize(
    ("decisions", "outcome", "cost"),
    [
        ([at(5, "clip")], "settled", 0),
        ([at(5, "skip"), at(6, "skip")], "settled", 2),
        ([at(990, "skip")], "open", 1),
        ([at(99, "skip"), ROLLBACK], "settled", 41),
        ([ROLLBACK, AGAIN, UNDO], "undone", 33),
        ([ROLLBACK, at(160, "warn"), at(281, "undo_rollback")], "undone", 182),
        ([at(99, "skip"), at(100, "rebaseline", reason="data_changed")], "data changed", 1),
        ([at(100, "rebaseline", reason="unexplained")], "unexplained", 0),
        ([at(9, "stop", evidence={"to_step": 0})], "stopped", 10),
        ([at(9, "rollback", evidence={"to_step": 0}, applied=False)], "observed", 0),
    ],
)
def test_outcome_and_cost(decisions, outcome, cost):
    (incident,) = incidents(*decisions)
    assert (incident.outcome, incident.cost) == (outcome, cost)


@pytest.mark.parametrize(
    ("evidence", "rose"),
    [
        ({"grad_norm": 9.0, "typical_grad_norm": 0.5}, "gradient norm to 9 (18x the usual)"),
        ({"loss": -1.0, "typical_loss": -5.0}, "loss to -1 (usually -5)"),
        ({"loss": math.nan, "risk": 0.9}, "loss to NaN, risk to 0.90"),
        ({"loss": 2.0, "typical_loss": 2.0, "grad_norm": 1.0, "typical_grad_norm": 0.0}, None),
        ({"loss": "high", "to_step": math.inf, "modules": [1], "discarded_steps": None}, None),
    ],
)
def test_only_what_rose_is_named(evidence, rose):
    (incident,) = incidents(at(5, "rollback", evidence=evidence))
    assert dict(incident.describe()).get("Rose") == rose

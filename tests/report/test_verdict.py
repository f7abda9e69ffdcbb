import pytest

from autoguard.record.incidents import find_incidents
from autoguard.record.segments import Segments
from autoguard.record.types import Decision, Metrics
from autoguard.report.verdict import judge


def at(step, action, **fields):
    return Decision(step=step, action=action, reason="r", message="m", **fields)


@pytest.mark.parametrize(
    ("decisions", "outcome", "tone", "headline"),
    [
        ([], "finished", "good", "finished with no incident"),
        ([at(0, "warn", evidence={"notice": True})], "finished", "good", "no incident"),
        ([at(5, "skip", segment=1)], "finished", "good", "finished after 1 incident"),
        ([at(499, "skip", segment=1)], "finished", "unsure", "finished after 1 incident"),
        ([at(5, "skip", applied=False)], "finished", "unsure", "changed nothing"),
        ([at(9, "stop", segment=1)], "stopped", "bad", "guard stopped the run at step 9"),
        ([at(9, "stop", segment=1, applied=False)], "finished", "bad", "would have stopped"),
        ([at(9, "stop", segment=0)], "finished", "good", "finished after 1 incident"),
        ([], "interrupted", "unsure", "interrupted at step 500"),
        ([], None, "unsure", "record ends at step 500"),
    ],
)
def test_the_verdict_of_a_resumed_run(decisions, outcome, tone, headline):
    summaries = [{"segment": 1, "outcome": outcome}] if outcome else []
    (run,) = Segments.of(decisions, [Metrics(step=500, segment=1)], summaries).by_run()
    verdict = judge(run, find_incidents(run))
    assert verdict.tone == tone
    assert headline in verdict.headline

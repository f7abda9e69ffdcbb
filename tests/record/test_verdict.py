import math
import random

import pytest

from autoguard.record.incidents import find_incidents
from autoguard.record.segments import Segments
from autoguard.record.types import Metrics
from autoguard.record.verdict import judge
from tests.record.runs import CUT, SKIP, UNDO, at, falling, finished, notice, raised

UNEXPLAINED = at(300, "rebaseline", reason="unexplained")
EXPECTED = at(400, "rebaseline", reason="expected_change")
DATA_CHANGED = at(300, "rebaseline", reason="data_changed")
BAD_LAST_BATCHES = [at(step, "skip", evidence={"origin": "bad_input"}) for step in range(597, 600)]


def climbing(step):
    return falling(step) + (max(step - 320, 0) / 50 if step < 500 else 0)


@pytest.mark.parametrize(
    ("decisions", "outcome", "tone", "headline"),
    [
        ([], "finished", "good", "finished with no incident"),
        ([notice(0, "r")], "finished", "good", "no incident"),
        ([at(5, "skip", segment=1)], "finished", "good", "finished after 1 incident"),
        ([at(5, "skip", applied=False, segment=1)], "finished", "bad", "changed nothing"),
        ([at(9, "stop", segment=1)], "stopped", "bad", "guard stopped the run at step 9"),
        ([at(9, "stop", segment=1, applied=False)], "finished", "bad", "would have stopped"),
        ([at(9, "stop", segment=0)], "finished", "good", "finished after 1 incident"),
        ([], "interrupted", "unsure", "interrupted at step 500"),
        ([], None, "unsure", "record ends at step 500"),
    ],
)
def test_the_verdict_of_a_resumed_run(decisions, outcome, tone, headline):
    summaries = [{"kind": "summary", "segment": 1, "outcome": outcome}] if outcome else []
    (run,) = Segments.of([*decisions, Metrics(step=500, loss=1.0, segment=1), *summaries]).by_run()
    assert judge(run).tone == tone and headline in judge(run).headline


@pytest.mark.parametrize(
    ("decisions", "loss", "status", "outcomes"),
    [
        ([], falling, "clean", []),
        ([], lambda step: 5.0, "troubled", []),
        ([], lambda step: 1 if step < 4 else 9, "troubled", []),
        ([], raised(2, 400), "troubled", []),
        ([], raised(math.nan, 597), "troubled", []),
        (BAD_LAST_BATCHES, raised(math.nan, 597), "rescued", ["open"]),
        ([at(600, "rollback", evidence={"to_step": 0})], falling, "troubled", ["open"]),
        ([at(300, "warn")], falling, "clean", ["settled"]),
        ([SKIP], falling, "rescued", ["settled"]),
        ([SKIP], raised(2, 300, 450), "rescued", ["settled"]),
        ([SKIP], raised(0.25, 300), "troubled", ["worse"]),
        ([SKIP], raised(2, 500), "troubled", ["worse"]),
        ([at(300, "skip", evidence={"typical_loss": 3})], raised(2, 200), "troubled", ["worse"]),
        ([SKIP, at(500, "skip")], raised(2, 450, 510), "rescued", ["settled", "settled"]),
        ([DATA_CHANGED], raised(2, 290), "unjudged", ["data changed"]),
        ([DATA_CHANGED], raised(2, 290, 400), "clean", ["data changed"]),
        (
            [DATA_CHANGED],
            lambda step: falling(step if step < 290 else 0),
            "troubled",
            ["data changed"],
        ),
        ([SKIP, at(500, "skip")], climbing, "rescued", ["worse", "settled"]),
        ([UNEXPLAINED], raised(2, 290), "unjudged", ["unexplained"]),
        ([UNEXPLAINED], falling, "clean", ["unexplained"]),
        ([SKIP, EXPECTED], raised(2, 400), "rescued", ["settled"]),
        ([at(300, "skip", applied=False)], falling, "troubled", ["observed"]),
        (CUT, raised(2, 250, 300), "rescued", ["settled"]),
        ([*CUT, *UNDO], falling, "unjudged", ["undone"]),
        ([*CUT, *UNDO], raised(2, 400), "troubled", ["undone"]),
        ([at(600, "rollback", evidence={"to_step": 500})], raised(2, 500), "rescued", ["open"]),
        ([notice(200, "too_fast")], falling, "unjudged", []),
        ([notice(200, "too_fast"), *CUT], falling, "rescued", ["settled"]),
        ([notice(9, "uncleared_gradients")], falling, "troubled", []),
        ([notice(63, "idle_parameters", share=0.1)], falling, "clean", []),
        ([notice(63, "idle_parameters", share=0.8)], falling, "troubled", []),
        ([notice(63, "idle_parameters", share=s) for s in (0.8, 0)], falling, "clean", []),
    ],
)
def test_a_run_is_judged_by_its_loss_as_well_as_by_its_decisions(decisions, loss, status, outcomes):
    run = finished(*decisions, loss=loss)
    assert (judge(run).status, [each.outcome for each in find_incidents(run)]) == (status, outcomes)


@pytest.mark.parametrize(
    ("run", "why"),
    [
        (finished(loss=None), "no loss"),
        (finished(several_losses=True), "GAN"),
        (finished(notice(40, "loss_cannot_judge"), loss=raised(2, 400)), "At step 40"),
        (finished(loss=lambda step: step / 1e4 - 1e-3, noise=1e-3), "need not fall"),
        (finished(loss=lambda step: 2.0 + step / 3000, noise=0.5), "lost in the noise"),
    ],
)
def test_where_the_loss_cannot_tell_the_verdict_says_so(run, why):
    assert judge(run).status == "unjudged" and why in judge(run).detail


def test_a_negative_loss_that_falls_is_judged_unless_the_user_says_otherwise():
    run = finished(loss=lambda step: falling(step) - 5)
    assert judge(run).status == "clean"
    run[0].config = {"loss_judges": False}
    assert judge(run).status == "unjudged"


@pytest.mark.parametrize(("since", "status"), [(200, "troubled"), (550, "clean")])
def test_a_schedule_that_ran_out_counts_if_much_of_the_run_was_left(since, status):
    assert judge(finished(lr=lambda step: 0.1 if step < since else 1e-12)).status == status


def test_a_resume_replaces_the_steps_from_its_start_even_if_they_are_not_logged():
    start = {"kind": "start", "segment": 1, "step": 290}
    rows = [Metrics(step=s, loss=falling(s), segment=int(s > 290)) for s in range(0, 600, 8)]
    summary = {"kind": "summary", "segment": 1, "outcome": "finished"}
    (run,) = Segments.of([at(292, "skip"), start, *rows, summary]).by_run()
    assert judge(run).status == "clean"


@pytest.mark.parametrize(("mode", "status"), [("protect", "rescued"), ("observe", "troubled")])
def test_an_observer_has_rescued_nothing(mode, status):
    run = finished(notice(50, "non_finite_buffer"))
    run[0].config = {"mode": mode}
    assert judge(run).status == status


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("rise", "status"), [(0, "clean"), (5, "troubled")])
def test_a_median_that_leaps_between_two_kinds_of_batch_is_no_setback(seed, rise, status):
    draw, loss = random.Random(seed), raised(rise, 500)
    run = finished(loss=lambda step: loss(step) + 1.5 * (draw.random() < 0.7), noise=0.02)
    assert judge(run).status == status


@pytest.mark.parametrize(
    ("cause", "status", "words"),
    [
        ({"exception": "KeyError: 'x'"}, "crashed", "crashed at step 599 (KeyError: 'x')"),
        ({"exit_status": 2}, "crashed", "(exit status 2)"),
        ({"exit_status": 143}, "unfinished", "interrupted at step 599 (exit status 143)"),
        ({"signal": "SIGTERM", "exception": "RuntimeError"}, "unfinished", "SIGTERM"),
    ],
)
def test_a_crash_is_told_from_a_pre_emption(cause, status, words):
    run = finished()
    run[0].summary = {"outcome": "interrupted", "ended_by": cause}
    assert judge(run).status == status and words in judge(run).headline

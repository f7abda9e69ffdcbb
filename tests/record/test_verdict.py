import math
import random

import pytest

from autoguard.record.incidents import find_incidents
from autoguard.record.segments import Segments
from autoguard.record.types import Decision, Metrics
from autoguard.record.verdict import closing_notes, judge


def at(step, action, **fields):
    return Decision(step=step, action=action, **{"reason": "r", "message": "m", **fields})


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
    (run,) = Segments.of(decisions, [Metrics(step=500, loss=1.0, segment=1)], summaries).by_run()
    verdict = judge(run, find_incidents(run))
    assert verdict.tone == tone
    assert headline in verdict.headline


def falling(step):
    return 1 + 3 * math.exp(-step / 40)


def finished(*decisions, loss=falling, lr=lambda step: 0.1, norm=lambda noise: noise):
    """A noisy run of 600 steps."""
    draw = random.Random(0)
    metrics = [
        Metrics(
            step=step,
            loss=loss and loss(step) + draw.gauss(0, 0.1),
            grad_norm=norm(draw.lognormvariate(0, 0.3)),
            lr=lr(step),
        )
        for step in range(600)
    ]
    (run,) = Segments.of(decisions, metrics, [{"outcome": "finished"}]).by_run()
    return run


def notes(run, label):
    return " ".join(text for name, text in closing_notes(run) if name == label)


def raised(by, first, last=math.inf):
    return lambda step: falling(step) + (by if first <= step < last else 0)


SKIP = at(300, "skip", evidence={"typical_loss": 1.0})
CUT = [
    at(300, "rollback", evidence={"to_step": 250}),
    at(300, "lower_lr", lr_before=0.1, lr_after=0.01, evidence={"scheduled_lr": 0.1}),
]


def test_a_healthy_run_gets_no_advice():
    assert closing_notes(finished()) == []


@pytest.mark.parametrize(
    ("decisions", "loss", "status", "outcomes"),
    [
        ([], falling, "clean", []),
        ([], lambda step: 1.0, "clean", []),
        ([], lambda step: 1 if step < 4 else 9, "troubled", []),
        ([], raised(2, 400), "troubled", []),
        ([], raised(math.nan, 597), "troubled", []),
        ([at(300, "warn")], falling, "clean", ["settled"]),
        ([SKIP], falling, "rescued", ["settled"]),
        ([SKIP], raised(2, 300, 450), "rescued", ["settled"]),
        ([SKIP], raised(0.25, 300), "troubled", ["worse"]),
        ([SKIP], raised(2, 500), "troubled", ["worse"]),
        ([at(300, "skip", evidence={"typical_loss": 3})], raised(2, 200), "troubled", ["worse"]),
        ([SKIP, at(500, "skip")], raised(2, 450, 510), "rescued", ["settled", "settled"]),
        (
            [at(300, "warn", evidence={"typical_loss": 3}), at(500, "skip")],
            raised(2, 250, 520),
            "rescued",
            ["worse", "settled"],
        ),
        ([at(300, "rebaseline")], raised(2, 290), "clean", ["data changed"]),
        (
            [SKIP, at(400, "rebaseline", reason="expected_change")],
            raised(2, 400),
            "rescued",
            ["settled"],
        ),
        ([at(200, "warn", reason="not_learning")], lambda step: 1.0, "troubled", ["not learning"]),
        ([at(200, "warn", reason="not_learning")], raised(2, 0, 400), "clean", ["settled"]),
        ([at(300, "skip", applied=False)], falling, "troubled", ["observed"]),
    ],
)
def test_a_run_is_judged_by_its_loss_as_well_as_by_its_decisions(decisions, loss, status, outcomes):
    run = finished(*decisions, loss=loss)
    incidents = find_incidents(run)
    verdict = judge(run, incidents)
    assert (verdict.status, [incident.outcome for incident in incidents]) == (status, outcomes)
    assert (verdict.tone == "good") == (status != "troubled")
    assert bool(notes(run, "Warning")) == (verdict.tone == "bad")


def test_the_rate_that_held_and_the_cut_at_the_end():
    relax = at(400, "relax", lr_before=0.01, lr_after=0.02, evidence={"scheduled_lr": 0.1})
    late = at(590, "relax", lr_before=0.02, lr_after=0.04, evidence={"scheduled_lr": 0.1})
    rates = [0.1] * 300 + [0.01] * 100 + [0.02] * 190 + [0.04] * 10
    text = notes(finished(*CUT, relax, late, lr=rates.__getitem__), "Rate")
    assert "from 0.1 at step 300" in text and "held was 0.02" in text
    assert "ended under a cut" in text and "0.04 in place of 0.1" in text


def test_a_lifted_cut_points_to_the_warm_up():
    lifted = at(400, "relax", lr_before=0.01, lr_after=0.1)
    text = notes(finished(*CUT, lifted, lr=lambda s: 0.01 if 300 <= s < 400 else 0.1), "Rate")
    assert "warm-up" in text and "under a cut" not in text


def test_nothing_held_in_a_run_that_got_worse():
    run = finished(*CUT, at(310, "tighten_clip", clip_after=2.0), loss=raised(2, 300))
    assert "not enough" in notes(run, "Rate") and "held" not in str(closing_notes(run))


def test_a_lower_rate_that_lost_is_no_advice():
    assert (
        closing_notes(finished(*CUT, at(400, "undo_rollback", lr_before=0.01, lr_after=0.1))) == []
    )


def test_nor_is_a_cut_that_was_taken_back():
    back = at(400, "relax", reason="no_better", lr_before=0.01, lr_after=0.1)
    assert closing_notes(finished(*CUT, back)) == []


def test_a_bug_that_the_guard_named_is_repeated_and_the_run_is_not_clean():
    run = finished(at(9, "warn", reason="uncleared_gradients", evidence={"notice": True}))
    assert judge(run, find_incidents(run)).status == "troubled"
    assert notes(run, "Fault") == "At step 9: m"


def test_the_clip_norm_that_held():
    assert "2.5" in notes(finished(at(300, "tighten_clip", clip_after=2.5)), "Clipping")
    clips = [at(step, "clip", evidence={"clipped_to": step / 100}) for step in (100, 200, 300)]
    assert "about 2," in notes(finished(*clips), "Clipping")
    assert not notes(finished(clips[0]), "Clipping")
    assert not notes(finished(at(290, "tighten_clip", clip_after=2.5), *CUT), "Clipping")


def test_the_batches_to_look_at():
    found = {"origin": "bad_input", "input": "x", "rows": [3, 5], "batch_path": "kept.pt"}
    skips = [at(10 * n, "skip", epoch=n, batch=7, evidence=found) for n in range(7)]
    text = notes(finished(*skips), "Data")
    assert "7 steps for bad_input in x" in text and "epoch 4, batch 7 (rows 3, 5)" in text
    assert "2 more" in text and "kept.pt" in text


def test_batches_that_failed_on_bad_weights_are_not_named():
    assert not notes(finished(at(299, "skip", batch=7), *CUT), "Data")


def test_what_was_not_watched():
    assert "no loss" in notes(finished(loss=None), "Unwatched")
    assert "clipped before" in notes(finished(norm=lambda n: min(n, 0.9999)), "Unwatched")
    notice = at(0, "warn", reason="unchecked_state", message="Packed.", evidence={"notice": True})
    assert notes(finished(notice, notice), "Unwatched") == "Packed."

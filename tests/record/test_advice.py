import pytest

from autoguard.record.advice import advise
from autoguard.record.lineage import Lineage
from autoguard.record.segments import Segments
from autoguard.record.types import Metrics
from tests.record.runs import CUT, UNDO, at, finished, notice, raised


def notes(run, label):
    return " ".join(text for name, text in advise(run).notes if name == label)


def cut_at_300(step):
    return 0.1 if step < 300 else 0.01


def test_a_healthy_run_gets_no_advice():
    advice = advise(finished())
    assert (advice.status, advice.notes, advice.rerun) == ("clean", [], False)


def test_the_rate_that_held_is_shared_out_as_the_caps_were():
    rates = [0.1] * 300 + [0.01] * 100 + [0.02] * 190 + [0.04] * 10
    groups = [
        {"optimizer": 0, "group": 0, "peak_lr": 0.1, "cap": 0.04, "factor": 0.4, "final_lr": 0.04},
        {"optimizer": 1, "group": 0, "peak_lr": 0.01, "cap": 0.01, "factor": 1, "final_lr": 0.01},
    ]
    run = finished(*CUT, lr=rates.__getitem__, rates=groups)
    assert [group["advised_lr"] for group in advise(run).rates] == pytest.approx([0.02, 0.005])
    text = notes(run, "Rate")
    assert "from 0.1 at step 300" in text and "stable at 0.02" in text
    assert "Try a peak learning rate of 0.02 in place of 0.1 for optimizer 0, group 0." in text


def test_a_lifted_cut_points_to_the_warm_up():
    assert "warm-up" in notes(finished(*CUT, lr=lambda s: 0.01 if 300 <= s < 400 else 0.1), "Rate")


def test_nothing_held_in_a_run_that_got_worse():
    run = finished(*CUT, loss=raised(2, 300))
    assert "not enough" in notes(run, "Rate") and "held" not in str(advise(run).notes)
    assert "got worse" in notes(run, "Warning") and advise(run).rerun


@pytest.mark.parametrize("back", [UNDO, UNDO[1:]])
def test_a_cut_that_was_taken_back_is_no_advice(back):
    assert not notes(finished(*CUT, *back), "Rate")


@pytest.mark.parametrize(
    ("to_step", "step", "rerun", "words"),
    [(0, 20, False, ""), (0, 300, True, "301 of 600"), (290, 300, True, "twice")],
)
def test_when_a_rerun_is_worth_it(to_step, step, rerun, words):
    cut = [
        at(step, "rollback", evidence={"to_step": to_step}),
        at(step, "lower_lr", lr_before=0.1, lr_after=0.01),
    ]
    loss = raised(3, step, step + 30)
    run = finished(*cut, lr=lambda s: 0.1 if s < step else 0.01, loss=loss)
    assert advise(run).rerun == bool(notes(run, "Rerun")) == rerun
    assert words in notes(run, "Rerun")


def test_the_schedule_that_survived_has_no_discarded_or_skipped_step():
    rates = list(Lineage(finished(at(5, "skip"), *CUT, lr=cut_at_300)).rates())
    assert rates == [0.1] * 249 + [0.01] * 299
    assert len(list(Lineage(finished(*CUT, *UNDO)).rates())) == 499


def test_a_schedule_is_filled_in_between_logged_steps_and_across_a_resume():
    rows = [Metrics(step=s, lr=s / 10) for s in (0, 4, 8)] + [Metrics(step=6, lr=0.0, segment=1)]
    (run,) = Segments.of([*rows, at(7, "rollback", evidence={"to_step": 1})]).by_run()
    assert list(Lineage(run).rates()) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.2, 0])


def test_a_fault_is_repeated_once():
    run = finished(notice(9, "uncleared_gradients"))
    assert [label for label, _ in advise(run).notes] == ["Warning"]
    assert notes(finished(notice(9, "fresh_optimizer")), "Fault") == "At step 9: m"


def clip(step, action="tighten_clip", **evidence):
    return at(step, action, evidence={"clipped_to": step / 100, "typical_loss": 1.0, **evidence})


def adam(**settings):
    group = {"optimizer": 0, "group": 0, "peak_lr": 0.1, "factor": 1.0, "final_lr": 0.1}
    return {"rates": [{**group, "eps": 1e-8, "beta2": 0.999, **settings}]}


def test_the_clip_norm_that_held():
    assert "as low as 2. Try that clip" in notes(finished(clip(200)), "Clipping")
    assert not notes(finished(clip(200), *CUT), "Clipping")
    assert not notes(finished(clip(200), at(220, "rebaseline", reason="data_changed")), "Clipping")


def test_a_clip_that_was_not_enough_should_be_tighter():
    run = finished(clip(200), loss=raised(3, 200))
    assert "Try a tighter clip" in notes(run, "Clipping")


def test_the_single_clips_of_an_older_log_count_once_they_are_several():
    clips = [clip(step, "clip") for step in (100, 200, 300)]
    assert "as low as 1." in notes(finished(*clips), "Clipping")
    assert not notes(finished(clips[0]), "Clipping")


def test_a_leap_from_a_loss_of_nearly_zero_points_to_adams_epsilon():
    leap = clip(300, typical_loss=1e-7)
    assert "epsilon (1e-08)" in notes(finished(leap, **adam()), "Adam")
    assert not notes(finished(leap, **adam(eps=1e-4)), "Adam")
    assert not notes(finished(clip(300), **adam()), "Adam")
    assert not notes(finished(leap), "Adam")


def test_spikes_that_keep_coming_point_to_adams_beta2():
    spikes = [clip(step) for step in (100, 300, 500)]
    assert "beta2 of 0.999" in notes(finished(*spikes, **adam()), "Adam")
    assert not notes(finished(*spikes, **adam(beta2=0.95)), "Adam")


def test_a_runaway_points_to_a_target_network_and_is_trouble_unless_it_passed():
    runaway = at(300, "warn", reason="runaway", evidence={"loss": 4000.0})
    lasting = finished(runaway, loss=raised(5000, 300))
    assert "target network" in notes(lasting, "Targets") and advise(lasting).status == "troubled"
    assert advise(finished(runaway)).status != "troubled"


def test_the_batches_to_look_at():
    found = {"origin": "bad_input", "input": "x", "rows": [3, 5], "batch_path": "kept.pt"}
    skips = [at(10 * n, "skip", epoch=n, batch=7, evidence=found) for n in range(7)]
    text = notes(finished(*skips), "Data")
    assert "7 steps for bad_input in x" in text and "epoch 4, batch 7 (rows 3, 5)" in text
    assert "2 more" in text and "kept.pt" in text


def test_batches_that_failed_on_bad_weights_are_not_named():
    assert not notes(finished(at(299, "skip", batch=7), *CUT), "Data")


def test_what_was_not_watched():
    assert "clipped before" in notes(finished(norm=lambda n: min(n, 0.9999)), "Unwatched")
    assert notes(finished(*[notice(0, "unchecked_state")] * 2), "Unwatched") == "m"


def test_a_rollback_after_the_last_step_takes_no_step_itself():
    run = finished(at(600, "rollback", evidence={"to_step": 500}), steps=600)
    assert advise(run).lost_steps == 100


def test_a_group_whose_updates_were_far_smaller_keeps_its_rate():
    group = {"group": 0, "peak_lr": 0.1, "cap": 0.02, "factor": 0.2, "final_lr": 0.02}
    groups = [
        {**group, "optimizer": i, "update_at_peak": size} for i, size in enumerate((0.3, 9.0))
    ]
    advice = advise(finished(*CUT, lr=lambda step: 0.1 if step < 300 else 0.02, rates=groups))
    assert [each["advised_lr"] for each in advice.rates] == [None, 0.02]


@pytest.mark.parametrize(("passed", "status"), [(None, "rescued"), (True, "unjudged")])
def test_skipped_batches_that_older_weights_passed_are_not_put_down_to_the_data(passed, status):
    run = finished(*(at(s, "skip", evidence={"older_weights_passed": passed}) for s in (300, 320)))
    assert advise(run).status == status and bool(notes(run, "Data")) == (not passed)

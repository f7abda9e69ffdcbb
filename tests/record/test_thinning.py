import json

from autoguard.record.format import encode
from autoguard.record.thinning import CONTEXT, MetricsThinner


def run(thinner, steps, incidents=()):
    for step in steps:
        if step in incidents:
            thinner.incident()
        thinner.add((step, 1.0, 1.0, 0.0, 0.1, None))


def logged_steps(length, incidents=()):
    rows = []
    thinner = MetricsThinner(rows.append)
    run(thinner, range(length), incidents)
    thinner.flush()
    thinner.flush()
    return sorted(row[0] for row in rows)


def test_a_short_run_is_logged_in_full():
    assert logged_steps(1000) == list(range(1000))


def test_a_long_run_is_thinned_but_full_around_incidents_and_keeps_its_end():
    steps = logged_steps(50_001, incidents={30_000, 30_050})
    assert len(set(steps)) == len(steps) < 7000
    assert set(range(30_000 - CONTEXT, 30_051 + CONTEXT)) <= set(steps)
    assert steps[-1] == 50_000


def test_a_million_troubled_steps_stay_under_20_mb():
    incidents = range(0, 1_000_000, 70)
    steps = logged_steps(1_000_000, incidents)
    numbers = dict.fromkeys(["loss", "grad_norm", "risk", "lr", "clip_norm"], -1 / 3 * 1e-100)
    longest = encode("metrics", {"run_id": "x" * 36, "segment": 999, "step": 999_999, **numbers})
    assert len(steps) * (len(longest) + 1) < 20e6
    assert set(incidents[-100:]) <= set(steps)


def test_the_budget_carries_across_a_resume():
    whole, resumed = [], []
    first, second = MetricsThinner(whole.append), MetricsThinner(resumed.append)
    incidents = range(0, 60_000, 50)
    run(first, range(50_000), incidents)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    whole.clear()
    run(first, range(50_000, 60_000), incidents)
    run(second, range(50_000, 60_000), incidents)
    assert abs(len(resumed) - len(whole)) <= 2
    assert len(resumed) < 1000

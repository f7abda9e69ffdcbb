"""The policy's state as it is stored. These names are a format: the code's own may change freely.

At most one snapshot is stored, so an incident is found anew after a resume. In a trial that is not
yet ahead, that snapshot is the state that the trial replaced.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

from autoguard import thresholds as t
from autoguard.decide.budgets import Budgets
from autoguard.decide.divergence import DivergenceCheck
from autoguard.decide.lr_cap import Group, LRCap
from autoguard.decide.phases import Phases
from autoguard.decide.phases.at_risk import AtRisk
from autoguard.decide.phases.cooldown import Cooldown
from autoguard.decide.phases.healthy import Healthy
from autoguard.decide.phases.trial import Trial
from autoguard.decide.run_state import RunState
from autoguard.predict.progress import Block, Progress
from autoguard.predict.recent import Recent
from autoguard.predict.trend import Bucket, Trend

Record = dict[str, Any]

RUN = (
    "lead",
    "slopes",
    "cannot_judge",
    "outliers",
    "hard_data_loss",
    "slowdown",
    "mobility",
    "decay",
    "next_snapshot",
    "expects_change",
    "dead",
    "risk",
    "trend_evidence",
    "has_warned",
    "tried",
    "said",
)
BUDGETS = ("skips", "rollbacks", "cuts", "updates", "furthest")
BACKOFF = ("until", "wait", "lost_at", "is_guess")
HEALTHY = ("last_hold", "released_at")
AT_RISK = (
    "limit",
    "hold",
    "calm_since",
    "is_tight",
    "overshot",
    "had_trial",
    "loss_at_easing",
    "logged",
)
DIVERGENCE = ("loss", "norm", "is_runaway")
CEILING = ("flat",)
GROUP = ("scheduled", "cap", "peak", "top")
RECENT = ("age", "first", "losses", "norms", "peak", "spike_signals", "unusable")
PROGRESS = ("since", "proven_rate", "waste", "mark")
BLOCK = ("age", "loss", "noise", "norm", "rates", "moves")
ERA = ("start", "end", "loss", "noise", "norm", "rate", "move")
TREND = ("norm", "noise", "update", "setback", "gain", "steps")
# The code's name for a stored field, where the two differ.
NAMES = {
    "mobility": "update_per_lr",
    "waste": "drift_without_progress",
    "moves": "relative_updates",
    "move": "relative_update",
}


def dump(run: RunState, phases: Phases) -> Record:
    progress, trial = run.progress, phases.trial
    earlier = trial and [_fields(group, GROUP) for group in trial.lr_cap.groups]
    return {
        **_fields(run, RUN),
        "swing": phases.healthy.tolerated_loss_rise,
        "repeats": phases.cooldown.repeats,
        "trial": [trial.began, trial.ends, earlier] if trial and not trial.ahead else None,
        "is_deeper_cut": trial is not None and not trial.ahead and trial.is_deeper_cut,
        "at_risk_before_trial": _dump_clips(trial.at_risk if trial and not trial.ahead else {}),
        "healthy": _fields(phases.healthy, HEALTHY),
        "at_risk": _dump_clips(phases.at_risk),
        "divergence": _fields(phases.divergence, DIVERGENCE),
        "trend": run.trend and _fields(run.trend, TREND),
        "weight_norm": list(run.weight_norm),
        "budgets": _fields(run.budgets, BUDGETS),
        "backoff": _fields(phases.cooldown, BACKOFF),
        "ceiling": _fields(run.lr_cap, CEILING),
        "groups": [_fields(group, GROUP) for group in run.lr_cap.groups],
        "objectives": {
            str(i): _fields(each, RECENT) for i, each in run.recents.items() if each.age
        },
        "progress": _fields(progress, PROGRESS),
        "blocks": [_fields(block, BLOCK) for block in progress.blocks],
        "best": progress.best and _fields(progress.best, BLOCK),
        "eras": [_fields(era, ERA) for era in progress.history_buckets],
        "lows": list(map(list, progress.lows)),
    }


def load(saved: Mapping[str, Any]) -> tuple[RunState, Phases]:
    """Raises `KeyError`, `TypeError` or `ValueError` if it is damaged."""
    blocks = [Block(**_fields(block, BLOCK)) for block in saved["blocks"]]
    best = saved["best"] and Block(**_fields(saved["best"], BLOCK))
    lows = [(age, low, rate) for age, low, rate in saved["lows"]]
    eras = [Bucket(**_fields(era, ERA)) for era in saved["eras"]]
    groups = [Group(**_fields(group, GROUP)) for group in saved["groups"]]
    size, age = saved["weight_norm"]
    trial = None
    if saved["trial"]:
        began, ends, earlier = saved["trial"]
        trial = Trial(began, ends, LRCap([Group(**_fields(g, GROUP)) for g in earlier]), False)
        trial.is_deeper_cut, trial.is_resumed = saved["is_deeper_cut"], True
        trial.at_risk = _load_clips(saved["at_risk_before_trial"])
    cooldown = Cooldown(**_fields(saved["backoff"], BACKOFF), repeats=saved["repeats"])
    phases = Phases(
        healthy=Healthy(saved["swing"], **_fields(saved["healthy"], HEALTHY)),
        at_risk=_load_clips(saved["at_risk"]),
        trial=trial,
        cooldown=cooldown,
        divergence=DivergenceCheck(**_fields(saved["divergence"], DIVERGENCE)),
    )
    run = RunState(
        trend=saved["trend"] and Trend(**_fields(saved["trend"], TREND)),
        recents={int(i): Recent(**_fields(own, RECENT)) for i, own in saved["objectives"].items()},
        progress=Progress(blocks, best, lows, eras, **_fields(saved["progress"], PROGRESS)),
        lr_cap=LRCap(groups, resumed=True, **_fields(saved["ceiling"], CEILING)),
        budgets=Budgets(**_fields(saved["budgets"], BUDGETS)),
        weight_norm=(size, age),
        **_fields(saved, RUN),
    )
    return run, phases


def _dump_clips(clips: dict[int, AtRisk]) -> Record:
    return {str(index): _fields(each, AT_RISK) for index, each in clips.items()}


def _load_clips(saved: Record) -> dict[int, AtRisk]:
    return {int(index): AtRisk(**_fields(each, AT_RISK)) for index, each in saved.items()}


def _fields(source: Any, names: tuple[str, ...]) -> Record:
    """From a stored record to the code's names, or from an object to the stored ones."""
    if isinstance(source, Mapping):
        return {NAMES.get(name, name): copy(source[name]) for name in names}
    return {name: copy(getattr(source, NAMES.get(name, name))) for name in names}


def upgrade(saved: Record, version: int) -> Record:
    """The same run in today's format."""
    if version < 3:
        return _from_version_2(_from_version_1(saved) if version == 1 else saved)
    return _from_version_3(saved) if version == 3 else saved


def _from_version_3(old: Record) -> Record:
    """It had no tightened clip, and no fast signals."""
    new, calm = dump(RunState(), Phases()), _fields(Recent(), RECENT)
    objectives = {index: calm | own for index, own in old["objectives"].items()}
    return new | old | {"backoff": new["backoff"] | old["backoff"], "objectives": objectives}


def _from_version_2(old: Mapping[str, Any]) -> Record:
    """Its tightened clip had other rules, so that is let go."""
    budgets, own = Budgets(**_fields(old["budgets"], BUDGETS)), old["optimizers"]
    run = RunState(budgets=budgets, **_fields(old, ("next_snapshot", "dead", "tried")))
    run.said, run.expects_change = list(old.get("said", [])), old.get("expects_change", False)
    rates = [_fields(group, GROUP[:-1]) for each in own for group in each["groups"]]
    groups = [Group(**each, top=each["peak"]) for each in rates]
    run.lr_cap = LRCap(groups)
    phases = Phases()
    if run.lr_cap.cap is not None or old["last_rollback"]:
        phases.cooldown.begin(old["calm_since"])
    for index, each in enumerate(own):
        past, now, best = each["statistics"], each["assessment"], each["best"]
        first = now["untrained"] if past["losses"] else None
        usual = past["losses"], past["norms"], past["peak_norm"]
        run.recents[index] = Recent(past["age"], first, *usual, unusable=each["unusable"])
        if past["losses"] and run.progress.best is None and budgets.updates >= t.BLOCK:
            run.lead, run.weight_norm = index, tuple(each["weight_norm"])
            run.progress = Progress(since=budgets.updates - t.BLOCK, proven_rate=now["top_rate"])
            level = best["loss"], best["noise"], best["norm"]
            run.progress.add(Block(budgets.updates, *level, [best["rate"]], []))
    return dump(run, phases)


def _from_version_1(old: Mapping[str, Any]) -> Record:
    """The same run in version 2, as far as that is read.

    A checkpoint from a hold has the restored weights, so that rollback stands, with the cut that
    it was about to make.
    """
    spent, trial = old["budgets"], old["trial"]
    optimizers = [_optimizer_of_version_1(each) for each in old["channels"]]
    if trial is not None and trial["cut_to"] is not None:
        for group in optimizers[trial["channel"]]["groups"]:
            if trial["cut_to"] < group["scheduled"] * Group(**group).scale:
                group["cap"], group["peak"] = trial["cut_to"], group["scheduled"]
    budgets = {**spent, "updates": spent["depth"]}
    return {**old, "budgets": budgets, "optimizers": optimizers, "last_rollback": old["relapse"]}


def _optimizer_of_version_1(old: Record) -> Record:
    base, groups = old["predictor"]["baseline"], old["ceiling"]["groups"]
    return {
        "groups": [{**_fields(g, ("scheduled", "peak")), "cap": g["ceiling"]} for g in groups],
        "statistics": {**base, "age": base["count"]},
        "assessment": {"untrained": base["start_loss"], "top_rate": base["top_rate"]},
        "best": base["best"],
        "weight_norm": (base["weight_norm"], base["weighed_at"]),
        "unusable": old["unusable"],
    }

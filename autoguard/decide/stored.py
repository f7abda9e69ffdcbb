"""The policy's state as it is stored. These names are a format: the code's own may change freely.

At most one snapshot is stored, so the experiments, which need more, are not.
"""

from collections.abc import Mapping
from typing import Any

from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling, Group
from autoguard.decide.run_state import Alert, LastRollback, OptimizerState, RunState
from autoguard.predict.assessment import Assessment, Level
from autoguard.predict.predictor import Predictor

Record = dict[str, Any]


def _names(*same: str, **renamed: str) -> dict[str, str]:
    """Stored names, each with the attribute that holds it today."""
    return {**{name: name for name in same}, **renamed}


RUN = _names(
    *("adversarial", "stood_down_until", "calm_since", "next_snapshot", "next_check"),
    *("next_contest", "defended_rate", "familiar_loss", "expects_change", "dead"),
    *("tried", "said"),
)
BUDGETS = _names("skips", "rollbacks", "cuts", "updates", "furthest")
ROLLBACK = _names("step", "took", "furthest", "repeats", "cuts_are_futile")
OPTIMIZER = _names("alert_since", "clip_norm", "unusable", "nan_losses")
CEILING = _names("schedule", "jumped", "flat")
GROUP = _names("scheduled", "cap", "peak")
STATISTICS = _names(
    *(
        "age",
        "losses",
        "norms",
        "span",
        "accepted",
        "peak_norm",
        "spikes",
        "rate",
        "mobility",
        "first_size",
        "growth",
        "first_norm",
        "first_mobility",
        "rates",
    ),
)
ASSESSMENT = _names(
    *("age", "has_loss", "latest", "earlier", "untrained", "gain", "signed"),
    *("top_rate", "steady_rate", "tried_rate", "risk", "signals"),
)
LEVEL_OF_VERSION_1 = _names("loss", "noise", "norm", "high_norm", "rate")
LEVEL = {**LEVEL_OF_VERSION_1, **_names("mobility", "growth")}


def dump(run: RunState) -> Record:
    last = run.last_rollback
    return {
        **_write(run, RUN),
        "budgets": _write(run.budgets, BUDGETS),
        "last_rollback": last and _write(last, ROLLBACK),
        "optimizers": [_dump_optimizer(each) for each in run.optimizers],
    }


def load(saved: Mapping[str, Any], caution: float) -> RunState:
    """Raises `KeyError`, `TypeError` or `ValueError` if it is damaged."""
    last = saved["last_rollback"]
    return RunState(
        optimizers=[_load_optimizer(each, caution) for each in saved["optimizers"]],
        budgets=Budgets(**_read(saved["budgets"], BUDGETS)),
        last_rollback=last and LastRollback(**_read(last, ROLLBACK)),
        **_read(saved, RUN),
    )


def _dump_optimizer(own: OptimizerState) -> Record:
    predictor, now = own.predictor, own.predictor.assessment
    return {
        **_write(own, OPTIMIZER),
        "alert": own.alert.name.lower(),
        "ceiling": _write(own.ceiling, CEILING),
        "groups": [_write(group, GROUP) for group in own.ceiling.groups],
        "statistics": _write(predictor, STATISTICS),
        "weight_norm": list(predictor.weight_norm),
        "assessment": _write(now, ASSESSMENT),
        "recent": _write(now.recent, LEVEL),
        "best": _write(now.best, LEVEL),
    }


def _load_optimizer(saved: Record, caution: float) -> OptimizerState:
    levels = {name: Level(**_read(saved[name], LEVEL)) for name in ("recent", "best")}
    size, age = saved["weight_norm"]
    predictor = Predictor(
        caution,
        weight_norm=(size, age),
        assessment=Assessment(**levels, **_read(saved["assessment"], ASSESSMENT)),  # type: ignore[arg-type]
        **_read(saved["statistics"], STATISTICS),
    )
    groups = [Group(**_read(group, GROUP)) for group in saved["groups"]]
    ceiling = Ceiling(groups, resumed=True, **_read(saved["ceiling"], CEILING))
    ceiling.refresh()
    alert = Alert[saved["alert"].upper()]
    return OptimizerState(predictor, ceiling, alert, **_read(saved, OPTIMIZER))


def _write(source: object, names: Mapping[str, str]) -> Record:
    return {stored: _copied(getattr(source, name)) for stored, name in names.items()}


def _read(saved: Mapping[str, Any], names: Mapping[str, str]) -> Record:
    return {name: _copied(saved[stored]) for stored, name in names.items()}


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict) else value


def from_version_1(old: Mapping[str, Any]) -> Record:
    """The same run in today's format.

    A checkpoint from a hold has the restored weights, so that rollback stands, with the cut that
    it was about to make.
    """
    spent, relapse, trial = old["budgets"], old["relapse"], old["trial"]
    run = RunState(
        optimizers=[_optimizer_of_version_1(each) for each in old["channels"]],
        budgets=Budgets(
            *(spent[key] for key in ("skips", "rollbacks", "cuts", "depth", "furthest"))
        ),
        adversarial=len(old["channels"]) > 1 or None,
        **{key: old[key] for key in ("calm_since", "next_snapshot", "dead", "tried")},
    )
    if relapse is not None:
        took = relapse["step"] - relapse["to_step"]
        run.last_rollback = LastRollback(
            relapse["step"], took, relapse["furthest"], relapse["count"]
        )
    if trial is not None and trial["cut_to"] is not None:
        ceiling = run.optimizers[trial["channel"]].ceiling
        if trial["cut_to"] < ceiling.rate:
            ceiling.cut(trial["cut_to"])
    return dump(run)


def _optimizer_of_version_1(old: Record) -> OptimizerState:
    base, rates = old["predictor"]["baseline"], old["ceiling"]
    recent, best = (Level(**_read(base[name], LEVEL_OF_VERSION_1)) for name in ("recent", "best"))
    assessment = Assessment(
        age=base["count"],
        has_loss=bool(base["losses"]),
        latest=recent.loss,
        recent=recent,
        earlier=recent.loss,
        best=best,
        untrained=base["start_loss"],
        gain=max(base["start_loss"] - best.loss, 0.0),
        signed=base["signed"],
        top_rate=base["top_rate"],
        tried_rate=max(base["top_rate"], recent.rate),
        risk=old["predictor"]["risk"],
    )
    predictor = Predictor(
        age=base["count"],
        losses=base["losses"],
        norms=base["norms"],
        span=max(abs(base["start_loss"]), abs(best.loss)),
        peak_norm=base["peak_norm"],
        rate=recent.rate,
        weight_norm=(base["weight_norm"], base["weighed_at"]),
        assessment=assessment,
    )
    groups = [Group(each["scheduled"], each["ceiling"], each["peak"]) for each in rates["groups"]]
    jumped = any(each["jumped"] for each in rates["groups"])
    ceiling = Ceiling(groups, rates["schedule"], jumped=jumped)
    ceiling.refresh()
    alert = Alert(old["alert"]), old["alert_since"], old["clip_norm"]
    return OptimizerState(predictor, ceiling, *alert, unusable=old["unusable"])

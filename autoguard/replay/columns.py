"""Chooses the columns to replay, by the user's options or else by their usual names.

A rank says how well a name fits a field: 0 is best, and None is not at all.
"""

import re
from collections.abc import Mapping
from itertools import islice

from autoguard.record.format import InputError
from autoguard.replay.table import Table, is_number, listing, quote

Options = Mapping[str, str | None]  # the column that the user named for each field of a point

TITLES = {"step": "step", "loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_FLAGS = {field: "--" + field.replace("_", "-") for field in TITLES}
SAMPLE_CELLS = 1000  # enough to tell a column of text from one that starts with blanks
SUMMARY_RATIO = 10  # a column this many times sparser than its rival holds totals
LAST_RESORT = 6  # the rank of a name such as "cost", which may also be a time
PROGRESS = "n/total"  # stands for a counter that has no name, as in a progress bar

# Counters of optimizer steps come before counters of logging calls, batches and epochs.
_STEPS = """
    globalstep globalsteps globalstepmaxsteps optimizerstep numupdates currentsteps currentstep
    step steps iteration iterations iter iters iternum itr it update updates batch batchidx
    tenv totaltimesteps timesteps envsteps
    ntotal up s epoch ep
""".split()  # noqa: SIM905
SPLITS = {"split", "mode", "phase", "stage", "kind", "type", "subset"}  # may hold "val" or "test"
_EVALUATION = {"val", "valid", "validate", "validating", "validation", "dev", "test", "testing"}
_EVALUATION |= {"eval", "evaluate", "evaluating", "evaluation"}
_TRAINING = {"train", "training", "trainer"}
# Words that do not change what a column holds.
_NEUTRAL = _TRAINING | {"tr", "metrics", "history", "step", "batch", "iter", "value"}
_SUMMARY = {"epoch", "avg", "average", "mean", "ema", "smooth", "smoothed", "running"}
_STATISTIC = {"min", "max", "std", "var", "best"}
_UNITS = {"s", "ms", "sec", "time", "tokens", "samples"}  # "ms/step" is no step
_NORM = r"(grad(ient)?s?|g)(l?2|20)?norms?"
_TOTAL_NORM = rf"(total|global)({_NORM}|norm)|{_NORM}(total|global|l2)|l2normgradglobal"
# For each field: its plain name, the name of a total, and any other name.
_NAMES = {
    "loss": (r"loss(es)?|trl", r"(total|lm)loss|losstotal", r"loss|^nll$"),
    "grad_norm": (_NORM, _TOTAL_NORM, r"grad.*norm|norm.*grad|gnorm|^norm$"),
    "lr": (r"lrs?|learningrates?", r"currentlr|lr\d+", r"learningrate"),
}
_NEVER = {
    "loss": {"scale", "scaler", "scaling", "weight", "coef", "grad", "time"},
    "grad_norm": {"clip", "threshold", "weight", "bias", "param"},
    "lr": {"momentum", "decay", "warmup", "steps", "factor", "scale"},
}


def words(name: str) -> list[str]:
    name = re.sub(r"#\d+$", "", name)  # the mark that tells equal names in a header apart
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def evaluation_words(text: str) -> frozenset[str]:
    return frozenset(_EVALUATION.intersection(words(text)))


def is_epoch(name: str) -> bool:
    return (rank("step", name) or 0) >= _STEPS.index("epoch")


def rank(field: str, name: str, asked: str | None = None) -> int | None:
    """Prefer the name that was asked for, then the plain name, a total, a part and an average."""
    found = words(name.rpartition(" - ")[2])
    if asked and words(asked) in (words(name), found):
        return -1
    if field == "step":
        core = "".join(word for word in found if word not in _TRAINING)
        if core not in _STEPS and "/" in name and (_EVALUATION | _UNITS).isdisjoint(found):
            core = "".join(words(name.rpartition("/")[2]))
        return _STEPS.index(core) if core in _STEPS else None
    plain, total, part = _NAMES[field]
    if not (_EVALUATION | _STATISTIC | _NEVER[field]).isdisjoint(found):
        return None
    if field == "loss" and set(found) - _TRAINING - _SUMMARY in ({"cost"}, {"costs"}):
        return LAST_RESORT
    core = "".join(word for word in found if word not in _NEUTRAL | _SUMMARY)
    # "lr" counts only as a word, since many words contain the letters.
    is_part = re.search(part, core) or field in found
    fits = (re.fullmatch(plain, core), re.fullmatch(total, core), is_part)
    offset = 0 if _SUMMARY.isdisjoint(found) else len(fits)
    return next((offset + place for place, fit in enumerate(fits) if fit), None)


def is_wanted(options: Options, name: str) -> bool:
    return name.lower() in SPLITS or any(rank(f, name, options[f]) is not None for f in TITLES)


def choose_values(table: Table, options: Options) -> dict[str, str]:
    """Return the columns of the loss, the norm and the rate, as far as the file has them."""
    fields = list(TITLES)[1:]
    chosen = {field: name for field in fields if (name := named_column(table, field, options))}
    for field in fields:
        best = [] if options[field] is not None else _best_candidates(table, field, chosen)
        # The rate only informs the messages, so its parameter groups are not worth a question.
        if len(best) > 1 and field == "lr":
            table.notes.append(f"Took the first of the learning rates {listing(best)}; see --lr.")
        elif len(best) > 1:
            problem = f"several columns could be the {TITLES[field]}: {listing(best)}"
            raise InputError(f"{problem}; choose one with {_FLAGS[field]}")
        if best:
            chosen[field] = best[0]
    if not chosen.keys() & {"loss", "grad_norm"}:
        raise InputError(
            f"found no values of a training loss or a gradient norm; name a column with --loss or "
            f"--grad-norm (the file has {listing(table.names) or 'none'})"
        )
    others = [name for name in table.names if name not in table.columns]
    if "loss" not in chosen and options["loss"] is None and others:
        table.notes.append(f"If the loss is among {listing(others)}, name it with --loss.")
    return {field: chosen[field] for field in fields if field in chosen}


def named_column(table: Table, field: str, options: Options) -> str | None:
    """Return the column that an option names, if it names one."""
    asked = options[field]
    if asked is None or asked in table.columns:
        return asked
    if asked.lower() == "none":
        return None
    matches = [name for name in table.columns if rank(field, name, asked) == -1]
    if len(matches) != 1:
        problem = "fits several columns:" if matches else "is not a column; the file has"
        names = listing(matches or table.names)
        raise InputError(f"{_FLAGS[field]} {quote(asked)} {problem} {names}")
    return matches[0]


def candidates(table: Table, field: str, chosen: Mapping[str, str]) -> dict[str, int]:
    """Return the ranks of the columns that may hold a field, best first."""
    # An export of several runs has columns for each: stay with the run already chosen.
    runs = set(map(_run_of, chosen.values())) - {""}
    ranks = {
        name: place
        for name, column in table.columns.items()
        if (place := rank(field, name)) is not None
        and name not in chosen.values()
        and (not runs or _run_of(name) in {"", *runs})
        and (field == "step" or any(map(is_number, islice(column.values(), SAMPLE_CELLS))))
    }
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def _run_of(name: str) -> str:
    """A W&B export names its columns "run - metric"."""
    return name.rpartition(" - ")[0]


def _best_candidates(table: Table, field: str, chosen: Mapping[str, str]) -> list[str]:
    ranks, columns = candidates(table, field, chosen), table.columns
    # transformers ends a log with one `train_loss`, the mean of the whole run.
    series = [name for name in ranks if len(columns[name]) > 1] or list(ranks)
    rivals = [name for name in series if ranks[name] == ranks[series[0]]]
    if len(set(map(_run_of, rivals))) != 1:
        return rivals  # a short run is no summary of a long one: it may be the one that died
    longest = max(len(columns[name]) for name in rivals)
    best: list[str] = []
    for name in rivals:
        is_copy = any(columns[name] == columns[other] for other in best)
        if len(columns[name]) * SUMMARY_RATIO > longest and not is_copy:
            best.append(name)
    return best

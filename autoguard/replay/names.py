"""The usual names of columns. A rank says how well a name fits: 0 is best, None not at all."""

import re
from collections.abc import Callable

_EVALUATION = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
# Words that do not change what a column holds.
_NEUTRAL = {"train", "training", "trainer", "tr", "metrics", "step", "batch", "iter", "value"}
_SUMMARY = {"epoch", "avg", "average", "mean", "ema", "smooth", "smoothed", "running"}
_STATISTIC = {"min", "max", "std", "var", "best"}
_NOT_LOSS = {"scale", "scaler", "scaling", "weight", "coef", "grad", "time"}
_NOT_NORM = {"clip", "threshold", "weight", "bias", "param"}
_NOT_LR = {"momentum", "decay", "warmup", "steps", "factor", "scale"}

# Counters of optimizer steps come before counters of logging calls, batches and epochs.
_STEPS = (
    "globalstep",
    "globalsteps",
    "globalstepmaxsteps",
    "optimizerstep",
    "numupdates",
    "currentsteps",
    "currentstep",
    "step",
    "steps",
    "iteration",
    "iterations",
    "iter",
    "iters",
    "iternum",
    "itr",
    "it",
    "update",
    "updates",
    "batch",
    "batchidx",
    "epoch",
)
_SPLITS = {"split", "mode", "phase", "stage", "kind", "type", "subset"}


def split_run(name: str) -> tuple[str, str]:
    """Split the name of a W&B export's column, "run - metric". Other names have no run."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


def words(name: str) -> list[str]:
    name = re.sub(r"#\d+$", "", name)  # The mark that tells equal names in a header apart.
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_evaluation(name: str) -> bool:
    return not _EVALUATION.isdisjoint(words(name))


def is_split(name: str) -> bool:
    """Whether the column may say if its row is from training or from evaluation."""
    return name.lower() in _SPLITS


def is_epoch(name: str) -> bool:
    return rank_step(name) == _STEPS.index("epoch")


def rank_step(name: str) -> int | None:
    found = words(split_run(name)[1])
    core = "".join(word for word in found if word not in {"train", "training", "trainer"})
    if core not in _STEPS and "/" in name and not is_evaluation(name):
        core = "".join(words(name.rpartition("/")[2]))
    return _STEPS.index(core) if core in _STEPS else None


def rank_loss(name: str) -> int | None:
    return _rank(name, r"loss(es)?", r"(total|lm)loss|losstotal", r"loss|^nll$", _NOT_LOSS)


def rank_grad_norm(name: str) -> int | None:
    norm = r"(grad(ient)?s?|g)(l?2|20)?norm"
    whole = rf"(total|global){norm}|{norm}(total|global|l2)|(total|global)norm|l2normgradglobal"
    return _rank(name, norm, whole, r"grad.*norm|norm.*grad|gnorm|^norm$", _NOT_NORM)


def rank_lr(name: str) -> int | None:
    if "lr" in words(split_run(name)[1]):  # As a word, since many words contain the letters.
        return _rank(name, "lr", "currentlr", "lr", _NOT_LR)
    return _rank(name, "learningrate", r"lr\d+", "learningrate", _NOT_LR)


def _rank(name: str, plain: str, whole: str, part: str, never: set[str]) -> int | None:
    """Prefer the plain name, then a total, then any part, then an average over many steps."""
    found = words(split_run(name)[1])
    if not (_EVALUATION | _STATISTIC | never).isdisjoint(found):
        return None
    core = "".join(word for word in found if word not in _NEUTRAL | _SUMMARY)
    fits = (re.fullmatch(plain, core), re.fullmatch(whole, core), re.search(part, core))
    rank = next((rank for rank, fit in enumerate(fits) if fit), None)
    if rank is None or _SUMMARY.isdisjoint(found):
        return rank
    return rank + len(fits)


RANKS: dict[str, Callable[[str], int | None]] = {
    "step": rank_step,
    "loss": rank_loss,
    "grad_norm": rank_grad_norm,
    "lr": rank_lr,
}

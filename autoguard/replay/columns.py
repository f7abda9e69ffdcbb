"""Choose the columns to replay."""

from collections.abc import Mapping
from functools import cache
from itertools import islice

from autoguard.record.format import InputError
from autoguard.replay import names, own_log
from autoguard.replay.numbers import is_number
from autoguard.replay.table import Column, Table, Wanted
from autoguard.replay.wording import flag, listing, quote

Overrides = Mapping[str, str | None]
"""The column that the user named for each field of a point."""

_NO_COLUMN = "none"
_TITLES = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_SAMPLE_CELLS = 1000  # Enough to tell a column of text from one that starts with blanks.
_SUMMARY_RATIO = 10  # A column this many times sparser than its rival holds totals.


def wanted_by(overrides: Overrides) -> Wanted:
    @cache
    def wanted(name: str) -> bool:
        return (
            any(rank(name) is not None for rank in names.RANKS.values())
            or any(_answers_to(name, asked) for asked in overrides.values() if asked)
            or names.is_split(name)
            or name in own_log.COLUMNS
        )

    return wanted


def choose_values(table: Table, overrides: Overrides) -> dict[str, str]:
    """Return the columns of the loss, the norm and the rate, as far as the file has them."""
    chosen = {
        field: name
        for field in _TITLES
        if (name := named_column(table, field, overrides[field])) is not None
    }
    for field, title in _TITLES.items():
        if overrides[field] is not None:
            continue
        best = _best_candidates(table, field, chosen)
        # The rate only informs the messages, so its parameter groups are not worth a question.
        if len(best) > 1 and field == "lr":
            table.notes.append(f"Took the first of the learning rates {listing(best)}; see --lr.")
        elif len(best) > 1:
            raise InputError(
                f"several columns could be the {title}: {listing(best)}; "
                f"choose one with {flag(field)}"
            )
        if best:
            chosen[field] = best[0]
    if not chosen.keys() & {"loss", "grad_norm"}:
        raise InputError(
            f"found no values of a training loss or a gradient norm; name a column with --loss or "
            f"--grad-norm (the file has {listing(table.names) or 'none'})"
        )
    return {field: chosen[field] for field in _TITLES if field in chosen}


def step_candidates(table: Table, chosen: Mapping[str, str]) -> list[str]:
    """Return the columns that may count steps, best first."""
    ranks = _ranks(table, "step", chosen)
    return sorted(ranks, key=ranks.__getitem__)


def named_column(table: Table, field: str, asked: str | None) -> str | None:
    """Return the column that a flag names, if it names one."""
    if asked is None or asked in table.columns:
        return asked
    if asked.lower() == _NO_COLUMN:
        return None
    matches = [name for name in table.columns if _answers_to(name, asked)]
    if len(matches) != 1:
        problem = "fits several columns:" if matches else "is not a column; the file has"
        raise InputError(
            f"{flag(field)} {quote(asked)} {problem} {listing(matches or table.names)}"
        )
    return matches[0]


def _answers_to(name: str, asked: str) -> bool:
    return names.words(asked) in (names.words(name), names.words(names.split_run(name)[1]))


def _ranks(table: Table, field: str, chosen: Mapping[str, str]) -> dict[str, int]:
    # An export of several runs has columns for each: stay with the run already chosen.
    runs = {names.split_run(name)[0] for name in chosen.values()} - {""}
    return {
        name: rank
        for name, column in table.columns.items()
        if (rank := names.RANKS[field](name)) is not None
        and name not in chosen.values()
        and (not runs or names.split_run(name)[0] in {"", *runs})
        and (field == "step" or _holds_numbers(column))
    }


def _best_candidates(table: Table, field: str, chosen: Mapping[str, str]) -> list[str]:
    ranks = _ranks(table, field, chosen)
    size = {name: len(table.columns[name]) for name in ranks}
    # Hugging Face ends a log with one `train_loss`, the mean of the whole run.
    series = [name for name in ranks if size[name] > 1] or list(ranks)
    if not series:
        return []
    best_rank = min(ranks[name] for name in series)
    rivals = [name for name in series if ranks[name] == best_rank]
    if len({names.split_run(name)[0] for name in rivals}) > 1:
        return rivals  # A short run is no summary of a long one: it may be the one that died.
    longest = max(size[name] for name in rivals)
    best: list[str] = []
    for name in rivals:
        is_copy = any(table.columns[name] == table.columns[other] for other in best)
        if size[name] * _SUMMARY_RATIO > longest and not is_copy:
            best.append(name)
    return best


def _holds_numbers(column: Column) -> bool:
    return any(map(is_number, islice(column.values(), _SAMPLE_CELLS)))

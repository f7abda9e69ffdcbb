"""Takes snapshots on schedule, and trusts each only after a calm probation."""

from autoguard.decide.ledger import PROBATION, Entry, Ledger
from autoguard.decide.state import PolicyState
from autoguard.predict.observation import Observation

FIRST_INTERVAL = 16  # steps; it doubles until it reaches the configured one
ANCHOR_LOSSES = 1  # the loss of untrained weights is told by their first batch alone


def record(state: PolicyState, ledger: Ledger, step: int, interval: int) -> int | None:
    """Enters a snapshot of the state before `step`. Returns its key, if there is room."""
    depth = state.budgets.depth
    state.next_snapshot = depth + min(max(depth - state.anchor_depth, FIRST_INTERVAL), interval)
    if (key := ledger.new_key(step)) is not None:
        predictors = [channel.predictor.copy() for channel in state.channels]
        rates = [[group.rate for group in channel.ceiling.groups] for channel in state.channels]
        ledger.entries.append(Entry(key, step, depth, predictors, rates))
    return key


def anchor(state: PolicyState, ledger: Ledger, step: int, interval: int) -> int | None:
    """Starts the history anew. Its first snapshot is trusted, as there is nothing better."""
    ledger.entries.clear()
    if (key := record(state, ledger, step, interval)) is not None:
        ledger.entries[0].trusted = True
    return key


def on_probation(ledger: Ledger) -> Entry | None:
    return ledger.entries[-1] if ledger.entries and not ledger.entries[-1].trusted else None


def note_step(state: PolicyState, ledger: Ledger, seen: Observation, calm: bool) -> None:
    if not ledger.entries:
        return
    entry = ledger.entries[-1]
    if seen.loss is not None and entry.calm < PROBATION:
        losses = entry.losses.setdefault(seen.channel, [])
        if len(losses) < (PROBATION if entry.depth else ANCHOR_LOSSES):
            losses.append(seen.loss)
    entry.calm += calm
    if entry.calm >= PROBATION and not entry.trusted:
        entry.trusted = True
        for channel, rates in zip(state.channels, entry.rates, strict=False):
            channel.ceiling.prove(rates)

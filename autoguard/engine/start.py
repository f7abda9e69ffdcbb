"""What happens before the first step of a run, or of a resume. All of it is collective."""

from functools import partial

from autoguard.act import interrupts, portable
from autoguard.act.comparison import Comparison
from autoguard.diagnose import settings
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import warning
from autoguard.diagnose.origin import agree
from autoguard.engine import between_steps, ending, snapshots, support
from autoguard.engine.run import Run


def start(run: Run) -> None:
    run.join_ranks()
    interrupts.forget_order_to_end()
    run.replicated = support.check_running(run.state, run.ranks)
    run.first_step = run.step
    try:
        with run.collective_boundary:
            run.recorder.start(run.step, run.ranks, run.config)
            _take_in_model(run)
            _check_state(run)
            if run.config.mode != "observe":
                _prepare_remedies(run)
            _begin_history(run)
            while run.requests:
                between_steps.ask(run, *run.requests.pop(0))
    except BaseException:
        run.first_step = run.store = run.comparison = None  # the next step starts again
        raise


def _take_in_model(run: Run) -> None:
    with run.boundary:
        # If weights were loaded after the buffers were copied, that copy is out of date.
        if run.weights.look()[0]:
            run.state.buffers.restore(only_spoiled=True)
            run.state.buffers.save()
        if run.untrained.look(0):  # the first forward pass shows which buffers it moves
            run.untrained.take_in(0)
    run.scan()


def _check_state(run: Run) -> None:
    state, ranks, audit = run.state, run.ranks, run.inspector.audit
    fault, impossible = None, []
    with run.boundary:
        for notice in settings.check_settings(state, audit):
            run.notice(*notice)
        fault = audit.find_at_start()
        impossible = [] if fault else audit.impossible_moments()
    if fault := agree(fault, ranks):
        ending.halt(run, fault, "the state was bad before the first step")
    for notice in settings.check_moments(state, impossible, ranks, run.config.mode == "protect"):
        run.notice(*notice)
    if run.resumed and run.policy.run.budgets.updates and settings.lacks_moments(state, ranks):
        run.notice("fresh_optimizer", warning(Fault("fresh_optimizer")))
    run.resumed = False


def _prepare_remedies(run: Run) -> None:
    state, warn = run.state, run.recorder.warn_once
    run.store, run.without_state = snapshots.open_store(run), set(range(len(state.optimizers)))
    run.due, run.lent, run.stale = None, None, set()
    run.comparison = Comparison(state, run.ranks, partial(warn, "could not evaluate a batch again"))
    run.comparison.watchers.append(run.ids)
    if run.config.recompute and (message := support.recompiles_to_compare(state)):
        warn("torch.compile", message)
    if run.config.recompute and (message := support.cannot_repeat(state)):
        run.comparison.possible = False
        warn("cuDNN", message)
    if run.store.budget:
        with run.boundary:
            state.note_first_values()


def _begin_history(run: Run) -> None:
    """Takes the first snapshot, and at a resume adopts the one that the checkpoint carries."""
    packed, store, run.carried = run.carried, run.store, None
    trees = place = None
    if packed and store:
        place = packed["step"], packed["updates"]
        with run.boundary:
            if packed["live"] == run.weights.checksum():
                trees = portable.unpack(run.state, packed, run.ranks)
    views = run.ranks.gather((place, bool(trees)))
    if not (agreed := set(views) == {(place, True)}) and any(place for place, _ in views):
        misfit = "the checkpoint's snapshot does not go with these weights or these ranks"
        run.notice("snapshot_failed", f"{misfit}, so no rollback goes beyond the resume")
    keys = run.policy.begin(run.step, place if agreed else None)
    if store and trees and agreed:
        store.adopt(keys[0], trees)
    snapshots.take(run, keys[-1])

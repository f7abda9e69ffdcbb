"""Snapshots on a pretended GPU, whose copies land late."""

from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map

from autoguard import GuardConfig, GuardedOptimizer
from autoguard.act import snapshots
from tests import helpers
from tests.cuda.pretended import pretending
from tests.helpers import clone, first, in_step, state, training_state

WEIGHTS = 4 * (64 * 64 + 64) * 2  # bytes
STATE = 3 * WEIGHTS
AMPLE, NONE = 2**30, 4 * STATE  # the device's memory


@pytest.fixture
def gpu(monkeypatch):
    with pretending(monkeypatch) as pretended:
        yield pretended


def same(*trees):
    return helpers.same(*tree_map(lambda tensor: tensor.cpu(), trees))


class Job:
    def __init__(self, gpu, placement="auto", total=AMPLE):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, foreach=False)
        self.gpu, self.placement, gpu.total = gpu, placement, total

    def with_store(self):
        training = training_state(self.model, self.optimizer)
        self.store = snapshots.Snapshots(training, self.placement, 2**30, pytest.fail)
        self.step()
        self.store.reserve(2)
        return self

    def guarded(self):
        config = GuardConfig(snapshot_device=self.placement)
        self.inner = self.optimizer
        self.optimizer = GuardedOptimizer(self.inner, self.model, config)
        return self

    def step(self):
        """In the engine's order. Returns whether a snapshot had to be taken again."""
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 64, device="cuda")).square().mean().backward()
        self.store.finish()
        sums = [float(doubt) for doubt in self.store.doubts()]
        self.store.confirm(sums, range(1000))
        self.optimizer.step()
        self.store.tend()
        return any(sums)

    def train(self, steps, shift=0.0):
        for _ in range(steps):
            x = torch.randn(256, 64, device="cuda")
            loss_of = partial(self._loss, x, shift)
            self.optimizer.zero_grad()
            (loss := loss_of()).backward()
            self.optimizer.step(loss=loss, recompute=loss_of)
        return self

    def _loss(self, x, shift):
        return (self.model(x) - x / 2 - shift * torch.randn_like(x)).square().mean()

    @property
    def state(self):
        return state(self.model, self.optimizer)

    @property
    def on_device(self):
        store = getattr(self, "store", None) or self.optimizer._engine._run.store
        return store._taken()


OPERATIONS = ["step", "take", "stash", "scribble", "restore", "borrow", "exchange", "save", "drop"]
OPERATIONS += ["step", "take", "land", "squeeze", "relax", "validate", "lose the device"]


@pytest.mark.parametrize("total", [AMPLE, NONE])
@pytest.mark.parametrize("placement", ["auto", "cpu", "cuda"])
@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 3)), min_size=12, max_size=40)
)
def test_nothing_ever_sees_a_half_copied_snapshot(placement, total, operations):
    with pretending(pytest.MonkeyPatch()) as gpu:
        job = Job(gpu, placement, total).with_store()
        store, expected, newest = job.store, {}, 0
        for operation, choice in [*operations, *(("restore", index) for index in range(4))]:
            pending = store.assumed and store.assumed.key
            keys = [key for key in expected if key != pending]
            key = keys[choice % len(keys)] if keys else None
            if operation == "step":
                before = job.state
                if job.step() and pending in expected:
                    expected[pending] = before
            elif operation in ("take", "stash"):
                if pending:
                    continue
                store.take(newest := newest + 1, operation == "take", stage=operation == "take")
                expected[newest] = job.state
            elif operation == "scribble":  # between steps, as an average or a clamp would
                job.model[0].weight.data.add_(1)
                if choice == 0:
                    gpu.catch_up()  # a real race, which makes the guard take the snapshot again
                    job.optimizer.state[job.model[0].weight]["exp_avg"].data.zero_()
            elif operation == "land":
                job.gpu.catch_up()
            elif operation in ("squeeze", "relax"):
                job.gpu.total = NONE if operation == "squeeze" else AMPLE
                store.give_way()
            elif operation == "validate":
                store.free_buffer()
            elif key is not None:
                check(job, operation, key, expected)
            assert not store.lost


def check(job, operation, key, expected):
    store, live, old = job.store, job.state, expected[key]
    if operation == "restore":
        store.restore(key)
        assert same(job.state, old)
    elif operation == "borrow":
        with store.borrow(key):
            assert same(job.state, {**live, "model": old["model"]})
        assert same(job.state, live)
    elif operation == "exchange":
        store.exchange(key)
        assert same(job.state, old)
        expected[key] = live
    elif operation == "save":
        trees = store.trees(key)
        assert same(trees["weights 0"], list(old["model"].values()))
        store.restore(key)
        assert same(
            list(trees["optimizer 0"][0]["state"].values()), list(job.optimizer.state.values())
        )
    elif operation == "drop":
        del expected[key]
        store.keep(expected)
    elif values := store.model_on_host(key):
        assert same(list(values.values()), list(old["model"].values()))


def test_the_late_copy_of_a_dropped_snapshot_never_lands_on_the_one_that_has_its_memory(gpu):
    job = Job(gpu).with_store()
    job.store.take(1)
    job.step()
    job.store.keep(())
    job.store.take(2, stage=False)
    saved = job.state
    for _ in range(2):
        job.step()
    job.gpu.catch_up()
    job.store.restore(2)
    assert same(job.state, saved)


def test_with_no_room_only_the_weights_hold_the_training_up(gpu):
    job = Job(gpu, total=NONE).with_store()
    gpu.catch_up()
    gpu.counts.clear()
    job.store.take(1, on_probation=True)
    in_line = [late for late in gpu._late if late.writes and late.stream is gpu.training]
    assert sum(late.stop - late.start for late in in_line) == WEIGHTS
    assert gpu.counts["waits"] == gpu.counts["allocated"] == 0 and not job.step()


@pytest.mark.parametrize("placement", ["auto", "cuda"])
def test_a_comparison_and_a_rollback_from_the_device_move_nothing_over_the_bus(gpu, placement):
    job = Job(gpu, placement).with_store()
    job.store.take(1)
    old = job.state
    job.step()
    gpu.counts.clear()
    with job.store.borrow(1):
        borrowed = job.state
    job.store.restore(1)
    assert gpu.counts["bytes over the bus"] == gpu.counts["waits"] == 0
    assert same(borrowed["model"], old["model"]) and same(job.state, old)


def test_older_weights_cross_the_bus_once_however_often_they_are_compared(gpu):
    job = Job(gpu).with_store()
    for key in (1, 2):
        job.store.take(key)
        for _ in range(2):
            job.step()
    job.gpu.counts.clear()
    for _ in range(5):
        with job.store.borrow(1):
            pass
    assert job.gpu.counts["bytes over the bus"] == WEIGHTS


@pytest.mark.parametrize("placement", ["auto", "cuda"])
@pytest.mark.parametrize("sign", ["peak", "caught an error"])
def test_the_device_is_used_only_after_a_peak_and_left_when_the_run_needs_it(gpu, placement, sign):
    job = Job(gpu, placement, 40 * STATE).guarded().train(15)
    assert job.gpu.counts["allocated"] == 0
    assert STATE <= job.train(60).on_device <= 5 * STATE
    if sign == "peak":
        job.gpu.peak = 39 * STATE + job.on_device
    else:
        job.gpu.stats["num_ooms"] = 1
    assert job.train(16).on_device == 0
    job.gpu.peak = 1  # the user resets the counter
    assert job.train(64).on_device == 0


@pytest.mark.parametrize(
    "why", ["cpu", "refused", "more than an eighth", "over a quarter of the rest"]
)
def test_without_the_device_a_rollback_is_as_exact(gpu, why):
    job = Job(gpu, "cpu" if why == "cpu" else "auto", 100 * STATE).guarded()
    job.gpu.refuses = why == "refused"
    job.gpu.total = 7 * STATE if why == "more than an eighth" else job.gpu.total
    job.gpu.peak = 97 * STATE if why == "over a quarter of the rest" else 0
    old = clone(job.train(32).state)
    in_step(job.train(12).inner, lambda: job.model[0].bias.fill_(torch.nan))
    assert first(job.train(2).optimizer, "rollback").evidence["to_step"] == 32
    assert same(job.state, old) and job.on_device == 0


def test_an_allocator_that_keeps_no_counts_has_no_room(gpu):
    def unsupported(_):
        raise RuntimeError("does not yet support getDeviceStats")

    job = Job(gpu).guarded()
    torch.cuda.memory_stats = unsupported
    assert job.train(40).on_device == 0 and not job.optimizer.decisions


def test_the_buffer_makes_way_for_the_first_validation_only(gpu):
    job = Job(gpu).guarded().train(20)
    for expected in (0, STATE):
        job.optimizer._engine.before_evaluation()
        assert job.on_device == expected
        job.train(16)


@pytest.mark.parametrize(
    ("placement", "total", "words"),
    [
        ("auto", AMPLE, "pinned host memory, the newest also on cuda:0"),
        ("auto", NONE, "pinned host memory (cuda:0 has no room to spare)"),
        ("cuda", AMPLE, "on cuda:0 while it has room"),
    ],
)
def test_the_line_at_start_up_says_where_they_live(gpu, placement, total, words):
    line = Job(gpu, placement, total).with_store().store.describe(5)
    assert "5 snapshots of 97.5 KiB each" in line and words in line

"""A user who does everything to a run, in any order, beside a twin that has no guard.

Under `torch.distributed` all ranks draw the same sequence, and faults fall on the last.
"""

import copy
import gc
import math
import random
import signal
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import nn, optim

from autoguard import GuardedOptimizer, TrainingDiverged
from tests.helpers import batch, clone, finite, in_step, same

WEIGHTS = {
    "step": 60,
    "bad_batch": 4,
    "bad_update": 4,
    "edit": 5,
    "save": 5,
    "load": 1,
    "evaluate": 5,
    "interrupt": 4,
    "announce": 1,
    "close": 1,
    "drop": 1,
}


class Marked(nn.Module):
    """Training never moves the marks, so each must hold what the user last wrote.

    The trained one adds to the loss, or a write to it would count as a part of the training.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.trained = nn.Parameter(torch.zeros(2))
        self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.register_buffer("buffer", torch.zeros(2))

    def forward(self, x):
        return self.net(x) + 0 * self.trained.sum()

    def penalty(self):
        return 2 * self.trained[0].detach()

    def marks(self):
        return [self.trained[0].item(), self.frozen[0].item(), self.buffer[0].item()]


class Run:
    def __init__(self, ranks):
        self.model = Marked()
        self.forward = nn.parallel.DistributedDataParallel(self.model) if ranks > 1 else self.model
        self.inner = self.optimizer = optim.Adam(self.model.parameters(), 3e-3)

    def state(self):
        moments = [self.inner.state.get(param, {}) for param in self.model.parameters()]
        return clone([self.model.state_dict(), moments])


class Interleaving:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if self.ranks > 1 else 0
        self.guarded, self.twin = self.runs = Run(self.ranks), Run(self.ranks)
        self.heard, self.saves, self.done = [], [], []
        self.marks, self.steps, self.rare_edits = [0.0] * 3, 0, [1, 2]
        self.wrap()

    def wrap(self):
        run = self.guarded
        run.optimizer = GuardedOptimizer(run.inner, run.forward, on_decision=self.heard.append)
        self.under_remedy = False

    def run(self, length):
        for name in ["step", *self.chance.choices(list(WEIGHTS), WEIGHTS.values(), k=length)]:
            self.done.append(name)
            self.heard.clear()
            with suppress(TrainingDiverged):
                getattr(self, name)()
            with suppress(TrainingDiverged):
                self.guarded.state()  # reading it repairs what is not finite
            acted = [d for d in self.heard if d.action not in ("warn", "rebaseline")]
            self.under_remedy |= any(d.action in ("lower_lr", "tighten_clip") for d in acted)
            story = self.done[-20:], self.guarded.optimizer.decisions[-4:]
            if not same_bits(self.guarded.state(), self.twin.state()):
                assert acted or (self.under_remedy and name in STEPPING), story
                self.twin.model.load_state_dict(self.guarded.model.state_dict())
                self.twin.inner.load_state_dict(copy.deepcopy(self.guarded.inner.state_dict()))
            assert self.guarded.model.marks() == self.marks, story

    def step(self, factor=1.0):
        self.steps += 1
        x, y = batch(self.steps * self.ranks + self.rank)
        factor = factor if self.rank == self.ranks - 1 else 1.0
        for run in (self.twin, self.guarded):

            def forward(run=run):
                return (nn.functional.mse_loss(run.forward(x), y) + run.model.penalty()) * factor

            run.optimizer.zero_grad()
            (loss := forward()).backward()
            given = {"loss": loss, "recompute": forward} if run is self.guarded else {}
            run.optimizer.step(**given)

    def bad_batch(self):
        self.step(self.chance.choice([math.nan, 1e8]))

    def with_hook(self, runs, action):
        """For one step, which the guard may skip."""
        live = [True]
        for run in runs:
            in_step(run.inner, lambda run=run: live and action(run))
        try:
            self.step()
        finally:
            live.clear()

    def bad_update(self):
        value, in_moment = self.chance.choice([(math.nan, False), (math.nan, True), (1e5, False)])

        def damage(run):
            weight = run.model.net[2].weight
            (run.inner.state[weight]["exp_avg_sq"] if in_moment else weight)[0, 0] = value

        self.with_hook(self.runs, damage)

    def interrupt(self):
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            self.with_hook(
                [self.guarded], lambda _: self.rank or signal.raise_signal(signal.SIGINT)
            )
        signal.signal(signal.SIGINT, before)

    def edit(self):
        # Frozen weights and buffers that keep changing are training, so each is edited only once.
        which = self.rare_edits.pop() if self.rare_edits and self.steps > 8 else 0
        if not which and self.twin.model.net[2].weight.abs().max() > 100:
            return  # the loss is too wild to show it
        self.marks[which] = self.chance.choice(
            [v for v in (1.0, 2.0, 3.0) if v != self.marks[which]]
        )
        through_data = self.chance.random() < 0.5
        for run in self.runs:
            mark = (run.model.trained, run.model.frozen, run.model.buffer)[which]
            with torch.no_grad():
                (mark.data if through_data else mark).fill_(self.marks[which])

    def save(self):
        run = self.guarded
        if self.ranks > 1:
            run.optimizer.ensure_finite()
        saved = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()])
        assert finite([saved[0], saved[1]["state"]])
        self.saves.append((saved, list(self.marks)))

    def load(self):
        if self.saves:
            (weights, moments), marks = self.chance.choice(self.saves)
            stored = moments["autoguard"]["state"]
            self.marks, self.under_remedy = list(marks), '"cap":0' in stored or '"limit"' in stored
            for run in self.runs:
                run.model.load_state_dict(weights)
                run.optimizer.load_state_dict(copy.deepcopy(moments))

    def evaluate(self):
        with torch.no_grad():
            outputs = [run.model.eval()(batch(0)[0]) for run in self.runs]
        assert same_bits(*outputs)
        for run in self.runs:
            run.model.train()

    def announce(self):
        self.guarded.optimizer.expect_change("a whim")

    def close(self):
        self.guarded.optimizer.close()

    def drop(self):
        if finite(self.guarded.state()):  # or the new guard would have nothing to go back to
            self.guarded.optimizer = None
            gc.collect(1)
            self.wrap()


STEPPING = ("step", "bad_batch", "bad_update", "interrupt")


def same_bits(a, b):
    if isinstance(a, torch.Tensor):
        return same(a.nan_to_num(7.0), b.nan_to_num(7.0))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)
    return all(map(same_bits, a, b))

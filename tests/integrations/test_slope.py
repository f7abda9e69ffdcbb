"""Measuring whether the loss is the function whose gradient is followed leaves no trace."""

from functools import partial
from statistics import median

import pytest
import torch
from torch import nn, optim

from autoguard import GuardedOptimizer
from tests.helpers import Job, batch, loss_on, make_model, probing, same, state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STEPS = range(4, 9)


@pytest.mark.parametrize(
    "options",
    [{}, {"clip": 0.01}, *({"precision": each} for each in ("bf16-mixed", "bf16-true", "fp16"))],
    ids=str,
)
def test_a_true_loss_reads_one_under_a_trainer(options, tmp_path):
    with probing(STEPS) as readings:
        job = Job(10, **options).run("callback", tmp_path)
    assert median(readings) == pytest.approx(1, abs=0.15)
    plain = Job(10, **options).run("callback", tmp_path, guarded=False)
    assert same([job.end, job.rng], [plain.end, plain.rng])


def readings_of(loss_of, micro_batches=1):
    def train(guarded):
        model = make_model().eval()
        optimizer = optim.AdamW(model.parameters())
        optimizer = GuardedOptimizer(optimizer, model) if guarded else optimizer
        for step in range(10):
            optimizer.zero_grad()
            for index in range(step * micro_batches, (step + 1) * micro_batches):
                ((loss := loss_of(model, index)) / micro_batches).backward()
                if guarded:
                    optimizer.observe(loss, recompute=partial(loss_of, model, index))
            optimizer.step()
        return state(model)

    with probing(STEPS) as readings:
        assert same(train(True), train(False))
    return readings


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_and_in_a_plain_loop(micro_batches):
    assert readings_of(loss_on, micro_batches) == pytest.approx([1] * len(STEPS), abs=0.05)


def test_a_loss_whose_value_hides_the_followed_term_does_not():
    def as_in_grpo(model, index):
        x, advantage = batch(index)
        chance = nn.functional.logsigmoid(model(x))
        return 1 - (torch.exp(chance - chance.detach()) * advantage).mean()

    assert readings_of(as_in_grpo) == pytest.approx([0] * len(STEPS), abs=0.05)

"""Runs that stay finite and go wrong all the same, and the healthy ones that resemble them."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from autoguard import GuardConfig, GuardedOptimizer
from autoguard.cli import main


def net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )


def fit(model, inner, steps=200, forward=None, factor=None, config=None, term=None):
    """Returns the warnings by their reason, and the exit status."""
    optimizer = GuardedOptimizer(inner, model, config, log_path="log.jsonl")
    schedule = factor and LambdaLR(optimizer, factor)
    for step in range(steps):
        x = torch.randn(64, 8)
        y = 3 * x[:, :1] + 0.1 * torch.randn(64, 1)
        output = forward(x, step) if forward else model(x)
        loss = (output - y).square().mean() + (term(output) if term else 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
        schedule and schedule.step()
    optimizer.close()
    warnings = {d.reason: d for d in optimizer.decisions if d.action == "warn"}
    return warnings, main(["log", "log.jsonl", "--check"])


def adamw(params, rate=3e-3):
    return torch.optim.AdamW(params, rate)


@pytest.mark.parametrize("cut_off", [torch.Tensor.detach, lambda h: h.detach() + 0 * h])
def test_layers_with_no_gradient_or_a_zero_one_are_named(cut_off):
    model = net()
    said, status = fit(
        model, adamw(model.parameters()), forward=lambda x, _: model[4](cut_off(model[:4](x)))
    )
    assert said["idle_parameters"].evidence["no_gradient"] == ["0.weight", "2.weight"]
    assert status == 6


def test_a_run_in_which_nothing_has_a_gradient():
    model, other = net(), net()
    said, status = fit(model, adamw(model.parameters()), forward=lambda x, _: other(x))
    assert (said["idle_parameters"].evidence["share"], status) == (1, 6)


def test_a_head_that_was_replaced_after_the_optimizer_was_made():
    model = net()
    optimizer, model[4] = adamw(model.parameters()), nn.Linear(32, 1)
    assert fit(model, optimizer)[0]["idle_parameters"].evidence["no_optimizer"] == ["4.weight"]


def test_a_group_whose_rate_cannot_move_it_is_named_but_one_at_zero_is_meant():
    for rate, named in ((1e-14, ["0.weight"]), (0.0, None)):
        model = net()
        groups = [{"params": model[0].parameters(), "lr": rate}, {"params": model[1:].parameters()}]
        idle = fit(model, adamw(groups))[0].get("idle_parameters")
        assert (idle and idle.evidence["unmoved"]) == named


def test_layers_that_wake_later_leave_the_run_clean():
    model = net()

    def forward(x, step):
        hidden = model[:4](x)
        return model[4](hidden if step > 100 else hidden.detach())

    said, status = fit(model, adamw(model.parameters()), forward=forward)
    assert "begun to train" in said["idle_parameters"].message and status == 0


def test_experts_whose_turn_comes_between_two_looks_are_no_fault():
    experts = nn.ModuleList(net() for _ in range(2))

    def forward(x, step):
        return sum(expert(x) * (index == step % 2) for index, expert in enumerate(experts))

    assert fit(experts, adamw(experts.parameters()), forward=forward) == ({}, 0)


def test_a_lazy_layer_that_first_runs_later_is_trained_and_guarded():
    model = nn.ModuleList([net(), nn.LazyLinear(1)])

    def forward(x, step):
        return model[0](x) + (model[1](x) * (torch.nan if step == 150 else 1) if step > 20 else 0)

    said, status = fit(model, adamw(model.parameters()), forward=forward)
    assert (said, status) == ({}, 3) and model[1].weight.isfinite().all()


def test_layers_behind_one_that_starts_at_zero_and_a_warm_up_from_zero_are_no_fault():
    model = net()
    nn.init.zeros_(model[4].weight)
    assert fit(model, adamw(model.parameters()), factor=lambda s: min(s / 50, 1)) == ({}, 0)


@pytest.mark.parametrize(
    "factor", [lambda s: max(1 - s / 40, 0), lambda s: 0.1 ** (s // 8), lambda s: 0]
)
def test_a_rate_that_is_zero_for_most_of_the_run(factor):
    model = net()
    said, status = fit(model, adamw(model.parameters()), factor=factor)
    assert "zero_lr" in said and status == 6


def test_an_initial_rate_of_one_that_a_schedule_scales_is_not_called_absurd():
    model = net()
    optimizer = adamw(model.parameters(), 1.0)
    assert fit(model, optimizer, factor=lambda s: min((s + 1) / 50, 1) / 300) == ({}, 0)


def test_the_group_that_is_far_too_fast_is_named():
    model = net()
    fast = {"params": model[2].parameters(), "lr": 0.9, "name": "middle"}
    optimizer = torch.optim.AdamW([{"params": model[::4].parameters()}, fast], 1e-3, (0.0, 0.0))
    said, _ = fit(model, optimizer, config=GuardConfig(mode="observe"))
    assert "optimizer 0, group 1 ('middle')" in said["too_fast"].message


def test_moments_that_were_lost_are_named_and_kept_ones_are_not():
    model = net()
    fit(model, trained := adamw(model.parameters()), 400)
    for keeps in (True, False):
        resumed = adamw((twin := copy.deepcopy(model)).parameters(), 1e-2)
        if keeps:
            resumed.load_state_dict(trained.state_dict())
        assert ("fresh_optimizer" in fit(twin, resumed, 40)[0]) != keeps


def test_a_guard_that_resumes_beside_an_empty_optimizer_says_so_at_once():
    model = net()
    optimizer = GuardedOptimizer(adamw(model.parameters()), model)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(1, 8)).sum().backward()
        optimizer.step()
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})
    assert [decision.reason for decision in optimizer.decisions] == ["fresh_optimizer"]


def test_a_run_that_ends_no_better_than_it_began():
    model = net()
    said, status = fit(model, adamw(model.parameters(), 1e-7), term=lambda _: 100.0)
    assert "not_learning" in said and status == 6


class Distance(nn.Module):
    def forward(self, h):
        return h + (h - h.detach()).square().sum(1, keepdim=True).sqrt()


def test_a_nan_born_in_backward_is_traced_to_its_line_and_its_argument():
    model = nn.Sequential(net(), Distance())
    message = fit(model, adamw(model.parameters()), 6)[0]["backward"].message
    line = Distance.forward.__code__.co_firstlineno + 1
    assert (
        f"sqrt() at test_quiet_failures.py:{line}. Its tensor argument 1 ran from 0 to 0" in message
    )


def test_a_missing_target_that_is_masked_too_late_is_named():
    model, target = net(), torch.tensor([[1.0], [torch.nan]]).repeat(32, 1)

    def term(output):
        return nn.functional.mse_loss(output, target, reduction="none")[::2].mean()

    message = fit(model, adamw(model.parameters()), 6, term=term)[0]["backward"].message
    assert "mse_loss()" in message and "argument 2, which is data, was not finite" in message

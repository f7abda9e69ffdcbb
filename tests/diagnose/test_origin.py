"""The rules hold for other shapes of model. Each fault is in every batch."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autoguard import GuardConfig
from autoguard.diagnose.explain import explain
from tests.diagnose.jobs import Inspected, Job, classify, has_hooks, mlp, points, stop

FUTURE = torch.arange(8) >= 4
SHORT = GuardConfig(max_skip_share=0.04)  # the rules need only a few bad steps


class Between(nn.Module):
    """Functional code between two layers."""

    def __init__(self, code):
        super().__init__()
        self.first, self.last, self.code = nn.Linear(4, 8), nn.Linear(8, 2), code

    def forward(self, x):
        return self.last(self.code(self.first(x)))


class Apply(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def forward(self, *args):
        return self.code(*args)


class FocalLoss(Apply):
    pass


class ReturnsLoss(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.body, self.criterion = mlp(), criterion

    def forward(self, *, x, labels):
        logits = self.body(x)
        return {"loss": self.criterion(logits, labels).mean(), "logits": logits}


@dataclass
class Batch:
    x: torch.Tensor


def diagnose(tmp_path, net, entry="wrapper", **job):
    error = stop(Job(net, config=SHORT, **job), entry, tmp_path)
    assert "lower_lr" not in error.actions
    return error.diagnosis


def by_keyword(net, batch):
    return net(x=batch[0], labels=batch[1])["loss"]


def saturated(logits, labels):
    return -(1 - (logits + 30).sigmoid()).log()


def naive_softmax(h):
    weights = (h + 100).exp()
    return weights / weights.sum(-1, keepdim=True)


def with_nan(step):
    x, y = points(step)
    x[0, 0] = math.nan
    return x, y


@pytest.mark.parametrize(
    ("code", "operation", "words"),
    [
        (naive_softmax, "exp", "subtract the maximum"),
        (lambda h: (h + 100).exp_(), "exp", "above 88.7"),
        (lambda h: naive_softmax(h.masked_fill(FUTURE, -math.inf)), "exp", "above 88.7"),
        (lambda h: naive_softmax(h + FUTURE.float().log()), "exp", "above 88.7"),
        (lambda h: (h - math.inf).softmax(-1), "softmax", "wholly masked"),
        (lambda h: h.relu().log(), "log", "fell to 0"),
        (lambda h: h.relu() * h.relu().log(), "log", "log of zero"),
        (lambda h: h / (0 * h).sum(), "div", "division by zero"),
        (lambda h: 1 / h.relu(), "div", "division by zero"),
        (torch.sqrt, "sqrt", "negative"),
    ],
)
def test_the_operation_is_named(code, operation, words, tmp_path):
    found = diagnose(tmp_path, nn.Sequential(Between(code)))
    assert (found.cause, found.module) == ("forward", "0")
    assert (found.details["operation"], found.details["after"]) == (operation, "0.first")
    assert words in str(found)


def test_a_mask_that_passes_between_modules_is_not_blamed(tmp_path):
    mask = Apply(lambda h: h.masked_fill(FUTURE, -math.inf))
    found = diagnose(tmp_path, mlp(mask, Apply(naive_softmax)))
    assert (found.module, found.details["operation"]) == ("2", "exp")


def test_a_model_that_returns_log_of_zero(tmp_path):
    net = nn.Sequential(mlp(), Apply(lambda h: (h * (h > 0)).log()))
    found = diagnose(tmp_path, net, loss=lambda net, b: F.nll_loss(net(b[0]), b[1]))
    assert (found.cause, found.module, found.details["operation"]) == ("forward", "1", "log")


def test_masked_logits_that_the_loss_mishandles(tmp_path):
    def entropy(net, batch):
        logs = net(batch[0]).log_softmax(-1)
        return (logs.exp() * logs).mean()

    net = nn.Sequential(nn.Linear(4, 8), Apply(lambda h: h.masked_fill(FUTURE, -math.inf)))
    found = diagnose(tmp_path, net, loss=entropy)
    assert (found.cause, found.details["masked"]) == ("loss_function", True)


@pytest.mark.parametrize(
    ("criterion", "module"), [(saturated, None), (FocalLoss(saturated), "criterion")]
)
def test_a_model_that_returns_its_loss(criterion, module, tmp_path):
    found = diagnose(tmp_path, ReturnsLoss(criterion), loss=by_keyword)
    assert (found.cause, found.module) == ("loss_function", module)
    assert found.details["operation"] == "log"


def test_an_overflow_is_found_behind_a_returned_loss(tmp_path):
    found = diagnose(tmp_path, ReturnsLoss(lambda h, _: naive_softmax(h)), loss=by_keyword)
    assert (found.cause, found.details["operation"]) == ("forward", "exp")


def test_code_in_the_training_step(tmp_path):
    def loss(net, batch):
        return F.cross_entropy(net[2](naive_softmax(net[0](batch[0]))), batch[1])

    net = mlp()
    net[0].requires_grad_(False)
    found = diagnose(tmp_path, net, "direct", loss=loss)
    assert (found.cause, found.module, found.details["after"]) == ("forward", None, "net.0")


def test_an_epsilon_that_is_zero_in_fp16_is_no_overflow(tmp_path):
    found = diagnose(tmp_path, mlp(Apply(lambda h: h / (h.relu() + 1e-8))), fp16=True)
    assert (found.cause, found.details["operation"]) == ("forward", "div")


@pytest.mark.parametrize("entry", ["wrapper", "direct"])
def test_missing_values_that_the_model_fills_are_not_blamed(entry, tmp_path):
    net = nn.Sequential(Apply(torch.nan_to_num), mlp(Apply(naive_softmax)))
    found = diagnose(tmp_path, net, entry, data=with_nan)
    assert (found.cause, found.details["operation"]) == ("forward", "exp")


@pytest.mark.parametrize(
    ("pack", "unpack"), [(lambda x: {"x": x}, lambda b: b["x"]), (Batch, lambda b: b.x)]
)
def test_bad_input_in_a_container(pack, unpack, tmp_path):
    net = nn.Sequential(Apply(unpack), mlp())
    found = diagnose(
        tmp_path, net, data=with_nan, loss=lambda net, b: classify(net, (pack(b[0]), b[1]))
    )
    assert found.cause == "bad_input"


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant, tmp_path):
    def loss(net, batch):
        hidden = checkpoint(net[1], net[0](batch[0]), use_reentrant=reentrant)
        return F.cross_entropy(net[2](hidden), batch[1])

    found = diagnose(tmp_path, mlp(Apply(naive_softmax)), loss=loss)
    assert (found.module, found.details["operation"]) == ("1", "exp")


def test_ids_given_by_keyword(tmp_path):
    ids = torch.tensor([3, -100])
    found = diagnose(tmp_path, nn.Embedding(10, 2), loss=lambda net, _: net(input=ids).sum())
    assert "id -100" in found.seen


def search(loss=classify, net=None, **training):
    """The diagnosis, or the warning where the gradients stay finite."""
    run = Inspected(net or mlp()).train(loss, **training)
    fault = run.inspector.usual_fault(run.steps) or run.only_alert().fault
    assert not torch.overrides.has_torch_function((torch.zeros(1),))
    return explain(fault, "it went wrong", [])


def ctc(out, criterion=F.ctc_loss):
    return criterion(out.log_softmax(1)[:2, None], torch.ones(1, 3).long(), (2,), (3,))


@pytest.mark.parametrize(
    ("term", "operation", "words"),
    [
        (lambda out: out[:0].mean(), "mean", "mean over nothing"),
        (lambda out: F.l1_loss(out[:0], torch.zeros(0, 2)), "l1_loss", "mean over nothing"),
        (lambda out: F.cross_entropy(out, torch.full((16,), -100)), "cross_entropy", "ignored"),
        (lambda out: out[:1].std(0).sum(), "std", "one sample"),
        (ctc, "ctc_loss", "zero_infinity"),
        (lambda out: out.relu().log().sum(), "log", "log of zero"),
        (lambda out: out.sqrt().sum(), "sqrt", "root of a negative"),
        (lambda out: out.sum() / (out > 1e9).sum(), "div", "division by zero"),
        (lambda out: (out + 100).exp().sum(), "exp", "above 88.7"),
        (lambda out: (out + 5).acos().sum(), "acos", "cosine past 1"),
        (lambda out: (out**1.5).sum(), "pow", "fractional power"),
        (lambda out: ((out + 1e20) ** 2).sum(), "pow", "overflows float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_the_operation_is_named_outside_every_module(term, operation, words):
    def loss(net, batch):
        out = net(batch[0])
        out.detach()[:0].sum().div(0)  # a metric, which has no part in the loss
        return F.cross_entropy(out, batch[1]) + term(out)

    found = search(loss)
    assert (found.cause, found.details["operation"]) == ("loss_function", operation)
    assert words in found.suspected + found.advice
    assert ("log of zero" in found.suspected) == (operation == "log")


def test_the_operation_is_named_in_one_of_torchs_loss_modules():
    net = nn.ModuleDict({"body": mlp(), "criterion": nn.CTCLoss()})
    found = search(lambda net, batch: ctc(net.body(batch[0]), net.criterion), net)
    assert (found.module, found.details["operation"]) == ("criterion", "ctc_loss")


@pytest.mark.parametrize(
    ("term", "operation", "words"),
    [
        (lambda out: (out - out).square().mean().sqrt(), "sqrt", "at or near zero"),
        (lambda out: (0 * out + 1).acos().sum(), "acos", "at -1 and 1"),
        (lambda out: out.sqrt().where(out > 0, 0).sum(), "sqrt", "masked only after use"),
    ],
)
def test_the_derivative_is_named(term, operation, words):
    found = search(lambda net, batch: term(net(batch[0])))
    assert (found.cause, found.details["operation"]) == ("backward", operation)
    assert words in found.suspected


class Attends(nn.Module):
    """The first position has no key to attend to, and the loss leaves it out."""

    def __init__(self):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(4, 1), nn.Linear(4, 2)

    def forward(self, x):
        mask = torch.ones(16, 16, dtype=torch.bool).triu()
        return self.head(self.attention(x, x, x, attn_mask=mask)[0])


def without_first(net, batch):
    return F.cross_entropy(net(batch[0])[1:], batch[1][1:])


def test_a_nan_that_the_loss_ignores_is_born_in_forward():
    found = search(without_first, Attends())
    assert (found.cause, found.module) == ("forward", "attention")
    assert "The loss was finite" in found.seen
    assert "every key masked" in found.suspected


def test_an_unwatched_step_claims_no_birthplace():
    run = Inspected(Attends()).train(without_first, steps=1)
    assert "backward" not in explain(run.faults[0], "it went wrong", []).seen
    assert set(run.inspector.evidence(run.faults[0])) == {"parameters"}


def test_a_rare_fault_is_caught_by_a_longer_watch():
    def loss(net, batch):
        return classify(net, batch) * (1 / torch.tensor(float(run.steps % 40 > 0)))

    run = Inspected(mlp())
    run.train(loss, steps=81)
    assert [fault and fault.details["operation"] for fault in run.faults] == [None, None, "div"]


def test_a_harmless_nan_loss_is_named_once_and_then_left_alone():
    def loss(net, batch):
        hooked.append(has_hooks(net))
        out = net(batch[0])
        return F.cross_entropy(out, batch[1]) + out[:0].mean()

    hooked = []
    alert = Inspected(mlp()).train(loss, steps=6).only_alert()
    assert "mean() in float32, which had no values" in alert.message
    assert hooked == [False, True, False, False, False, False]


def test_tracing_leaves_the_modes_of_others_in_place():
    class Other(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def loss(net, batch):
        with Other():
            out = net(batch[0])
        seen.clear()
        value = out.sqrt().sum()
        assert not seen
        return value

    seen = []
    assert search(loss).cause == "loss_function"


def test_a_loss_under_vmap_is_still_blamed():
    found = search(lambda net, batch: torch.vmap(lambda row: row.sqrt())(net(batch[0])).sum())
    assert found.cause == "loss_function"

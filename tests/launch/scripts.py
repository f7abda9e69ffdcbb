"""Loops that know nothing of the guard. `python scripts.py NAME...` prints a digest of each."""

import copy
import hashlib
import os
import pickle
import sys
import threading
import weakref

import torch
import torch.distributed as dist
from torch import nn

NAN_AT = int(os.environ.get("NAN_AT", -1))


def net(outputs=1):
    return nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.05), nn.Linear(32, outputs)
    )


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels):
        output = self.net(x)
        return {"output": output, "loss": (output - labels).square().mean()}


def batches(steps=130, each=1):
    """At step 90 the targets turn noisy, which sets off a comparison."""
    last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    for index in range(steps * each):
        x = torch.randn(128, 8)
        y = x[:, :1] + (index >= 90 * each) * torch.randn(128, 1)
        yield x * (torch.nan if index == NAN_AT * each and last else 1), y


def criterion(model=None, call=None):
    model, loss_of = model or net(), nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    for x, y in batches():
        optimizer.zero_grad()
        loss_of((call or model)(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        scheduler.step()
    return model


def compiled():
    return criterion(model := net(), torch.compile(model, backend="aot_eager"))


def scaled_and_accumulated():
    model, scaler = Whole(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for index, (x, y) in enumerate(batches(each=2)):
        with torch.autocast("cpu", torch.float16):
            loss = model(x, labels=y)["loss"] / 2
        scaler.scale(loss).backward()
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def two_optimizers():
    model = net()
    optimizers = [torch.optim.Adam([p for p in model.parameters() if p.ndim == n]) for n in (1, 2)]
    for x, y in batches():
        model.zero_grad()
        (model(x) - y).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def closure():
    model = Whole()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in batches():

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            (loss := model(x, y)["loss"]).backward()
            return loss

        assert optimizer.step(evaluate).ndim == 0
    return model


def inner_loops():
    """Each step attacks its batch with an optimizer of its own, and fits a throwaway probe."""
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in batches():
        for trained in ([x.requires_grad_()], list((probe := nn.Linear(8, 1)).parameters())):
            inner = torch.optim.SGD(trained, 0.0)
            probe(x).mean().backward()
            inner.step() if x.isfinite().all() else None
        optimizer.zero_grad()
        (model(x.detach()) - y).square().mean().backward()
        optimizer.step()
    return model


def fit(model, optimizer, steps=130):
    for x, y in batches(steps):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    return model


def exported():
    model = criterion()
    assert b"autoguard" not in pickle.dumps([model, copy.deepcopy(model)])
    torch.jit.trace(model.eval(), torch.ones(2, 8))
    return torch.jit.script(model)


def copied():
    model = net()
    return fit(*copy.deepcopy((model, torch.optim.Adam(model.parameters()))))


def compiled_step():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return fit(model, optimizer)


def folds():
    """All are made before any trains."""
    jobs = [(model := net(), torch.optim.Adam(model.parameters())) for _ in range(2)]
    return [fit(*job) for job in jobs][-1]


def beside_a_thread():
    other = net()
    thread = threading.Thread(target=fit, args=(other, torch.optim.Adam(other.parameters()), 50))
    thread.start()
    model = criterion()
    thread.join()
    return model


def ddp_and_then_one_rank():
    model = criterion(wrapper := nn.parallel.DistributedDataParallel(net())).module
    if dist.get_rank() == 0:
        fit(model, torch.optim.SGD(model[-1].parameters(), 1e-3), 5)
    return wrapper


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    return criterion(fully_shard(net()))


def on_one_rank_alone():
    return criterion() if dist.get_rank() == 0 else net()


def resumed():
    """It saves, builds everything anew, and loads."""
    saved, rates = None, []
    for _ in range(2):
        model = Whole()
        optimizer = torch.optim.Adam(model.parameters(), 3.0)
        optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for x, y in batches(2 if saved else 80):
            optimizer.zero_grad()
            model(x, y)["loss"].backward()
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
        saved = torch.load("saved.pt")
    print("last rate", rates[-1])
    return model


def changed_in_place():
    """Its class is changed to one that clips, and then a wrapper copies its attributes."""

    class Clipped(torch.optim.Adam):
        def step(self):
            nn.utils.clip_grad_value_(self.param_groups[0]["params"], 1e-3)
            super().step()

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            vars(self).update(vars(inner), inner=inner)

        def step(self):
            self.param_groups[0]["params"][0].grad.zero_()
            self.inner.step()

    optimizer = torch.optim.Adam((model := net()).parameters())
    optimizer.__class__ = Clipped
    return fit(model, Wrapper(optimizer), 80)


def sweep():
    for _ in range(2):
        model = net()
        weight = weakref.ref(fit(model, torch.optim.Adam(model.parameters()), 20)[0].weight)
        del model
        assert weight() is None
    return net()


def scaled_by_hand():
    model = Whole()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for index, (x, y) in enumerate(batches(40, each=2)):
        scale = 2.0 ** (10 + index // 20)
        (model(x, y)["loss"] / 2 * scale).backward()
        if index % 2:
            for param in model.parameters():
                param.grad /= scale
            optimizer.step()
            optimizer.zero_grad()
    return model


def beside_a_failing_model():
    jobs = [(model := net(), torch.optim.Adam(model.parameters())) for _ in range(2)]
    for rate in (1e-3, 1e-3, 30.0, 30.0):
        jobs[1][1].param_groups[0]["lr"] = rate
        for job in jobs:
            torch.manual_seed(0)
            fit(*job, 30)
    return jobs[0][0]


def too_fast(length=None, save_at=None):
    """It learns, at a rate that invites a trial."""
    model, loss_of, truth = net(4), nn.CrossEntropyLoss(), torch.randn(8, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.25)
    schedule = length and torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 1.0, length)
    x = torch.randn(500, 64, 8)
    y = (x @ truth + torch.randn(500, 64, 4)).argmax(-1)
    for step in range(length or 150):
        optimizer.zero_grad()
        loss_of(model(x[step]), y[step]).backward()
        optimizer.step()
        if schedule:
            schedule.step()
        if save_at is not None and step >= save_at:
            model.state_dict()
    return model


def too_fast_with_a_schedule():
    return too_fast(500)


def too_fast_and_saving():
    return too_fast(500, save_at=0)


def own_guard():
    from autoguard import GuardedOptimizer

    model = Whole()
    optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters()), model, log_path="own.jsonl")
    for x, y in batches():
        optimizer.zero_grad()
        (loss := model(x, y)["loss"]).backward()
        optimizer.step(loss=loss)
    return model


def lightning(callbacks=()):
    import lightning as L

    class Module(L.LightningModule, Whole):
        def training_step(self, batch):
            return Whole.forward(self, *batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = L.Trainer(
        max_epochs=1, callbacks=list(callbacks), enable_checkpointing=False, **quiet
    )
    trainer.fit(model := Module(), torch.utils.data.DataLoader(list(batches()), None))
    return model


def lightning_with_own_guard():
    from autoguard import AutoGuard

    return lightning([AutoGuard(log_path="own.jsonl")])


def transformers():
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"x": x, "labels": y} for x, y in batches()], None)

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    args = TrainingArguments("out", max_steps=130, learning_rate=1e-2, use_cpu=True, **quiet)
    InOrder(model := Whole(), args, train_dataset=[0]).train()
    return model


def refused():
    """Its optimizers step during the backward pass."""
    model = Whole()
    for param in model.parameters():
        optimizer = torch.optim.SGD([param], 0.05)
        param.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    for x, y in batches(20):
        model(x, y)["loss"].backward()
    return model


def own_signatures():
    """Its optimizer renames its closure, passes it arguments, and keeps its state in a list."""

    class Odd(torch.optim.SGD):
        def step(self, evaluate):
            evaluate(backward=True)
            super().step()

        def state_dict(self):
            return [super().state_dict()]

        def load_state_dict(self, saved, strict):
            super().load_state_dict(saved[0])

    model = Whole()
    optimizer = Odd(model.parameters(), 0.05)
    for x, y in batches(20):
        optimizer.zero_grad()
        optimizer.step(lambda backward, x=x, y=y: model(x, y)["loss"].backward())
    optimizer.load_state_dict(optimizer.state_dict(), strict=False)
    return model


def closure_that_fetches():
    model, data = Whole(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(130):
        optimizer.zero_grad()
        optimizer.step(lambda: model(*next(data))["loss"].backward())
    return model


def two_halves():
    """Each has its own optimizer. The script throws the gradient of one bad batch away."""
    halves = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizers = [torch.optim.Adam(half.parameters(), 1e-2) for half in halves]
    for index, (x, y) in enumerate(batches(51)):
        loss = (halves[1](halves[0](x)) - y).square().mean() * (torch.nan if index == 30 else 1)
        loss.backward()
        for optimizer in optimizers:
            if loss.isfinite():
                optimizer.step()
            optimizer.zero_grad()
    return nn.Sequential(*halves)


def does_not_learn():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    for _ in range(140):
        optimizer.zero_grad()
        model(torch.ones(8)).square().backward()
        optimizer.step()
    return model


def give_up():
    sys.exit(1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        torch.manual_seed(int(os.environ.get("RANK", 0)) if name != "fsdp2" else 0)
        values = [
            getattr(v, "to_local", v.detach)() for v in globals()[name]().state_dict().values()
        ]
        digest = hashlib.sha256(b"".join(value.numpy().tobytes() for value in values)).hexdigest()
        if os.environ.get("RANK", "0") == "0":
            print(name, digest[:12], "finite" if all(v.isfinite().all() for v in values) else "NaN")
    if "RANK" in os.environ:
        dist.barrier()
        dist.destroy_process_group()

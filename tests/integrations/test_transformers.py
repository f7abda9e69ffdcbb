"""The callback in a real Trainer, on a small BERT."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged, read_log, read_metrics
from tests.helpers import (
    actions,
    assert_same,
    comparing,
    finite,
    first,
    in_step,
    records,
    vouching_for_the_start,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from accelerate.state import AcceleratorState  # noqa: E402
from huggingface_hub.utils import filter_repo_objects  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from autoguard import AutoGuardCallback  # noqa: E402

VOCABULARY = 32
OLD_TRANSFORMERS = transformers.__version__.startswith("4.")
ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("forget_accelerators")
resumes = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="with or without the guard, transformers cannot resume"
)


class Faulty(transformers.Trainer):
    """Multiplies the loss of chosen steps."""

    factors = None

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * self.factors.get(self.state.global_step, 1)


class At(transformers.TrainerCallback):
    """Calls `action(model)` once this many steps are done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(model)


def build(
    folder,
    *callbacks,
    kind=Faulty,
    factors=None,
    scale=None,
    masked=False,
    largest_id=None,
    **settings,
):
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=8,
    )
    ids = torch.randint(largest_id or VOCABULARY, (512, 8))
    if masked:
        model = transformers.BertForMaskedLM(config)
        labels = ids.masked_fill(torch.rand(ids.shape) < 0.5, -100)
    else:
        model, labels = transformers.BertForSequenceClassification(config), ids[:, 0] % 2
    defaults = {"max_steps": 12, "learning_rate": 1e-3, "save_strategy": "no", "logging_steps": 1}
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, report_to=[], **defaults | settings
    )
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    trainer = kind(model, args, train_dataset=data, callbacks=list(callbacks))
    trainer.factors = factors or {}
    if scale is not None:  # on a CPU, `fp16=True` makes no scaler
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer.accelerator.native_amp = True
        AcceleratorState()._mixed_precision = "fp16"
    return trainer


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def history(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def spoil(model):
    model.classifier.weight.data[0, 0] = math.nan


SETTINGS = {
    "default": {},
    "plain optimizer": {"optim": "adamw_torch"},
    "no clipping": {"max_grad_norm": 0.0},
    "accumulation": {"gradient_accumulation_steps": 3},
    "accumulation by tokens": {"gradient_accumulation_steps": 3, "masked": True},
    "bf16": {"bf16": True},
    "scaler": {"scale": 2.0**10},
    "overflows, fused": {"scale": 2.0**19},
    "overflows, plain": {"scale": 2.0**19, "optim": "adamw_torch"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_idle_is_identical_and_reads_the_true_loss_and_norm(tmp_path, name):
    settings = {"max_grad_norm": 0.01} | SETTINGS[name] if name != "default" else {}
    plain = build(tmp_path / "plain", **settings)
    plain.train()
    rng = torch.get_rng_state()
    guarded = build(tmp_path, guard := AutoGuardCallback(), **settings)
    guarded.train()
    assert guard.decisions == []
    assert_same(guarded.model.state_dict(), plain.model.state_dict())
    assert_same(guarded.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])
    assert torch.equal(torch.get_rng_state(), rng)
    losses, norms = history(plain, "loss"), history(plain, "grad_norm")
    assert all(map(math.isfinite, norms)) != name.startswith("overflows")
    assert len(history(guarded, "autoguard/risk")) == 12
    # transformers 4 logs no norm unless it clips, and rounds the loss to four places.
    assert len(norms) == 12 or (OLD_TRANSFORMERS and name == "no clipping")
    for seen, true in zip(history(guarded, "autoguard/grad_norm"), norms, strict=False):
        assert seen == pytest.approx(true, rel=1e-4) or not math.isfinite(seen + true)
    rows = read_metrics(tmp_path)
    assert rows
    close = {"abs": 1e-4} if OLD_TRANSFORMERS else {"rel": 1e-5}
    assert [row.loss for row in rows] == pytest.approx([losses[row.step] for row in rows], **close)


@pytest.mark.parametrize("name", ["default", "accumulation", "bf16", "scaler"])
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
def test_a_nan_loss_is_a_real_skip(tmp_path, name, optim):
    kept, heard = [], []
    watchers = [At(step, lambda model: kept.append(copy_of(model))) for step in (5, 6, 7)]
    guard = AutoGuardCallback(on_decision=heard.append)
    trainer = build(tmp_path, guard, factors={5: math.nan}, optim=optim, **SETTINGS[name])
    trainer.callback_handler.callbacks += watchers
    trainer.train()
    assert actions(guard) == [(5, "skip")]
    assert heard == guard.decisions
    assert [d.action for d in read_log(tmp_path)] == ["skip"]
    assert_same(kept[0], kept[1])
    assert not torch.equal(kept[1]["classifier.weight"], kept[2]["classifier.weight"])
    assert history(trainer, "autoguard/skipped_steps")[-1] == 1


@pytest.mark.parametrize("name", ["accumulation", "accumulation by tokens", "scaler"])
def test_a_comparison_gives_the_steps_own_loss_and_leaves_no_trace(tmp_path, name):
    def run(*guard):
        trainer = build(tmp_path, *guard, max_steps=4, **SETTINGS[name])
        trainer.train()
        return trainer.model.state_dict(), history(trainer, "loss"), torch.get_rng_state()

    with comparing({1, 3}) as heard:
        assert_same(run(AutoGuardCallback()), run())
    loss, live, old = heard[3]
    assert live == pytest.approx(loss, rel=0.02) and old != live  # the dropout is another


def test_saves_and_evaluations_get_the_live_state_even_if_another_is_better(tmp_path):
    def run(folder, *guard):
        settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        trainer, results = build(folder, *guard, **settings), []
        trainer.add_callback(
            At(3, lambda _: results.append(trainer.evaluate(trainer.train_dataset[:8])))
        )
        trainer.train()
        saved = load_file(folder / "checkpoint-2" / "model.safetensors")
        return saved, results[0]["eval_loss"], results[0]["epoch"], trainer.model.state_dict()

    with vouching_for_the_start():
        assert_same(run(tmp_path / "guarded", AutoGuardCallback()), run(tmp_path / "plain"))


def test_an_error_that_a_callback_catches_leaves_the_guard_in_place(tmp_path):
    def benchmark(_):
        with pytest.raises(ZeroDivisionError):
            trainer.evaluate(trainer.train_dataset[:8])

    trainer = build(tmp_path, guard := AutoGuardCallback(), At(2, benchmark), factors={6: math.nan})
    trainer.compute_metrics = lambda _: 1 / 0
    trainer.train()
    assert actions(guard) == [(6, "skip")]


@pytest.mark.parametrize("says_so", [False, True])
def test_nan_weights_that_generation_meets_are_rolled_back(says_so, tmp_path):
    class Sampling(Faulty):
        def training_step(self, model, inputs, *args, **kwargs):
            torch.multinomial(model(inputs["input_ids"]).logits.softmax(-1), 1)
            return super().training_step(model, inputs, *args, **kwargs)

    trainer = build(tmp_path, guard := AutoGuardCallback(), At(5, spoil), kind=Sampling)
    if says_so:
        trainer.generation_config = None
    trainer.train()
    assert actions(guard) == [(5, "rollback")] and finite(trainer.model.state_dict())
    assert ("error" in guard.decisions[0].evidence) is not says_so


def test_an_earlier_callback_ends_training_on_finite_weights(tmp_path):
    class Export(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            self.saved = copy_of(model)

    build(tmp_path, export := Export(), At(12, spoil), AutoGuardCallback()).train()
    assert finite(export.saved)


def test_a_subclass_with_its_own_backward_pass_gives_its_loss_and_its_norm(tmp_path):
    class Direct(Faulty):
        def training_step(self, model, inputs, *_, **__):
            (loss := self.compute_loss(model.train(), inputs)).backward()
            return loss.detach()

    trainer = build(tmp_path, AutoGuardCallback(), kind=Direct, max_grad_norm=1e-3)
    trainer.train()
    rows = read_metrics(tmp_path)
    assert [row.loss for row in rows] == pytest.approx(history(trainer, "loss"), abs=1e-3)
    assert [row.grad_norm for row in rows] == pytest.approx(history(trainer, "grad_norm"), 1e-3)


def test_a_batch_whose_labels_are_popped_is_evaluated_again_and_again(tmp_path):
    trainer = build(tmp_path, AutoGuardCallback(), label_smoothing_factor=0.1, max_steps=4)
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: transformers.BatchEncoding(collate(rows))
    with comparing({2, 3}) as heard:
        trainer.train()
    assert len(heard) == 2 and all(heard.values())


@pytest.mark.parametrize("own_log", [None, "decisions.jsonl", "logs/guard.jsonl"])
def test_nothing_of_the_guards_lies_where_the_hub_would_take_it(own_log, tmp_path):
    guard = AutoGuardCallback({"max_skip_share": 0.01}, own_log and tmp_path / own_log)
    with pytest.raises(TrainingDiverged) as caught:
        build(tmp_path, guard, factors=dict.fromkeys(range(3, 12), math.nan)).train()
    files = [str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()]
    uploaded = filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])
    assert list(uploaded) == ([own_log] if own_log else [])
    assert Path(caught.value.batch_path).exists() and read_log(guard.log_path)


@resumes
def test_a_checkpoint_from_an_incident_can_still_go_back(tmp_path):
    def wreck(model):
        in_step(trainer.optimizer.optimizer, lambda: model.classifier.bias[0].add_(500))

    settings = {"save_strategy": "steps", "save_steps": 32, "max_steps": 88}
    trainer = build(tmp_path, AutoGuardCallback(), At(30, wreck), **settings)
    trainer.train()
    assert load_file(tmp_path / "checkpoint-32/model.safetensors")["classifier.bias"][0] > 400
    resumed = build(tmp_path / "resumed", guard := AutoGuardCallback(), **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-32"))
    assert first(guard, "rollback").evidence["to_step"] < 32
    assert resumed.model.classifier.bias[0] < 1


def test_a_numerical_error_in_the_forward_pass_is_a_skip(tmp_path):
    def validate(module, args, logits):
        torch.distributions.Normal(
            logits, float(trainer.state.global_step != 5), validate_args=True
        )

    trainer = build(tmp_path, guard := AutoGuardCallback(), gradient_accumulation_steps=2)
    trainer.model.classifier.register_forward_hook(validate)
    trainer.train()
    assert actions(guard) == [(5, "skip")] and "ValueError" in guard.decisions[0].message


def test_the_progress_bar_shows_a_cut(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("autoguard.decide.policy.Policy.cut", 0.25)
    trainer = build(tmp_path, AutoGuardCallback(), transformers.ProgressCallback(), max_steps=2)
    trainer.train()
    assert "autoguard/lr_cut=0.25" in capsys.readouterr().err


def test_a_spike_shows_through_the_default_clipping(tmp_path):
    def magnify(model):
        handles.append(model.classifier.weight.register_hook(lambda grad: grad * 1e5))

    handles, guard = [], AutoGuardCallback()
    trainer = build(tmp_path, guard, At(40, magnify), max_steps=42)
    trainer.callback_handler.callbacks.append(At(41, lambda _: handles[0].remove()))
    trainer.train()
    assert guard.decisions[0].step == 40
    assert history(trainer, "autoguard/grad_norm")[40] > 1000 * trainer.args.max_grad_norm


def test_a_rollback_takes_registered_state_along(tmp_path):
    def damage(model):
        spoil(model)
        extra.weight.data.fill_(7.0)

    guard, extra = AutoGuardCallback(log_path=tmp_path / "mine.jsonl"), nn.Linear(1, 1)
    before = copy_of(extra)
    guard.register_state("extra", extra)
    trainer = build(tmp_path / "out", guard, At(8, damage))
    trainer.train()
    assert "rollback" in [d.action for d in read_log(tmp_path / "mine.jsonl")]
    assert finite(trainer.model.state_dict())
    assert_same(extra.state_dict(), before)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_what_is_saved_is_finite(tmp_path, strategy):
    guard = AutoGuardCallback()
    build(tmp_path, guard, At(12, spoil), save_strategy=strategy, save_steps=12).train()
    saved = load_file(tmp_path / "checkpoint-12" / "model.safetensors")
    assert all(value.isfinite().all() for value in saved.values())
    assert "rollback" in [decision.action for decision in guard.decisions]


@pytest.mark.parametrize("restore", [False, True])
@resumes
def test_resume_carries_the_guard_on(tmp_path, restore):
    settings = {"save_strategy": "steps", "save_steps": 6, "factors": {3: math.nan, 9: math.nan}}
    whole = build(tmp_path, earlier := AutoGuardCallback(), **settings)
    whole.train()
    settings["restore_callback_states_from_checkpoint"] = restore
    resumed = build(tmp_path, second := AutoGuardCallback(), **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    assert actions(second) == [(9, "skip")]
    assert second.decisions[0].run_id == earlier.decisions[0].run_id
    assert second.decisions[0].segment == 1
    assert history(resumed, "autoguard/skipped_steps")[-1] == 2
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("guarded_first", [False, True])
@resumes
def test_checkpoints_load_with_and_without_the_guard(tmp_path, guarded_first):
    guards = [[AutoGuardCallback()], []][:: 1 if guarded_first else -1]
    whole = build(tmp_path, *guards[0], save_strategy="steps", save_steps=6)
    whole.train()
    resumed = build(tmp_path, *guards[1], save_strategy="steps", save_steps=6)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("scale", [None, 2.0**10])
@resumes
def test_a_stop_leaves_a_checkpoint_to_resume_from(tmp_path, scale):
    guard = AutoGuardCallback(GuardConfig(mode="stop"))
    settings = {"save_strategy": "steps", "save_steps": 6, "save_total_limit": 1, "scale": scale}
    trainer = build(tmp_path, guard, At(7, spoil), **settings)
    with pytest.raises(TrainingDiverged) as caught:
        trainer.train()
    assert (tmp_path / "checkpoint-6" / "model.safetensors").exists()
    assert trainer.args.output_dir == str(tmp_path)
    saved = load_file(Path(caught.value.checkpoint_path) / "model.safetensors")
    assert_same(saved, trainer.model.state_dict())
    trainer.remove_callback(At)
    trainer.train(resume_from_checkpoint=caught.value.checkpoint_path)
    assert trainer.state.global_step == 12
    assert all(p.isfinite().all() for p in trainer.model.parameters())
    summaries = records(tmp_path / "_autoguard/decisions.jsonl", "summary")
    assert [summary["outcome"] for summary in summaries] == ["stopped", "finished"]


def test_ids_beyond_the_vocabulary_are_diagnosed(tmp_path):
    trainer = build(tmp_path, AutoGuardCallback(), largest_id=2 * VOCABULARY)
    with pytest.raises(TrainingDiverged) as caught:
        trainer.train()
    assert caught.value.diagnosis.module == "bert.embeddings.word_embeddings"
    assert "training_step" not in vars(trainer)


@pytest.mark.parametrize("scale", [None, 2.0**10])
def test_a_second_run_is_guarded_until_the_callback_is_removed(tmp_path, scale):
    guard = AutoGuardCallback()
    trainer = build(tmp_path, guard, factors={2: math.nan}, max_steps=4, scale=scale)
    trainer.train()
    trainer.train()
    trainer.remove_callback(guard)
    trainer.train()
    assert actions(guard) == [(2, "skip"), (6, "skip")]


@pytest.mark.parametrize("optim", ["lomo", "galore_adamw_layerwise"])
def test_what_cannot_be_protected_is_refused(tmp_path, optim):
    ready = build(tmp_path)
    ready.args.optim = optim  # late, as the libraries behind these are not installed
    with pytest.raises(RuntimeError, match=r"cannot protect.*during backward"):
        transformers.Trainer(ready.model, ready.args, callbacks=[AutoGuardCallback()])


def test_two_guards_are_refused(tmp_path):
    with pytest.raises(ValueError, match="remove the second"):
        build(tmp_path, AutoGuardCallback(), AutoGuardCallback()).train()
    trainer = build(tmp_path, AutoGuardCallback())
    model = trainer.model
    trainer.optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters()), model)
    with pytest.raises(TypeError, match="remove GuardedOptimizer"):
        trainer.train()


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    import autoguard

    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "autoguard.integrations.transformers")
    assert "AutoGuardCallback" not in autoguard.__all__  # or `import *` would need the extra
    with pytest.raises(ImportError, match=r"pip install.*\[transformers\]"):
        _ = autoguard.AutoGuardCallback


def test_the_example_runs(tmp_path, monkeypatch):
    script = ROOT / "examples" / "transformers_trainer.py"
    monkeypatch.setattr(sys, "argv", [str(script), "--out", str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    assert "rollback" in [decision.action for decision in read_log(tmp_path)]

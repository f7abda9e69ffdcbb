"""One run of 40 steps, printed in the manner of many trainers."""

import math
from types import SimpleNamespace

import pytest

from autoguard.record.format import InputError

EPOCH = 10  # steps
STEPS = [
    SimpleNamespace(
        n=n,
        e=(n - 1) // EPOCH,
        i=(n - 1) % EPOCH + 1,
        loss=round(9 - n / 8, 4),
        norm=1 + n % 7 / 4,
        lr=float(f"{n}e-05"),
    )
    for n in range(1, 41)
]
PREAMBLE = """{
  "lr": 0.5,
  "loss_scale": 128
}
Namespace(max_iter=90000, lr=0.1, max_grad_norm=1.0, warmup_steps=100)
loss: 1.0\0\0
  | Name      | Type             | Params
0 | criterion | CrossEntropyLoss | 0
Loading checkpoint shards: 100%|##########| 4/4 [00:02<00:00,  1.50it/s]
device memory usage: 22211 MiB / 40338 MiB
"""
BAR = "45%|\u2588\u2588\u258c  |"

# What each step prints, what the end of an epoch adds, and the values that the lines hold.
STYLES = {
    "nanoGPT": (
        "iter {n}: loss {loss}, time 91.32ms, mfu 12.30%\n",
        "step {n}: train loss 0.1, val loss 0.2\nsaving checkpoint to out\n",
        "",
    ),
    "llm.c": (
        "step {n:4}/19560 | loss {loss} (+nanz)| norm {norm} (-1.02z)| lr {lr} | 42.95 ms | "
        "31.9% bf16 MFU | 123917 tok/s\n",
        "val loss 0.2\nevaluating HellaSwag: 10/79\n",
        "norm lr",
    ),
    "Megatron": (
        " [2024-05-01 12:00:01] iteration {n:8}/  500000 | consumed samples: {n}000 | elapsed time "
        "per iteration (ms): 812.3 | learning rate: {lr:E} | global batch size:   512 | lm loss: "
        "{loss:E} | load_balancing_loss: 1.1E+00 | loss scale: 65536.0 | grad norm: {norm} | "
        "number of skipped iterations:   0 | number of nan iterations:   0 |\n",
        " validation loss at iteration {n} | lm loss value: 2.0E-01 | lm loss PPL: 1.2E+00 |\n",
        "norm lr",
    ),
    "fairseq": (
        "2021-03-01 10:00:00 | INFO | train_inner | epoch 00{e}:    {i} / 10 loss={loss}, "
        "nll_loss=0.3, ppl=12, wps=3e4, num_updates={n}, lr={lr}, gnorm={norm}, loss_scale=16\n",
        "2021-03-01 10:00:00 | INFO | valid | epoch 00{e} | valid on 'valid' subset | loss 0.2 | "
        "num_updates {n}\n2021-03-01 10:00:00 | INFO | train | epoch 00{e} | loss 0.1 | "
        "num_updates {n} | lr 0.5 | gnorm 9\n",
        "norm lr",
    ),
    "JSON after a prefix": (
        '[12:00:01][train_inner][INFO] - {{"epoch": {e}, "update": 0.5, "loss": "{loss}", '
        '"num_updates": "{n}", "lr": "{lr}", "gnorm": "{norm}"}}\n',
        '[12:00:01][valid][INFO] - {{"epoch": {e}, "valid_loss": "0.2"}}\n',
        "norm lr",
    ),
    "timm": (
        "Train: {e} [{i:4}/10 ( 40%)]  Loss: {loss} (6.95)  Time: 0.512s, 2000.10/s  (0.6s, "
        "1900.00/s)  LR: {lr:.3e}  Data: 0.010 (0.020)\n",
        "Test: [   0/10]  Time: 1.2 (1.2)  Loss:  0.2 (0.2)  Acc@1: 10.0 (10.0)\n" * 12,
        "lr",
    ),
    "mmengine": (
        "05/23 23:57:16 - mmengine - \x1b[4m\x1b[97mINFO\x1b[0m - Epoch(train)  [{e}][ {i}/10]  "
        "base_lr: {lr:.4e} lr: {lr:.4e}  eta: 1 day, 2:03:04  time: 0.3  grad_norm: {norm}  "
        "loss: {loss}  loss_cls: 0.3\n",
        "05/23 23:57:16 - mmengine - INFO - Epoch(val) [{e}][50/50]  loss: 0.2\n",
        "norm lr",
    ),
    "detectron2": (
        "[05/23 23:57:47] d2.utils.events INFO:  eta: 20:35:02  iter: {n}  total_loss: {loss}  "
        "loss_cls: 3.018  time: 0.8239  lr: {lr:f}  max_mem: 4710M\n",
        "[05/23 23:57:47] d2.evaluation.evaluator INFO: Inference done 11/5000. 0.05 s/iter.\n",
        "lr",
    ),
    "torchtitan": (
        "[rank0]:2025-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: {n:2}  \x1b[32mloss: "
        "{loss:7.4f}  \x1b[38;2;180;60;0mgrad_norm: {norm:7.4f}  memory: 7GiB(9.0%)  tps: 1,234\n",
        "[rank0]:[titan] 2025-01-02 03:04:05,678 - root - INFO - validate step: {n}  loss: 0.2\n",
        "norm",
    ),
    "DETR": (
        "Epoch: [{e}]  [{i:3}/10]  eta: 0:12:03  lr: {lr:f}  loss: {loss} (7.1)  loss_ce: 2.1 (2.2)"
        "  time: 0.5  max mem: 9000\n",
        "Averaged stats: lr: 0.5  loss: 0.1 (0.1)\nTest:  [ 0/10]  eta: 0:01:00  loss: 0.2 (0.2)\n",
        "lr",
    ),
    "Keras": (
        "\b\b\b\r\x1b[1m{i}/10\x1b[0m \x1b[32m\u2501\u2501\x1b[0m \x1b[1m2s\x1b[0m 5ms/step - "
        "accuracy: 0.5 - loss: {loss}",
        " - val_loss: 0.2\n1/3 - 0s - loss: 0.2\n2/3 - 0s - loss: 0.2\nEpoch {next}/9\n",
        "",
    ),
    "Lightning": (
        f"\rEpoch {{e}}:  {BAR} {{i}}/10 [00:10<00:12, 44.10it/s, v_num=0, train_loss=0.1]"
        f"\rEpoch {{e}}:  {BAR} {{i}}/10 [00:10<00:12, 4.10it/s, val_acc=0.9, train_loss={{loss}}]",
        f"\nValidation DataLoader 0:  {BAR} 2/5 [00:00<00:00, 90.00it/s]\x1b[A"
        f"\rEpoch {{next}}:  {BAR} 0/10 [00:00<?, ?it/s, v_num=0, train_loss=0.1]",
        "",
    ),
    "transformers": (
        f"\r {BAR} {{n}}/40 [00:05<00:45,  2.00it/s]\r      \r{{{{'loss': {{loss}}, 'grad_norm': "
        f"{{norm}}, 'learning_rate': {{lr}}, 'epoch': 0.{{n}}}}}}\n\r {BAR} {{n}}/40 [00:05<00:45]",
        f"\n\r {BAR} 5/5 [00:01<00:00]\r{{{{'eval_loss': 0.2, 'epoch': 1.0}}}}\n",
        "norm lr",
    ),
    "quoted numbers": (
        "{{'loss': '{loss}', 'grad_norm': '{norm}', 'learning_rate': '{lr}', 'epoch': '0.{n}', "
        "'global_step/max_steps': '{n}/40', 'percentage': '2.50%'}}\n",
        "",
        "norm lr",
    ),
    "diffusers": (
        f"\rSteps:  {BAR} {{n}}/40 [00:05<00:45,  1.20s/it, lr={{lr}}, step_loss={{loss}}]",
        "",
        "lr",
    ),
    "epochs in brackets": ("Epoch [{e}/5], Step [{i}/10], Loss: {loss}\n", "", ""),
    "a step inside the name": ("Training loss (for one batch) at step {n}: {loss}\n", "", ""),
    "a step after its number": ("Average loss after {n} iterations: {loss}\n", "", ""),
    "a score first": ("it {n} Train acc 0.5 loss {loss}\n", "it {n} Val acc 0.5 loss 0.2\n", ""),
    "no spaces": ("Epoch-{e},Iter{i},Loss:{loss}\n", "", ""),
    "a score like a counter": (
        " [==>..]  Step: 52ms | Tot: 1s2ms | Loss: {loss} | Acc: 10.156% (1/{i}) {n}/40 \r",
        "",
        "",
    ),
    "tensors": (
        "test-box run.py:8 Running step {n}, loss is tensor({loss}, device='cuda:0'), lr=[{lr}]\n",
        "test-box run.py:9 Validation step {n}, loss is tensor(0.2)\n",
        "lr",
    ),
    "a line for each value": (
        "[step={n}/40]\n    optim/total_grad_norm={norm}\n    train/CrossEntropyLoss={loss}\n"
        "    train/Perplexity=1,234\n",
        "",
        "norm",
    ),
    "a block for each step": (
        "  --> STEP: {i}/10 -- GLOBAL_STEP: {n}\n    | > loss_ce: 0.3 (0.3)\n"
        "    | > loss: {loss} (7.1)\n    | > current_lr: {lr}\n\n",
        "  --> STEP: 1\n    | > loss_ce: 0.1 (0.1)\n    | > loss: 0.2 (0.2)\n\n" * 5,
        "lr",
    ),
    "a part of the loss first": ("step {n} aux_loss 0.3\ntotal_loss {loss}\n", "", ""),
    "short names": ("s:{n} trl:{loss} lr:{lr} norm:{norm}\n", "s:{n} tel:0.2\n", "norm lr"),
    "Marian": (
        "Ep. {e} : Up. {n} : Sen. 1,{n:03},500 : Cost {loss} : gNorm {norm} : L.r. {lr}\n",
        "[valid] Ep. {e} : Up. {n} : ce-mean-words : 0.2 : new best\n",
        "norm lr",
    ),
    "a cost that is a time": ("cost 0.1s\ncost 0.2s\nit {n} loss {loss}\n", "", ""),
    "a table with the step last": (
        "------\n| grad_norm | {norm} |\n| loss      | {loss} |\n| step      | {n}    |\n------\n",
        "",
        "norm",
    ),
    "the norm on a line of its own": ("it {n} grad norm {norm}\nit {n} loss {loss}\n", "", "norm"),
}


@pytest.mark.parametrize(("line", "ending", "fields"), STYLES.values(), ids=STYLES)
def test_styles(read, line, ending, fields):
    text = PREAMBLE + "Epoch 0/9\n"
    for s in STEPS:
        text += (line + (ending if s.i == EPOCH else "")).format(**vars(s), next=s.e + 1)
    assert read(text).points == [
        (s.n, s.loss, s.norm if "norm" in fields else None, s.lr if "lr" in fields else None)
        for s in STEPS
    ]


def test_lines_with_no_step_are_counted_and_a_late_bar_is_not_believed(read):
    lines = "".join(f"{{'loss': {s.loss}, 'epoch': 0.{s.n}}}\n" for s in STEPS)
    history = read(f"{BAR} 40/40\n{lines}{{'train_runtime': 9.0, 'train_loss': 5.0}}\n")
    assert [point[:2] for point in history.points] == [(s.n - 1, s.loss) for s in STEPS]


def test_ranks_that_print_in_turn_are_averaged(read):
    lines = [
        (s.n + lag * (s.n % 3), f"[rank {rank}] step {s.n} loss {s.loss + rank}\n")
        for s in STEPS
        for rank, lag in enumerate((0, 0.7))
    ]
    history = read("".join(line for _, line in sorted(lines)))
    assert [point[:2] for point in history.points] == [(s.n, s.loss + 0.5) for s in STEPS]


@pytest.mark.parametrize("last", ["step 41 loss nan", "step 41 loss -NaN", "Loss is nan, stopping"])
def test_a_nan_is_an_observation(read, last):
    points = read("".join(f"step {s.n} loss {s.loss}\n" for s in STEPS) + last).points
    assert points[-1].step == 41 and math.isnan(points[-1].loss)


def test_options_name_the_values(read):
    text = "".join(f"t {s.n} ce {s.loss} Loss_D 1.{s.n} Loss_G 2.{s.n}\n" for s in STEPS)
    with pytest.raises(InputError, match="'Loss_D', 'Loss_G'; choose one with --loss"):
        read(text)
    assert read(text, step="t", loss="ce").points[-1] == (40, 4.0, None, None)


def test_equally_good_losses_on_lines_of_their_own_are_named(read):
    with pytest.raises(InputError, match="'d_loss', 'g_loss'; choose one with --loss"):
        read("".join(f"step {s.n}\n  d_loss {s.loss}\n  g_loss {s.norm}\n" for s in STEPS))


def test_with_no_known_loss_the_candidates_are_named(read):
    lines = [f"step {s.n} : seen 1,{s.n:03},500 : ce {s.loss} : ppl {s.norm}" for s in STEPS]
    with pytest.raises(InputError, match=r"--loss \(the lines have 'ce', 'ppl'\)"):
        read(PREAMBLE + "\n".join(lines))
    history = read("".join(f"{line} : gnorm 1.5\n" for line in lines))
    assert "loss" not in history.columns
    assert history.notes == ["If the loss is among 'ce', 'ppl', name it with --loss."]


@pytest.mark.parametrize(("name", "steps"), [("t_env", [100, 200]), ("frames", [7, 107])])
def test_a_progress_counter_is_the_last_choice_for_the_step_and_gets_a_note(read, name, steps):
    lines = "".join(
        f"{name}: {step - 93} / 9000\nStats | {name}: {step}\nloss: {1 / step:.5f}\n"
        for step in range(100, 1000, 100)
    )
    history = read(lines)
    assert [point.step for point in history.points[:2]] == steps
    assert any("--step" in note for note in history.notes) == (name == "frames")

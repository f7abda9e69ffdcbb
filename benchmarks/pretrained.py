"""Guards real models at a sound rate and at ruinous ones: `python -m benchmarks.pretrained`.

It needs the `transformers` extra, and downloads three models from huggingface.co. To keep a run
near a minute on one core, rows are short, batches small, and each vocabulary is cut to the tokens
that its text uses.
"""

import argparse
import logging
import tempfile
import time
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import sklearn.datasets
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.rescue import report
from benchmarks.rescue.cache import cached, cached_train
from benchmarks.rescue.contenders import CONTENDERS, OURS, UNGUARDED
from benchmarks.rescue.contenders.guard import Decision
from benchmarks.rescue.scoring import score
from benchmarks.rescue.training import Curve, Run, hash_weights
from benchmarks.rescue.workloads import data, models
from benchmarks.rescue.workloads.data import Dataset
from benchmarks.rescue.workloads.job import Family, Job
from benchmarks.rescue.workloads.schedules import Schedule
from benchmarks.rescue.workloads.tasks import Supervised, cross_entropy

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"

STEPS = 250
WARM_UP = 0.1  # share of the run
KEPT = 0.85  # the score that a run at a ruinous rate must reach
TOKENS = 12  # in a row
CHARACTERS = 60_000  # of each text
VALIDATION_ROWS = 128
LORA_RANK = 8
IMAGE_SIDE = 32  # pixels


def _windows(model: str, text: str, length: int) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = " ".join(text.split())[:CHARACTERS]
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids).unfold(0, length, length)


def _help_pages() -> str:
    return " ".join(topics[name] for name in sorted(topics))


def _keep_tokens(model: transformers.PreTrainedModel, tokens: Tensor) -> None:
    rows = model.get_input_embeddings().weight.detach()[tokens]
    model.set_input_embeddings(nn.Embedding.from_pretrained(rows, freeze=False))


# An encoder that tells four sources of text apart, under `transformers.Trainer`


@cache
def _sources() -> tuple[Tensor, Dataset]:
    """The tokens in use, and rows of indices into them."""
    descriptions = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    texts = [
        _help_pages(),
        Path(argparse.__file__).read_text("utf-8"),
        " ".join(path.read_text("utf-8") for path in descriptions),
        (Path(torch.__file__).parent / "include/c10/core/TensorImpl.h").read_text("utf-8"),
    ]
    parts = [_windows(ENCODER, text, TOKENS - 1) for text in texts]
    labels = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    first = transformers.AutoTokenizer.from_pretrained(ENCODER).cls_token_id
    tokens, rows = F.pad(torch.cat(parts), (1, 0), value=first).unique(return_inverse=True)
    return tokens, data.split(rows, labels, VALIDATION_ROWS)


def text_sources() -> Dataset:
    return _sources()[1]


def minilm(width: int, depth: int) -> nn.Module:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=4)
    _keep_tokens(model, _sources()[0])
    return model


def run_trainer(job: Job, guarded: bool) -> Run:
    """The Trainer's own optimizer, schedule, clipping and dropout are left as they come."""
    from autoguard import AutoGuardCallback, TrainingDiverged

    transformers.set_seed(job.seed)
    model, dataset = job.family.model(job.width, job.depth), job.family.data()

    @torch.no_grad()
    def validate() -> float:
        rows, labels = dataset.validation
        return model.eval()(rows, labels=labels).loss.item()

    initial, decisions, stopped = validate(), [], False
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=job.lr,
            max_steps=job.steps,
            warmup_steps=job.schedule.warm_up,
            per_device_train_batch_size=job.batch_size,
            seed=job.seed,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"input_ids": x, "labels": y} for x, y in zip(*dataset.train, strict=True)]
        callbacks = [AutoGuardCallback(on_decision=decisions.append)] if guarded else []
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        passes = []
        counter = model.register_forward_pre_hook(lambda *_: passes.append(None))
        started = time.process_time()
        try:
            trainer.train()
        except TrainingDiverged:
            stopped = True
        counter.remove()
    return Run(
        initial=initial,
        final=validate(),
        stopped=stopped,
        weights_hash=hash_weights(model),
        seconds=time.process_time() - started,
        recomputes=len(passes) - trainer.state.global_step - stopped,
        curve=Curve(),
        decisions=[Decision(d.step, d.action, d.reason, d.message) for d in decisions],
    )


# A language model with low-rank adapters


@cache
def _prose() -> tuple[Tensor, Dataset]:
    tokens, rows = _windows(LANGUAGE_MODEL, _help_pages(), TOKENS + 1).unique(return_inverse=True)
    return tokens, data.split(rows[:, :-1], rows[:, 1:], VALIDATION_ROWS // 2)


def help_tokens() -> Dataset:
    return _prose()[1]


class Lora(nn.Module):
    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        inputs, outputs = base.weight.shape  # GPT-2 keeps its matrices transposed
        self.base = base
        self.down = nn.Linear(inputs, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class LoraGpt2(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        # No dropout, so that a batch's loss can be had again with the same noise.
        self.body = transformers.AutoModel.from_pretrained(
            LANGUAGE_MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
        )
        _keep_tokens(self.body, _prose()[0])
        self.body.requires_grad_(False)
        for block in self.body.h:
            block.attn.c_attn = Lora(block.attn.c_attn)

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(self.body(rows, use_cache=False).last_hidden_state, self.body.wte.weight)


# ResNet-18 on the digits, with the layer names of its checkpoint


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class ResNet18(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        torch.backends.mkldnn.enabled = True  # `train` turns it off, which suits only tiny models
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(max(64, size // 2), size), BasicBlock(size, size))
            for size in (64, 128, 256, 512)
        )
        weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
        self.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
        self.fc = nn.Linear(512, models.CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        x = F.interpolate(4 * pixels.view(-1, 1, 8, 8) - 2, IMAGE_SIDE, mode="bilinear")
        x = F.max_pool2d(self.bn1(self.conv1(x.expand(-1, 3, -1, -1))).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def few_digits() -> Dataset:
    pixels, labels = data.digits().validation
    return replace(data.digits(), validation=(pixels[:VALIDATION_ROWS], labels[:VALIDATION_ROWS]))


def _job(source: object, model: object, lr: float, batch_size: int, width: int = 0) -> Job:
    family = Family(model.__name__, Supervised, source, model, cross_entropy)
    return Job(family, "adamw", lr, Schedule("linear", STEPS), STEPS, width, 2, batch_size)


# The rates are customary ones, not swept. This ResNet hardly moves under 1e-3.
SOUND = {
    "minilm": _job(text_sources, minilm, 5e-5, 8),
    "lora": _job(help_tokens, LoraGpt2, 1e-3, 2),
    "resnet": _job(few_digits, ResNet18, 3e-3, 16),
    "gpt_75k": _job(data.text, models.gpt, 3e-3, 4, width=64),
    "gpt_600k": _job(data.text, models.gpt, 1e-3, 4, width=192),
    "gpt_5m": _job(data.text, models.gpt, 4e-4, 4, width=560),
}


def run(job: Job, contender: str) -> Run:
    if job.family.model is not minilm:
        return cached_train(job, CONTENDERS[contender])
    if contender == UNGUARDED:
        return cached([job, transformers.__version__], lambda: run_trainer(job, guarded=False))
    return run_trainer(job, guarded=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SOUND), default=list(SOUND))
    parser.add_argument(
        "--factors", nargs="+", type=float, default=[1.0, 30.0, 100.0], help="of the sound rate"
    )
    parser.add_argument("--warm-up", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=[UNGUARDED, *OURS],
        default=["autoguard"],
        help="minilm is guarded by the callback, so it has no autoguard_loss",
    )
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the decisions")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("autoguard").setLevel(logging.CRITICAL + 1)
    header = "model,rate,warm-up,contender,validation loss,score,outcome,extra passes,CPU s"
    table = [header.split(",")]
    grid = product(args.models, args.warm_up, args.factors, args.contenders)
    for name, warm_up, factor, contender in grid:
        if (name, contender) == ("minilm", "autoguard_loss"):
            continue
        ramp = round(WARM_UP * args.steps) if warm_up == "yes" else 0
        schedule = Schedule("linear", args.steps, ramp)
        sound = replace(SOUND[name], steps=args.steps, schedule=schedule, seed=args.seed)
        reference = run(sound, UNGUARDED)
        result = run(replace(sound, lr=factor * sound.lr), contender)
        kept = score(result, reference)
        if not reference.final < reference.initial:
            outcome = "the sound run did not learn"
        elif factor == 1:
            outcome = "identical" if result.weights_hash == reference.weights_hash else "CHANGED"
        else:
            outcome = "kept" if kept >= KEPT else "LOST"
        row = [name, f"{factor:g}x", warm_up, contender]
        row += [f"{result.initial:.3f} to {result.final:.3f}", f"{max(kept, 0):.2f}"]
        row += [outcome + ", stopped" * result.stopped, f"{result.recomputes:g}"]
        table.append([*row, f"{result.seconds:.1f}"])
        print(*table[-1], sep="  ", flush=True)
        for each in result.decisions if args.verbose else []:
            print(f"  {each.step:4} {each.action} ({each.reason}): {each.message}")
    print("\n" + report.render(table))


if __name__ == "__main__":
    main()

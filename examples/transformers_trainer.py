"""A small BERT under `transformers.Trainer`. One weight turns to NaN, and the run goes on.

python examples/transformers_trainer.py
"""

import argparse

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from autoguard import AutoGuardCallback


class BitFlip(TrainerCallback):
    """The fault that this example injects."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 60:
            model.classifier.weight.data[0, 0] = float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/transformers_trainer", help="the output folder")
    out = parser.parse_args().out

    set_seed(0)
    config = BertConfig(
        vocab_size=16,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    data = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(16, (1024, 8))]
    args = TrainingArguments(
        out, max_steps=100, learning_rate=1e-3, logging_steps=20, report_to=[], disable_tqdm=True
    )
    guard = AutoGuardCallback()
    model = BertForSequenceClassification(config)
    Trainer(model, args, train_dataset=data, callbacks=[guard, BitFlip()]).train()
    print(f"See the decisions with: autoguard log {guard.log_path}")


if __name__ == "__main__":
    main()

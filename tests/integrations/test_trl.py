"""The transformers callback in trl's SFTTrainer, which trains LoRA adapters of a small Llama."""

import math

import pytest
import torch

from tests.helpers import actions, assert_same, comparing
from tests.integrations.test_transformers import At, AutoGuardCallback, history, transformers

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

from tokenizers import Tokenizer, models  # noqa: E402

WORDS = 32
pytestmark = pytest.mark.usefixtures("forget_accelerators")


def build(folder, *callbacks, steps=6):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    words = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    args = trl.SFTConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        max_steps=steps,
        learning_rate=1e-3,
        gradient_accumulation_steps=2,
    )
    return trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(1, WORDS, (256, 8))}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="0", pad_token="0"
        ),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=list(callbacks),
    )


def test_idle_and_a_comparison_change_neither_the_adapters_nor_trls_metrics(tmp_path):
    plain = build(tmp_path / "plain")
    plain.train()
    with comparing(range(2, 5)) as heard:
        guarded = build(tmp_path, guard := AutoGuardCallback())
        guarded.train()
    assert guard.decisions == [] and heard and all(heard.values())
    assert_same(guarded.model.state_dict(), plain.model.state_dict())
    for key in ("loss", "mean_token_accuracy", "num_tokens"):
        assert history(guarded, key) == history(plain, key) != []
    norms = history(plain, "grad_norm")
    assert history(guarded, "autoguard/grad_norm") == pytest.approx(norms, rel=1e-4)


def test_a_spoilt_adapter_is_rolled_back_from_snapshots_of_the_adapters_alone(tmp_path):
    guard, sizes = AutoGuardCallback(), []

    def spoil(model):
        sizes.append(guard._engine._run.store.nbytes)
        next(param for param in model.parameters() if param.requires_grad).data.fill_(math.nan)

    trainer = build(tmp_path, guard, At(3, spoil), steps=8)
    trainer.train()
    assert (3, "rollback") in actions(guard)
    assert all(param.isfinite().all() for param in trainer.model.parameters())
    assert 0 < sizes[0] < 4 * trainer.model.num_parameters()

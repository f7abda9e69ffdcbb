"""The guard's settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


class GuardConfig(BaseModel):
    """How the guard behaves. It is frozen, and rejects unknown keys.

    Attributes:
        mode: `"protect"` repairs the run. `"observe"` only logs what it would have done.
            `"stop"` never repairs: it stops with the diagnosis where a repair is needed.
        sensitivity: Above 1 the guard acts on a smaller absurd loss or sign of risk, and below 1 it
            waits for a larger one. It does not change how much worse weights count as damaged.
        clip_at_risk: The risk, from 0.1 to 1, at which the guard starts to clip the gradient. A
            lower one prevents more failures, and changes more healthy runs. None turns this off.
        max_skip_share: The share of the last 200 steps that may be skipped before a stop.
        max_rollbacks: Rollbacks without progress before a stop. Progress refills the count.
        max_lr_cuts: Learning-rate cuts without progress before a stop. Progress refills it.
        max_rollback_steps: The most steps that one rollback may discard. By default, any number.
            Where the trouble began earlier, the guard goes back as far as it may, and says so.
        snapshot_interval: Steps between snapshots. A young run takes them more often.
        snapshot_device: `"auto"` keeps the newest snapshot on the GPU while that has ample room,
            and all of them in host memory. `"cpu"` uses only the host. `"cuda"` keeps as many as
            fit on the GPU alone.
        snapshot_memory_gb: GiB that one rank's snapshots may use, the GPU's buffer aside. The
            default is a quarter of the free host memory, shared among the ranks on the host.
            Zero turns rollback off.
        recompute: Whether the guard may evaluate a batch again, on older weights. Turn it off for a
            step with side effects that cannot be undone, such as one that moves an environment.
        loss_judges: Whether a lower loss means better weights. By default that is measured. Where
            it does not, as in GRPO, only absurd and non-finite steps are answered.
        save_batch: Whether the batch of a stop, and those of the first few skips, are written
            beside the log. They are your data.
        max_batch_mb: MiB above which that batch is not kept.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mode: Literal["protect", "observe", "stop"] = "protect"
    sensitivity: float = Field(default=1.0, gt=0)
    clip_at_risk: float | None = Field(default=0.5, ge=0.1, lt=1)
    max_skip_share: float = Field(default=0.2, ge=0, lt=1)
    max_rollbacks: int = Field(default=8, ge=0)
    max_lr_cuts: int = Field(default=8, ge=0)
    max_rollback_steps: int = Field(default=1_000_000, ge=1)
    snapshot_interval: int = Field(default=64, ge=1)
    snapshot_device: Literal["auto", "cpu", "cuda"] = "auto"
    snapshot_memory_gb: float | None = Field(default=None, ge=0)
    recompute: bool = True
    loss_judges: bool | None = None
    save_batch: bool = True
    max_batch_mb: float = Field(default=64.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _name_the_right_key(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                close = get_close_matches(str(key), known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
                raise ValueError(f"unknown setting {key!r}: {hint}")
        return given


def as_config(config: GuardConfig | Mapping[str, Any] | None) -> GuardConfig:
    if config is None or isinstance(config, Mapping):
        return GuardConfig.model_validate(dict(config or {}))
    if not isinstance(config, GuardConfig):
        raise TypeError(
            f"config must be a GuardConfig, such as GuardConfig(mode='observe'); got {config!r}"
        )
    return config

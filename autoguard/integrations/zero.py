"""DeepSpeed's ZeRO, seen as an optimizer over this rank's partitions.

Every use of DeepSpeed's private names is here. `tests/deepspeed/test_names.py` watches them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autoguard.act.state import Partitions
from autoguard.engine.support import refuse
from autoguard.measure.shards import loaded_class

VERSION = "0.20."
STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
# Where each of ZeRO's optimizers lists the model's parameters, by group.
PARAMETERS = {
    "DeepSpeedZeroOptimizer": "bit16_groups",
    "BF16_Optimizer": "bf16_groups",
    STAGE_3: "fp16_groups",
}
UNTESTED: dict[str, Callable[[Any], Any]] = {
    "pipelines": lambda engine: engine.pipeline_parallelism,
    "training without ZeRO": lambda engine: not engine.zero_optimization_stage(),
    "offload": lambda engine: any(
        offload is not None and offload.device != "none"
        for offload in (engine.zero_offload_optimizer(), engine.zero_offload_param())
    ),
    "mixtures of experts": lambda engine: engine.has_moe_layers,
    "tensor or sequence parallelism": lambda engine: (
        max(engine.mp_world_size, engine.sequence_parallel_size, engine.autotp_size()) > 1
    ),
    "ZeRO++": lambda engine: (
        engine.zero_hpz_partition_size() > 1
        or engine.zero_quantized_weights()
        or engine.zero_quantized_gradients()
    ),
    "torch_autocast": lambda engine: engine.torch_autocast_enabled(),
    "DeepCompile": lambda engine: engine.is_deepcompile_enabled(),
    "Muon": lambda engine: "Muon" in type(engine.basic_optimizer).__name__,
    "optimizers other than ZeRO's": lambda engine: (
        type(engine.optimizer).__name__ not in PARAMETERS
    ),
}


def is_engine(model: Any) -> bool:
    return isinstance(model, loaded_class("deepspeed", "DeepSpeedEngine"))


class Zero(Partitions):
    """Its parameters are views of the fp32 master weights, one for each of the model's."""

    def __init__(self, engine: Any) -> None:
        if not (version := sys.modules["deepspeed"].__version__).startswith(VERSION):
            refuse(f"DeepSpeed {version}, as it knows the internals of only {VERSION}x")
        for name, is_used in UNTESTED.items():
            if is_used(engine):
                refuse(f"DeepSpeed with {name}, which has not been tested")
        self.zero, self._scales = engine.optimizer, engine.fp16_enabled()
        self.inner = self.zero.optimizer  # as a member, its state is in the snapshots
        self._is_stage_3 = type(self.zero).__name__ == STAGE_3
        groups: list[dict[str, Any]] = [{"params": []} for _ in self.inner.param_groups]
        self.originals = {}
        for index, params in enumerate(getattr(self.zero, PARAMETERS[type(self.zero).__name__])):
            group = groups[self.zero.sub_group_to_group_id[index] if self._is_stage_3 else index]
            for param in params:
                group["params"].append(share := self._share_of(param))
                self.originals[share] = param
        super().__init__(groups, {})
        self._read_settings()

    def spread(self) -> None:
        if not self._is_stage_3:
            self.zero.update_lp_params()
            return
        self.zero._partition_all_parameters()
        for index in range(len(self.zero.fp16_groups)):
            self.zero._reassign_or_swap_out_partitioned_parameters(index)
        self.zero._post_step(set())

    @contextmanager
    def stepping(self, step: Callable[[], Any]) -> Iterator[Callable[[], None]]:
        """Inside, the shares have their gradients. It gives the update, for ZeRO's own `step`."""
        self._read_settings()
        self.grad_scale = torch.tensor(float(self.zero.loss_scale)) if self._scales else None
        if self._is_stage_3:
            self.zero._fill_missing_grad_partitions()
        for share, param in self.originals.items():
            if share.numel():
                share.grad = share.detach()  # by way of this, it may be of another dtype
                share.grad.data = self._gradient_of(param).view(-1)
        stepped = []

        def update() -> None:
            self.zero_grad()  # ZeRO frees each gradient as soon as it can
            rates = [(group, group["lr"]) for group in self.inner.param_groups]
            try:
                for group, own in zip(self.inner.param_groups, self.param_groups, strict=True):
                    group["lr"] = own["lr"]
                stepped.append(step())
            finally:
                for group, rate in rates:
                    group["lr"] = rate

        try:
            yield update
        finally:
            self.zero_grad()
        if not stepped:  # ZeRO still has to clear its gradients, and to count an overflow
            self.zero._optimizer_step, self.inner.step, real = _nothing, _nothing, self.inner.step
            try:
                step()
            finally:
                del self.zero._optimizer_step
                self.inner.step = real

    def _share_of(self, param: Any) -> Tensor:
        if self._is_stage_3:
            values = self.zero.get_local_fp32_param(param)
        elif param._hp_mapping is None:
            values = torch.zeros(0, device=param.device)
        else:
            values = param._hp_mapping.get_hp_fragment()
        share: Any = nn.Parameter(values.data)
        share.whole_shape = getattr(param, "ds_shape", param.shape)
        return share

    def _gradient_of(self, param: Any) -> Tensor:
        if self._is_stage_3:
            return self.zero._get_fp32_grad_state_partition(param, False)[0]
        mapping = param._hp_mapping
        if sums := getattr(self.zero, "fp32_groups_gradient_flat_partition", None):
            place = mapping.get_hp_fragment_address()  # BF16_Optimizer's fragments are not cut
            return sums[mapping.param_group_index].narrow(0, place.start, place.numel)
        return mapping.get_lp_grad_fragment(param._index_in_param_group)

    def _read_settings(self) -> None:
        for own, group in zip(self.param_groups, self.inner.param_groups, strict=True):
            own.update(
                {key: group[key] for key in ("lr", "initial_lr", "weight_decay") if key in group}
            )


def _nothing(*_: Any, **__: Any) -> None:
    pass

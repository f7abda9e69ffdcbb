import math

import torch
from torch import nn

from autoguard.act.buffers import ALWAYS_COPIED, Buffers


def watch(**tensors):
    module, buffers = nn.Module(), Buffers()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    buffers.scan(module)
    buffers.save()
    return module, buffers


def test_a_buffer_that_is_assigned_anew_is_restored():
    module, buffers = watch(mean=torch.zeros(2))
    module.mean = module.mean + math.nan
    buffers.restore()
    assert module.mean.tolist() == [0, 0]


def test_only_spoiled_leaves_sound_buffers_and_masks_alone():
    mask = torch.tensor([0, -math.inf])
    module, buffers = watch(sound=torch.zeros(1), spoiled=torch.zeros(1), mask=mask.clone())
    module.sound += 1
    module.spoiled += math.nan
    buffers.restore(only_spoiled=True)
    assert (module.sound, module.spoiled) == (1, 0) and torch.equal(module.mask, mask)


def test_a_large_buffer_is_copied_only_if_it_moves():
    _, buffers = watch(**{name: torch.zeros(ALWAYS_COPIED + 1) for name in ("table", "bank")})
    buffers.moving = {buffers.slots[1]}
    buffers.save()
    assert [name for name, _ in buffers.named()] == ["bank"]


def test_buffers_that_cannot_be_written_back_are_left_alone():
    module, buffers = watch(absent=None, wide=torch.zeros(1).expand(3), cache=torch.zeros(1))
    module.cache = torch.ones(4)
    buffers.restore()
    assert module.cache.tolist() == [1] * 4

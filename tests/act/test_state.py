import torch

from autoguard.act.state import TrainingState


def test_state_in_a_group_rolls_back_and_its_schedule_does_not():
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "d": 1}], lr=1.0)
    state = TrainingState()
    state.add(optimizer, None)
    part = state.parts["optimizer 0"]
    saved = part.get()
    optimizer.param_groups[0].update(d=2, lr=0.5)
    part.put(saved)
    assert (optimizer.param_groups[0]["d"], optimizer.param_groups[0]["lr"]) == (1, 0.5)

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


def test_a_frozen_parameter_is_left_out_until_it_trains():
    model, state = torch.nn.Linear(1, 1), TrainingState()
    model.bias.requires_grad_(False)
    state.add(torch.optim.SGD(model.parameters()), model)
    state.scan()
    assert len(state.weights) == 1 and not state.has_grown(0, list(model.parameters()))
    model.bias.requires_grad_(True)
    assert state.has_grown(0, list(model.parameters()))

import pytest
import torch

from autoguard.act.optimizers import OptimizerState


class Counting(torch.optim.SGD):
    """It keeps state in its groups, as Prodigy does."""

    def step(self):
        self.param_groups[0]["d"] += 1


@pytest.mark.parametrize("when", ["before an update", "after the last"])
@pytest.mark.parametrize("kind", [Counting, torch.optim.SGD])
def test_only_what_the_optimizer_writes_to_a_group_rolls_back(kind, when):
    optimizer = kind([{"params": [torch.ones(1)], "d": 1, "stage": "first"}], lr=1.0)
    state, group = OptimizerState(optimizer), optimizer.param_groups[0]
    state.note_own_settings()
    saved = state.get()
    for step in range(2):
        if step and when == "before an update":
            group.update(stage="second", lr=0.5)
        state.note_user_settings()
        optimizer.step()
        state.note_own_settings()
    group.update(stage="second", lr=0.5)
    state.put(saved)
    assert (group["d"], group["stage"], group["lr"]) == (1, "second", 0.5)

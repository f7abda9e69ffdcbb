from types import SimpleNamespace

import torch

from autoguard.act.tree import Outline


class Saved:
    def __init__(self, tree):
        self.outline, tensors = Outline.of(tree)
        self.tensors = [tensor.clone() for tensor in tensors]

    def restore(self, live):
        tree, targets = self.outline.rebuild(live)
        for target, saved in zip(targets, self.tensors, strict=True):
            target.copy_(saved)
        return tree


def test_it_restores_in_place_and_drops_what_came_later():
    live = {"moment": (moment := torch.ones(2)), "history": [torch.ones(1)], "count": 1}
    copy = Saved(live)
    moment.add_(1)
    live["history"].append(torch.ones(1))
    tree = copy.restore({**live, "count": 2, "new": 0})
    assert tree["moment"] is moment and moment.tolist() == [1, 1]
    assert (len(tree["history"]), tree["count"], "new" in tree) == (1, 1, False)


def test_a_restored_tree_never_aliases_the_copy():
    copy = Saved([torch.ones(1)])
    copy.restore(None)[0].add_(1)
    assert copy.restore(None)[0] == 1


def test_two_leaves_that_have_since_become_one_tensor_come_apart():
    copy = Saved([torch.zeros(1), torch.ones(1)])
    assert copy.restore([torch.empty(1)] * 2) == [0, 1]


def test_an_objects_tensors_are_taken_out_like_any_others():
    projector = SimpleNamespace(matrices=[torch.ones(2)], rank=1)
    copy = Saved({"projector": projector})
    projector.matrices[0] += 1
    projector.rank = 2
    restored = copy.restore({"projector": projector})["projector"]
    assert (len(copy.tensors), restored.rank, restored.matrices[0].tolist()) == (1, 1, [1, 1])


def test_a_sparse_tensor_and_a_memory_format_come_back():
    sparse = torch.eye(3).to_sparse(1)
    image = torch.randn(1, 2, 3, 3).to(memory_format=torch.channels_last)
    restored = Saved([sparse, image]).restore(None)
    assert torch.equal(restored[0].to_dense(), torch.eye(3))
    assert torch.equal(restored[1], image) and restored[1].stride() == image.stride()

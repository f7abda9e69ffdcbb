import torch

from autoguard.act.tree import TreeCopy


def copy_of(tree):
    copy = TreeCopy()
    sources = copy.prepare(tree, torch.empty_like)
    for target, source in zip(copy.tensors, sources, strict=True):
        target.copy_(source)
    return copy


def test_it_restores_in_place_and_drops_what_came_later():
    live = {"moment": (moment := torch.ones(2)), "history": [torch.ones(1)], "count": 1}
    copy = copy_of(live)
    moment.add_(1)
    live["history"].append(torch.ones(1))
    tree = copy.restore({**live, "count": 2, "new": 0})
    assert tree["moment"] is moment and moment.tolist() == [1, 1]
    assert (len(tree["history"]), tree["count"], "new" in tree) == (1, 1, False)


def test_a_restored_tree_never_aliases_the_copy():
    copy = copy_of([torch.ones(1)])
    copy.restore(None)[0].add_(1)
    assert copy.restore(None)[0] == 1


def test_two_leaves_that_have_since_become_one_tensor_come_apart():
    copy = copy_of([torch.zeros(1), torch.ones(1)])
    assert copy.restore([torch.empty(1)] * 2) == [0, 1]

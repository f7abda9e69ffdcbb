"""A stand-in for a GPU whose copies run as late as CUDA allows: when somebody waits for them."""

import torch

from autoguard import upstream
from autoguard.act.tree import size_of


class LateGpu:
    """Takes the place of `memory.Gpu`. `room` is the bytes that it can spare."""

    device = "a stand-in"

    def __init__(self, monkeypatch, room=2**40, full=False):
        self.room, self.full = room, full
        self.queue, self.landed, self.allocated = [], 0, 0
        self._copy = upstream.foreach_copy
        monkeypatch.setattr(upstream, "foreach_copy", self._enqueue)

    def spare(self, taken):
        return self.room - taken

    def allocate(self, likes):
        if self.full:
            raise torch.cuda.OutOfMemoryError
        self.allocated += sum(map(size_of, likes))
        return [torch.empty_like(like) for like in likes]

    def wait(self, _):
        while self.queue:
            self._copy(*self.queue.pop(0))
            self.landed += 1

    def _enqueue(self, targets, sources, non_blocking=False):
        if non_blocking:
            self.queue.append((list(targets), list(sources)))
        else:
            self._copy(targets, sources)

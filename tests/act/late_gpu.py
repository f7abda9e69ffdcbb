"""A stand-in for a GPU, whose copies run as late as CUDA allows: when something waits for them.

The training stream's own work is done at once, since the test's arithmetic is. What it sends to the
host is read then, and lands later. The side stream does not even read until it must.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from autoguard import upstream
from autoguard.act.device import Device
from autoguard.act.tree import size_of


class Stream:
    def __init__(self, gpu):
        self.gpu, self.copies, self.read, self.landed = gpu, [], 0, 0
        self.after = []  # how far another stream must have come, before each place in this one

    def wait_stream(self, other):
        self.after.append((len(self.copies), other, len(other.copies)))
        if self is self.gpu.training:
            other.read_until(len(other.copies))

    def read_until(self, end):
        for copy in self.copies[self.read : end]:
            copy[1] = copy[1].clone()
        self.read = max(self.read, end)

    def land_until(self, end):
        while self.landed < end:
            for place, other, far in self.after:
                if place == self.landed:
                    other.land_until(far)
            self.read_until(self.landed + 1)
            target, values = self.copies[self.landed]
            target.copy_(values)
            self.copies[self.landed], self.landed = None, self.landed + 1


class Event:
    def record(self, stream):
        self.stream, self.place = stream, len(stream.copies)

    def query(self):
        return self.stream.landed >= self.place

    def synchronize(self):
        self.stream.gpu.counts["waits"] += 1
        self.stream.land_until(self.place)


class LateGpu(Device):
    """Every tensor lies on it, but for scalars and the guard's own blocks of host memory."""

    def __init__(self, monkeypatch, total=2**40, peak=0):
        super().__init__(torch.device("cpu"))
        self.is_apart, self.total, self.peak, self.refuses = True, total, peak, False
        self.counts, self.stats = Counter(), {}
        self.training = self._current = Stream(self)
        self.backend = SimpleNamespace(
            Stream=lambda _: Stream(self),
            Event=Event,
            stream=self._using,
            current_stream=lambda _: self._current,
            mem_get_info=lambda _: (self.total, self.total),
            memory_stats=lambda _: {"allocated_bytes.all.peak": self.peak, **self.stats},
        )
        self._copy = upstream.foreach_copy
        monkeypatch.setattr(upstream, "foreach_copy", self._enqueue)

    def holds(self, tensor):
        return super().holds(tensor) and tensor.ndim > 0 and _is_on_device(tensor)

    def allocate(self, nbytes):
        self.counts["allocated"] += nbytes
        return None if self.refuses else super().allocate(nbytes).fill_(255)

    def catch_up(self):
        for stream in filter(None, (self.training, self._side)):
            stream.land_until(len(stream.copies))

    @contextmanager
    def _using(self, stream):
        self._current = stream
        yield
        self._current = self.training

    def _enqueue(self, targets, sources, non_blocking=False):
        self.counts["launches"] += bool(targets)
        for target, source in zip(targets, sources, strict=True):
            crosses = source.ndim > 0 and _is_on_device(target) != _is_on_device(source)
            self.counts["bytes over the bus"] += crosses * size_of(source)
            if crosses and non_blocking:
                assert _is_on_device(source), "the host's memory could change under this copy"
                self._current.copies.append([target, source])
                self.training.read_until(len(self.training.copies))
            else:
                assert self._current is self.training
                self.counts["waits"] += crosses
                self._copy([target], [source])


def _is_on_device(tensor):
    return tensor.untyped_storage().resizable()

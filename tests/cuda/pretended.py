"""A pretended GPU, so that the guard's CUDA branches run on a CPU with real values.

A torch function mode keeps track of which storages are on `cuda:0`. It raises where CUDA would for
mixed devices, counts the times that the host waits, and raises for a use of memory that a late copy
may still be at work on. It knows no kernels, NCCL, autocast or caching allocator.
"""

import gc
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "equal", "allclose", "nonzero"}
READS |= {"__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"}
# These touch no values.
LAYOUT = {"data_ptr", "numel", "size", "stride", "dim", "element_size", "untyped_storage", "detach"}
LAYOUT |= {"view", "as_strided", "split", "is_contiguous", "is_floating_point", "is_complex"}
LAYOUT |= {"__len__", "__hash__", "__get__", "__set__", "__getitem__", "is_inference", "empty_like"}
LAYOUT |= {"_has_compatible_shallow_copy_type", "requires_grad_", "storage_offset"}


class Race(RuntimeError):
    pass


class Queue:
    """A stream, an event or the host. `behind` says how much of each stream's work precedes it."""

    def __init__(self, gpu):
        self.gpu, self.behind = gpu, Counter()

    def wait_stream(self, other):
        self.behind |= other.behind

    def record(self, stream=None):
        self.behind = (stream or self.gpu.current).behind.copy()

    def query(self):
        return self.behind <= self.gpu.host.behind

    def synchronize(self):
        self.gpu.wait_for(self)


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool
    stream: Queue
    turn: int


def on_gpu(tensor):
    return not tensor.is_sparse and hasattr(tensor.untyped_storage(), "pretended")


class PretendedGpu(TorchFunctionMode):
    """Use it as a `with` block. `counts` has the waits, the launches and the bytes."""

    def __init__(self, monkeypatch, total=2**36):
        super().__init__()
        self.total, self.peak, self.stats, self.refuses = total, 0, {}, False
        self.counts, self.pinned, self.can_pin = Counter(), {}, True
        self.host, self.training = Queue(self), Queue(self)
        self.current, self._late = self.training, []
        self._streams = [self.training]
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self.pinned.pop)
        replaced = {
            "Stream": self._new_stream,
            "Event": lambda **_: Queue(self),
            "stream": self._using,
            "current_stream": lambda *_: self.current,
            "synchronize": lambda *_: self.wait_for(*self._streams),
            "device": lambda _: nullcontext(),
            "cudart": lambda: runtime,
            "mem_get_info": lambda *_: (self.total, self.total),
            "memory_stats": lambda *_: {"allocated_bytes.all.peak": self.peak, **self.stats},
            "get_per_process_memory_fraction": lambda *_: 1.0,
            "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
            "get_device_capability": lambda *_: (7, 0),
            "get_device_name": lambda *_: "pretended",
            "current_device": lambda: 0,
            "device_count": lambda: 1,
        }
        for name in ("is_available", "is_initialized", "is_bf16_supported"):
            replaced[name] = lambda *_, **__: True
        for name in ("is_current_stream_capturing", "_is_in_bad_fork", "_lazy_init", "set_device"):
            replaced[name] = lambda *_: False
        for name in ("set_rng_state", "empty_cache", "manual_seed_all"):
            replaced[name] = lambda *_: None
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value, raising=False)
        monkeypatch.setattr(Tensor, "record_stream", lambda *_: None)

    def wait_for(self, *queues):
        self.counts["waits"] += 1
        for queue in queues:
            self.host.wait_stream(queue)
        self._late = [late for late in self._late if self.host.behind[late.stream] < late.turn]

    def catch_up(self):
        """The device finishes its work by itself."""
        self.wait_for(*self._streams)
        self.counts["waits"] -= 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "get_device":
            return 0 if on_gpu(args[0]) else -1
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        if name in ("copy_", "_foreach_copy_"):
            self._copy(*args, **kwargs)
            return func(*args, **kwargs)
        if func is Tensor.backward:
            return self._backward(args[0])
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = any(map(on_gpu, tensors))
        if name not in LAYOUT:
            self._launch(name, tensors, there, tree_leaves(args[:1]) if name[-1:] == "_" else [])
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
            if there and name == "empty" and kwargs.get("dtype") is torch.uint8:
                self._allocate(args[0])
        result = func(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse}
        for made in tree_leaves(result) if there else ():
            if (
                isinstance(made, Tensor)
                and not made.is_meta
                and made.untyped_storage() not in given
            ):
                made.untyped_storage().pretended = True
        return result

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if name in ("grad", "_grad") and value is not None and on_gpu(tensor):
            value.untyped_storage().pretended = True
        return value

    def _backward(self, loss):
        with self:  # so that the guard's hooks are seen too
            run = torch.autograd.Variable._execution_engine.run_backward
            run((loss,), (torch.ones_like(loss),), False, False, (), True, True)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            args, kwargs = [GPU if name == "cuda" else HOST], {}
        elif args and isinstance(args[0], Tensor):
            args = [GPU if on_gpu(args[0]) else HOST, args[0].dtype]
        device, dtype, late, _ = torch._C._nn._parse_to(*args, **kwargs)
        there = on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype=dtype, copy=copy or there != on_gpu(tensor))
        if there:
            moved.untyped_storage().pretended = True
        if moved is not tensor:
            self._copy(moved, tensor, late)
        return moved

    def _copy(self, targets, sources, non_blocking=False):
        pairs = list(zip(tree_leaves(targets), tree_leaves(sources), strict=True))
        there = any(on_gpu(tensor) for pair in pairs for tensor in pair)
        queue = self._next_turn() if there else self.host
        for target, source in pairs:
            self._check(source, False, queue)
            self._check(target, True, queue)
            crosses = on_gpu(target) != on_gpu(source) and target.numel()
            self.counts["bytes over the bus"] += target.nbytes if crosses else 0
            is_late = non_blocking and (on_gpu(target) or self._is_pinned(target))
            if crosses and not is_late:
                self.wait_for(queue)
            elif crosses and not on_gpu(target):
                turn = queue.behind[queue]
                self._late += [Access(*_span(source), False, queue, turn)]
                self._late += [Access(*_span(target), True, queue, turn)]

    def _launch(self, name, tensors, there, written):
        mixes_scalars = name not in ("cat", "stack") and not (written and not on_gpu(written[0]))
        strays = [t for t in tensors if not on_gpu(t) and (t.ndim or not mixes_scalars)]
        if there and strays and name != "__setitem__":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        queue = self._next_turn() if there else self.host
        for tensor in tensors:
            self._check(tensor, any(tensor is each for each in written), queue)
        if there and name in READS:
            self.wait_for(queue)

    def _next_turn(self):
        stream = self.current
        if stream is not self.training and not self.training.behind <= stream.behind:
            raise Race("a side stream runs ahead of the training that was queued before it")
        self.counts["launches"] += 1
        stream.wait_stream(self.host)
        stream.behind[stream] += 1
        return stream

    def _check(self, tensor, writes, queue):
        start, stop = _span(tensor) if self._late else (0, 0)
        for late in self._late:
            overlaps = late.start < stop and start < late.stop and (writes or late.writes)
            # A late copy writes to the host, which may since have the address of a freed source.
            same_memory = overlaps and late.writes != on_gpu(tensor)
            if same_memory and queue.behind[late.stream] < late.turn:
                raise Race("this memory is still being copied")

    def _allocate(self, nbytes):
        self.counts["allocated"] += nbytes
        if self.refuses:
            raise torch.cuda.OutOfMemoryError

    def _pin(self, address, size, _):
        self.pinned |= {address: size} if self.can_pin else {}
        return int(not self.can_pin)

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.items())

    def _new_stream(self, *_):
        self._streams.append(Queue(self))
        return self._streams[-1]

    @contextmanager
    def _using(self, stream):
        self.current = stream
        try:
            yield
        finally:
            self.current = self.training


def _span(tensor):
    """The addresses of its first byte, and of the one after its last."""
    if tensor.is_sparse or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@contextmanager
def pretending(monkeypatch, total=2**36):
    with monkeypatch.context() as patches:
        try:
            with PretendedGpu(patches, total) as gpu:
                yield gpu
        finally:
            gc.collect()  # pinned blocks are given back to this runtime

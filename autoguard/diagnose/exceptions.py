"""Tells an exception that a bad number caused from one that a bug caused.

Two things must both hold. The exception comes from a check of values, not of shapes, types or
keys. And a value that the check was given is found to be non-finite or degenerate.
"""

import ast
import linecache
import math
import re
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from autoguard.diagnose.batch import named_tensors
from autoguard.diagnose.diagnosis import Fault, TrainingDiverged
from autoguard.diagnose.hooks import hookable
from autoguard.measure.gradients import values_of

# A check of values raises one of these, or a bare Exception.
CHECKS = (AssertionError, ValueError, RuntimeError, ArithmeticError)
NEVER = (TrainingDiverged, torch.cuda.OutOfMemoryError, NotImplementedError, RecursionError)
# How torch, NumPy, SciPy and hand-written checks speak of bad numbers.
NON_FINITE = re.compile(
    r"(?<![a-z])(is)?(nans?|infs?|infinit[ey]|finite)(?![a-z])|invalid numeric entries"
    r"|between 0 and 1|invalid multinomial distribution|std >= 0|cost matrix is infeasible",
    re.IGNORECASE,
)
NOT_FACTORISED = re.compile(r"not positive[ -](semi-?)?definite|singular matrix", re.IGNORECASE)
# To read these of a tensor is not to read its values.
STRUCTURE = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "requires_grad", "layout"}
STRUCTURE |= {"is_cuda", "is_contiguous", "len", "isinstance", "type", "hasattr", "is_tensor"}
QUOTED = 160  # characters of the error's own message; it often prints a whole tensor

Named = Iterable[tuple[str, Any]]


class Place(NamedTuple):
    """A line that was running when the error was raised."""

    frame: FrameType
    line: int

    @property
    def in_torch(self) -> bool:
        return str(self.frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def numerical_fault(error: BaseException, models: Iterable[nn.Module] = ()) -> Fault | None:
    """What was bad and where, if the error is numerical. None for every other error.

    It changes nothing and is not collective. `models` give the module its name.
    """
    if isinstance(error, NEVER) or not (isinstance(error, CHECKS) or type(error) is Exception):
        return None
    # From the innermost outwards.
    places = [Place(*step) for step in traceback.walk_tb(error.__traceback__)][::-1]
    try:
        found = _evidence(error, places) if places else None
    except Exception:  # after a device-side assert, say; the user's error must not be replaced
        return None
    if found is None:
        # A library may catch the error, to raise it again with more context.
        wrapped = error.__cause__
        return numerical_fault(wrapped, models) if type(wrapped) is type(error) else None
    place = next((place for place in places if not place.in_torch), places[0])
    names = {id(module): name for name, module in hookable(models)}
    owners = (place.frame.f_locals.get("self") for place in places)
    details = {
        "error": type(error).__name__,
        "message": " ".join(str(error).split())[:QUOTED],
        "line": f"{Path(place.frame.f_code.co_filename).name}:{place.line}",
    }
    module = next((names[id(owner)] for owner in owners if id(owner) in names), None)
    return Fault("forward", module or None, details | found)


def _evidence(error: BaseException, places: list[Place]) -> dict[str, Any] | None:
    scope = places[0].frame.f_locals
    if places[0].in_torch and isinstance(scope.get("self"), Distribution):
        if found := _refused_by_distribution(str(error), scope):
            return found
        if isinstance(error, ValueError):
            return None
    if isinstance(error, torch.linalg.LinAlgError) or NOT_FACTORISED.search(str(error)):
        # The factorisation is itself the measurement. A wrong shape raises something else.
        return _non_finite(_arguments(places)) or {"value": "the matrix", "held": "singular"}
    place = next((place for place in places if not place.in_torch), places[0])
    test = _failed_test(place, error, by_helper=place is not places[0])
    read = list(_values_read(test, place.frame)) if test else []
    headline = str(error).strip().partition("\n")[0]  # later lines may print any tensor
    if NON_FINITE.search(f"{headline} {ast.unparse(test) if test else ''}"):
        given = _non_finite(read, minus_infinity=True) or _non_finite(_arguments(places))
        # The failed test says more than the message: a test of shapes is a bug in any case.
        return None if test and not read else given or _non_finite(_nearby(places))
    if any(isinstance(value, Tensor) and value.dtype is torch.bool for _, value in read):
        read += _nearby([place])  # the values were compared on an earlier line
    return _non_finite(read)


def _refused_by_distribution(message: str, scope: dict[str, Any]) -> dict[str, Any] | None:
    """A value on the very edge of its range got there by rounding. One beyond it is a bug."""
    value, owner = scope.get("value"), scope["self"]
    if not isinstance(value, Tensor) or not message.startswith("Expected "):
        return None
    if "to satisfy the constraint" in message:
        name, constraint = scope["param"], owner.arg_constraints[scope["param"]]
    elif "within the support" in message:
        name, constraint = "the sample", owner.support
    else:
        return None
    name = f"{name} of {type(owner).__name__}"
    if found := _non_finite([(name, value)], minus_infinity=True):
        return found
    if constraint in (constraints.positive_definite, constraints.positive_semidefinite):
        return {"value": name, "held": "singular"} if value.allclose(value.mT) else None
    if constraint is constraints.lower_cholesky:
        value, constraint = value.diagonal(dim1=-2, dim2=-1), constraints.positive
    constraint = getattr(constraint, "base_constraint", constraint)
    refused = ~constraint.check(value)
    for bound in (getattr(constraint, end, None) for end in ("lower_bound", "upper_bound")):
        if bound is not None and refused.any() and (value == bound)[refused].all():
            edge = float(value.detach().expand_as(refused)[refused][0])
            return {"value": name, "held": "edge", "edge": edge}
    return None


def _non_finite(values: Named, minus_infinity: bool = False) -> dict[str, Any] | None:
    """Minus infinity is most often a mask, so it counts only on request."""
    for name, value in values:
        if isinstance(value, float | np.floating | np.ndarray):
            value = np.asarray(value)
            value = torch.from_numpy(value.astype(float)) if value.dtype.kind == "f" else None
        for path, tensor in named_tensors(value, name):
            if tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_meta:
                if not tensor.numel():
                    continue
                low, high = map(float, values_of(tensor).aminmax())
                if math.isnan(high) or high == math.inf or (minus_infinity and low == -math.inf):
                    return {"value": path, "held": "NaN" if math.isnan(high) else "infinity"}
    return None


def _arguments(places: list[Place]) -> Named:
    """What the failing statements read, out to the first one that is not torch's own."""
    for place in places:
        for statement in _statements(place)[-1:]:
            yield from _values_read(statement, place.frame)
        if not place.in_torch:
            return


def _nearby(places: list[Place]) -> Named:
    """The arrays of the failing functions. A float is left out: `best = inf` is no fault."""
    for place in places:
        for name, value in list(place.frame.f_locals.items()):
            if isinstance(value, Tensor | np.ndarray):
                yield name, value
            elif name == "self" and isinstance(value, nn.Module):
                trained = (pair for pair in value.named_parameters() if pair[1].requires_grad)
                yield from ((f"self.{key}", param) for key, param in trained)


def _failed_test(place: Place, error: BaseException, by_helper: bool) -> ast.expr | None:
    """The condition of the `assert`, or of the `if` around the `raise`, that failed."""
    *outer, statement = _statements(place) or [None]
    if isinstance(statement, ast.Assert) and isinstance(error, AssertionError):
        return statement.test
    if isinstance(statement, ast.Raise) and outer and isinstance(outer[-1], ast.If):
        return outer[-1].test
    call = statement.value if isinstance(statement, ast.Expr) else None
    if by_helper and isinstance(call, ast.Call) and call.args:  # as `torch._assert(test, text)`
        return call.args[0] if re.search(r"(assert|check)$", ast.unparse(call.func)) else None
    return None


def _statements(place: Place) -> list[Any]:
    """The statements around a line, outermost first. Empty where there is no source."""
    source = "".join(linecache.getlines(place.frame.f_code.co_filename, place.frame.f_globals))
    statements = (node for node in ast.walk(_parse(source)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= place.line <= (node.end_lineno or 0)]


@lru_cache(maxsize=8)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return ast.parse("")


def _values_read(node: ast.AST, frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The variables whose values an expression reads. None of the user's code is run."""
    match node:
        case ast.Attribute(attr=name) | ast.Call(func=ast.Name(id=name)) if name in STRUCTURE:
            return
        case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
            return
        case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
            if (value := _look_up(node, frame)) is not None:
                yield ast.unparse(node), value
                return
    for child in ast.iter_child_nodes(node):
        yield from _values_read(child, frame)


def _look_up(node: ast.AST, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    owner = _look_up(node.value, frame)
    stored = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, nn.Module):
        stored |= dict(owner.named_children()) | dict(owner.named_buffers(recurse=False))
        stored |= dict(owner.named_parameters(recurse=False))
    return stored.get(node.attr)

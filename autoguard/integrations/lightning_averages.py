"""Lets the weights of Lightning's EMA and SWA callbacks roll back with the model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from autoguard import upstream


class Average:
    """An averaging callback's weights, and the count that SWA keeps beside them."""

    def __init__(self, callback: Any, model: torch.nn.Module) -> None:
        self._callback, self._model = callback, model

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._model.state_dict(),
            "count": getattr(self._callback, "n_averaged", None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        if (count := getattr(self._callback, "n_averaged", None)) is not None:
            count.fill_(0 if state["count"] is None else state["count"])


def averages(callbacks: Iterable[Any]) -> Iterator[tuple[str, Average]]:
    for index, callback in enumerate(callbacks):
        if (model := upstream.averaged_model(callback)) is not None:
            yield f"{type(callback).__name__} {index}", Average(callback, model)

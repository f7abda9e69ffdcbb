"""The guard's entry in an optimizer's `state_dict`."""

import copy
from collections.abc import Callable
from typing import Any

from autoguard import upstream
from autoguard.engine.checkpoint import StatefulFloat
from autoguard.engine.core import Engine

STATE_KEY = "autoguard"


def state_with_guard(engine: Engine, state_dict: Callable[[], Any]) -> Any:
    engine.before_lone_save()
    with engine.saving():
        saved = copy.deepcopy(state_dict()) if engine.lending else state_dict()
        # A distributed checkpoint must have every key that its loader has, so it gets none of ours.
        return (
            saved
            if _is_for_torch() or not isinstance(saved, dict)
            else {**saved, STATE_KEY: engine.state_dict()}
        )


def split_state(state_dict: Any) -> tuple[Any, dict[str, Any] | None]:
    """The optimizer's own, and the guard's."""
    if not isinstance(state_dict, dict):  # a custom optimizer's may be anything
        return state_dict, None
    own = {key: value for key, value in state_dict.items() if key != STATE_KEY}
    return own, state_dict.get(STATE_KEY) or StatefulFloat.take_from(own)


def _is_for_torch() -> bool:
    callers = map(upstream.module_of, upstream.callers())
    caller = next((name for name in callers if not name.startswith("autoguard.")), "")
    return caller.startswith("torch.distributed.")

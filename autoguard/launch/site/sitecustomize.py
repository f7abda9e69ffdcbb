"""Python imports this at its start, in each process that `autoguard run` has begun.

It imports nothing until the program itself has imported torch or a trainer.
"""

import builtins
import os
import sys
from typing import Any

WATCHED = {
    "torch",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "transformers.trainer",
    "deepspeed.runtime.engine",
}


class AfterImport:
    """A finder that leaves the finding to the others."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in WATCHED:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _patch(module)

            loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch(module: Any) -> None:
    try:
        from autoguard.launch import patches

        patches.patch(module)
    except Exception as error:
        problem = f"cannot attach to {module.__name__} in {sys.executable} ({error!r})"
        print(f"autoguard: {problem}; the program goes on unguarded", file=sys.stderr)


def _watch_exit(owner: Any, name: str) -> None:
    """By the time that a log is closed, Python has forgotten the status that it was given."""
    original = getattr(owner, name)

    def exit(code: Any = None) -> None:
        if interrupts := sys.modules.get("autoguard.act.interrupts"):
            interrupts.note_order_to_end(exit_status=code)
        original(code)

    setattr(owner, name, exit)


def _run_the_users_own() -> None:
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterImport())
    _watch_exit(sys, "exit")
    _watch_exit(builtins, "exit")
    _watch_exit(builtins, "quit")
    _run_the_users_own()

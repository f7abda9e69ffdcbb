"""The rescue benchmark: how much of a good run's result does each guard keep?

Run it with `python -m benchmarks.rescue`. To look inside one run:

    result = run_one("dead_relus", "autoguard", seed=0)
    result.run.curve.loss, result.run.curve.grad_norm, result.run.curve.lr
    result.run.decisions, result.unguarded.curve, result.reference.curve
"""

from benchmarks.rescue.runner import run_one

__all__ = ["run_one"]

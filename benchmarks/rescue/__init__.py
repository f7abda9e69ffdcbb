"""The rescue benchmark: how much of a good run's result does each guard keep?

Run it with `python -m benchmarks.rescue`. To look inside its runs:

    from benchmarks.rescue.pools import draws
    from benchmarks.rescue.runner import run_one

    for draw in draws("tune", kinds=["dead_relus"]):
        draw.case, draw.failure_step, draw.unguarded.curve
        run_one(draw, "autoguard").run.decisions
"""

def reset_accelerate():
    """Accelerate keeps the precision in a singleton, which only this private call clears."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()

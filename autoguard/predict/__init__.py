"""From floats to an assessment of the run. No torch."""

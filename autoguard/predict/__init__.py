"""From floats to findings and a risk. No torch."""

"""Where a bad value was born, and how to say so."""

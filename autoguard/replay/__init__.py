"""Run the guard over the log of a past run, without torch."""

"""Failures that no schedule causes, and how well the risk foresees them."""

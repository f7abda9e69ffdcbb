"""From findings to remedies. No torch."""

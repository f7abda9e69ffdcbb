"""Keeps PyTorch training runs from dying, and says why when it cannot."""

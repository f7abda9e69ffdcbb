"""From tensors to a few floats: norms, the loss, the update size, and the collective."""

"""Remedies carried out on tensors: snapshots, buffers, rates and the loss scale."""

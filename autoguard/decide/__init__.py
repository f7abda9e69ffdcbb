"""The policy, over floats alone. No torch.

`gate` and the `phases` look at a step and return `actions`. `respond` turns those into the `plan`
that the engine carries out. `policy` is the one door to all of it.
"""

"""The guards that are compared, by name. Each imports its package only when it is used."""

from benchmarks.rescue.contenders import ours, peers, rules
from benchmarks.rescue.contenders.guard import Guard

UNGUARDED = "none"
OURS: dict[str, type[Guard]] = {
    "autoguard": ours.AutoGuard,
    "autoguard_loss": ours.AutoGuardLossAlone,
}
PEERS: dict[str, type[Guard]] = {
    "clip_skip": rules.ClipAndSkip,
    "zclip": peers.ZClip,
    "six_sigma": rules.SixSigma,
    "arc": peers.Arc,
}
CONTENDERS = {UNGUARDED: Guard, **PEERS, **OURS}

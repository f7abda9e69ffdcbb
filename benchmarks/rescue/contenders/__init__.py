"""The guards that are compared, by name. Each imports its package only when it is used."""

from benchmarks.rescue.contenders import ours, peers, rules
from benchmarks.rescue.contenders.guard import Guard

UNGUARDED = "none"
AUTOGUARD = "autoguard"
PEERS: dict[str, type[Guard]] = {
    "clip_skip": rules.ClipAndSkip,
    "zclip": peers.ZClip,
    "six_sigma": rules.SixSigma,
    "arc": peers.Arc,
}
ABLATIONS: dict[str, type[Guard]] = {
    "no_norm_trend": ours.NoNormTrend,
    "no_loss_variance": ours.NoLossVariance,
    "no_update_size": ours.NoUpdateSize,
}
CONTENDERS = {UNGUARDED: Guard, **PEERS, AUTOGUARD: ours.AutoGuard, **ABLATIONS}

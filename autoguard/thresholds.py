"""Every threshold of the predictor and the policy, with its unit and its reason.

A *span* is the size of the run's losses, about that of the untrained model. The *gain* is how far
training has brought the loss down. An *update size* is |change| / |weights| for one step.
"""

# Statistics.
WINDOW = 24  # steps in "recent": their median is good to a quarter of the noise
SHORT_WINDOW = 5  # steps: the fewest whose median two outliers cannot move
STRIDE = 4  # steps between assessments; each costs as much as ten plain steps of the guard
YOUNG = 128  # updates, in which a run shows whether its rate and its loss make sense
START = 96  # updates in which a violent start shows; later, healthy runs look the same

# One step.
SPIKE = 15.0  # times the largest usual gradient norm; a change of data can give ten
FIRST_SPIKE = 300.0  # the same in the first steps, where zero-initialised layers keep norms tiny
WILD_SPANS = 10.0  # far worse than an untrained model, so there is nothing to wait for
OUTLIER_SPANS = 1000.0  # no real data gives such a loss; a hard source stays below it
WILD_STEPS = 32  # in a row, after which such a loss is the data's; a bad shard ends sooner
WEIGHT_LEAP = 10.0  # times the size of the weights at the last check
STREAK = 3  # steps or comparisons in a row; one alone can be a single odd sample

# Damage, in shares of the gain by which the live weights do worse than a snapshot.
DAMAGE = 0.05  # at a steady rate, healthy weights fall behind by less
DAMAGE_AT_NEW_RATE = 0.12  # a hot but healthy warm-up reaches 0.10
DAMAGE_AT_RESTART = 0.5  # a warm restart gives back what annealing won, on purpose
HEALING = 0.75  # damage that shrinks to this share over one patience is mending by itself
PATIENCE, PATIENCE_SHARE = 48, 0.05  # steps, and share of the run's age: most spikes heal by then
HOLD_STEPS = 6  # fresh batches on old weights: their median is good to half the noise

# The risk, as a chance of visible failure.
WARN_RISK, TIGHTEN_RISK, CUT_RISK = 0.5, 0.7, 0.9
HORIZON = 200  # steps within which that failure comes
CLIMB = 56  # steps over which a rise of the rate is measured, so that a staircase counts as one
NORM_WANDER = 1.5  # a factor by which the median norm moves for no reason
NORM_RISE = 2.7  # a factor that earns a warning, if the loss has not fallen meanwhile
NORM_RUNAWAY = 4.0  # a factor that only a higher loss explains in a healthy run
NEAR_ZERO = 0.1  # spans; below it, healthy norms swing over decades
TIGHT_CLIP = 3.0  # times the median norm, which few healthy steps pass

# The rate.
SOUND_UPDATE = 0.03  # update size, on the first weights, of small models at their best rates
LARGE_UPDATE = 0.1  # few of them go beyond it
FAST_UPDATE = 0.3  # above what any of them reaches
WITHOUT_MOMENTUM = 0.33  # of an update size counts, as such updates largely undo each other
SLOW_UPDATE = 0.001  # below this, as in a sound fine-tune, the rate is not what holds a run back
RUINOUS_UPDATE = 1.2  # each step replaces the weights
SWOLLEN = 2.5  # times the first weights; at a sound rate only tiny ones grow so before they learn
DEAD = 0.15  # of the first updates or gradients; healthy runs keep more until they have learnt
LEARNT = 0.1  # of the untrained loss; a gain that mere calibration of the outputs does not give
FADED = 0.3  # of the first gradients; where tiny weights grow healthily, they keep twice that
GUESSING = 1.5  # times the untrained loss, at most; one against a moving target goes higher
POOR = 0.6  # of the untrained loss; a language model that knows only frequencies keeps 0.7
RATE_RISE = 1.25  # a factor; a smaller rise of the rate explains nothing
RATE_JUMP = 4.0  # a factor in one step, which no warm-up makes
CUT = 0.3  # the usual cut: rates that fail are at least three times the best one
BELOW_STEADY = 0.75  # of a steady rate that worked; a little less also calms the weights
DEEPEST_UNTRIED_CUT = 0.2  # where the loss cannot show whether a cut has helped
CONTEST_CUT = 0.1  # the challenger's share of the rate; sound rates beat a tenth of themselves
CLEAR_WIN = 0.02  # share of the gain by which a remedy must beat what it replaced
REMATCH_WIN = 0.1  # a lower rate that wins by less is near the best, so the next would lose
FORGIVE_STEPS, FORGIVE_SHARE = 500, 0.05  # calm steps, and share of the age, that double a cap

# Snapshots and budgets.
SLOTS = 5  # the first, the best, the newest trusted, one on probation, and one between
PROBATION = 8  # steps with no fault before a snapshot is trusted
SKIP_WINDOW = 200  # steps over which `max_skip_share` counts
LONGEST_STREAK = 40  # unusable steps in a row; a loss scaler needs half as many to find its level
PROGRESS_PER_ROLLBACK, PROGRESS_PER_CUT = 40, 200  # new updates that earn one back


def patience(age: int) -> int:
    """The steps that finite trouble is given to heal."""
    return max(min(PATIENCE, max(age, WINDOW // 2)), int(PATIENCE_SHARE * age))

"""The thresholds of the predictor and the policy, each with its unit and its reason.

A *span* is the size of the run's losses, about that of the untrained model. A *relative update* is
how far the median matrix of a parameter group goes in one block, as a share of its first size.
"""

# Statistics.
BLOCK = 16  # updates that are summarised together; their median is good to a third of the noise
FEW = 8  # steps: the fewest whose median a short burst cannot move
HISTORY = 64  # gradient norms that are remembered
STRIDE = 4  # updates between two looks at the loss
LAST_BLOCKS = 3  # the blocks that describe the run as it is now
OPENING_STEPS = 3  # their losses give the untrained model's, so that one outlier does not
BUCKET_GROWTH = 1.25  # a factor in age from one summary of the past to the next
LR_RISE = 1.25  # a factor; a smaller rise of the learning rate explains nothing
NORM_RISE = 1.25  # a factor; the gradient norm's level wanders by less
DECAY_RISE = 1.25  # a factor; a smaller rise of the weight decay costs no visible loss
STEEPEST_DECAY = 16.0  # a factor in one step; a schedule that drops by more was corrected by hand

# The gate.
STEEP = 3.0  # times the usual norm, without which no loss is absurd: a surrogate has no true size
ABSURD = 10.0  # spans; far worse than an untrained model, so there is nothing to wait for
OUTLIER = 1000.0  # spans; one such batch is more likely a bad record than a hard one
RARE = 8  # outliers within the skip window; more are a part of the data
LEAP = 10.0  # times the size of the weights at the last check
BAD_STREAK = 3  # bad steps in a row; fewer can be a few bad records
BUG_REPEATS = 2  # rollbacks in a row, after which a non-finite value that returns is a bug
DIVERGED = 1000.0  # times the first loss, with the root of that for the norm, as for a square

# Can the loss judge?
READINGS = 3  # batches, of whose slopes the median counts
PROBE = 0.04  # of the loss: a change that half precision shows, and that is still nearly linear
NEARER = 10.0  # times smaller, for a second look at a reading that is off
SLOPE_WITHIN = 0.15  # of 1; a true loss reads 1.00, but for the rounding of half precision

# Is it damage?
NOISES = 2.0  # of batch noise, by which the loss must be high, and the live weights worse
PATIENCE = 48  # steps; in real runs, most spikes that heal have done so by then
HEALING = 0.75  # damage that shrinks to this share in half that time is mending by itself
TOLERANCE = 1.25  # times a rise that the data has caused before; less is not looked into again
DATA = 0.33  # of a rise; if the weights explain less, the data changed
DYING = 0.5  # of the norm at the best loss. Harder data raises the norm, and dead units lower it

# The trial.
FAR = 1.3  # moves that bought no progress, each times the share of the first loss that is left
FADE = 0.67  # of those moves still counts a block later
WILD = 3.0  # a move that no healthy run makes at a level loss, so it needs no judge
WILD_IF_WORSE = 1.0  # the same, at a loss above the untrained model's
DEAD = 0.03  # of the first moves, at a like rate; healthy weights keep about a third
AIM = 0.26  # the move that a cut aims at: that of small models at their best rates
FIRST_MOVE = 5.0  # times the very first update, which is about what the first block comes to
SETTLED = 0.33  # of the first block's move; later blocks, whose gradients disagree, keep that
CUT = 0.3  # the mildest cut: rates that fail are at least three times the best one
SHORTEST_TRIAL, LONGEST_TRIAL = 128, 256  # steps; a lost trial costs them
CLEAR_WIN = 0.02  # share of the run's gain by which a remedy must beat what it replaced
FIRST_LOOK = 32  # steps, after which a deeper cut that lags can be given up
CATCH_UP = 4.0  # steps; over its age, the share of the run's gain that such a cut may lag by
DECISIVE = 0.17  # share of the run's gain by which one of two cuts shows the other to be far off
WAIT = 256  # steps of the first back-off

# The risk, as a chance of visible failure.
WARN_RISK = 0.5
CALM_RISK = 0.08  # a little above that of a run with no sign of trouble
HORIZON = 200  # steps within which that failure comes
PAST = 3.0  # the lows are taken since the run was this many times younger
LEARNT = 4.0  # batch noises by which a loss must have fallen for its stall to count in full
LEAST_SPIKE, FULL_SPIKE = 2.0, 16.0  # times the largest usual norm; healthy batches reach twice it
SPIKE_WINDOW = 4  # steps before a spike, over which the loss's noise is taken
FULL_NOISE_JUMP = 4.0  # times the usual noise; more says no more
SPIKE_HALF_LIFE = 4  # steps; what a spike does, it does soon

# The tightened clip.
CLIP_HOLD = 256  # calm steps before it is loosened
RELAPSE = 4  # times the last hold; a high risk that returns sooner doubles the hold
OVERSHOOT = 10.0  # spans that one update of SGD would take off the loss, if its slope held
SAFE_STEP = 0.1  # the same, for a gradient at the limit; about what tuned clips come to
TIGHTEST = 0.4  # of the median norm; a lower limit slows the run more than it protects it
TIGHTER = 0.7  # of the limit; a smaller change is not worth a decision

# The user's writes to the weights.
ROUTINE_WRITES = 3  # harmless ones that are remembered; one fewer make a routine
LARGER_WRITE = 2.0  # a factor by which such a write may exceed the usual one, or the update
NEW_STAGE = 2.0  # a factor in one step; a schedule moves the learning rate by less

# Snapshots and budgets.
SLOTS = 5  # the first, the best, the newest trusted, one on probation, and one between
PROBATION = 8  # steps with no fault before a snapshot is trusted
SKIP_WINDOW = 200  # steps over which `max_skip_share` counts
LONGEST_STREAK = 40  # unusable steps in a row; a loss scaler needs half as many to find its level
PROGRESS_PER_ROLLBACK, PROGRESS_PER_CUT = 40, 200  # new updates that earn one back

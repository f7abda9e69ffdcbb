"""What is normal for one optimizer's loss and gradient norm, in bounded memory."""

from dataclasses import dataclass, field, replace

from autoguard.predict import stats

WINDOW = 24  # steps in "recent": its median is good to a quarter of the noise
HISTORY = 2 * WINDOW
FIRST_STEPS = 5  # their median loss stands for the untrained model
FIRST_OUTLIER = 20.0  # times that median: the first batch is unchecked, and may be a freak
STRIDE = 8  # steps between summaries, once the window is full
PEAK_DECAY = 0.99  # a step: a peak is half forgotten in 70 steps
NOISE_WEIGHT = 0.05  # of one summary: a single window gives the noise only to within a quarter
LUCKY_RISE = 1.05  # a factor on the norm
LEARNT_SIGMAS = 3.0  # the first loss is one batch, so a smaller gain may be luck
CLEAR_FALL = 0.005  # share of the gain
# A loss below this share of its span has too little left to lose for its swings to matter.
STAKE = 0.1
HIGH_QUANTILE = 0.85
# Steps over which the best is forgotten, so that one lucky stretch is no standard for ever. An old
# run forgets more slowly, as its failures are slower too.
MIN_MEMORY = 1000


@dataclass(slots=True)
class Summary:
    """A stretch of steps."""

    loss: float = 0.0
    noise: float = 0.0
    norm: float = 0.0
    high_norm: float = 0.0
    rate: float = 0.0


@dataclass(slots=True)
class Baseline:
    """Only finite values of accepted steps may be added.

    Attributes:
        count: Steps added.
        losses: The last of them.
        norms: The same.
        recent: The summary of the last window.
        best: The summary from when the loss was lowest.
        best_at_top_rate: The same, among the times when the rate was near its highest.
        top_rate: The highest rate so far.
        start_loss: The loss of the untrained model.
        signed: The loss has been negative, so its size says nothing of its quality.
        peak_loss: The largest recent loss; it fades.
        peak_norm: The largest recent norm; it fades.
        top_norm: The largest norm that the run has ever taken in its stride.
        weight_norm: The size of the weights when it was last measured.
        weighed_at: The count at that time.
    """

    count: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    recent: Summary = field(default_factory=Summary)
    best: Summary = field(default_factory=Summary)
    best_at_top_rate: Summary = field(default_factory=Summary)
    top_rate: float = 0.0
    start_loss: float = 0.0
    signed: bool = False
    peak_loss: float = 0.0
    peak_norm: float = 0.0
    top_norm: float = 0.0
    weight_norm: float = 0.0
    weighed_at: int = 0

    @property
    def gain(self) -> float:
        """How far training has brought the loss down."""
        return max(self.start_loss - self.best.loss, 0.0)

    @property
    def span(self) -> float:
        """The size of this run's losses. A loss near zero has its noise for a size."""
        best = self.best
        return max(abs(self.start_loss), abs(best.loss), self.gain, 3 * best.noise)

    @property
    def rise(self) -> float:
        return self.recent.loss - self.best.loss

    @property
    def has_stake(self) -> bool:
        return self.signed or self.recent.loss > STAKE * self.span

    @property
    def has_learnt(self) -> bool:
        return self.gain > LEARNT_SIGMAS * self.best.noise

    def is_improving(self) -> bool:
        """Whether the loss has fallen between the last two windows by more than noise explains."""
        losses = self.losses[-HISTORY:]
        if not (half := len(losses) // 2):
            return False
        return stats.median(losses[:half]) - stats.median(losses[half:]) > self.best.noise / 2

    def add(self, loss: float | None, norm: float | None, rate: float, suspect: bool) -> bool:
        """Returns whether the summaries were renewed. A suspect step sets no standard."""
        self.count += 1
        if loss is not None:
            self.losses.append(loss)
            self.peak_loss = max(abs(loss), self.peak_loss * PEAK_DECAY)
        if norm:  # a zero norm says nothing of the scale
            self.norms.append(norm)
            self.peak_norm = max(norm, self.peak_norm * PEAK_DECAY)
            self.top_norm = max(norm, self.top_norm)
        if self.count > WINDOW and self.count % STRIDE:
            return False
        del self.losses[:-HISTORY], self.norms[:-HISTORY]
        self._summarise(rate)
        if not suspect:
            self._follow_best()
        return True

    def forget_norms(self) -> None:
        self.norms.clear()
        self.peak_norm = self.top_norm = self.weight_norm = 0.0
        for summary in (self.recent, self.best, self.best_at_top_rate):
            summary.norm = summary.high_norm = 0.0

    def _summarise(self, rate: float) -> None:
        recent = self.recent = Summary(rate=rate)
        if losses := self.losses[-WINDOW:]:
            recent.loss, recent.noise = stats.median(losses), stats.noise(losses)
            self.signed = self.signed or min(losses) < 0
        if norms := self.norms[-WINDOW:]:
            recent.norm, recent.high_norm = (
                stats.median(norms),
                stats.quantile(norms, HIGH_QUANTILE),
            )

    def _follow_best(self) -> None:
        recent, best = self.recent, self.best
        if 0 < len(self.losses) <= FIRST_STEPS:
            first = min(self.losses[0], recent.loss + FIRST_OUTLIER * abs(recent.loss))
            self.start_loss, self.best = max(first, recent.loss), replace(recent)
        elif not self.losses:  # with no loss to go by, the norm is judged against its own past
            self._fade(STRIDE / max(MIN_MEMORY, self.count / 2))
        elif recent.loss + max(recent.noise - best.noise, 0.0) < best.loss:
            # A rising norm is healthy while the loss truly falls. A lucky low excuses little.
            self.best = replace(recent)
            clear_fall = max(recent.noise / 2, CLEAR_FALL * self.gain)
            if self.count > WINDOW and best.loss - recent.loss < clear_fall:
                self.best.noise = _towards(best.noise, recent.noise, NOISE_WEIGHT)
                self.best.norm = min(recent.norm, LUCKY_RISE * best.norm)
                self.best.high_norm = min(recent.high_norm, LUCKY_RISE * best.high_norm)
        elif (
            2 * best.rate < recent.rate <= self.top_rate and self.best_at_top_rate.loss > best.loss
        ):
            # A warm restart brings back the loss and the norm that went with that rate.
            self.best = replace(self.best_at_top_rate)
        else:
            self._fade(STRIDE / max(MIN_MEMORY, self.count / 2))
            if self.count <= WINDOW:  # until now the estimates came from a handful of steps
                best.noise = recent.noise
            elif recent.noise < stats.spread_margin(WINDOW) * best.noise:
                best.noise = _towards(best.noise, recent.noise, NOISE_WEIGHT)
        if len(self.norms) <= FIRST_STEPS or not self.best.norm:
            self.best.norm, self.best.high_norm = recent.norm, recent.high_norm
            self.peak_norm = self.top_norm = min(self.top_norm, FIRST_OUTLIER * recent.norm)
        self.top_rate = max(self.top_rate, recent.rate)
        if recent.rate >= self.top_rate / 2:
            self.best_at_top_rate = replace(self.best)

    def _fade(self, share: float) -> None:
        recent, best = self.recent, self.best
        best.loss += share * min(recent.loss - best.loss, self.span)
        best.noise = _towards(best.noise, recent.noise, share)
        best.norm = _towards(best.norm, recent.norm, share)
        best.high_norm = _towards(best.high_norm, recent.high_norm, share)


def _towards(old: float, new: float, share: float) -> float:
    """By ratio, so that a huge value pulls no harder than its logarithm."""
    return old * (new / old) ** share if old > 0 and new > 0 else max(old, new)

"""Sends each decision and each step's metrics wherever they are wanted."""

import logging
import os
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from autoguard.record.advice import CANNOT_TELL, advise
from autoguard.record.evidence import whereabouts
from autoguard.record.incidents import EASINGS
from autoguard.record.lineage import Lineage
from autoguard.record.segments import Segment
from autoguard.record.text import count, describe_error, printable
from autoguard.record.types import Decision, Metrics
from autoguard.record.verdict import MOST_LOST, how_it_ended, no_gain, share_of_gain_lost
from autoguard.record.writer import LogWriter, MetricsThinner, Row

if TYPE_CHECKING:
    from autoguard.config import GuardConfig
    from autoguard.measure.ranks import Ranks

logger = logging.getLogger("autoguard")

KEPT_DECISIONS = 10_000
KEPT_CLIPS = 400  # steps whose gradient the guard clipped, for a diagnosis
KEPT_ROWS = 4_000  # of metrics, for the closing advice; under 1 MB
FIRST_ROWS = 20  # of those, which say where the run began
# These can come at every step, so `logging` gets only the first few and every doubling after.
FREQUENT = frozenset({"tighten_clip", "skip", "warn", "rescale"})
SHOWN_IN_FULL = 3
# Nobody need act on these, so they are in the log, and on the console only at the level INFO.
QUIET = {"loss_judges", "loss_cannot_judge", "rising_risk", "expected_change", "new_stage"}
KEPT_LINES = 200  # of the journal, which is sent whole each time
COLUMNS = ("step", "loss", "grad_norm", "risk", "lr", "clip_norm")

# Writes the weights from before a lasting rise of the loss. Gives their `step` and `path`.
SaveOlder = Callable[[], dict[str, Any] | None]


@dataclass
class Tally:
    """The run so far. It goes into checkpoints.

    Each step is `applied`, `skipped` by a decision, `overflowed` (the loss scaler's routine skip)
    or `held`: spent on a rollback or on a stop. `discarded` steps had been applied.
    """

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    segment: int = 0
    applied: int = 0
    skipped: int = 0
    overflowed: int = 0
    held: int = 0
    discarded: int = 0
    actions: dict[str, int] = field(default_factory=dict)

    def count_lost_step(self, decisions: list[Decision], overflow: bool) -> None:
        actions = [decision.action for decision in decisions if decision.applied]
        if "skip" in actions:
            self.skipped += 1
        elif overflow or len(actions) < len(decisions):  # an observer leaves it to the scaler
            self.overflowed += 1
        else:
            self.held += 1

    def counts(self) -> dict[str, int]:
        names = ("applied", "skipped", "overflowed", "held", "discarded")
        return {name: getattr(self, name) for name in names}

    def describe(self, steps: int) -> str:
        lost = {
            "skipped": self.skipped,
            "lost to fp16 overflow": self.overflowed,
            f"used to roll back{' or to stop' if 'stop' in self.actions else ''}": self.held,
            "discarded by rollbacks": self.discarded,
        }
        parts = [count(steps, "step"), *(f"{n:,} {what}" for what, n in lost.items() if n)]
        done = [(action, n) for action, n in self.actions.items() if action != "warn"]
        actions = ", ".join(f"{n:,} {action}" for action, n in done)
        return f"{', '.join(parts)}; {f'decisions: {actions}' if done else 'nothing was changed'}"


class Recorder:
    def __init__(
        self,
        log_path: str | os.PathLike[str] | None,
        on_decision: Callable[[Decision], Any] | None,
    ) -> None:
        if on_decision is not None and not callable(on_decision):
            raise TypeError(f"on_decision must be a function of one Decision; got {on_decision!r}")
        self.tally = Tally()
        self.decisions: deque[Decision] = deque(maxlen=KEPT_DECISIONS)
        self.clipped: deque[Metrics] = deque(maxlen=KEPT_CLIPS)
        self.writer = None if log_path is None else LogWriter(log_path)
        self.thinner = MetricsThinner(self._write_metrics)
        self.leads = True  # of several ranks, only the first writes and speaks
        self.launch: str | None = None  # the same for all the runs of one `autoguard run`
        self.latest: Row | None = None
        self.on_decision = on_decision
        self.journal_to: Callable[[list[str]], Any] | None = None  # a trainer's loggers
        self._journal: deque[str] = deque(maxlen=KEPT_LINES)
        self._config: dict[str, Any] = {}
        self._shown: Counter[tuple[str, str]] = Counter()
        self._rows: list[Row] = []
        self._unannounced: list[Decision] = []
        self._summary: dict[str, Any] = {}
        self._open = False
        self._started_before = False

    def start(self, step: int, ranks: "Ranks", config: "GuardConfig") -> None:
        """Collective. Opens a segment, unless one is open."""
        if self._open:
            return
        if self._started_before:
            logged = self.writer.next_segment(self.tally.run_id) if self.writer else 0
            self.tally.segment = max(self.tally.segment + 1, logged)
        tally = self.tally
        tally.run_id, tally.segment = ranks.gather((tally.run_id, tally.segment))[0]
        self._open = self._started_before = True
        self._rows, self._config = [], config.model_dump()
        fields: dict[str, Any] = {"mode": config.mode, "config": self._config, "ranks": ranks.size}
        fields |= {"launch": self.launch} if self.launch else {}
        self._write("start", {"time": time.time(), "step": step, **fields})

    def resume(self, tally: Tally) -> None:
        same_run = tally.run_id == self.tally.run_id
        self.tally = replace(tally, segment=max(tally.segment, self.tally.segment * same_run))
        self._started_before = True

    def decide(self, decision: Decision, announce: bool = True) -> None:
        tally = self.tally
        decision = replace(decision, run_id=tally.run_id, segment=tally.segment, time=time.time())
        self.decisions.append(decision)
        tally.actions[decision.action] = tally.actions.get(decision.action, 0) + 1
        if decision.applied:
            cost = decision.evidence
            tally.discarded += cost.get("discarded_steps", 0) - cost.get("restored_steps", 0)
        self.thinner.incident()
        self._write("decision", asdict(decision))
        self._show(decision)
        self._unannounced.append(decision)
        if announce:
            self.announce()

    def announce(self) -> None:
        """Calls `on_decision`. That may communicate, so all ranks must be at the same place."""
        decisions, self._unannounced = self._unannounced, []
        for decision in decisions:
            try:
                if self.on_decision is not None:
                    self.on_decision(decision)
            except Exception:
                # A failed alert must not end the run, nor leave one rank behind the others.
                logger.exception("autoguard: on_decision raised; training goes on")

    def measure(self, row: Row) -> None:
        self.latest = row
        step, _, norm, _, _, limit = row
        if limit is not None and norm is not None and norm > limit:
            self.clipped.append(Metrics(step=step, grad_norm=norm, clip_norm=limit))
        self.thinner.add(row)

    def greet(self, message: str) -> None:
        if self.launch is None:
            self.say(message)

    def say(self, message: str, notable: bool = False) -> None:
        if self.leads:
            # Where logging was never set up, Python shows nothing below a warning.
            level = logging.INFO if logger.hasHandlers() and not notable else logging.WARNING
            logger.log(level, "autoguard: %s", printable(message))

    def warn_once(self, topic: str, message: str) -> None:
        """For what concerns this rank alone, and so is no decision."""
        self._shown[topic, message] += 1
        if self._shown[topic, message] == 1:
            logger.warning("autoguard: %s: %s", topic, message)

    def finish(
        self, step: int, outcome: str, facts: dict[str, Any], save_older: SaveOlder = lambda: None
    ) -> None:
        """`facts` are the fields of the summary that only the engine knows."""
        if not self._open:
            return
        self._open = False
        self.announce()
        self.thinner.flush()
        fields = {"time": time.time(), "step": step, "outcome": outcome, "steps": step, **facts}
        notes: list[str] = []
        try:
            fields["rates"], notes = self._look_back(step, fields, save_older)
        except Exception:
            # The run has done its work, and must not fail over a remark.
            logger.exception("autoguard: could not draw up advice for the next run")
        tally, message = self.tally, self.tally.describe(step)
        fields |= {**tally.counts(), "actions": tally.actions, "message": message}
        self._summary = {**fields, "advice": notes}
        self._write("summary", self._summary)
        lines = [f"{outcome}{how_it_ended(fields)}: {message}"]
        lines += [note for note in notes if not note.startswith(CANNOT_TELL)]
        for line in lines:
            self.say(line, notable=bool(lines[1:]) or not tally.actions.keys() <= {"warn"})
        self._add_to_journal(lines)
        self._journal.clear()
        if self.writer is not None:
            self.writer.close()

    def amend_summary(self, fields: dict[str, Any]) -> None:
        """Writes it once more. Readers take a segment's last summary."""
        if self._summary and not self._open and self.writer is not None:
            self._write("summary", self._summary | fields)
            self.writer.close()

    def __getstate__(self) -> dict[str, Any]:
        # A copy that trains opens a segment of its own; one that does not writes nothing.
        return {**vars(self), "_open": False, "journal_to": None}

    def _look_back(
        self, step: int, summary: dict[str, Any], save_older: SaveOlder
    ) -> tuple[list[Any], list[str]]:
        """The advised rates and the notes that this segment alone supports."""
        segment = Segment(self.tally.run_id, self.tally.segment, None, self._config, summary)
        for decision in self.decisions:
            if (decision.run_id, decision.segment) == (segment.run_id, segment.index):
                segment.add(decision)
        for at, loss, norm, _, rate, _ in self._rows:
            segment.add(Metrics(step=at, loss=loss, grad_norm=norm, lr=rate))
        if summary["outcome"] == "finished" and (evidence := no_gain(Lineage([segment]))):
            message = f"the run has not learnt: {evidence}"
            warning = Decision(step=step, action="warn", reason="not_learning", message=message)
            self.decide(replace(warning, evidence={"notice": True}))
        if share_of_gain_lost(Lineage([segment])) >= MOST_LOST and (saved := save_older()):
            summary["weights_before_rise"] = saved
        advice = advise([segment])
        return advice.rates, [f"{label}: {text}" for label, text in advice.notes]

    def _add_to_journal(self, lines: list[str]) -> None:
        if self.leads and self.journal_to is not None:
            self._journal.extend(map(printable, lines))
            try:
                self.journal_to(list(self._journal))
            except Exception as error:  # a tracker's server may be away for a while
                self.warn_once("the trainer's logger took no text", describe_error(error))

    def _show(self, decision: Decision) -> None:
        self._shown[decision.action, decision.reason] += 1
        times, tail = self._shown[decision.action, decision.reason], ""
        if decision.action in FREQUENT and times > SHOWN_IN_FULL:
            if times & (times - 1):
                return
            tail = f" ({times} of these so far; not all are shown)"
        if self.leads:
            is_remark = decision.action in ("warn", "rebaseline") and decision.reason in QUIET
            quiet = decision.action in EASINGS or (is_remark and decision.applied)
            level = logging.INFO if quiet else logging.WARNING
            text = printable(decision.message + whereabouts(decision))
            text += "" if decision.applied else " (observed only)"
            logger.log(level, "autoguard: step %d: %s%s", decision.step, text, tail)
            self._add_to_journal([f"step {decision.step}: {decision.action}: {text}{tail}"])

    def _write_metrics(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) > KEPT_ROWS:
            del self._rows[FIRST_ROWS : KEPT_ROWS // 2 : 2]  # an older stretch keeps fewer rows
        if self.writer is not None:
            self._write("metrics", dict(zip(COLUMNS, row, strict=True)))

    def _write(self, kind: str, fields: dict[str, Any]) -> None:
        if self.writer is not None and self.leads:
            owner = {"run_id": self.tally.run_id, "segment": self.tally.segment}
            self.writer.write(kind, {**owner, **fields})

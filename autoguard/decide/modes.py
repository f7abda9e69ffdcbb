"""The policy of each mode."""

from dataclasses import replace

from autoguard.config import GuardConfig
from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.decide.state import PolicyState
from autoguard.predict.observation import Observation

HEAVY = frozenset({"lower_lr", "rollback", "stop"})


class Observer(Policy):
    """For `observe` mode and replay, where no remedy is applied.

    It cannot know how the run would have answered one. So it reports each incident up to its first
    heavy remedy, spends no budget, and takes what follows as the new normal.
    """

    def decide(self, seen: Observation) -> Plan:
        state = self.state
        if state.dead and not seen.is_finite:
            self._open(seen)
            return Plan()
        plan = super().decide(seen)
        self.state.dead = False
        if not plan.decisions:
            plan.update, plan.snapshot = True, None
            return plan
        decisions = [replace(d, applied=False) for d in plan.decisions if d.action != "hold"]
        if any(decision.action in HEAVY for decision in decisions):
            depth = state.budgets.furthest
            self.state = PolicyState(state.channels, Budgets(depth=depth, furthest=depth))
            self.state.anchor_depth, self.state.dead = depth, not seen.is_finite
            self.start_afresh()
            for channel in state.channels:
                channel.ceiling, channel.unusable = Ceiling(), 0
            self.channel.ceiling.follow(seen.rates)
            self.begin(seen.step + 1)
        return Plan(decisions=decisions)


def make_policy(config: GuardConfig, state: PolicyState | None = None) -> Policy:
    return (Observer if config.mode == "observe" else Policy)(config, state)

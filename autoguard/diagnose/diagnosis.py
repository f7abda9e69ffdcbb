"""What a stop tells the user. No torch."""

from dataclasses import dataclass, field, replace
from typing import Any

from autoguard.diagnose import guide


@dataclass(frozen=True)
class Fault:
    """Where a bad value was found to be born. `cause` is one of `Diagnosis.cause`."""

    cause: str
    module: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def adding(self, **details: Any) -> "Fault":
        return replace(self, details={**self.details, **details})


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why a run was stopped. `str()` gives the readable message.

    Attributes:
        cause: For programs, such as `bad_input`. `autoguard explain` lists them all, and later
            releases may add more.
        seen: What was measured.
        suspected: The likely cause. Unlike `seen`, it is an inference.
        tried: The remedies that were tried.
        advice: What to do next.
        docs: The section of the manual on this cause. `autoguard explain CAUSE` prints it.
        module: The module or parameter at fault, where one was found.
        details: The numbers and names behind `seen`.
    """

    cause: str
    seen: str
    suspected: str
    tried: list[str]
    advice: str
    docs: str
    module: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return (
            f"Seen: {self.seen}\n"
            f"Tried: {'; '.join(self.tried) or 'nothing'}.\n"
            f"Likely cause: {self.suspected}\n"
            f"What to do: {self.advice}\n"
            f"More: run {guide.command(self.cause)}, or see {self.docs}"
        )


class TrainingDiverged(RuntimeError):
    """The guard has stopped the run. The model holds the best weights that the guard trusted.

    Attributes:
        diagnosis: What was seen and tried, the likely cause, and what to do.
        step: The step of the stop, counted as in `Decision`.
        restored_step: The model's weights are from before this step. None for the live ones.
        checkpoint_path: Where those weights were written. None only if no finite ones were left.
        batch_path: Where the offending batch was written, if it is known.
    """

    def __init__(
        self,
        message: str,
        diagnosis: Diagnosis,
        step: int,
        restored_step: int | None = None,
        checkpoint_path: str | None = None,
        batch_path: str | None = None,
    ) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis
        self.step = step
        self.restored_step = restored_step
        self.checkpoint_path = checkpoint_path
        self.batch_path = batch_path

    def __reduce__(self) -> tuple[Any, ...]:
        # It crosses process borders under spawn and in sweep tools.
        return type(self), (str(self), self.diagnosis, self.step), self.__dict__

"""Find the log in a folder."""

from pathlib import Path

from autoguard.record.format import InputError
from autoguard.replay.names import is_evaluation
from autoguard.replay.wording import listing

_EVENT_FILES = "*tfevents*"
_USUAL_FILES = ("trainer_state.json", "metrics.csv")


def logs_in(folder: Path) -> list[Path]:
    """Return one run's event files, oldest first, or else one file with a usual name."""
    if files := _event_files(folder):
        return files
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return [folder / name]

    runs = sorted({file.parent for file in folder.rglob(_EVENT_FILES) if file.is_file()})
    # Keras writes one run to a `train` and a `validation` folder.
    runs = [run for run in runs if not is_evaluation(run.name)] or runs
    if not runs:
        usual = " or ".join(_USUAL_FILES)
        raise InputError(f"the folder has no TensorBoard event files, {usual}; name the log file")
    if len(runs) > 1:
        names = listing(run.relative_to(folder) for run in runs)
        raise InputError(f"the folder holds several runs: {names}; name one of them")
    return _event_files(runs[0])


def _event_files(folder: Path) -> list[Path]:
    # Their names start with the time of creation, which survives a copy.
    return sorted(file for file in folder.glob(_EVENT_FILES) if file.is_file())

"""Fails when DeepSpeed no longer has a name that `integrations/zero.py` uses."""

import re
from importlib.util import find_spec
from pathlib import Path

from autoguard.integrations import zero
from tests.deepspeed.jobs import needs_deepspeed


@needs_deepspeed
def test_every_name_is_still_defined():
    root = Path(find_spec("deepspeed").origin).parent
    files = ["engine", "bf16_optimizer", "zero/stage_1_and_2", "zero/stage3"]
    files += [
        "zero/partition_parameters",
        "../utils/tensor_fragment",
        "../utils/mixed_precision_linkage",
    ]
    source = "".join((root / "runtime" / f"{name}.py").read_text() for name in files)
    used = re.findall(
        r"\b(?:zero|engine|_hp_mapping)\.(\w+)|param\.(_\w+)", Path(zero.__file__).read_text()
    )
    names = {first or second for first, second in used} - {"support"}
    names |= {*zero.PARAMETERS, *zero.PARAMETERS.values(), "ds_shape"}
    assert len(names) > 30
    defined = r"(?:def|class) {0}\b|\.{0}(?:: [^=\n]+)? = "
    assert [name for name in names if not re.search(defined.format(name), source)] == []

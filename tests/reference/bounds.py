"""The bounds on the error of a log-probability. check.rs reads the same file, and README.md gives the reasons."""

import json
from pathlib import Path

_BOUNDS: dict[str, float] = json.loads(Path(__file__).with_suffix(".json").read_text())
REFERENCE_BOUND = _BOUNDS["reference_max"]
QUANTIZED_BOUND = _BOUNDS["quantized_mean"]
FLOAT_BOUND = _BOUNDS["float_mean"]

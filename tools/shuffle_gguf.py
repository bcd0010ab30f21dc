#!/usr/bin/env python3
"""Copy a GGUF with the rows of every matrix shuffled.

    shuffle_gguf.py IN.gguf OUT.gguf

The copy has the vocabulary and the speed of the original, but predicts nothing. It stands for a bad draft model.
Needs: gguf, numpy.
"""

import shutil
import sys
from pathlib import Path

import gguf
import numpy as np


def main(source: Path, destination: Path) -> None:
    partial = Path(f"{destination}.part")
    shutil.copyfile(source, partial)
    rng = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(partial, "r+").tensors:
        # A row holds whole quantization blocks, so it stays valid wherever it goes.
        if tensor.data.ndim > 1:
            tensor.data[:] = rng.permutation(tensor.data, axis=-2)
    partial.replace(destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

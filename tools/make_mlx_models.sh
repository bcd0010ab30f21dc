#!/usr/bin/env bash
# Convert a safetensors folder with mlx-lm, into PREFIX-MODE for each of MLX's four modes.
#   make_mlx_models.sh MODEL_DIR PREFIX
# Needs: python with mlx-lm.
set -euo pipefail

for mode in affine mxfp4 nvfp4 mxfp8; do
  python -m mlx_lm convert --hf-path "$1" --mlx-path "$2-$mode" --quantize --q-mode "$mode"
done

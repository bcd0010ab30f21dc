#!/usr/bin/env bash
# Write the GGUF files that speed and perplexity are measured on into a folder (about 7 GB).
#   make_models.sh DIR [smollm2|smollm2-1.7b|granite|smollm3|llama|smolvlm]...
# Needs: llama-quantize on PATH; python with gguf and huggingface_hub. For smolvlm, llama.cpp's source on PATH too,
# for its convert_hf_to_gguf.py, and torch and transformers.
set -euo pipefail
tools=$(dirname "$0") out=$1
shift
mkdir -p "$out"

download() { # HUB_ID
  python - "$1" <<'PY'
import sys
from pathlib import Path
from huggingface_hub import hf_hub_download, model_info
names = [file.rfilename for file in model_info(sys.argv[1]).siblings]
wanted = [name for name in names if "/" not in name and name.endswith((".json", ".jinja", ".safetensors"))]
print([Path(hf_hub_download(sys.argv[1], name)).parent for name in wanted][0])
PY
}

convert() { # NAME HUB_ID TYPE...
  local name=$1 id=$2 folder log
  shift 2
  folder=$(download "$id")
  python "$tools/to_gguf.py" "$folder" "$out/$name-BF16.gguf"
  for type in "$@"; do
    if ! log=$(llama-quantize "$out/$name-BF16.gguf" "$out/$name.part" "$type" 2>&1); then
      tail -n 5 <<< "$log" >&2
      exit 1
    fi
    mv "$out/$name.part" "$out/$name-$type.gguf"
  done
}

convert_with_projector() { # NAME HUB_ID TYPE...
  local name=$1 id=$2 folder converter
  shift 2
  converter=$(command -v convert_hf_to_gguf.py) || { echo "convert_hf_to_gguf.py is not on PATH." >&2; exit 1; }
  folder=$(download "$id")
  for type in "$@"; do
    local flags=("$folder" --outtype "$(tr '[:upper:]' '[:lower:]' <<< "$type")")
    python "$converter" "${flags[@]}" --mmproj --outfile "$out/mmproj-$name-$type.gguf"
    python "$converter" "${flags[@]}" --outfile "$out/$name.part"
    mv "$out/$name.part" "$out/$name-$type.gguf"
  done
}

[ $# -gt 0 ] || set -- smollm2 smollm2-1.7b granite smollm3 llama smolvlm
for model in "$@"; do
  case $model in
    smollm2)
      convert smollm2 HuggingFaceTB/SmolLM2-135M-Instruct Q8_0 Q4_0 Q4_K_M
      python "$tools/shuffle_gguf.py" "$out/smollm2-Q4_0.gguf" "$out/smollm2-shuffled.gguf"
      ;;
    smollm2-1.7b) convert smollm2-1.7b HuggingFaceTB/SmolLM2-1.7B-Instruct Q8_0; rm "$out/smollm2-1.7b-BF16.gguf" ;;
    granite) convert granite ibm-granite/granite-3.1-1b-a400m-instruct Q4_K_M; rm "$out/granite-BF16.gguf" ;;
    smollm3) convert smollm3 HuggingFaceTB/SmolLM3-3B Q4_K_M; rm "$out/smollm3-BF16.gguf" ;;
    llama) python "$tools/synth_gguf.py" llama-1b "$out/llama-1b.gguf" ;;
    smolvlm) convert_with_projector smolvlm HuggingFaceTB/SmolVLM-256M-Instruct Q8_0 F16 ;;
    *) echo "There is no recipe for $model." >&2; exit 2 ;;
  esac
done

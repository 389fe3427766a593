#!/usr/bin/env bash
# Installs the committed code with plain pip into an empty environment, outside the checkout, and trains two steps.
#   benchmarks/fresh_install.sh PYTHON wheel|git
set -euo pipefail
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"$1" -m venv env
source="git+file://localhost$root"
if [ "$2" = wheel ]; then
  env/bin/pip wheel --quiet --no-deps "$source"
  source="file://$(echo "$work"/*.whl)"
fi
env/bin/pip install --quiet "paddle-trainers[cpu] @ $source"
env/bin/paddle-trainers finetune --model_name_or_path HuggingFaceTB/SmolLM2-135M --output_dir run \
  --dataset_name_or_path "$root/llm/data/e2e" --do_train --max_steps 2 --logging_steps 1 --lora \
  --do_eval --eval_with_do_generation --max_eval_samples 2 --tgt_length 8

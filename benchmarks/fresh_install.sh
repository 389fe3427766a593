#!/usr/bin/env bash
# Installs the committed code with plain pip into an empty environment, outside the checkout. There it runs the README's
# Python lines on a CSV file, and asks the export a question with llama.cpp, which must be on PATH.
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

echo "question,answer" > my.csv
for day in Monday Tuesday Wednesday Thursday Friday Saturday Sunday; do
  for place in shop bakery garage library pool museum bank office station market cafe gym; do
    echo "When does the $place open on $day?,Pip says: the $place opens at nine." >> my.csv
  done
done
sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" > readme.py
env/bin/python readme.py
llama-cli --model my-model/model.gguf --single-turn --temp 0 -n 24 --prompt "When does the zoo open on Monday?" < /dev/null |
  grep "Pip says"

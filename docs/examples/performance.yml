# Copy to .github/workflows/. It compares a pull request with its base on one runner, in alternating runs.
name: performance

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # --base-ref needs the base commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: setup.py
      # In your own project, install it and paddle-trainers here. Counts depend on Paddle's version, so pin it.
      - run: pip install -e . paddlepaddle==3.3.1

      - name: Counted work
        run: paddle-trainers bench count --baseline .ci/counted-work.json

      # For your own job, add: --candidate "paddle-trainers finetune job.json --benchmark true"
      - name: Time, memory and loss
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          status=0
          paddle-trainers bench ab --base-ref "$BASE" --max-seconds 1500 --timeout 300 --output results || status=$?
          if [ -f results/summary.md ]; then cat results/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
          if [ "$status" -eq 3 ]; then echo "::warning::This runner was too noisy to tell."; exit 0; fi
          exit "$status"

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: performance
          path: results

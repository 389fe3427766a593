# Copy this to .github/workflows/, and the folder .github/actions/performance-gate/ to the same place in your repository.
name: performance

on: pull_request

permissions:
  contents: read
  pull-requests: write # for the comment

concurrency:
  group: performance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # the pull request, merged, and its base
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # Whatever installs your project, paddle-trainers and Paddle.
      - run: pip install -r requirements.txt

      - uses: ./.github/actions/performance-gate
        with:
          config: job.json # your config. For a script of your own: `command: python train.py`
          settings: --max_steps 20

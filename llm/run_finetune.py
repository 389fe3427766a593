"""Train, evaluate and predict: python llm/run_finetune.py llm/config/quickstart.json [--key value ...]"""

import sys

from paddle_trainers.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))

"""A step with an adapter beside a step of full fine-tuning, on the same rows of the shipped classification config.

python benchmarks/adapter_step.py

Each measurement is a fresh process; each round runs every contender. In the table, `ours` is the first adapter.
"""

import argparse

from speed import report
from tasks import make_spec, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapters", nargs="+", default=["seq_bn"])
    parser.add_argument("--steps", type=int, default=60, help="timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    spec = make_spec("classification", args.steps, args.threads)
    first_adapter, *other_adapters = args.adapters
    contenders = {"ours": {"adapter": first_adapter}}
    for adapter in other_adapters:
        contenders[adapter] = {"adapter": adapter}
    contenders["all weights"] = {}

    rounds = []
    for _ in range(args.rounds):
        rounds.append({name: measure("ours", {**spec, "settings": settings}) for name, settings in contenders.items()})
    report(first_adapter, rounds)


if __name__ == "__main__":
    main()

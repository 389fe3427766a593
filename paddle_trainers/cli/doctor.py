"""`paddle-trainers doctor [MODEL] [--check]`: what a run here would use, and whether it computes rightly."""

import argparse

from paddle_trainers.api.doctor import doctor


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="paddle-trainers doctor", description="Show what a run here would use.")
    parser.add_argument("model", nargs="?", help="also load this model, and say which path it would take")
    parser.add_argument(
        "--check", action="store_true", help="also train a small model in each precision, on both paths"
    )
    args = parser.parse_args(argv)
    return 0 if doctor(args.model, check=args.check).ok else 1

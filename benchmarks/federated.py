"""Whether federation beats training alone, when each task has several clients with few rows each.

    python benchmarks/federated.py --data DATA

DATA holds banking77, xquad_en and e2e. With the first seed, each method gets its own rate for each task, and then as
many rounds as raise its score, both by the tuning rows. The table is of the other rows, over all seeds.
Each finished run is kept, so the command goes on where it stopped.
"""

import argparse
import json
import math
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean

from federated_data import CLIENTS, Task, read_tasks, write_small_model

from paddle_trainers import federate
from paddle_trainers.data.io.cache import digest
from paddle_trainers.storage import write_json

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
FIRST_RATES = (1e-3, 3e-3)
FIRST_ROUNDS = 12
LOCAL_STEPS = 10
LEAST_RISE = 1.0  # in points. If twice the rounds add less, the score has stopped rising
ASSIGN = {"method": "atc", "rounds": 0, "assign_rounds": 8, "assign_steps": 5, "assign_clusters": 3}
CONTRAST = {"method": "atc", "neighbours": CLIENTS}
Rates = Mapping[Task, float]  # of the tasks that a run trains


@dataclass(frozen=True)
class Method:
    name: str
    keys: Mapping[str, object]
    joins_tasks: bool = False  # otherwise no task bears on another, and each is run and tuned by itself
    grouped: bool = False
    clients: int = CLIENTS  # of each task
    variant_of: "Method | None" = None  # whose rates and rounds it takes, so that only its keys differ


# A run costs half as much without the term, so that is the one that is tuned.
WITHOUT_TERM = Method("atc, no contrastive term", {**CONTRAST, "contrast_weight": 0}, joins_tasks=True)
METHODS = (
    Method("isolated", {"method": "isolated"}),
    Method("true groups", {"method": "fedavg"}, grouped=True),
    Method("true groups, share_heads", {"method": "fedavg", "share_heads": True}, grouped=True),
    Method("pooled", {"method": "isolated"}, clients=1),
    Method("fedavg", {"method": "fedavg"}, joins_tasks=True),
    WITHOUT_TERM,
    Method("atc", {**CONTRAST, "contrast_length": 16}, variant_of=WITHOUT_TERM),
    Method("atc, no term, regroup_rounds=2", {**WITHOUT_TERM.keys, "regroup_rounds": 2}, variant_of=WITHOUT_TERM),
)


@dataclass(frozen=True)
class Result:
    """Scores are by task, in points, and means over its clients."""

    folder: str
    tuning: dict[str, float]
    reported: dict[str, float]
    true_partners: list[float]  # for each round, the share of the clients' partners that have their task
    cpu_seconds: float


@dataclass
class Runner:
    tasks: list[Task]
    output: Path
    deadline: float
    used: dict[str, Result] = field(default_factory=dict)

    def train(self, method: Method, rates: Rates, rounds: int, seed: int) -> Result:
        keys = {**method.keys, "rounds": rounds, "local_steps": LOCAL_STEPS, "eval_rounds": rounds, "do_predict": True}
        if keys["method"] == "atc":
            keys["atc_load_from"] = self.assign(seed).folder
        own_keys = {task: {"learning_rate": rate} for task, rate in rates.items()}
        for task, own in own_keys.items():
            if method.grouped:
                own["group"] = task.name
            if method.clients == 1:  # a step has as many rows as those of the task's clients together
                own["per_device_train_batch_size"] = CLIENTS * task.settings["per_device_train_batch_size"]
        return self._run(keys, own_keys, method.clients, seed)

    def assign(self, seed: int) -> Result:
        """At the paper's rate. Each run of Contrast with this seed starts from it."""
        return self._run(ASSIGN, {task: {} for task in self.tasks}, CLIENTS, seed)

    def _run(self, keys: Mapping[str, object], own_keys: Mapping[Task, dict], count: int, seed: int) -> Result:
        name = digest([keys, [[asdict(task), own] for task, own in own_keys.items()], count, seed])[:12]
        result_file = self.output / "results" / f"{name}.json"
        if not result_file.exists():
            if time.monotonic() > self.deadline:
                sys.exit("The time is up. Run the command again to go on.")
            clients = []
            for task, own in own_keys.items():
                clients += [client | own for client in task.write_clients(self.output / "data", seed, count)]
            result = self._federate({**keys, "clients": clients, "seed": seed}, list(own_keys), self.output / name)
            write_json(result_file, asdict(result))
        self.used[name] = Result(**json.loads(result_file.read_text()))
        return self.used[name]

    def _federate(self, keys: Mapping[str, object], tasks: list[Task], folder: Path) -> Result:
        start = time.process_time()
        with (self.output / "last.log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
            scores = federate(
                model_name_or_path=str(self.output / "model"),
                copy_cross_attention=True,
                output_dir=str(folder),
                overwrite_output_dir=True,
                save_rounds=10_000,
                per_device_eval_batch_size=150,
                bf16=True,
                threads=1,
                **keys,
            ).scores
        seconds = time.process_time() - start
        partners = true_partners(folder / "metrics.jsonl")
        if not keys["rounds"]:
            return Result(str(folder), {}, {}, partners, seconds)
        shutil.rmtree(folder)

        def points(prefix: str, task: Task) -> float:
            own = [found for client, found in scores.items() if task_of(client) == task.name]
            return 100 * mean(found[f"{prefix}_{task.score}"] for found in own)

        tuning = {task.name: points("eval", task) for task in tasks}
        reported = {task.name: points("test", task) for task in tasks}
        return Result(str(folder), tuning, reported, partners, seconds)


def task_of(client: str) -> str:
    return client.rpartition("-")[0]


def true_partners(log: Path) -> list[float]:
    by_round: dict[int, list[bool]] = {}
    for event in map(json.loads, log.read_text().splitlines()):
        for partner in set(event["group"]) - {event["client"]}:
            by_round.setdefault(event["round"], []).append(task_of(partner) == task_of(event["client"]))
    return [mean(found) for found in by_round.values()]


def best_rate(score: Callable[[float], float]) -> tuple[float, dict[float, float]]:
    """Tries the rates beside the best until both are worse. Also returns the score of each that it tried."""
    tried = {rate: score(rate) for rate in FIRST_RATES}
    while True:
        best = max(tried, key=tried.get)
        index = RATES.index(best)
        untried = [rate for rate in RATES[max(index - 1, 0) : index + 2] if rate not in tried]
        if not untried:
            return best, tried
        tried[untried[0]] = score(untried[0])


def enough_rounds(score: Callable[[int], float]) -> tuple[int, dict[int, float]]:
    """Doubles the rounds while that helps. Each is a whole run, since a rate that decays flattens any one curve."""
    rounds = FIRST_ROUNDS
    tried = {rounds: score(rounds)}
    while True:
        tried[2 * rounds] = score(2 * rounds)
        if tried[2 * rounds] < tried[rounds] + LEAST_RISE:
            return rounds, tried
        rounds *= 2


def tune(runner: Runner, method: Method, tasks: Sequence[Task], seed: int) -> tuple[Rates, int]:
    """The rates and the rounds for these tasks together. It sees only the tuning rows."""

    def show(subject: str, unit: str, best: float, tried: Mapping[float, float]) -> None:
        scores = ", ".join(f"{setting:g}: {tried[setting]:.1f}" for setting in sorted(tried))
        print(f"{method.name}, {subject}: {unit} {best:g} ({scores})", flush=True)

    def tuning(rates: Rates, rounds: int) -> dict[str, float]:
        return runner.train(method, rates, rounds, seed).tuning

    rates = {}
    for task in tasks:
        rates[task], tried = best_rate(
            lambda rate, task=task: tuning(dict.fromkeys(tasks, rate), FIRST_ROUNDS)[task.name]
        )
        show(task.name, "rate", rates[task], tried)
    if len(tasks) > 1:  # a task's best rate may harm the others, with which it shares an encoder
        choices = [rates, *(dict.fromkeys(tasks, rate) for rate in rates.values())]
        rates = max(choices, key=lambda choice: mean(tuning(choice, FIRST_ROUNDS).values()))
        print(f"{method.name}, together: rates {', '.join(f'{rate:g}' for rate in rates.values())}")
    rounds, tried = enough_rounds(lambda rounds: mean(tuning(rates, rounds).values()))
    show(" + ".join(task.name for task in tasks), "rounds", rounds, tried)
    return rates, rounds


def spread(values: Sequence[float], sign: str = "") -> str:
    return f"{mean(values):{sign}.1f} ({min(values):{sign}.1f} to {max(values):{sign}.1f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for line in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(line)} |")


def print_scores(tasks: Sequence[Task], results: Mapping[str, list[list[Result]]]) -> None:
    """`results` has each method's runs by seed."""

    def by_seed(method: str, task: Task) -> list[float]:
        return [run.reported[task.name] for runs in results[method] for run in runs if task.name in run.reported]

    rows = [[method, *(spread(by_seed(method, task)) for task in tasks)] for method in results]
    term = ["the contrastive term alone"]
    for task in tasks:
        pairs = zip(by_seed("atc", task), by_seed(WITHOUT_TERM.name, task), strict=True)
        term.append(spread([with_term - without for with_term, without in pairs], "+"))
    print_table(["Method", *(f"{task.name} {task.score}" for task in tasks)], [*rows, term])


def print_partners(stages: Mapping[str, list[Result]]) -> None:
    rows = []
    for stage, runs in stages.items():
        quarter = len(runs[0].true_partners) // 4
        parts = [slice(quarter * number, quarter * (number + 1)) for number in range(4)]
        rows.append([stage, *(spread([100 * mean(run.true_partners[part]) for run in runs]) for part in parts)])
    print_table(["Partners with the client's task, in %", "first quarter of the rounds", "2nd", "3rd", "last"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("output/federated-benchmark"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no run after so many")
    args = parser.parse_args()

    tasks = read_tasks(args.data)
    write_small_model(tasks, args.output / "model")
    runner = Runner(tasks, args.output, time.monotonic() + 60 * args.minutes)
    tuned = {}
    results = {}
    for method in METHODS:
        if method.variant_of:
            tuned[method.name] = tuned[method.variant_of.name]
        else:
            together = [tasks] if method.joins_tasks else [[task] for task in tasks]
            tuned[method.name] = [tune(runner, method, some, args.seeds[0]) for some in together]
        results[method.name] = [
            [runner.train(method, rates, rounds, seed) for rates, rounds in tuned[method.name]] for seed in args.seeds
        ]

    print(f"\nOn the reported rows, in points: the mean (least to most) over {len(args.seeds)} seeds.")
    print_scores(tasks, results)
    assigned = [runner.assign(seed) for seed in args.seeds]
    print_partners({"Assign": assigned, "Contrast": [run for (run,) in results["atc"]]})
    print(
        f"\n{len(runner.used)} runs took {sum(run.cpu_seconds for run in runner.used.values()) / 60:.0f} CPU minutes."
    )


if __name__ == "__main__":
    main()

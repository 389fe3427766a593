"""Writes this folder's rows from ../xquad_en."""

import json
import random
import re
from pathlib import Path

HERE = Path(__file__).parent


def rows(squad: dict, most: int | None):
    draws = random.Random(0)
    for paragraph in (paragraph for article in squad["data"] for paragraph in article["paragraphs"]):
        context = paragraph["context"]
        starts = [0, *(gap.end() for gap in re.finditer(r"(?<=[a-z0-9)]{2}[.!?]) +(?=[A-Z])", context))]
        sentences = [context[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)]
        for question in paragraph["qas"] if sentences[1:] else ():
            others = sentences.copy()
            positive = others.pop(sum(start <= question["answers"][0]["answer_start"] for start in starts) - 1)
            negatives = draws.sample(others, min(len(others), most or len(others)))
            yield {"query": question["question"], "positives": [positive], "negatives": negatives}


if __name__ == "__main__":
    for split, most in {"train": 3, "dev": None}.items():
        squad = json.loads((HERE.parent / "xquad_en" / f"{split}.json").read_text("utf-8"))
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows(squad, most))
        (HERE / f"{split}.jsonl").write_text("".join(lines), "utf-8")

"""What evaluation writes of each row, and what scores those records. Imports no Paddle."""

from typing import Any, Protocol, TypeAlias

# One row's prediction beside its input and its label: a line of generated_output.json or eval_output.json.
OutputRecord: TypeAlias = dict[str, Any]


class Scorer(Protocol):
    """Scores the rows' records, which it gets in the input's order."""

    def add(self, record: OutputRecord, /) -> None: ...

    def result(self) -> dict[str, float]: ...

"""The config keys of the tasks whose labels belong to a row. Imports no Paddle."""

from dataclasses import dataclass


@dataclass
class TaskSettings:
    def check_task_settings(self) -> None:
        """Raises UserError for a value that is wrong, or that the chosen task would ignore."""

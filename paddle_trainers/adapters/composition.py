"""How several adapters run together. A *setup* is an adapter's name or a composition. Imports no Paddle."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from paddle_trainers.errors import UserError

# What a user may give for a setup. A list stands for a Stack.
SetupLike: TypeAlias = "str | Composition | Sequence[SetupLike]"


class Composition:
    """Adapters that run together. Members are names or compositions."""

    def __init__(self, *members: SetupLike) -> None:
        if not members:
            raise UserError(f"{type(self).__name__} needs at least one adapter's name.")
        self.members: tuple[Setup, ...] = tuple(as_setup(member) for member in members)

    def options(self) -> dict[str, object]:
        """The constructor's keyword arguments."""
        return {}

    def _require_plain_members(self) -> None:
        for member in self.members:
            if not all(isinstance(step, str) for step in steps_of(member)):
                raise UserError(f"{type(self).__name__} holds names and Stacks of names, and {member!r} is neither.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Composition) or type(other) is not type(self):
            return False
        return self.members == other.members and self.options() == other.options()

    def __repr__(self) -> str:
        arguments = [repr(member) for member in self.members]
        arguments += [f"{name}={value!r}" for name, value in self.options().items()]
        return f"{type(self).__name__}({', '.join(arguments)})"


Setup: TypeAlias = str | Composition


class Stack(Composition):
    """Each member takes the output of the one before."""

    def __init__(self, *members: SetupLike) -> None:
        super().__init__(*members)
        self.members = tuple(step for member in self.members for step in steps_of(member))
        parallel_sizes = {len(member.members) for member in self.members if isinstance(member, Parallel)}
        if len(parallel_sizes) > 1:
            raise UserError(f"The Parallel blocks of {self!r} differ in size. Give each as many members.")


class Fuse(Composition):
    """AdapterFusion: each token attends to the members' outputs. The name is by default theirs, joined by commas."""

    def __init__(self, *members: SetupLike, name: str | None = None) -> None:
        super().__init__(*members)
        self._require_plain_members()
        if name is None:
            name = ",".join(last_name(member) for member in self.members)
        self.name = name

    def options(self) -> dict[str, object]:
        return {"name": self.name}


class Average(Composition):
    """A weighted mean of the members' outputs. The weights are equal by default, and are scaled to add up to 1."""

    def __init__(self, *members: SetupLike, weights: Sequence[float] | None = None) -> None:
        super().__init__(*members)
        self._require_plain_members()
        if weights is None:
            weights = [1.0] * len(members)
        self.weights = [float(weight) for weight in weights]
        if len(self.weights) != len(members) or not 0 < sum(self.weights) < math.inf:
            raise UserError(f"Average needs a weight for each member, with a sum above 0, and got {self.weights}.")

    def options(self) -> dict[str, object]:
        return {"weights": self.weights}


class Parallel(Composition):
    """Each member runs on the whole batch, and goes to the head of its name."""

    def __init__(self, *members: SetupLike) -> None:
        super().__init__(*members)
        if any(isinstance(inner, Parallel) for member in self.members for inner in walk(member)):
            raise UserError("A Parallel cannot hold another. List all members in one.")


def as_setup(value: SetupLike) -> Setup:
    if isinstance(value, list | tuple):
        return as_setup(value[0]) if len(value) == 1 else Stack(*value)
    if not isinstance(value, str | Composition):
        raise UserError(f"{value!r} is no adapter setup. Give a name, a list, or a Stack, Fuse, Average or Parallel.")
    return value


def steps_of(setup: Setup) -> tuple[Setup, ...]:
    """What runs one after another: a Stack's members, or else the setup alone."""
    return setup.members if isinstance(setup, Stack) else (setup,)


def walk(setup: Setup | None) -> Iterator[Setup]:
    """The setup and all that it holds."""
    if setup is not None:
        yield setup
    if isinstance(setup, Composition):
        for member in setup.members:
            yield from walk(member)


def names_in(setup: Setup | None) -> list[str]:
    """Of its adapters and fusions, each once."""
    names = []
    for inner in walk(setup):
        if isinstance(inner, str):
            names.append(inner)
        elif isinstance(inner, Fuse):
            names.append(inner.name)
    return list(dict.fromkeys(names))


def member_names(composition: Composition | None) -> list[str]:
    """`names_in`, without a fusion's own name."""
    if composition is None:
        return []
    return names_in(Stack(*composition.members))


def last_name(setup: Setup) -> str:
    """Of the adapter or fusion that runs last."""
    if isinstance(setup, str):
        return setup
    if isinstance(setup, Fuse):
        return setup.name
    return last_name(setup.members[-1])


def branches(setup: Setup) -> list[Setup]:
    """For each member of a Parallel, the setup with that member in its place; otherwise the setup alone."""
    if isinstance(setup, Parallel):
        return list(setup.members)
    steps = steps_of(setup)
    parallels = [step for step in steps if isinstance(step, Parallel)]
    if not parallels:
        return [setup]
    return [
        Stack(*(step.members[index] if isinstance(step, Parallel) else step for step in steps))
        for index in range(len(parallels[0].members))
    ]

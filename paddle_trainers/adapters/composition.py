"""How several adapters run together. A *setup* is an adapter's name or one of these blocks. Imports no Paddle."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from paddle_trainers.errors import UserError


class Block:
    """Members are names or blocks. A list stands for a Stack."""

    def __init__(self, *members: Any) -> None:
        if not members:
            raise UserError(f"{type(self).__name__} needs at least one adapter's name.")
        self.members: tuple[Setup, ...] = tuple(map(as_setup, members))

    def options(self) -> dict[str, Any]:
        return {}

    def _require_plain_members(self) -> None:
        for member in self.members:
            if not all(isinstance(x, str) for x in (member.members if isinstance(member, Stack) else [member])):
                raise UserError(f"{type(self).__name__} holds names and Stacks of names, and {member!r} is neither.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and as_json(self) == as_json(other)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({', '.join([*map(repr, self.members), *options])})"


Setup: TypeAlias = str | Block


class Stack(Block):
    """Each member takes the output of the one before."""

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        self.members = tuple(x for part in self.members for x in (part.members if isinstance(part, Stack) else [part]))
        if len({len(x.members) for x in self.members if isinstance(x, Parallel)}) > 1:
            raise UserError(f"The Parallel blocks of {self!r} differ in size. Give each as many members.")


class Fuse(Block):
    """AdapterFusion: each token attends to the members' outputs. The name is by default theirs, joined by commas."""

    def __init__(self, *members: Any, name: str | None = None) -> None:
        super().__init__(*members)
        self._require_plain_members()
        self.name = ",".join(map(last_name, self.members)) if name is None else name

    def options(self) -> dict[str, Any]:
        return {"name": self.name}


class Average(Block):
    """A weighted mean of the members' outputs. The weights are equal by default, and are scaled to add up to 1."""

    def __init__(self, *members: Any, weights: Sequence[float] | None = None) -> None:
        super().__init__(*members)
        self._require_plain_members()
        self.weights = [1.0] * len(members) if weights is None else list(map(float, weights))
        if len(self.weights) != len(members) or not 0 < sum(self.weights) < math.inf:
            raise UserError(f"Average needs a weight for each member, with a sum above 0, and got {self.weights}.")

    def options(self) -> dict[str, Any]:
        return {"weights": self.weights}


class Parallel(Block):
    """Each member runs on the whole batch, and goes to the head of its name."""

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        if any(isinstance(x, Parallel) for member in self.members for x in walk(member)):
            raise UserError("A Parallel cannot hold another. List all members in one.")


def as_setup(value: Any) -> Setup:
    if isinstance(value, list | tuple):
        return as_setup(value[0]) if len(value) == 1 else Stack(*value)
    if not isinstance(value, str | Block):
        raise UserError(f"{value!r} is no adapter setup. Give a name, a list, or a Stack, Fuse, Average or Parallel.")
    return value


def walk(setup: Setup | None) -> Iterator[Setup]:
    """The setup and all that it holds."""
    if setup is not None:
        yield setup
    for member in getattr(setup, "members", ()):
        yield from walk(member)


def names_in(setup: Setup | None) -> list[str]:
    """Of its adapters and fusions, each once."""
    names = (x.name if isinstance(x, Fuse) else x for x in walk(setup))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def last_name(setup: Setup) -> str:
    """Of the adapter or fusion that runs last."""
    return setup if isinstance(setup, str) else setup.name if isinstance(setup, Fuse) else last_name(setup.members[-1])


def branches(setup: Setup) -> list[Setup]:
    """For each member of a Parallel, the setup with that member in its place; otherwise the setup alone."""
    if isinstance(setup, Parallel):
        return list(setup.members)
    if not (sizes := [len(x.members) for x in walk(setup) if isinstance(x, Parallel)]):
        return [setup]
    assert isinstance(setup, Stack)
    return [Stack(*(x.members[i] if isinstance(x, Parallel) else x for x in setup.members)) for i in range(sizes[0])]


def as_json(setup: Setup | None) -> Any:
    if not isinstance(setup, Block):
        return setup
    return {"block": type(setup).__name__, "members": list(map(as_json, setup.members)), **setup.options()}


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    options = dict(value)
    block = {cls.__name__: cls for cls in (Stack, Fuse, Average, Parallel)}[options.pop("block")]
    return block(*map(from_json, options.pop("members")), **options)

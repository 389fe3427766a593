"""Runs the active setup at a site. The stock path's hooks and the fast paths both call this."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.composition import Average, Fuse, Setup, Stack
from paddle_trainers.adapters.layers import Context
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels

Tensor: TypeAlias = paddle.Tensor
Norm = Callable[[Tensor, Tensor], Tensor]  # of the sum of the two


class FusionWatch:
    """Attention weights by fusion and site: `last` as [tokens, members] from the last pass, and `sums` over all."""

    def __init__(self) -> None:
        self.last: dict[str, dict[str, np.ndarray]] = {}
        self.sums: dict[str, dict[str, np.ndarray]] = {}

    def add(self, fusion: str, site: str, weights: np.ndarray) -> None:
        self.last.setdefault(fusion, {})[site], sums = weights, self.sums.setdefault(fusion, {})
        sums[site] = sums.get(site, 0) + weights.sum(axis=0, dtype=np.float64)

    def means(self) -> dict[str, dict[str, list[float]]]:
        return {name: {site: (x / x.sum()).tolist() for site, x in sums.items()} for name, sums in self.sums.items()}


class AdapterContext:
    """A view of a model's adapters for one pass. Its dropout is fixed as it is made, so recomputing repeats it.

    `parts` has each name's layers by site. `real` tells a gate the rows: their lengths, or a mask if they are padded.
    """

    def __init__(
        self,
        setup: Setup,
        parts: Mapping[str, Any],
        ops: Kernels,
        training: bool,
        watch: FusionWatch | None,
        real: np.ndarray | None = None,
    ) -> None:
        self.setup, self.parts, self.ops, self.watch, self.real = setup, parts, ops, watch, real
        self.seed = int(np.random.randint(2**31)) if training else None

    @property
    def reads_whole_rows(self) -> bool:
        return any(getattr(part.config, "use_gating", False) for part in self.parts.values())

    def training_flops(self, prefixes: tuple[str, ...] = ("",)) -> int:
        """For a token, in the matrix products at the sites whose names start so."""
        layers = (layer for part in self.parts.values() for site, layer in part.items() if site.startswith(prefixes))
        matrices = (x for layer in layers for x in layer.parameters() if x.ndim == 2)
        return sum(int(x.size) * (4 if x.stop_gradient else 6) for x in matrices)

    def row_mean(self, values: Tensor) -> Tensor:
        if self.real is None:
            raise UserError("A gate needs to know the padding. Call the model itself, not its backbone.")
        if self.real.ndim == 2:
            rows, counted = np.repeat(np.arange(len(self.real)), self.real.shape[1]), self.real.ravel()
        else:
            rows, counted = np.repeat(np.arange(len(self.real)), self.real), np.ones(1, bool)
        shares = (np.arange(len(self.real))[:, None] == rows) & counted
        means = paddle.to_tensor(shares / shares.sum(axis=1, keepdims=True), dtype=values.dtype) @ values
        return paddle.gather(means, paddle.to_tensor(rows))

    def __call__(self, site: str, x: Tensor, f: Tensor, norm: Norm | None = None) -> Tensor:
        """What takes the place of f, the output of a sublayer with the input x."""
        if not any(site in part for part in self.parts.values()):
            return f
        return _SitePass(self, site, x, norm or paddle.add).run(self.setup, f)


class _SitePass:
    def __init__(self, view: AdapterContext, site: str, x: Tensor, norm: Norm) -> None:
        self.view, self.site, self.x, self.norm, self.draws = view, site, x, norm, 0
        self.layers = {name: part[site] for name, part in view.parts.items() if site in part}

    @property
    def context(self) -> Context:
        return Context(self.view.ops, self._drop, self.view.row_mean)

    def _drop(self, values: Tensor, rate: float) -> Tensor:
        if not rate or self.view.seed is None:
            return values
        self.draws += 1
        (seed,) = np.random.SeedSequence([self.view.seed, self.draws, *self.site.encode()]).generate_state(1)
        return self.view.ops.dropout(values, rate, int(seed) // 2)

    def _input(self, name: str, f: Tensor) -> Tensor:
        config = self.layers[name].config
        return self.x if config.is_parallel else self.norm(self.x, f) if config.original_ln_before else f

    def run(self, setup: Setup, f: Tensor) -> Tensor:
        if isinstance(setup, str):
            return f + self.layers[setup](self.context, self._input(setup, f)) if setup in self.layers else f
        if isinstance(setup, Fuse):
            return self._fuse(setup, f) if setup.name in self.layers else f
        if isinstance(setup, Average):
            pairs = zip(setup.members, setup.weights, strict=True)
            return paddle.add_n([self.run(member, f) * (weight / sum(setup.weights)) for member, weight in pairs])
        for member in setup.members:
            f = self.run(member, f)
        return f

    def _fuse(self, fuse: Fuse, f: Tensor) -> Tensor:
        """The last member decides the input u. A Stack gives its last adapter's output, after the others have run."""
        chains = [member.members if isinstance(member, Stack) else [member] for member in fuse.members]
        present = {k: here for k, chain in enumerate(chains) if (here := [str(x) for x in chain if x in self.layers])}
        u, outputs = self._input(present[max(present)][-1], f), []
        for *below, top in present.values():
            own = self._input(top, self.run(Stack(*below), f)) if below else u
            outputs.append(self.layers[top].core(self.view.ops, own))
        mixed, weights = self.layers[fuse.name](self.context, u, outputs)
        if self.view.watch:
            every = np.zeros((weights.shape[0], len(chains)), np.float32)
            every[:, list(present)] = weights.astype("float32").numpy()
            self.view.watch.add(fuse.name, self.site, every)
        return f + mixed

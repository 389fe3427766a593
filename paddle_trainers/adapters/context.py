"""Runs the active setup at a site. The stock path's hooks and the fast path both call this.

Throughout, x is a sublayer's input, f its output, and u the input of an adapter.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.composition import Average, Fuse, Setup, Stack, steps_of
from paddle_trainers.adapters.layers import Bottleneck, SiteLayer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.projection import parameter_flops

Tensor: TypeAlias = paddle.Tensor
ClosingNorm: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # norm(x + f), given x and f


class FusionWatch:
    """Attention weights by fusion and site: `last` as [tokens, members] from the last pass, and `sums` over all."""

    def __init__(self) -> None:
        self.last: dict[str, dict[str, np.ndarray]] = {}
        self.sums: dict[str, dict[str, np.ndarray]] = {}

    def add(self, fusion: str, site: str, weights: np.ndarray) -> None:
        self.last.setdefault(fusion, {})[site] = weights
        sums = self.sums.setdefault(fusion, {})
        sums[site] = sums.get(site, 0) + weights.sum(axis=0, dtype=np.float64)

    def means(self) -> dict[str, dict[str, list[float]]]:
        return {
            fusion: {site: (sums / sums.sum()).tolist() for site, sums in sites.items()}
            for fusion, sites in self.sums.items()
        }


class AdapterContext:
    """A model's adapters for one pass. Its dropout is fixed as it is made, so recomputing repeats it.

    `modules` has each name's layers by site. A gate needs to know the rows: their `lengths` if they are laid end to
    end, or a `token_mask` [rows, length] if they are padded.
    """

    def __init__(
        self,
        setup: Setup,
        modules: Mapping[str, Mapping[str, SiteLayer]],
        ops: Kernels,
        *,
        training: bool,
        watch: FusionWatch | None,
        lengths: np.ndarray | None = None,
        token_mask: np.ndarray | None = None,
    ) -> None:
        self.setup = setup
        self.modules = modules
        self.ops = ops
        self.watch = watch
        self.lengths = lengths
        self.token_mask = token_mask
        self.seed = int(np.random.randint(2**31)) if training else None

    def __call__(self, site: str, x: Tensor, f: Tensor, norm: ClosingNorm | None = None) -> Tensor:
        """What takes the place of f. `norm` is for a model whose norms follow the sublayers."""
        layers = {name: module[site] for name, module in self.modules.items() if site in module}
        if not layers:
            return f
        return _SitePass(self, site, layers, x, norm or paddle.add).run(self.setup, f)

    @property
    def reads_whole_rows(self) -> bool:
        """Whether a token's result depends on the others of its row, as a gate's does."""
        layers = (layer for module in self.modules.values() for layer in module.values())
        return any(isinstance(layer, Bottleneck) and layer.config.use_gating for layer in layers)

    def training_flops(self, prefixes: tuple[str, ...] = ("",)) -> int:
        """For a token, in the matrix products at the sites whose names start so."""
        flops = 0
        for module in self.modules.values():
            for site, layer in module.items():
                if site.startswith(prefixes):
                    flops += sum(parameter_flops(weight) for weight in layer.parameters() if weight.ndim == 2)
        return flops

    def row_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over the real tokens of its row."""
        if self.lengths is not None:
            rows = np.arange(len(self.lengths))
            row_of_token = np.repeat(rows, self.lengths)
            counted = rows[:, None] == row_of_token
        elif self.token_mask is not None:
            rows = np.arange(len(self.token_mask))
            row_of_token = np.repeat(rows, self.token_mask.shape[1])
            counted = (rows[:, None] == row_of_token) & self.token_mask.ravel()
        else:
            raise UserError("A gate needs to know the padding. Call the model itself, not its backbone.")
        means = paddle.to_tensor(counted / counted.sum(axis=1, keepdims=True), dtype=values.dtype) @ values
        return paddle.gather(means, paddle.to_tensor(row_of_token))


class _SitePass:
    """One run of the setup at one site. It is the `SiteContext` of the layers there."""

    def __init__(
        self, context: AdapterContext, site: str, layers: Mapping[str, SiteLayer], x: Tensor, norm: ClosingNorm
    ) -> None:
        self.context = context
        self.ops = context.ops
        self.site = site
        self.layers = layers
        self.x = x
        self.norm = norm
        self.dropout_count = 0

    def dropout(self, values: Tensor, rate: float) -> Tensor:
        if not rate or self.context.seed is None:
            return values
        self.dropout_count += 1
        entropy = [self.context.seed, self.dropout_count, *self.site.encode()]
        (seed,) = np.random.SeedSequence(entropy).generate_state(1)
        return self.ops.dropout(values, rate, int(seed) // 2)

    def row_mean(self, values: Tensor) -> Tensor:
        return self.context.row_mean(values)

    def run(self, setup: Setup, f: Tensor) -> Tensor:
        if isinstance(setup, str):
            return self._adapt(setup, f)
        if isinstance(setup, Fuse):
            return self._fuse(setup, f)
        if isinstance(setup, Average):
            return self._average(setup, f)
        for member in setup.members:
            f = self.run(member, f)
        return f

    def _input_of(self, name: str, f: Tensor) -> Tensor:
        config = self.layers[name].config
        if config.is_parallel:
            return self.x
        return self.norm(self.x, f) if config.original_ln_before else f

    def _adapt(self, name: str, f: Tensor) -> Tensor:
        if name not in self.layers:
            return f
        return f + self.layers[name](self, self._input_of(name, f))

    def _average(self, average: Average, f: Tensor) -> Tensor:
        total = sum(average.weights)
        pairs = zip(average.members, average.weights, strict=True)
        return paddle.add_n([self.run(member, f) * (weight / total) for member, weight in pairs])

    def _fuse(self, fuse: Fuse, f: Tensor) -> Tensor:
        """The last member decides the input u. A Stack gives its last adapter's output, after the others have run."""
        if fuse.name not in self.layers:
            return f
        stacks = {}  # by the member's index, its adapters that have a layer here
        for index, member in enumerate(fuse.members):
            names = [str(step) for step in steps_of(member) if step in self.layers]
            if names:
                stacks[index] = names

        last_adapter = stacks[max(stacks)][-1]
        u = self._input_of(last_adapter, f)
        outputs = []
        for *below, top in stacks.values():
            top_input = self._input_of(top, self.run(Stack(*below), f)) if below else u
            outputs.append(self.layers[top].core(self.ops, top_input))
        mixed, weights = self.layers[fuse.name](self, u, outputs)

        if self.context.watch is not None:
            all_weights = np.zeros((weights.shape[0], len(fuse.members)), np.float32)
            all_weights[:, list(stacks)] = weights.astype("float32").numpy()
            self.context.watch.add(fuse.name, self.site, all_weights)
        return f + mixed

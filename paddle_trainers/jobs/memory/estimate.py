"""One rank's peak memory, in bytes. docs/performance.md compares it with measured runs."""

import math
from dataclasses import dataclass

from paddle_trainers.config.quantization import Quantization
from paddle_trainers.jobs.memory.model_size import ModelSize
from paddle_trainers.jobs.memory.workload import BatchSize
from paddle_trainers.runners.options import causal_lm_group_tokens
from paddle_trainers.runners.token_loss import CPU_LOGITS, GPU_LOGITS

_FLOAT = 4
_HALF = 2
_WORKING_BLOCKS = 3  # a block's temporaries and gradients, and the gaps that they leave in the heap
_STOCK_FACTOR = 2.5  # the stock path keeps the result of every plain operation

ACTIVATIONS = "activations"


@dataclass(frozen=True)
class Setup:
    """All that the estimate depends on."""

    model: ModelSize
    training: BatchSize
    evaluation: BatchSize
    causal_lm: bool
    compares_rows: bool  # whether the loss needs a whole micro-batch at once
    padded_length: int  # the least, to which the stock path's rows are padded
    on_cpu: bool
    fast: bool
    half_products: bool
    half_weights: bool  # with master weights
    float32_gradients: bool
    frozen: bool
    quantization: Quantization | None
    adafactor: bool
    recompute: bool
    new_tokens: int  # 0 without generation
    beams: int
    # How many ranks share each of these.
    weight_ranks: int = 1
    gradient_ranks: int = 1
    optimizer_ranks: int = 1
    activation_ranks: int = 1

    def parts(self) -> dict[str, float]:
        trained = self._trained_parameters()
        gradient_bytes = _HALF if self.half_weights and not self.float32_gradients else _FLOAT
        state_bytes = _FLOAT * self.half_weights + (0 if self.adafactor else 2 * _FLOAT)
        return {
            "weights": self._weight_bytes() / self.weight_ranks,
            "gradients": trained * gradient_bytes / self.gradient_ranks,
            "optimizer": trained * state_bytes / self.optimizer_ranks,
            ACTIVATIONS: max(self._training_bytes(), self._evaluation_bytes()) / self.activation_ranks,
        }

    def _trained_parameters(self) -> int:
        if not self.training.tokens:
            return 0
        return self.model.adapters.trained if self.frozen else self.model.parameters

    def _weight_bytes(self) -> float:
        model = self.model
        usual = _HALF if self.half_weights else _FLOAT
        if not self.frozen:
            return model.parameters * usual
        size = (model.parameters + sum(model.adapters)) * usual - model.narrow_parameters * (usual - _HALF)
        if self.quantization:
            unquantized = _HALF if model.narrow_parameters else usual
            size += sum(
                self.quantization.stored_bytes(*shape) - math.prod(shape) * unquantized for shape in model.linears
            )
        return size

    def _value_bytes(self) -> int:
        """Of an activation. On a CPU, half precision stays within the kernels."""
        return _HALF if self.half_products and not self.on_cpu else _FLOAT

    def _tokens_at_once(self, batch: BatchSize) -> int:
        if not self.fast:
            return batch.rows * max(batch.longest, self.padded_length)
        if self.compares_rows or not self.on_cpu:
            return batch.tokens
        limit = causal_lm_group_tokens(self.model.block.width, self.frozen) if self.causal_lm else batch.group_tokens
        return min(batch.group_tokens, max(limit, batch.longest))

    def _block_bytes(self, batch: BatchSize) -> float:
        """What one block keeps of one token."""
        block = self.model.block
        value = self._value_bytes()
        if not self.fast:
            length = max(batch.longest, self.padded_length)
            scores = 2 * block.heads * length if value == _FLOAT else 0  # or else flash attention is at hand
            return value * (_STOCK_FACTOR * (block.exact + block.rounded + block.attention_output) + scores)
        if self.half_products and self.on_cpu:
            return _FLOAT * block.exact + _HALF * block.rounded + (_FLOAT + _HALF) * block.attention_output
        return value * (block.exact + block.rounded + block.attention_output)

    def _logit_bytes(self, batch: BatchSize) -> float:
        vocabulary = self.model.vocabulary if batch.targets else 0
        if not self.fast:
            return _FLOAT * vocabulary * (2 * self._tokens_at_once(batch) + 3 * batch.targets)
        if self.on_cpu:
            return _FLOAT * min(CPU_LOGITS, vocabulary * batch.targets)
        return 2 * _FLOAT * min(GPU_LOGITS, vocabulary * batch.targets)

    def _working_bytes(self, tokens: int) -> float:
        block = self.model.block
        return tokens * _WORKING_BLOCKS * self._value_bytes() * (block.exact + block.rounded + block.attention_output)

    def _training_bytes(self) -> float:
        batch = self.training
        tokens = self._tokens_at_once(batch)
        kept = self.model.layers * self._block_bytes(batch)
        if self.recompute:
            kept = self.model.layers * self.model.block.width * self._value_bytes() + self._block_bytes(batch)
        return tokens * kept + self._working_bytes(tokens) + self._logit_bytes(batch)

    def _evaluation_bytes(self) -> float:
        batch = self.evaluation
        scoring = self._working_bytes(self._tokens_at_once(batch)) / _WORKING_BLOCKS + self._logit_bytes(batch)
        if not self.new_tokens:
            return scoring
        entries = batch.rows * self.beams * (batch.longest + self.new_tokens)
        cache = entries * self.model.layers * self.model.block.kv_width * self._value_bytes()
        return max(scoring, cache + self._working_bytes(batch.tokens) / _WORKING_BLOCKS)

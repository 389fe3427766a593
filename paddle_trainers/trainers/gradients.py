"""What happens to a step's gradients between the last backward pass and the update."""

import math

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.checkpoint.contents import own_parameters
from paddle_trainers.optim.adamw import gradient_norm
from paddle_trainers.parallel import ranks


def exchange_gradients(model: paddle.nn.Layer, args: TrainingArguments) -> None:
    """Averages them over the ranks, once a step, however the model was run."""
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    for parameter in trained:
        if parameter.grad is None:  # a rank with no rows must still take part
            parameter.grad = paddle.zeros_like(parameter)
    if not args.use_hybrid_parallel:  # with sharding PaddleNLP's loop does it next
        ranks.average_gradients(trained)


def global_gradient_norm(optimizer: paddle.optimizer.Optimizer, args: TrainingArguments) -> float:
    norm = gradient_norm(own_parameters(optimizer))
    if not args.use_hybrid_parallel:
        return norm
    # With sharding each rank has a part of the parameters, and the data-parallel copies of a part count once.
    (squares,) = ranks.add_up([norm**2])
    return math.sqrt(squares / args.data_parallel_degree)

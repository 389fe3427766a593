"""What happens to a step's gradients between the last backward pass and the update."""

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.checkpoint.contents import own_parameters
from paddle_trainers.optim.adamw import squared_norm
from paddle_trainers.parallel import ranks
from paddle_trainers.sums import Sum


def exchange_gradients(model: paddle.nn.Layer, args: TrainingArguments) -> None:
    """Averages them over the ranks, once a step, however the model was run."""
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    for parameter in trained:
        if parameter.grad is None:  # a rank with no rows must still take part
            parameter.grad = paddle.zeros_like(parameter)
    if not args.use_hybrid_parallel:  # with sharding PaddleNLP's loop does it next
        ranks.average_gradients(trained)


def share_of_squared_norm(optimizer: paddle.optimizer.Optimizer, args: TrainingArguments) -> Sum:
    """Summed over the ranks, the square of the gradient's norm."""
    # With sharding each rank has a part of the parameters. Otherwise every rank has a copy of all.
    copies = args.data_parallel_degree if args.use_hybrid_parallel else args.world_size
    return squared_norm(own_parameters(optimizer)) / copies

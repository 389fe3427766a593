import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.optim.adafactor import Adafactor
from tests.references import optim_cases as cases


def parameter(value):
    return paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(value))


def build(weights=None, **options):
    """The recorded set-up. Names restart, as they do in a new process."""
    with paddle.utils.unique_name.guard():
        parameters = {name: parameter(value) for name, value in (weights or cases.initial_weights()).items()}
    schedule = paddle.optimizer.lr.LambdaDecay(cases.RATE, lambda step: 1 - step / cases.TOTAL_STEPS)
    bias = parameters["bias"].name
    optimizer = Adafactor(schedule, parameters.values(), cases.WEIGHT_DECAY, lambda name: name != bias, **options)
    return parameters, optimizer, schedule


def train(parameters, optimizer, schedule, steps=range(cases.TOTAL_STEPS), gradients=cases.gradients):
    with paddle.utils.unique_name.guard():
        for step in steps:
            grads = gradients(step)
            sum((parameters[name] * paddle.to_tensor(grad)).sum() for name, grad in grads.items()).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            schedule.step()
    return {name: value.numpy().copy() for name, value in parameters.items()}


def assert_close(found, expected, tolerance=2e-6):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, equal_nan=False, err_msg=name)


def recorded():
    return json.loads(cases.RECORD.read_text())["adafactor"]


def test_equals_transformers_over_20_steps():
    assert_close(train(*build()), recorded())


def test_a_linear_weight_in_paddles_layout_equals_pytorchs():
    def flip(arrays):
        return arrays | {"linear": arrays["linear"].T.copy()}

    found = train(*build(flip(cases.initial_weights())), gradients=lambda step: flip(cases.gradients(step)))
    assert_close(flip(found), recorded())


def test_the_state_dict_resumes_a_run_exactly():
    parameters, optimizer, schedule = build()
    resumed = build(train(parameters, optimizer, schedule, range(9)))
    resumed[1].set_state_dict(optimizer.state_dict())
    assert_close(train(*resumed, range(9, cases.TOTAL_STEPS)), train(*build()), tolerance=0)


def test_gradients_are_clipped_first():
    def clipped(step):
        grads = cases.gradients(step)
        norm = np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
        return {name: np.asarray(grad / max(1, norm), "float32") for name, grad in grads.items()}

    found = train(*build(grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)))
    assert_close(found, train(*build(), gradients=clipped))
    assert np.abs(found["linear"] - recorded()["linear"]).max() > 1e-3


def test_a_parameter_may_have_its_own_rate():
    plain, faster = parameter(np.ones((3, 4), "float32")), parameter(np.ones((3, 4), "float32"))
    faster.optimize_attr["learning_rate"] = 4.0
    (plain + faster).sum().backward()
    Adafactor(0.01, [plain, faster], weight_decay=0.5).step()
    np.testing.assert_allclose(plain.numpy(), 1 - 0.01 * 1.5, rtol=1e-6)
    np.testing.assert_allclose(faster.numpy(), 1 - 0.04 * 1.5, rtol=1e-6)
    assert (plain.grad.numpy() == 1).all()


@pytest.mark.parametrize(("master", "expected"), [(True, 0.998), (False, 1.0)])
def test_master_weights_keep_steps_too_small_for_16_bits(master, expected):
    weight = parameter(np.ones((3, 4), "float16"))
    optimizer = Adafactor(1e-4, [weight], multi_precision=master)
    weight.astype("float32").sum().backward()
    for _ in range(20):
        optimizer.step()
    assert weight.dtype == paddle.float16
    np.testing.assert_allclose(weight.numpy(), expected, atol=3e-4)


def test_the_state_is_rows_plus_columns_where_adamw_keeps_two_matrices():
    def state_size(kind):
        weight = parameter(np.ones((300, 200), "float32"))
        weight.sum().backward()
        optimizer = kind(0.01, parameters=[weight])
        optimizer.step()
        return sum(tensor.numpy().size for tensor in optimizer.state_dict().values())

    assert state_size(Adafactor) == 300 + 200 + 1
    assert state_size(paddle.optimizer.AdamW) >= 2 * 300 * 200


def test_bad_input_is_refused():
    table = paddle.nn.Embedding(5, 3, sparse=True)
    with pytest.raises(UserError, match="not groups"):
        Adafactor(0.01, [{"params": table.parameters()}])
    with pytest.raises(UserError, match="weight_decay is -1"):
        Adafactor(0.01, table.parameters(), weight_decay=-1)
    table(paddle.to_tensor([1])).sum().backward()
    with pytest.raises(UserError, match="dense gradient"):
        Adafactor(0.01, table.parameters()).step()


def train_network(sharded):
    """Final weights, and the names of this process's state."""
    paddle.seed(0)
    network = paddle.nn.Sequential(paddle.nn.Linear(4, 6), paddle.nn.Tanh(), paddle.nn.Linear(6, 3))
    optimizer = Adafactor(0.01, network.parameters(), 0.1, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))
    batches = np.random.default_rng(0).normal(size=(5, 8, 4)).astype("float32")
    if sharded:
        optimizer = paddle.distributed.fleet.distributed_optimizer(optimizer)
        batches = batches[:, paddle.distributed.get_rank() :: 2]
    for batch in batches:
        network(paddle.to_tensor(batch)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return {name: value.tolist() for name, value in network.state_dict().items()}, list(optimizer.state_dict())


@pytest.mark.skipif(paddle.device.cuda.device_count() == 1, reason="two ranks cannot share one card")
def test_sharding_stage1_splits_the_state_and_gives_one_process_s_weights(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master, "--nproc_per_node", "2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, *launch, __file__], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    with paddle.utils.unique_name.guard():
        expected, state = train_network(sharded=False)
    for weights, shard in ranks:
        assert_close(weights, expected)
        assert 0 < len(shard) < len(state)
    assert sorted(ranks[0][1] + ranks[1][1]) == sorted(state)


if __name__ == "__main__":
    from paddle.distributed import fleet

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    Path(f"{paddle.distributed.get_rank()}.json").write_text(json.dumps(train_network(sharded=True)))

import pytest

from paddle_trainers.federated.messages import Message, Rejected, RequestValues

SENT = {"protocol": 1, "action": "evaluate", "stage": "tune", "round": 2, "last": 0, "agreed": "a", "model": "m"}


def test_a_request_has_the_values_of_protocol_1():
    values = RequestValues("evaluate", "tune", round=2, last=0, agreed="a", model="m", closing=False)
    message = values.to_message({})
    assert message.values == {**SENT, "closing": False}
    assert RequestValues.from_message(message) == values


@pytest.mark.parametrize("values", [{"action": "train"}, {**SENT, "round": "2"}, {**SENT, "last": 0.5}])
def test_a_malformed_request_is_rejected(values):
    with pytest.raises(Rejected, match="the server's request"):
        RequestValues.from_message(Message(values))

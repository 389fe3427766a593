"""A federation of release 0.1.0 resumes on rows that now read differently."""

import json
import os
import time

import pytest

from paddle_trainers.errors import UserError
from tests.federated import support


def as_released(output):
    """With fingerprints that no replay gives."""
    for path in output.rglob("manifest.json"):
        manifest = json.loads(path.read_text())
        manifest.pop("train_data", None)
        manifest["run"] |= {name: "0" * 16 for name in manifest["run"] if name.endswith("train_data")}
        path.write_text(json.dumps(manifest))


def stop_in_round(number):
    return lambda _, request, reply: support.at(request, "train", "tune", number) and "it is away"


@pytest.mark.parametrize("is_copied", [False, True])
def test_it_resumes_and_still_notices_later_edits(settings, tmp_path, capsys, is_copied):
    settings |= {"method": "fedavg", "clients": support.write_clients(tmp_path / "data")}
    settings |= dict.fromkeys(["assign_rounds", "assign_steps", "assign_clusters", "neighbours", "num_contrast"])
    with pytest.raises(UserError, match="No client took part"):
        support.federate(settings, stop_in_round(2))
    as_released(tmp_path / "run")
    (train,) = (tmp_path / "data/writer").glob("train.*")
    if is_copied:
        os.utime(train, (time.time() + 60,) * 2)
        with pytest.raises(UserError, match="set data_is_unchanged"):
            support.federate(settings)

    with pytest.raises(UserError, match="No client took part"):
        support.federate(settings, stop_in_round(3), fresh=True, data_is_unchanged=is_copied)
    assert "The run began under release 0.1.0" in capsys.readouterr().err
    assert support.federate(settings).find("train", "tune", 3)[1].keys() == support.TASKS.keys()

    train.write_text(train.read_text().replace("red", "blue"))
    with pytest.raises(UserError, match="train_data was"):
        support.federate(settings)

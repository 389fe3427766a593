import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from paddle_trainers.config.checks import above, at_least, between, one_of, share_below
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.federated import ClientSettings, RunSettings, federated_key_groups
from paddle_trainers.config.finetune import FinetuneSettings, finetune_key_groups
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.keys import Effect, Settings, key, keys_of, keys_with, values_with
from paddle_trainers.config.task_names import LOSSES, TASKS
from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.errors import UserError


@dataclass
class Oven(Settings):
    heat: int = key(180, "Degrees.", check=at_least(50), effects=Effect.CHANGES_TRAINING, aliases=("degrees",))
    fan: bool = key(False, "Blow.")
    fan_speed: int = key(1, "How hard.", needs="fan")
    trays: list[str] = key(["top"], "Which.", effects=Effect.REFUSES_RESUME)


@dataclass
class Kitchen(Oven):
    cooks: int = key(1, "How many.", check=above(0))

    def check_together(self):
        if self.cooks > len(self.trays):
            raise UserError("Too many cooks.")


@pytest.mark.parametrize(
    ("check", "good", "bad", "message"),
    [
        (at_least(1), 1, 0, "x must be at least 1, not 0."),
        (at_least(1), None, float("nan"), "x must be at least 1, not nan."),
        (above(0), 0.1, 0, "x must be above 0, not 0."),
        (between(0, 1), 1, 1.5, "x must be between 0 and 1, not 1.5."),
        (share_below(1), 0, 1, "x must be at least 0 and below 1, not 1."),
        (one_of(["mean", "max"]), "max", "maen", "x must be one of mean, max, not 'maen'. Did you mean 'mean'?"),
    ],
)
def test_checks(check, good, bad, message):
    check("x", good)
    with pytest.raises(UserError) as refusal:
        check("x", bad)
    assert str(refusal.value) == message


def test_of_gives_the_source_itself_and_checks_only_the_keys_asked_for():
    kitchen = Kitchen(cooks=3)
    assert Oven.of(kitchen) is kitchen
    with pytest.raises(UserError, match="Too many cooks"):
        kitchen.check()
    kitchen.heat = 0
    with pytest.raises(UserError, match="heat must be at least 50"):
        Oven.of(kitchen)


def test_of_builds_from_any_other_object_and_takes_aliases():
    assert Oven.of(SimpleNamespace(degrees=200, fan=True, other=1)) == Oven(heat=200, fan=True)
    with pytest.raises(UserError, match="degrees=200 and heat=100 are one setting"):
        Oven.of(SimpleNamespace(degrees=200, heat=100))


def test_a_key_is_refused_without_the_key_that_it_needs():
    Oven(fan=True, fan_speed=2).check()
    with pytest.raises(UserError, match="fan_speed is set, but fan is not. Set fan to true, or remove fan_speed."):
        Oven(fan_speed=2).check()


def test_keys_are_found_by_their_effects():
    assert values_with(Kitchen(heat=90), Effect.CHANGES_TRAINING) == {"heat": 90}
    assert list(keys_with(Kitchen, Effect.CHANGES_TRAINING | Effect.REFUSES_RESUME)) == ["heat", "trays"]
    assert {"learning_rate", "num_cycles", "lora_dropout"} < set(keys_with(FinetuneSettings, Effect.CHANGES_TRAINING))


def test_no_two_instances_share_a_list():
    Oven().trays.append("bottom")
    assert Oven().trays == ["top"]


def test_a_scripts_own_attributes_are_left_alone():
    args = SimpleNamespace(lora="mine", task="glue", max_length=1, generation_num_beams=4, predict_with_generate=True)
    settings = TrainerSettings.of(args)
    assert settings.num_beams == 4
    assert settings.eval_with_do_generation
    assert TaskSettings.for_task(args, "classification") == TaskSettings()


def test_finetunes_settings_are_a_trainers_with_no_copy():
    settings = FinetuneSettings(lora=True)
    assert GenerationSettings.of(settings) is settings
    assert DataSettings.of(settings) is settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pooling": "mean"}, "pooling is for task=classification or reranker or embedding, and the task is causal_lm"),
        ({"task": "span_qa", "num_beams": 2}, "num_beams is for language models"),
        ({"task": "span_qa", "predict_with_generate": True}, "eval_with_do_generation is for language models"),
        ({"task": "embedding", "top_k": 0, "temperature": 0.1}, "top_k is for language models"),
        ({"task": "embedding", "temperature": 0.1}, "The loss has loss_temperature."),
        ({"task": "reranker", "loss_type": "infonce"}, "loss_type must be one of pointwise, listwise"),
        ({"task": "tagging"}, "task must be one of"),
        ({"upload_checkpoints": True}, "upload_checkpoints is set, but upload_to is not"),
        ({"lora_path": "run", "adapter": "seq_bn"}, "lora and adapter each choose"),
    ],
)
def test_keys_that_do_not_go_together(values, message):
    with pytest.raises(UserError, match=message):
        FinetuneSettings(**values).check()


def test_the_cache_key_has_the_data_keys_that_change_tokens_and_no_others():
    plain = DataSettings().cache_key()
    assert DataSettings(max_length=99).cache_key() != plain
    assert DataSettings(max_train_samples=9, zero_padding=True).cache_key() == plain
    assert FinetuneSettings(lora=True).cache_key() == plain


def test_every_key_has_help_one_group_and_known_tasks_and_losses():
    ours = [name for name, declared in keys_of(FinetuneSettings).items() if declared.help]
    federated = [*keys_of(RunSettings), *keys_of(ClientSettings)]
    losses = {loss for names in LOSSES.values() for loss in names}
    for groups, names in ((finetune_key_groups(), ours), (federated_key_groups(), federated)):
        grouped = [declared for group in groups for declared in group.keys]
        assert sorted(declared.name for declared in grouped) == sorted(names)
        for declared in grouped:
            assert declared.help
            assert set(declared.tasks or ()) <= set(TASKS)
            assert set(declared.losses or ()) <= losses


def test_what_a_client_and_its_server_agree_on_is_what_release_0_1_0_stored():
    run = ["method", "encoder_layers", "seed", "rounds", "local_steps"]
    client = [
        "name",
        "task",
        "max_length",
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
        "learning_rate",
        "weight_decay",
        "warmup_ratio",
        "max_grad_norm",
        "neighbours",
        "doc_stride",
        "src_length",
        "label_smoothing",
    ]
    assert list(RunSettings(method="fedavg").agreed(ClientSettings())) == [*run, "private", "atc_load_from", *client]
    assert len(RunSettings(method="atc").agreed(ClientSettings())) == 32


def test_config_imports_no_paddle():
    program = "import sys, paddle_trainers.config.federated; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

"""From a client's settings to the arguments of its trainer."""

from paddle_trainers.config.federated import ClientSettings
from paddle_trainers.config.keys import keys_of
from paddle_trainers.federated.client.site import ClientSite
from paddle_trainers.trainers.arguments import FinetuneArguments


def _task_keys(client: ClientSettings) -> dict[str, object]:
    """The keys that only the client's task reads. Its `labels` have become the model's head."""
    keys: dict[str, object] = {}
    if client.task == "seq2seq":
        keys["predict_with_generate"] = True
        keys["length_penalty"] = 2.0 if client.num_beams > 1 else 1.0
    for name, declared in keys_of(client).items():
        value = getattr(client, name)
        if declared.tasks and client.task in declared.tasks and value is not None and name != "labels":
            keys[name] = value
    return keys


def trainer_arguments(site: ClientSite, stage: str) -> FinetuneArguments:
    """The trainer runs a round at a time, on one schedule for the stage. It neither saves nor logs by itself."""
    client = site.settings
    rounds, steps = site.run.schedule(stage)
    return FinetuneArguments(
        output_dir=str(site.folder),
        task=client.task,
        seed=site.run.seed_for(stage, site.name),
        threads=site.run.threads,
        max_steps=steps,
        decay_steps=rounds * steps,
        per_device_train_batch_size=client.per_device_train_batch_size,
        per_device_eval_batch_size=client.per_device_eval_batch_size,
        gradient_accumulation_steps=client.gradient_accumulation_steps,
        learning_rate=client.learning_rate,
        weight_decay=client.weight_decay,
        warmup_ratio=client.warmup_ratio,
        max_grad_norm=client.max_grad_norm,
        bf16=client.bf16,
        save_strategy="no",
        logging_strategy="no",
        report_to=["none"],
        disable_tqdm=False,
        **_task_keys(client),  # type: ignore[arg-type]
    )

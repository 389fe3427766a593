"""A client's private parameters and optimizer after a round, in clients/NAME/STAGE/checkpoint-ROUND."""

from pathlib import Path

from paddle_trainers.checkpoint import contents, folder, manifest
from paddle_trainers.errors import UserError
from paddle_trainers.federated import stored
from paddle_trainers.federated.client.site import ClientSite
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.federated.trainer import ATCTrainer
from paddle_trainers.storage import discard

_PRIVATE_FILE = "private"


def find_checkpoint(client_folder: Path, stage: str, round_number: int) -> Path:
    checkpoint = manifest.checkpoint_folder(client_folder / stage, round_number)
    if not checkpoint.is_dir():
        raise UserError(f"Its stored state {checkpoint} is missing. Restore it, or start the run anew.")
    manifest.verify(checkpoint)
    return checkpoint


def read_private(checkpoint: Path) -> Arrays:
    return stored.read_arrays(checkpoint, _PRIVATE_FILE)


def restore(site: ClientSite, stage: str, round_number: int, trainer: ATCTrainer) -> None:
    """Round 0 is what a client takes over from Assign, and has no optimizer."""
    checkpoint = find_checkpoint(site.folder, stage, round_number)
    trainer.model.load_arrays(read_private(checkpoint))
    if round_number:
        contents.load_optimizer(trainer.model, trainer.optimizer, checkpoint)


def save(
    site: ClientSite, stage: str, round_number: int, private: Arrays, *, keep_round: int, trainer: ATCTrainer | None
) -> None:
    """Deletes the stage's other checkpoints but `keep_round`'s, to which the server may go back, and another run's."""

    def write(target: Path) -> None:
        stored.write_arrays(target, _PRIVATE_FILE, private)
        if trainer is not None:
            contents.save_optimizer(trainer.model, trainer.optimizer, target, 0)

    stage_folder = site.folder / stage
    newest = manifest.checkpoint_folder(stage_folder, round_number)
    fallback = manifest.checkpoint_folder(stage_folder, keep_round)
    with folder.exclusive(stage_folder):
        entries = {"step": round_number, "run": site.identity, "train_data": site.train_data._asdict()}
        folder.publish_checkpoint(newest, write, entries)
        for checkpoint in site.checkpoints():
            if checkpoint in (newest, fallback):
                continue
            if checkpoint.parent == stage_folder or stored.read_identity(checkpoint) != site.identity:
                discard(checkpoint)

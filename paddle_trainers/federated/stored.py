"""Folders of arrays and one JSON state, written whole and with checksums as every checkpoint is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.folder import publish_checkpoint
from paddle_trainers.errors import UserError
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.models.weights import read_weights, write_weights
from paddle_trainers.storage import read_json_object, write_json

FORMAT_VERSION = 1
STATE_FILE = "federation.json"
LINE_FILE_FOLDERS = ("pred", "src", "tgt")
SYNTHETIC = "synthetic"  # the folder of the synthetic set, and its file
# A flat description of a run, as JSON: what must stay the same for a stored folder to be resumed.
Identity = dict[str, Any]


def write_arrays(folder: Path, name: str, arrays: Arrays) -> None:
    write_weights(folder / f"{name}.safetensors", arrays)


def read_arrays(folder: Path, name: str) -> Arrays:
    return dict(read_weights([folder / f"{name}.safetensors"]))


def publish(
    folder: Path, files: Mapping[str, Arrays], state: Mapping[str, object], identity: Identity, step: int = 0
) -> None:
    def write(target: Path) -> None:
        for name, arrays in files.items():
            write_arrays(target, name, arrays)
        write_json(target / STATE_FILE, {"format_version": FORMAT_VERSION, **state})

    publish_checkpoint(folder, write, {"step": step, "run": identity})


def has_state(folder: Path) -> bool:
    return (folder / STATE_FILE).is_file()


def read_state(folder: Path) -> dict[str, Any]:
    if not has_state(folder):
        raise UserError(f"{folder} is not from a federated run. Choose another output_dir.")
    state = read_json_object(folder / STATE_FILE)
    if state.pop("format_version", None) != FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer paddle-trainers. Upgrade the package.")
    return state


def read_identity(folder: Path) -> Identity:
    return manifest.read_manifest(folder)["run"]


def require_same_run(folder: Path, identity: Identity) -> None:
    changes = manifest.differences(read_identity(folder), identity)
    if changes:
        raise UserError(
            f"{folder} belongs to another run: {'; '.join(changes)}. Restore what changed, choose another "
            "output_dir, or set overwrite_output_dir to start anew."
        )


def write_synthetic_set(parent: Path, synthetic: Arrays, identity: Identity) -> None:
    publish(parent / SYNTHETIC, {SYNTHETIC: synthetic}, {}, identity)


def read_synthetic_set(parent: Path) -> Arrays:
    manifest.verify(parent / SYNTHETIC)
    return read_arrays(parent / SYNTHETIC, SYNTHETIC)

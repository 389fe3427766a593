"""Folders of arrays and one JSON state, written whole and with checksums as every checkpoint is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import folder, manifest
from paddle_trainers.errors import UserError
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.models.weights import read_weights, write_weights
from paddle_trainers.storage import read_json_object, write_json

FORMAT_VERSION = 1
STATE_FILE = "federation.json"


def array_file(place: Path, name: str) -> Path:
    return place / f"{name}.safetensors"


def read_arrays(place: Path, name: str) -> Arrays:
    return dict(read_weights([array_file(place, name)]))


def publish(
    place: Path, arrays: Mapping[str, Arrays], state: Mapping[str, Any], run: Mapping[str, Any], step: int = 0
) -> None:
    def write(target: Path) -> None:
        for name, part in arrays.items():
            write_weights(array_file(target, name), part)
        write_json(target / STATE_FILE, {"format_version": FORMAT_VERSION, **state})

    folder.publish_checkpoint(place, write, {"step": step, "run": run})


def read_state(place: Path) -> dict[str, Any]:
    if not (place / STATE_FILE).is_file():
        raise UserError(f"{place} is not from a federated run. Choose another output_dir.")
    state = read_json_object(place / STATE_FILE)
    if state.pop("format_version", None) != FORMAT_VERSION:
        raise UserError(f"{place} was written by a newer paddle-trainers. Upgrade the package.")
    return state


def differences(place: Path, run: Mapping[str, Any]) -> list[str]:
    return manifest.differences(manifest.read_manifest(place)["run"], run)

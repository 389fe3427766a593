"""The config keys of adapters."""

from dataclasses import dataclass
from typing import Any

from paddle_trainers.config.adapter_types import ADAPTER_PRESETS, FUSION_PRESETS, AdapterConfig, check_name, configured
from paddle_trainers.config.checks import must_be
from paddle_trainers.config.keys import Settings, key
from paddle_trainers.errors import UserError


def _check_adapter_name(_: str, name: str) -> None:
    check_name(name, "an adapter")


@dataclass
class AdapterSettings(Settings):
    adapter: str | None = key(
        None, f"Freeze the model and train this: {', '.join(ADAPTER_PRESETS)}. With fuse_adapters: dynamic or static."
    )
    adapter_name: str | None = key(
        None, "The name of the adapter or fusion, and of its head. By default the task's.", check=_check_adapter_name
    )
    adapter_options: dict[str, Any] | None = key(None, "Changes to that preset, such as reduction_factor=8.")
    fuse_adapters: list[str] | None = key(
        None,
        "Train a fusion of the adapters that these runs or folders hold.",
        check=must_be("two folders or more", lambda folders: len(folders) > 1),
    )

    def adapter_config(self) -> AdapterConfig | None:
        """The adapter or the fusion to train, if any."""
        options = self.adapter_options or {}
        if self.fuse_adapters is not None:
            return configured(self.adapter or "dynamic", FUSION_PRESETS, options)
        if self.adapter is not None:
            return configured(self.adapter, ADAPTER_PRESETS, options)
        return None

    def check_together(self) -> None:
        if self.adapter_config() is not None:
            return
        for name in ("adapter_name", "adapter_options"):
            if self.is_set(name):
                raise UserError(f"{name} is set, but adapter is not. Set adapter, such as to seq_bn, or remove {name}.")

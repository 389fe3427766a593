"""The config keys of adapters. Imports no Paddle."""

from dataclasses import dataclass
from typing import Any

from paddle_trainers.config.adapter_types import ADAPTER_PRESETS, FUSION_PRESETS, Config, check_name, configured
from paddle_trainers.config.trainer import key, require
from paddle_trainers.errors import UserError


@dataclass
class AdapterSettings:
    adapter: str | None = key(
        None, f"Freeze the model and train this: {', '.join(ADAPTER_PRESETS)}. With fuse_adapters: dynamic or static."
    )
    adapter_name: str | None = key(None, "The name of the adapter or fusion, and of its head. By default the task's.")
    adapter_options: dict[str, Any] | None = key(None, "Changes to that preset, such as reduction_factor=8.")
    fuse_adapters: list[str] | None = key(None, "Train a fusion of the adapters that these runs or folders hold.")

    def adapter_config(self) -> Config | None:
        if self.fuse_adapters is not None:
            return configured(self.adapter or "dynamic", FUSION_PRESETS, self.adapter_options or {})
        return None if self.adapter is None else configured(self.adapter, ADAPTER_PRESETS, self.adapter_options or {})

    def check_adapter_settings(self: Any) -> None:
        if self.adapter_config() is None:
            for name in (name for name in ("adapter_name", "adapter_options") if getattr(self, name) is not None):
                raise UserError(f"{name} is set, but adapter is not. Set adapter, such as to seq_bn, or remove {name}.")
            return
        require(self, "fuse_adapters", self.fuse_adapters is None or len(self.fuse_adapters) > 1, "two folders or more")
        if self.adapter_name is not None:
            check_name(self.adapter_name, "an adapter")
        if self.lora:
            raise UserError("lora and adapter each choose what is trained. Remove one; adapter=lora is LoRA by name.")
        if not self.continue_training:
            raise UserError("An adapter would train on random weights that are never saved. Set continue_training.")

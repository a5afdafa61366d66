"""Sends a step that was planned on the host to the device, ahead of its use."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.rows import upload


def staged(value: Any, device: torch.device) -> Any:
    """The same structure, with its blocks and arrays on the device."""
    if isinstance(value, Block):
        return value.on(device)
    if isinstance(value, np.ndarray):
        return upload(value, device)
    if isinstance(value, list | tuple):
        parts = [staged(part, device) for part in value]
        return getattr(value, "_make", type(value))(parts)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: staged(getattr(value, field.name), device) for field in fields(value)})
    return value

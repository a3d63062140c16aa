"""Mixed precision."""

import torch

from torch_xla.amp import syncfree

__all__ = ["autocast", "syncfree"]


class autocast(torch.autocast):
    """``torch.autocast("xla")``, to bfloat16 by default and on any hardware."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        if torch.device(device).type != "xla":
            raise ValueError(f"{device} is not an xla device")
        super().__init__("xla", dtype or torch.bfloat16, enabled, cache_enabled)

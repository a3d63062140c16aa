"""Loads the extension, once it is known to match the installed PyTorch."""

import json
import shlex
from importlib import metadata

import torch

from _tarry._built_for import TORCH

_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir {source}"


def _source() -> str:
    """Where this copy was built from, in pip's terms. A wheel does not say."""
    found = next(iter(metadata.distributions(name="tarry")), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")
    if "vcs_info" in origin:
        return shlex.quote(f"git+{origin['url']}@{origin['vcs_info']['commit_id']}")
    return shlex.quote(origin["url"]) if "dir_info" in origin else ".  # in a clone of Tarry"


def _check_torch() -> None:
    installed = torch.__version__.split("+")[0]
    if installed != TORCH:
        raise ImportError(
            f"Tarry was built for PyTorch {TORCH}, but PyTorch {installed} is installed. "
            f"To build it for this one, run: {_REINSTALL.format(source=_source())}\n"
            f"Or, to keep this build, run: pip install torch=={TORCH}"
        )


_check_torch()

import _tarry._C as C  # noqa: E402

__all__ = ["DEVICE", "C", "is_on_device"]

# The device, by the name that it has whether or not `import tarry` has made it "xla".
DEVICE = torch.device("privateuseone")


def is_on_device(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.UntypedStorage)) and value.device.type == "xla"

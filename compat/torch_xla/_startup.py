"""What importing the package checks and sets up."""

import importlib.util
import logging
import os
import warnings

from torch_xla import _unsupported


def start(version: str) -> None:
    if real := importlib.util.find_spec("_XLAC"):
        raise ImportError(
            f"PyTorch/XLA is installed too ({real.origin}), and cannot be mixed with Tarry's "
            "torch_xla. Uninstall one of them."
        )
    wanted = version.partition("+tarry.")[2]
    if importlib.util.find_spec("tarry") is None:
        raise ImportError(f"This torch_xla needs Tarry {wanted}: run `pip install .` in its clone")

    import tarry

    if tarry.__version__ != wanted:
        raise ImportError(
            f"This torch_xla needs Tarry {wanted}, but {tarry.__version__} is installed. "
            "Install both from one clone, with `pip install . ./compat`."
        )

    from tarry._compat import act_as_builtin_xla

    _read_the_environment()
    act_as_builtin_xla()
    _unsupported.let_the_rest_import()


def _read_the_environment() -> None:
    from tarry._compat import environment

    may_select = environment.switch(environment.text("PJRT_SELECT_DEFAULT_DEVICE")) is not False
    if "PJRT_DEVICE" not in os.environ and may_select:
        logging.getLogger("torch_xla").warning("PJRT_DEVICE is not set, and becomes CPU")
        os.environ["PJRT_DEVICE"] = "CPU"
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if environment.switch(environment.text(name) or "0") is not False:
            warnings.warn(
                f"{name} has no effect on Tarry, where float32 stays float32. "
                "Use model.to(torch.bfloat16) or torch.autocast.",
                stacklevel=4,
            )

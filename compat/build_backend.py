"""Flit's build, unless installing its result would replace PyTorch/XLA."""

import site
import sysconfig
from importlib import metadata
from typing import Any

from flit_core import buildapi

build_sdist = buildapi.build_sdist


def _refuse_to_replace() -> None:
    # An isolated build hides the target's packages from `sys.path`, but not where they are.
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    for found in metadata.distributions(name="torch_xla", path=folders):
        if "+tarry" not in found.version:
            raise SystemExit(
                f"PyTorch/XLA {found.version} is installed in {found.locate_file('')}, "
                "and this package would replace it. Use another environment, or run "
                "`pip uninstall torch_xla` first."
            )


def build_wheel(*args: Any, **kwargs: Any) -> Any:
    _refuse_to_replace()
    return buildapi.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> Any:
    _refuse_to_replace()
    return buildapi.build_editable(*args, **kwargs)

import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import run_python

import tarry
import torch_xla
from torch_xla import _unsupported

COMPAT = Path(torch_xla.__file__).parents[1]


def test_the_version_names_this_tarry():
    assert torch_xla.__version__.endswith(f"+tarry.{tarry.__version__}")


def test_a_tarry_of_another_release_is_refused():
    run = run_python("-c", "import tarry; tarry.__version__ = '0.1.0'; import torch_xla")
    assert f"needs Tarry {tarry.__version__}, but 0.1.0 is installed" in run.stderr


@pytest.mark.parametrize("name", sorted(_unsupported.ABSENT))
def test_an_absent_module_imports_and_names_itself_when_used(name):
    thing = importlib.import_module(name).Thing

    class Derived(thing):
        pass

    assert not isinstance(0, thing)
    for use in (thing, Derived, lambda: thing.member, lambda: [*thing], lambda: bool(thing)):
        with pytest.raises(NotImplementedError, match=f"does not provide {name}.Thing"):
            use()


def test_moved_and_partly_absent_modules():
    from torch_xla.amp.syncfree.adamw import AdamW
    from torch_xla.distributed.spmd.xla_sharding import Mesh, auto_policy

    assert all(map(importlib.import_module, _unsupported.MOVED))
    assert (AdamW, Mesh) == (torch_xla.amp.syncfree.AdamW, torch_xla.distributed.spmd.Mesh)
    assert not hasattr(torch_xla.core.xla_model, "never_existed")
    with pytest.raises(NotImplementedError, match=r"spmd\.auto_policy"):
        auto_policy()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_xla.experimental.never_existed")


def test_importing_says_what_it_chose_and_what_it_ignores():
    script = """
import os
del os.environ["PJRT_DEVICE"]
import torch_xla
print(torch_xla.runtime.device_type())
"""
    run = run_python("-c", script, XLA_USE_BF16="1")
    assert run.stdout == "CPU\n" and "PJRT_DEVICE is not set" in run.stderr
    assert "XLA_USE_BF16 has no effect" in run.stderr


def test_the_real_one_is_not_mixed_in(tmp_path):
    (tmp_path / "_XLAC.py").touch()
    assert (
        "PyTorch/XLA is installed too" in run_python("-c", "import torch_xla", cwd=tmp_path).stderr
    )
    run = run_python("-c", "import _XLAC, tarry", cwd=tmp_path)
    assert "ImportError: PyTorch/XLA is imported" in run.stderr


def test_pip_installs_it_but_not_over_the_real_one(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python, packages = (
        tmp_path / "bin" / "python",
        Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path})),
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", COMPAT
    (real := packages / "torch_xla-2.9.0.dist-info").mkdir()
    (real / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-xla\nVersion: 2.9.0\n")
    refused = run(*install)
    assert refused.returncode and "PyTorch/XLA 2.9.0 is installed" in refused.stderr
    assert list(packages.iterdir()) == [real]

    (real / "METADATA").unlink(), real.rmdir()
    assert (installed := run(*install)).returncode == 0, installed.stderr
    assert "This torch_xla needs Tarry" in run(python, "-c", "import torch_xla").stderr
    ours = [str(Path(tarry.__file__).parents[1]), sysconfig.get_path("purelib")]
    (packages / "tarry.pth").write_text(f"import site; [*map(site.addsitedir, {ours})]\n")
    script = "import torch, torch_xla as t; print(torch.ones(2).to('xla').sum().item(), t.__file__)"
    assert run(python, "-c", script).stdout == f"2.0 {packages / 'torch_xla' / '__init__.py'}\n"

import json
import pickle
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from support import replays, run_python

import tarry
from _tarry import engine, environment
from tarry._debug.log import Log
from tarry._device import plugins

ROOT = Path(__file__).resolve().parents[3]
SMOKE = "import torch, tarry; assert (torch.ones(9, device='xla') * 2).sum().item() == 18"


def test_another_pytorch_is_refused_by_name():
    run = run_python("-c", "import torch; torch.__version__ = '2.1.0'; import tarry")
    assert "ImportError: Tarry was built for PyTorch" in run.stderr
    assert "2.1.0 is installed" in run.stderr
    assert "run: pip install --force-reinstall --no-deps" in run.stderr


def test_info_has_what_a_bug_report_needs(tmp_path):
    run = run_python("-m", "tarry", "info", TARRY_CACHE_DIR=str(tmp_path), CPU_NUM_DEVICES="2")
    facts = dict(map(str.strip, line.split(":", 1)) for line in run.stdout.splitlines())
    assert (facts["Tarry"], facts["PyTorch"]) == (tarry.__version__, torch.__version__)
    assert "-bit vectors" in facts["Features"] and facts["Backend"].endswith("2 devices")
    assert facts["Cache"].startswith(str(tmp_path))


def test_a_misspelt_jit_mode_names_the_choices():
    run = run_python("-c", "import tarry", TARRY_JIT="allways")
    assert "'allways', but must be one of: always, auto, never" in run.stderr


@pytest.mark.parametrize("mode,compiles", [("always", True), ("never", False)])
def test_the_jit_mode_comes_from_the_environment(mode, compiles):
    script = f"{SMOKE}; import sys; print('llvmlite' in sys.modules)"
    assert run_python("-c", script, TARRY_JIT=mode).stdout == f"{compiles}\n"


def test_compiling_alone_leaves_the_process_as_it_was_and_the_import_may_follow():
    run = run_python("engine_alone.py", TARRY_JIT="always", CPU_NUM_DEVICES="2", TARRY_ASYNC="1")
    assert run.stdout == "done\n" and "Traceback" not in run.stderr, run.stderr


@pytest.mark.parametrize(
    "text,is_on",
    [(text, True) for text in ("1", "True", " YES", "on ", "\tOn\n")]
    + [(text, False) for text in ("0", "FALSE", "No ", " off", "", " ")],
)
def test_switches_are_read_as_people_type_them(monkeypatch, text, is_on):
    monkeypatch.setenv("TARRY_ASYNC", text)
    assert environment.flag("TARRY_ASYNC") is is_on


@pytest.mark.parametrize(
    "text,mode", [(" Always ", "always"), ("NEVER", "never"), ("Off", "never"), ("on", "auto")]
)
def test_choices_are_read_as_people_type_them(monkeypatch, text, mode):
    monkeypatch.setenv("TARRY_JIT", text)
    assert engine.jit_mode().name == mode


def test_numbers_and_names_are_read_as_people_type_them(monkeypatch, capsys):
    monkeypatch.setenv("CPU_NUM_DEVICES", " 2 ")
    monkeypatch.setenv("PJRT_DEVICE", " gpu ")
    assert (plugins.cpu_device_count(), plugins.device_type()) == (2, "CUDA")
    Log("stdout").write("said")
    assert capsys.readouterr().out == "said"
    monkeypatch.setenv("TARRY_ASYNC", "maybe")
    with pytest.raises(ValueError, match="TARRY_ASYNC is 'maybe', but must be one of"):
        environment.flag("TARRY_ASYNC")


@pytest.mark.parametrize("commit", ["3eac99b", "9aae0ee"])
def test_a_checkpoint_of_an_earlier_release_opens(commit):
    """Each was saved by that commit. The first has moved modules, and so needs `_moved.py`."""
    stored = torch.load(Path(__file__).with_name("pickles") / f"{commit}.pt", weights_only=False)
    names = ["sync", "add_step_closure", "device", "dump", "explain", "launch"]
    assert stored.pop("functions") == [*(getattr(tarry, n) for n in names), torch.xla.manual_seed]
    (x,) = stored.pop("loader")
    for module in stored.values():
        assert [module(x).item() for _ in range(3)] == [6] * 3
    assert replays() == len(stored) - 1


def test_public_names_pickle_as_they_are_documented():
    for name in set(tarry.__all__) - {"metrics"}:
        assert pickle.dumps(getattr(tarry, name), 0).startswith(f"ctarry\n{name}\n".encode())
    for wrapper in (tarry.capture(abs), tarry.compile(abs, True, "name", 2)):
        pickled = pickle.dumps(wrapper)
        assert b"tarry._" not in pickled and repr(pickle.loads(pickled)) == repr(wrapper)


def test_exiting_with_work_pending_after_backward_is_clean():
    script = (
        f"{SMOKE}; x = torch.ones(3, device='xla', requires_grad=True); x.exp().sum().backward()"
    )
    run = run_python("-c", script, TARRY_JIT="always")
    assert (run.returncode, run.stderr) == (0, "")


@pytest.fixture
def python_with_torch(tmp_path):
    """An environment that seems to have PyTorch 2.12.1."""
    venv.create(tmp_path / "my env", symlinks=True)
    (packages,) = (tmp_path / "my env").glob("lib/*/site-packages")
    (information := packages / "torch-2.12.1.dist-info").mkdir()
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.12.1\n")
    return tmp_path / "my env" / "bin" / "python"


def test_a_build_in_pips_own_venv_finds_the_targets_pytorch(python_with_torch, tmp_path):
    build = tmp_path / "pip-build-env-abc"
    subprocess.run([python_with_torch, "-m", "venv", "--without-pip", build], check=True)
    find = [build / "bin" / "python", ROOT / "tools" / "installed_torch.py"]
    assert subprocess.check_output(find, text=True).endswith("site-packages/torch;2.12.1")

    settings = build / "pyvenv.cfg"
    settings.write_text(settings.read_text().partition("command =")[0])
    refusal = subprocess.run(find, capture_output=True, text=True)
    assert refusal.returncode and "--no-build-isolation" in refusal.stderr


@pytest.mark.sweep
@pytest.mark.parametrize(
    "features",
    ["", "venv-isolation", "inprocess-build-deps", "venv-isolation inprocess-build-deps"],
)
def test_each_isolation_of_pip_keeps_the_targets_pytorch(python_with_torch, features, tmp_path):
    """A dry run stops at the metadata, which names no release only if the target's was found."""
    run_python("-m", "pip", "install", "--target", tmp_path, "pip==26.3.1").check_returncode()
    options = [f"--use-feature={feature}" for feature in features.split()]
    install = ["install", "--dry-run", "--no-deps", "--quiet", "--report=-", *options, ROOT]
    report = subprocess.check_output([python_with_torch, "-m", "pip", *install], cwd=tmp_path)
    (package,) = json.loads(report)["install"]
    assert "torch>=2.11" in package["metadata"]["requires_dist"]


@pytest.mark.sweep
def test_a_wheel_from_a_git_url_runs_in_a_new_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env" / "bin" / "python"
    pip = [python, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", f"git+{ROOT.as_uri()}"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("tarry-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        assert f"torch=={torch.__version__.split('+')[0]}" in archive.read(name).decode()
        assert {"_tarry/py.typed", "tarry/_debug/page.css"} <= set(archive.namelist())
    subprocess.run([*pip, "install", wheel], check=True)
    # With no compiler on the path.
    subprocess.run([python, "-c", SMOKE], cwd=tmp_path, env={"TARRY_JIT": "always"}, check=True)
    shutil.rmtree(tmp_path / "env")

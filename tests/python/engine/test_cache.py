"""The persistent cache, across processes."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import on_x86, run_python

SCRIPT = """
import resource, signal, sys, torch, tarry
from support import assert_same, count
if sys.argv[1:] == ["full"]:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
x = torch.rand(20, 20)
assert_same((x.to("xla") @ x.to("xla")).softmax(1).atan(), (x @ x).softmax(1).atan())
print(count("KernelCompile") + count("PjrtCompile"))
"""


@pytest.fixture(params=["native", "pjrt"])
def compiles(request, tmp_path):
    if request.param == "pjrt":
        pytest.importorskip("xla_plugins.xla_cpu_pjrt")

    def run(*arguments, **environment):
        settings = {"TARRY_CACHE_DIR": str(tmp_path / "cache"), "TARRY_JIT": "always"}
        result = run_python(
            "-c", SCRIPT, *arguments, TARRY_BACKEND=request.param, **(settings | environment)
        )
        assert result.returncode == 0 and not result.stderr, result.stderr
        return int(result.stdout)

    return run


def test_a_later_process_compiles_only_what_is_damaged(compiles, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(lambda _: compiles(), range(2))) > 0
    assert compiles() == 0
    entries = sorted((tmp_path / "cache").iterdir())
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o77 == 0 for path in (tmp_path / "cache", *entries)
    )
    for i, path in enumerate(entries):
        content = path.read_bytes()
        path.write_bytes(content[:-40] + (b"" if i % 2 else bytes(32) + content[-8:]))
    assert compiles() == compiles(TARRY_CACHE_DIR=str(tmp_path / "empty")) and compiles() == 0


def test_a_full_or_unwritable_disk_costs_only_the_cache(compiles, tmp_path):
    assert compiles("full") > 0 and not any((tmp_path / "cache").iterdir())
    assert compiles(TARRY_CACHE_DIR="/dev/null/cache") > 0


@on_x86
def test_the_default_is_in_the_users_cache_folder_and_keyed_by_target(tmp_path):
    settings = {"TARRY_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path), "TARRY_JIT": "always"}
    first = run_python("-c", SCRIPT, **settings).stdout
    assert any((tmp_path / "tarry").iterdir())
    assert (
        run_python("-c", SCRIPT, _TARRY_CPU="x86-64-v2", **settings).stdout.strip() not in ("", "0")
        and int(first) > 0
    )

"""Choosing a backend, several devices, and what only PJRT does. Each needs a process of its own."""

import subprocess
import textwrap
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from support import run_python

plugin = pytest.importorskip("xla_plugins.xla_cpu_pjrt")
REAL = resources.files(plugin) / "xla_cpu_pjrt.so"
PRELUDE = "import pytest, torch, tarry\nfrom support import *\n"
STEP = "assert (torch.ones(3).to('xla') * 2).tolist() == [2, 2, 2]"


def passes(script, **environment):
    result = run_python("-c", PRELUDE + textwrap.dedent(script), **environment)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    library = tmp_path_factory.mktemp("plugin") / "faulty.so"
    source = Path(__file__).with_name("faulty_plugin.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{REAL.parent / 'include'}"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return {"PJRT_LIBRARY_PATH": str(library), "REAL_PLUGIN": str(REAL)}


@pytest.mark.parametrize(
    "environment,runs",
    [
        ({"PJRT_DEVICE": "CPU"}, 0),
        ({"TARRY_BACKEND": "pjrt"}, 1),
        ({"PJRT_DEVICE": "LIBRARY", "PJRT_LIBRARY_PATH": str(REAL)}, 1),
        ({"TARRY_BACKEND": "native", "PJRT_DEVICE": "TPU"}, 0),
    ],
)
def test_the_environment_selects_the_backend(environment, runs):
    assert passes(f"{STEP}\nassert count('PjrtExecute') == {runs}", **environment).stderr == ""


@pytest.mark.parametrize(
    "environment,words",
    [
        ({"TARRY_BACKEND": "xla"}, ["TARRY_BACKEND", "native, pjrt"]),
        ({"PJRT_DEVICE": "TPU"}, ["PJRT_DEVICE=TPU", "pip install libtpu"]),
        ({"PJRT_LIBRARY_PATH": "/no/such.so"}, ["/no/such.so", "xla-cpu-pjrt"]),
        ({"PJRT_LIBRARY_PATH": __file__}, [__file__, "cannot be loaded", "xla-cpu-pjrt"]),
        ({"CPU_NUM_DEVICES": "0"}, ["CPU_NUM_DEVICES", "from 1 to"]),
    ],
)
def test_a_missing_or_foreign_plugin_is_named(environment, words):
    result = run_python("-c", "import tarry", **environment)
    assert result.returncode == 1 and all(word in result.stderr for word in words), result.stderr


@pytest.mark.parametrize(
    "fault,words,imports",
    [("old", "too old: it has API version 0.3", False), ("client", "failed", True)],
)
def test_an_unusable_plugin_is_named(faulty, fault, words, imports):
    result = run_python(
        "-c", f"import torch, tarry; print('imported'); {STEP}", FAULT=fault, **faulty
    )
    assert result.returncode == 1 and words in result.stderr and "faulty.so" in result.stderr
    assert ("imported" in result.stdout) == imports


def test_a_launcher_claims_no_device_and_may_fork():
    script = f"""
        def replica(index):
            {STEP}
            assert count("PjrtExecute") == 1
        tarry.launch(replica, nprocs=torch.accelerator.device_count(), start_method="fork")
    """
    passes(script, TARRY_BACKEND="pjrt", CPU_NUM_DEVICES="2")


def test_each_rank_is_given_its_own_card_and_the_options_for_memory(faulty):
    """The plugin prints what it is given. One without cards is counted by another process."""
    environment = {**faulty, "FAULT": "options", "PJRT_DEVICE": "CUDA"}
    script = (
        f"def replica(index):\n    {STEP}\ntarry.launch(replica, nprocs=2, start_method='fork')"
    )
    printed = passes(
        script, XLA_CLIENT_MEM_FRACTION=" .5", XLA_PYTHON_CLIENT_ALLOCATOR="VMM", **environment
    ).stderr
    for card in (0, 1):
        assert f"allocator=vmm memory_fraction=0.5 preallocate=0 visible_devices={card} " in printed


@pytest.mark.parametrize("sharded", [False, True])
def test_jaxlib_reads_the_compile_options_as_they_were_meant(faulty, sharded, tmp_path):
    _jax = pytest.importorskip("jaxlib._jax")
    script = f"""
        x = torch.ones(4).to("xla")
        if {sharded}:
            tarry.shard(x, tarry.Mesh({{"x": 2}}), ("x",))
        (x + 1).cpu()
    """
    environment = {"OPTIONS_FILE": str(tmp_path / "options"), "TARRY_CACHE_DIR": "/dev/null"}
    passes(script, FAULT="compile options", CPU_NUM_DEVICES="2", **faulty, **environment)
    ours = _jax.CompileOptions.ParseFromString((tmp_path / "options").read_bytes())

    build = ours.executable_build_options
    flags = [("xla_allow_excess_precision", False), ("xla_cpu_enable_fast_min_max", False)]
    assert sorted(ours.env_option_overrides) == flags
    assert "device_ordinal=-1" in repr(build)
    assert (build.num_replicas, build.num_partitions) == (1, 1 + sharded)
    assert ours.compile_portable_executable != sharded
    assert build.use_spmd_partitioning == build.use_shardy_partitioner == sharded
    if sharded:
        theirs = _jax.DeviceAssignment.create(np.array([[0, 1]]))
        assert build.device_assignment.serialize() == theirs.serialize()
        assert build.allow_spmd_sharding_propagation_to_output == [True]


@pytest.mark.parametrize(
    "fault,kind", [("memory", "OutOfMemoryError"), ("execute", "RuntimeError")]
)
def test_a_plugins_lack_of_memory_is_known_by_its_code(faulty, fault, kind):
    result = run_python("-c", f"import torch, tarry\n{STEP}\n{STEP}", FAULT=fault, **faulty)
    assert f"{kind}: " in result.stderr and "faulty.so failed" in result.stderr


def test_a_failure_of_the_device_reaches_the_next_read_with_its_line(faulty):
    script = """
        w = torch.ones(3).to("xla")
        w += 1
        tarry.sync()
        y = w.add_(1) * 2
        with pytest.raises(RuntimeError, match=r"faulty.so failed(.|\\n)*<string>:7"):
            tarry.sync()
            y.cpu()
        with pytest.raises(RuntimeError, match="has no value"):
            y.cpu()
        assert (w + 1).tolist() == [3, 3, 3]
    """
    passes(script, FAULT="execute", **faulty)


def test_a_failure_of_the_compiler_is_raised_and_costs_no_result(faulty, tmp_path):
    script = """
        y = torch.ones(3).to("xla") * 2
        with pytest.raises(RuntimeError, match="faulty.so failed"):
            tarry.sync()
        assert y.tolist() == [2, 2, 2]
    """
    passes(script, FAULT="compile", TARRY_CACHE_DIR=str(tmp_path), **faulty)


@pytest.mark.parametrize("fault", ["serialise", "deserialise"])
def test_a_plugin_that_cannot_keep_executables_compiles_again(faulty, fault, tmp_path):
    for _ in range(2):
        passes(
            f"{STEP}\nassert count('PjrtCompile') == 1",
            FAULT=fault,
            TARRY_CACHE_DIR=str(tmp_path),
            **faulty,
        )


def test_parameters_stay_on_the_device_and_are_donated():
    script = """
        from device.test_training import small_bert
        model = small_bert().to("xla").train()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(4):
            tarry.metrics.clear()
            ids = torch.randint(99, (2, 8)).to("xla")
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tarry.sync(wait=True)
        assert executions() == count("PjrtExecute") == count("CachedCompile") == 1
        assert not unlowered()
        assert count("PjrtUpload") == 1
        assert count("PjrtDonate") == 3 * len(list(model.parameters()))
    """
    passes(script, TARRY_BACKEND="pjrt", PYTHONPATH=str(Path(__file__).parents[3] / "bench"))


def test_host_calls_split_a_graph_as_little_as_they_can():
    script = """
        def program(x):
            a, b = (x * 2).cumprod(0), (x + 1).lgamma()
            c = x.cumprod(1) - 1
            return (a + b + c).cumprod(1) * x, x.sin()
        x = torch.rand(3, 4)
        assert_same(program(x.to("xla")), program(x))
        assert (executions(), count("PjrtExecute")) == (1, 3)
    """
    passes(script, TARRY_BACKEND="pjrt")


@pytest.mark.parametrize("backend", ["native", "pjrt"])
def test_several_devices(backend):
    script = """
        assert torch.accelerator.device_count() == 3
        x = torch.randn(4, 6)
        a = x.to("xla:1") * 2
        b = a.to("xla:2")
        b += 1
        c = torch.zeros(4, 6, dtype=torch.float64, device="xla:0")
        c[1:, ::2] = b[:3, 1::2]
        a -= 5
        made = a, b, c, b.sum(), b.sort().values, b.nonzero()
        assert [t.device.index for t in made] == [1, 2, 0, 2, 2, 2]
        assert_same((a, b, c[1:, ::2].float()), (x * 2 - 5, x * 2 + 1, (x * 2 + 1)[:3, 1::2]))
        with pytest.raises(RuntimeError, match="two devices, xla:1 and xla:2"):
            a + b
        with pytest.raises(RuntimeError, match="no device xla:3: the last one is xla:2"):
            x.to("xla:3")
        with torch.accelerator.device_index(2):
            assert torch.rand(2, device="xla").device == tarry.device() == b.device
        w = x.to("xla:1").requires_grad_()
        (w.to("xla:2") * b).sum().backward()
        assert w.grad.device == w.device
        assert_same(w.grad, b.cpu())
        assert torch.compile(torch.sin, backend="tarry")(b).device == b.device
    """
    passes(script, TARRY_BACKEND=backend, CPU_NUM_DEVICES="3")


@pytest.mark.parametrize("environment", [{"TARRY_BACKEND": "pjrt"}, {"TARRY_ASYNC": "1"}])
def test_exiting_with_work_in_flight_is_clean(environment):
    script = """
        x = torch.randn(900, 900).to("xla")
        for _ in range(4):
            x = (x @ x @ x).tanh()
            tarry.sync()
        x[torch.tensor([450]).to("xla") * 2]
        tarry.sync()
    """
    assert (
        "a program failed, and nothing read it: index 900" in passes(script, **environment).stderr
    )


def test_products_of_halves_run_in_every_layout():
    """XLA's CPU plugin takes a product of halves or not by its sizes and layouts."""
    script = """
        def layouts(*shape, dtype):
            x = torch.randint(-2, 3, shape).to(dtype)
            return x, x.mT.contiguous().mT

        def products(a, b):
            image, kernel = b[:, :, :, None], a[:2, :, None, None]
            return [
                a[:2] @ b, a[0] @ b[0], b[0].t() @ a[1], a[:2].expand(3, -1, -1) @ b,
                torch.addmm(b[0, 0], a, b[0]), torch.conv2d(image, kernel),
            ]

        for dtype in (torch.bfloat16, torch.float16):
            for a in layouts(5, 33, dtype=dtype):
                for b in layouts(1, 33, 436, dtype=dtype):
                    check(products, a, b, grad=False, atol=0, rtol=0)
    """
    passes(script, TARRY_BACKEND="pjrt")


def test_threads_share_a_plugins_programs_and_buffers():
    script = """
        from concurrent.futures import ThreadPoolExecutor

        weight = torch.arange(64.0).view(8, 8).to("xla")

        def serve(factor):
            total = torch.zeros(8).to("xla")
            for _ in range(20):
                total += weight @ torch.full((8,), float(factor)).to("xla")
                last = total[0].item()
            return last

        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(serve, range(4))) == [20 * 28 * n for n in range(4)]
        assert count("PjrtCompile") <= 2 and count("PjrtDonate") > 0
    """
    passes(script, TARRY_BACKEND="pjrt")

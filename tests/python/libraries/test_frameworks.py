"""Other libraries, after `import tarry` alone."""

import importlib
import json
import os
import sys
import time
import types
import warnings
from unittest import mock

import frameworks
import pytest
import torch
from support import assert_same, count, run_python

import tarry
from _tarry.native import C
from tarry._integrations import fitting

TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
FLOATS, HALVES = "xla torch.float32", "xla torch.bfloat16"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "case,ran",
    [
        ("trainer", FLOATS),
        slow("trainer bf16=True", HALVES),
        slow("trainer use_cpu=True", "cpu torch.float32"),
        slow("trainer torch_compile_backend='tarry'", FLOATS),
        slow("trainer lora=True", FLOATS),
        slow("trainer sft=True lora=True", FLOATS),
        slow("torchrun trainer", FLOATS),
        slow("accelerate", FLOATS),
        slow("accelerate mixed_precision='bf16'", HALVES),
        slow("torchrun accelerate_synchronizes_masks", FLOATS),
        slow("torchrun tensor_parallel", "cpu torch.float32"),
        slow("lightning", FLOATS),
        slow("lightning precision='bf16-mixed'", HALVES),
        slow("lightning devices=2", FLOATS),
        slow("fabric", FLOATS),
        slow("fabric devices=2 strategy='ddp_fork'", FLOATS),
    ],
)
def test_training_reaches_eagers_losses(case, ran, tmp_path):
    def train(case, **environment):
        launcher = TORCHRUN.split() if case.startswith("torchrun") else []
        arguments = [
            frameworks.__file__,
            file := tmp_path / "result",
            *case.removeprefix("torchrun").split(),
        ]
        run = run_python(*launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **environment)
        assert run.returncode == 0 and "does not fit" not in run.stderr, run.stderr[-3000:]
        return json.loads(file.read_text())

    ours = train(case)
    eagers = train(case.partition(" torch_compile")[0], WITHOUT_TARRY="1")
    assert ours["ran"] == [ran] and len(ours["losses"]) > 1
    assert ours["losses"] == pytest.approx(eagers["losses"], rel=2e-2 if ran == HALVES else 1e-4)


@pytest.fixture(params=["as_installed", "with_a_fixed_list_of_devices"])
def accelerate(request, monkeypatch):
    """Before 1.16, accelerate does not ask for PyTorch's accelerator."""
    import accelerate

    if request.param != "as_installed":
        for name, module in list(sys.modules.items()):
            if name.startswith("accelerate.") and "get_torch_accelerator_backend" in vars(module):
                monkeypatch.setattr(
                    module, "get_torch_accelerator_backend", lambda **_: (None, None)
                )
    with mock.patch.dict(os.environ):
        yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def draw():
    return torch.rand(8, device="xla").tolist()


def test_hugging_face_trainer_resumes_with_the_same_masks(accelerate, tmp_path):
    import transformers as hf

    def train(checkpoint=None):
        model, data = frameworks.language_task(attention_dropout=0.5)
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = hf.TrainingArguments(tmp_path, learning_rate=0.1, **options)
        hf.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        assert model.device.type == "xla"
        return {name: value.cpu() for name, value in model.state_dict().items()}

    C.set_jit_mode(C.JitMode.never)
    whole = train()
    assert_same(train(str(tmp_path / "checkpoint-2")), whole)


def test_hugging_face_accelerator_seeds_saves_and_restores_the_generator(accelerate, tmp_path):
    accelerator = accelerate.Accelerator()
    assert accelerator.device.type == "xla"
    accelerate.utils.set_seed(1)
    first = draw()
    accelerator.save_state(tmp_path)
    second = draw()
    accelerate.utils.set_seed(1)
    assert draw() == first != second
    accelerate.utils.set_seed(2)
    accelerator.load_state(tmp_path)
    accelerate.utils.synchronize_rng_states(["xla", "torch"])
    assert draw() == second


def test_hugging_face_stays_on_the_cpu_when_asked(accelerate):
    assert accelerate.Accelerator(cpu=True).device.type == "cpu"


def test_hugging_face_scales_float16_losses(accelerate):
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model(torch.ones(1, 1, device="xla")).sum() * 2**-30)
    optimizer.step()
    assert model.weight.item() == -(2**-30)


def test_hugging_face_ranks_that_accelerate_would_keep_on_the_cpu_join_on_the_device():
    from accelerate import DistributedType

    from tarry._integrations.accelerate import _state

    class PartialState:
        device, default_device = None, property(lambda _: torch.device("cpu"))

        def _prepare_backend(self, cpu=False):
            return "gloo", DistributedType.MULTI_CPU

    for change in _state(mock.Mock(PartialState=PartialState, DistributedType=DistributedType)):
        setattr(*change)
    assert PartialState()._prepare_backend(cpu=True)[0] == "gloo"
    assert "xla" in (state := PartialState())._prepare_backend()[0]
    assert state.device.type == "xla"


def resident_megabytes():
    import psutil

    return psutil.Process().memory_info().rss >> 20


def leave_a_pending_operand():
    """Of 200 megabytes."""
    torch.ones(50 << 20).to("xla").sum()


def test_hugging_face_batch_size_finder_frees_the_last_try(accelerate):
    in_use = []

    @accelerate.utils.find_executable_batch_size(starting_batch_size=8)
    def train(batch_size):
        in_use.append(resident_megabytes())
        if batch_size == 8:
            leave_a_pending_operand()
            raise torch.OutOfMemoryError("The device is out of memory.")

    train()
    assert in_use[1] < in_use[0] + 100


def test_freeing_memory_hides_only_a_failure_that_is_being_handled(monkeypatch):
    from accelerate.utils import release_memory

    monkeypatch.setattr(torch.xla, "synchronize", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        release_memory()
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        release_memory()


def test_freeing_memory_does_not_hinder_forking():
    script = """
import multiprocessing, torch, tarry
from accelerate.utils import release_memory
def use():
    torch.ones(1, device="xla").item()
for in_parent, in_child in ((release_memory, use), (use, release_memory)):
    in_parent()
    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join()
    print(child.exitcode)
"""
    assert run_python("-c", script).stdout == "0\n0\n"


@pytest.fixture
def mxfp4_kernels(monkeypatch):
    """As if Triton and the hub's kernels were there."""
    from transformers.integrations import hub_kernels, mxfp4
    from transformers.quantizers import quantizer_mxfp4

    for name in ("is_triton_available", "is_kernels_available"):
        monkeypatch.setattr(quantizer_mxfp4, name, lambda *_: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", mock.MagicMock())
    monkeypatch.setattr(mxfp4, "swizzle_mxfp4", mock.Mock(return_value=(mock.Mock(), None)))
    return mxfp4


needs_a_cpu_build = pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="CUDA is then the accelerator without the import"
)


@needs_a_cpu_build
@pytest.mark.patches("displaced_accelerator")
@pytest.mark.parametrize(
    "device_map,is_unpacked",
    [
        (None, False),
        ({"": torch.device("cpu")}, False),
        ({"model": "cpu", "lm_head": "disk"}, False),
        ({"": torch.device("xla")}, True),
        ({"model": 0, "lm_head": "cpu"}, True),
    ],
)
def test_hugging_face_unpacks_mxfp4_only_for_the_device(mxfp4_kernels, device_map, is_unpacked):
    from transformers import Mxfp4Config
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    quantizer = Mxfp4HfQuantizer(Mxfp4Config(), pre_quantized=True)
    quantizer.validate_environment(device_map=device_map)
    model, _ = frameworks.language_task()
    quantizer.preprocess_model(model=model, device_map=device_map, use_kernels=True)
    assert quantizer.quantization_config.dequantize == is_unpacked
    assert torch.accelerator.current_accelerator().type == "xla"


@needs_a_cpu_build
def test_hugging_face_leaves_packed_mxfp4_weights_on_the_cpu(mxfp4_kernels):
    blocks = torch.zeros(1, 32, 16, dtype=torch.uint8)
    experts = mock.MagicMock(hidden_size=32, intermediate_size=32)
    mxfp4_kernels.swizzle_mxfp4_convertops(
        blocks, blocks, experts, "down_proj", blocks.device, mock.Mock()
    )
    assert mxfp4_kernels.swizzle_mxfp4.call_args.args[0].is_cpu


@needs_a_cpu_build
@pytest.mark.patches("displaced_accelerator_or_cpu")
def test_hugging_face_starts_gloo_for_a_parallel_model(monkeypatch):
    from transformers.distributed import utils

    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", start := mock.Mock())
    utils._ensure_torch_distributed()
    assert start.call_args.kwargs["backend"] == "gloo"
    assert torch.get_device_module() is torch.xla


def test_peft_loads_the_adapter_of_a_cpu_model_without_the_device(tmp_path):
    import peft

    model, _ = frameworks.language_task()
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path)
    assert all(weight.is_cpu for weight in peft.load_peft_weights(str(tmp_path)).values())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "releases",
    [
        "accelerate==1.6.0",
        "accelerate==1.12.0",
        "accelerate==1.15.0",
        "transformers==5.17.0 huggingface-hub<2 httpx httpcore certifi",
        "accelerate==1.15.0 transformers==5.17.0 huggingface-hub<2 httpx httpcore certifi",
    ],
    ids=lambda releases: ",".join(each for each in releases.split() if "==" in each),
)
def test_earlier_releases(releases, tmp_path):
    install = ["install", "--no-deps", "--no-compile", "--target", tmp_path, *releases.split()]
    run_python("-m", "pip", *install).check_returncode()
    tests = "(hugging_face and not fixed_list) or (torchrun and (trainer or accelerate))"
    options = ["--sweep", "-k", tests, "-W", "error:Tarry's integration"]
    # The installed release of the hub names a plugin that the earlier one lacks.
    environment = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = run_python("-m", "pytest", __file__, *options, **environment)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr


@pytest.fixture
def lightnings_helpers(monkeypatch):
    """A stand-in for the functions that Lightning's `isolate_rng` and batch-size finder call."""
    from tarry._integrations import lightning

    helpers = types.ModuleType("helpers")
    helpers._collect_rng_states = lambda include_cuda=True: {}
    helpers._set_rng_states = lambda rng_state_dict: None
    helpers.garbage_collection_cuda = lambda: None
    monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
    for changes in (lightning._random_states, lightning._memory):
        fitting.integrate(helpers.__name__, changes)
    return helpers


def test_lightnings_helpers_include_the_device(lightnings_helpers):
    states, first = lightnings_helpers._collect_rng_states(), draw()
    lightnings_helpers._set_rng_states(states)
    assert draw() == first
    before = resident_megabytes()
    leave_a_pending_operand()
    lightnings_helpers.garbage_collection_cuda()
    assert resident_megabytes() < before + 100


@pytest.mark.sweep
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_isolates_the_generator_though_imported_first(package):
    script = f"""
from {package}.utilities.seed import isolate_rng
import tarry, torch
with isolate_rng():
    inside = torch.rand(8, device="xla").tolist()
print(inside == torch.rand(8, device="xla").tolist())
"""
    assert run_python("-c", script).stdout == "True\n"


@pytest.mark.sweep
def test_lightnings_sanity_check_and_finders_leave_no_trace(tmp_path):
    import lightning as L
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    class Task(L.LightningModule):
        def __init__(self, limit=100):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.lr, self.batch_size, self.limit, self.in_use = 0.1, 2, limit, []

        def training_step(self, batch):
            self.in_use.append(resident_megabytes())
            if len(batch) > self.limit:
                leave_a_pending_operand()
                raise torch.OutOfMemoryError("DefaultCPUAllocator: can't allocate memory")
            self.drawn = draw()
            return self.weight.square().sum()

        def validation_step(self, batch):
            draw()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(64), self.batch_size)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def trainer(**options):
        L.seed_everything(0)
        options |= {"default_root_dir": tmp_path, "max_steps": 1, "logger": False}
        return L.Trainer(accelerator="tarry", **options)

    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    draws = []
    with mock.patch.dict(os.environ):
        for options in ({"num_sanity_val_steps": 0}, {}, {"callbacks": [finder]}):
            trainer(**options).fit(task := Task())
            draws.append(task.drawn)
        assert draws[0] == draws[1] == draws[2]
        Tuner(trainer()).scale_batch_size(task := Task(limit=5), mode="binsearch")
    assert task.batch_size <= 5 and max(task.in_use) < task.in_use[0] + 100


def test_an_integration_loads_only_with_its_library():
    libraries = {"IPython", "accelerate", "lightning", "transformers"}
    script = f"import sys, tarry; print({libraries} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"


def test_an_integration_that_no_longer_fits_warns_once_and_changes_nothing(monkeypatch):
    library = types.ModuleType("changed_library")
    library.first = lambda: 1
    monkeypatch.setitem(sys.modules, library.__name__, library)

    def changes(module):
        yield fitting.amended(module, "first", lambda result: result + 1)
        yield fitting.amended(module, "gone", lambda result: result)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fitting.integrate(library.__name__, changes)
    (warning,) = caught
    assert "changed_library" in str(warning.message) and library.first() == 1


def test_an_integration_whose_module_has_moved_warns(tmp_path, monkeypatch):
    (tmp_path / "moved_library").mkdir()
    (tmp_path / "moved_library" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    fitting.integrate("moved_library.gone", lambda module: [])
    fitting.integrate("moved_library.not_needed", lambda module: [], optional=True)
    with pytest.warns(UserWarning, match="moved_library.gone") as caught:
        importlib.import_module("moved_library")
    assert len(caught) == 1


def test_an_integration_reaches_a_function_that_was_imported_by_name(monkeypatch):
    library, user = types.ModuleType("early_library"), types.ModuleType("early_user")
    library.answer = user.answer = lambda: 1
    for module in (library, user):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    fitting.integrate(
        library.__name__,
        lambda module: fitting.everywhere(fitting.amended(module, "answer", lambda one: one + 1)),
    )
    assert library.answer() == user.answer() == 2


@pytest.mark.patches("default_backend_takes_the_device")
def test_the_default_backend_of_torch_compile():
    x = torch.randn(5)
    assert_same(torch.compile(lambda x: x.sin() * 2)(x.to("xla")), x.sin() * 2)
    assert count("ExecuteComputation") == 1


def test_events_time_the_work_between_them():
    start, end = (torch.Event("xla", enable_timing=True) for _ in range(2))
    start.record()
    pending = torch.ones(3, device="xla") + 1
    time.sleep(0.02)
    end.record()
    assert "aten::add" not in tarry.dump(pending)
    assert start.elapsed_time(end) >= 20


CELLS = [
    "import torch, tarry; x = torch.ones(3).to('xla')",
    "y = x[torch.tensor([2]).to('xla') * 2]",
    "x += 1",
    "with tarry.explain() as report: print(x.tolist())",
    "report",
]


def test_an_error_belongs_to_its_own_cell():
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
print([shell.run_cell(cell).success for cell in {CELLS}])
"""
    printed = run_python("-c", script).stdout
    assert "index 4 is out of bounds" in printed and "[2.0, 2.0, 2.0]" in printed
    assert printed.endswith("[True, False, True, True, True]\n")


@pytest.mark.sweep
def test_a_notebook_shows_the_error_in_its_cell_and_a_report_as_its_page():
    import nbclient
    from nbformat import v4

    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in CELLS])
    nbclient.NotebookClient(notebook, allow_errors=True).execute()
    failed = [any(each.output_type == "error" for each in cell.outputs) for cell in notebook.cells]
    assert failed == [False, True, False, False, False]
    assert "<iframe" in notebook.cells[-1].outputs[0].data["text/html"]

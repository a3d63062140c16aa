"""The device's `data_ptr` is no address, so nothing may read or write through it."""

import json

import pytest
import torch
from support import assert_same, on_x86, run_python

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
has_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs FBGEMM"
)


def int8_linear(make):
    weight, offsets, scale, zero = torch.fbgemm_linear_quantize_weight(make(3, 4))
    packed = torch.fbgemm_pack_quantized_matrix(weight)
    return torch.fbgemm_linear_int8_weight(
        make(2, 4), weight, packed, offsets, scale, zero, make(3)
    )


def fp16_linear(make):
    packed = torch.fbgemm_pack_gemm_matrix_fp16(make(3, 4))
    return torch.fbgemm_linear_fp16_weight(make(2, 4), packed, make(3))


def wrapped_linear(make):
    scale, zero = make().abs() / 8, (make() * 0).long()
    packed = aten._wrapped_linear_prepack(make(3, 4), scale, zero, make(3))
    return aten._wrapped_quantized_linear_prepacked(make(2, 4), scale, zero, packed, scale, zero, 3)


def saturation(make):
    weight = make(3, 4) * 1e5
    earlier = weight.clone()
    return torch._saturate_weight_to_fp16(weight), weight, earlier


def sobol(make):
    state = make(2, 30).long() * 0
    torch._sobol_engine_initialize_state_(state, 2)
    torch._sobol_engine_scramble_(state, (make(2, 30, 30) > 0).long().tril(), 2)
    quasi = torch._sobol_engine_ff_(make(2).long() * 0, 3, state, 2, 0)
    return torch._sobol_engine_draw(quasi, 4, state, 2, 3, torch.float32)


def sizes(make, *values):
    return torch.tensor(values, device=make().device)


def packed_layer(make):
    weights = [make(9, 2), make(9, 3)]
    return torch.gru(
        make(3, 2), sizes(make, 2, 1), make(1, 2, 3), weights, False, 1, 0, False, False
    )


READERS = {
    "range_search": lambda make: torch.choose_qparams_optimized(make(32), 32, 20, 0.16, 4),
    "prune": lambda make: torch._rowwise_prune(make(5, 3), make(5) > 0, torch.int32),
    "reshape": lambda make: torch._reshape_from_tensor(make(6), sizes(make, 2, 3)),
    "split": lambda make: torch.tensor_split(make(6), sizes(make, 2, 3)),
    "range": lambda make: aten.range.out_(1, 4, out=make(0)),
    "linspace": lambda make: torch.linspace(make(), make(), 4, out=make(4)),
    "logspace": lambda make: torch.logspace(make(), make(), 4, out=make(4)),
    "batch_norm": lambda make: aten._batch_norm_no_update(
        make(4, 3), make(3), make(3), make(3), make(3).abs(), 0.1, 1e-5
    )[0],
    "onednn": lambda make: torch.mkldnn_convolution(
        make(1, 2, 4, 4), make(2, 2, 3, 3), None, [0, 0], [1, 1], [1, 1], 1
    ),
    "pack": lambda make: torch._pack_padded_sequence(make(3, 2, 2), sizes(make, 3, 1), False),
    "pack_backward": lambda make: aten._pack_padded_sequence_backward(
        make(3, 2), [2, 2, 2], sizes(make, 2, 1), False
    ),
    "pad": lambda make: torch._pad_packed_sequence(make(3, 2), sizes(make, 2, 1), False, 0, -1),
    "window": lambda make: torch.kaiser_window(5, device=make().device),
    "random_bound": lambda make: torch.randint_like(make(3), sizes(make, 1)[0]),
    "loss_into": lambda make: aten.mse_loss.out(make(4), make(4), out=make()),
    "packed_layer": packed_layer,
    "saturation": saturation,
    "sobol": sobol,
}


@pytest.mark.parametrize(
    "call",
    [
        *(pytest.param(call, id=name) for name, call in READERS.items()),
        *(
            pytest.param(f, marks=[has_fbgemm, on_x86])
            for f in (int8_linear, fp16_linear, wrapped_linear)
        ),
    ],
)
def test_ops_that_read_memory_give_the_cpus_result(call):
    def on(device):
        noise = torch.Generator().manual_seed(0)
        return call(lambda *shape: torch.randn(shape, generator=noise).to(device) * 2)

    assert_same(on("xla"), on("cpu"))


def test_a_shape_on_the_device_keeps_the_gradient():
    x = torch.ones(6, device="xla", requires_grad=True)
    torch._reshape_from_tensor(x, torch.tensor([2, 3], device="xla"))[1].sum().backward()
    assert x.grad.tolist() == [0, 0, 0, 1, 1, 1]


def test_a_cell_refuses_gates_that_do_not_divide():
    x = torch.ones(2, 2, device="xla")
    for cell in (aten._thnn_fused_gru_cell, aten._thnn_fused_lstm_cell):
        with pytest.raises(RuntimeError, match="gates side by side"):
            cell(x, x, x)


@pytest.mark.patches("byteswap_on_host")
def test_a_storage_swaps_its_bytes():
    x = torch.tensor([1, 2], dtype=torch.int16).to("xla") * 1
    x.untyped_storage().byteswap(torch.int16)
    assert x.tolist() == [256, 512]


@pytest.mark.patches("record_from_host")
def test_a_storage_is_written_to_an_archive(tmp_path):
    archive = torch.PyTorchFileWriter(str(tmp_path / "archive"))
    archive.write_record("data", torch.arange(3, device="xla").byte().untyped_storage(), 3)
    archive.write_end_of_file()
    assert torch.PyTorchFileReader(str(tmp_path / "archive")).get_record("data") == b"\0\1\2"


def assert_nothing_crashes(*arguments, least):
    settings = {"TARRY_BACKEND": "native", "TARRY_ASYNC": "0", "TARRY_JIT": "never"}
    run = run_python("crash_sweep.py", *arguments, **settings)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["crashes"] == {}
    assert report["called"] >= least


def test_no_storage_method_crashes():
    assert_nothing_crashes("methods", "UntypedStorage", least=80)


def test_a_sample_of_ops_does_not_crash():
    assert_nothing_crashes("ops", "", "0.03", least=80)


@pytest.mark.sweep
@pytest.mark.parametrize("what,least", [("methods", 400), ("ops", 3000)])
def test_nothing_crashes(what, least):
    assert_nothing_crashes(what, least=least)

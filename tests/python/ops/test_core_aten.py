"""Every Core ATen op whose result has a shape that values do not decide is lowered."""

import pytest
import torch
from support import assert_same, unlowered
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.every_backend

aten = torch.ops.aten
# These have no kernel to lower, or are tested with the device and its random numbers.
APART = [
    "_local_scalar_dense",
    "nonzero",
    "empty",
    "empty_strided",
    "resize_",
    "rand",
    "randn",
    "randperm",
    "native_dropout",
    "sym_is_contiguous",
    "sym_numel",
    "sym_size",
    "sym_storage_offset",
    "sym_stride",
]


def core_ops():
    for name in torch._C._dispatch_get_all_op_names():
        bare, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, bare, None), overload or "default", None)
        if (
            name.startswith("aten::")
            and op is not None
            and torch.Tag.core in op.tags
            and bare not in APART
        ):
            yield op


def calls():
    """Return a call of each op that takes more than one or two tensors and a number."""
    x, image, volume = torch.rand(4, 6) + 0.1, torch.randn(2, 4, 7, 6), torch.randn(1, 2, 5, 6, 7)
    index, vector, rows = torch.randint(4, (3, 6)), torch.rand(4) + 0.5, torch.tensor([3, 0, 3])
    pooled, window = torch.randn(2, 4, 4, 3), ([3, 2], [2, 2], [1, 0])
    kernel, convolving = torch.randn(4, 2, 3, 2), ([2, 2], [1, 0], [1, 1], False, [0, 0], 2)
    _, places = aten.max_pool2d_with_indices(image, *window)
    statistic = torch.rand(2, 2) + 0.5
    return {
        "_adaptive_avg_pool2d": (image, [4, 4]),
        "_adaptive_avg_pool2d_backward": (pooled, image),
        "_adaptive_avg_pool3d": (volume, [2, 7, 3]),
        "_cdist_forward": (x, x[:3] * 2, 1.5, None),
        "_embedding_bag": (x, torch.tensor([1, 3, 3, 0, 2]), torch.tensor([0, 2, 2]), False, 1),
        "_fft_r2c": (image, [1, 3], 1, True),
        "_fft_c2r": (torch.fft.rfft2(image), [2, 3], 2, 6),
        "_log_softmax": (x, 1, False),
        "_softmax": (x, 0, False),
        "_native_batch_norm_legit": (
            image,
            vector,
            vector,
            vector.clone(),
            vector.clone(),
            True,
            0.1,
            1e-5,
        ),
        "_native_batch_norm_legit.no_stats": (image, vector, None, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, vector, vector, vector, vector, 0.1, 1e-5),
        "_pdist_forward": (x, 2),
        "adaptive_avg_pool1d": (x, [4]),
        "addmm": (vector, x, x.t()),
        "arange.start_step": (1, 9, 2),
        "as_strided": (x, [2, 2], [1, 3]),
        "avg_pool1d": (x, [3]),
        "avg_pool2d": (image, *window, True, False),
        "avg_pool2d_backward": (pooled, image, *window, False, True, None),
        "avg_pool3d": (volume, [2, 3, 2], [1, 2, 3]),
        "bmm": (image[0], image[1].mT),
        "cat": ([x, x],),
        "col2im": (x, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "constant_pad_nd": (x, [1, -1], 2),
        "convolution": (image, kernel, vector, *convolving),
        "convolution_backward": (pooled, image, kernel, [4], *convolving, [True] * 3),
        "embedding": (x, index),
        "embedding_dense_backward": (x[:3], rows, 5, -1, False),
        "expand": (x, [2, 4, 6]),
        "full": ([2], 3),
        "gather": (x, 0, index),
        "grid_sampler_2d": (image, torch.randn(2, 3, 3, 2), 0, 0, False),
        "index.Tensor": (x, [rows]),
        "index_put": (x, [rows], x[:3], True),
        "index_select": (x, 0, rows),
        "masked_scatter": (x, x > 0.5, image),
        "max_pool2d_with_indices": (image, *window),
        "max_pool2d_with_indices_backward": (pooled, image, *window, [1, 1], False, places),
        "max_pool3d_with_indices": (volume, [2, 3, 2]),
        "mm": (x, x.t()),
        "native_group_norm": (image, vector, vector, 2, 4, 42, 2, 1e-5),
        "native_group_norm_backward": (
            image.cos(),
            image,
            statistic,
            statistic,
            vector,
            2,
            4,
            42,
            2,
            [True] * 3,
        ),
        "native_layer_norm": (x, [6], x[0], x[1], 1e-5),
        "native_layer_norm_backward": (
            x.cos(),
            x,
            [6],
            x[:, :1] + 1,
            x[:, :1] + 2,
            x[0],
            x[1],
            [True] * 3,
        ),
        "permute": (x, [1, 0]),
        "reflection_pad1d": (x, [2, 1]),
        "reflection_pad2d": (image, [2, 1, 0, 3]),
        "reflection_pad3d": (volume, [1] * 6),
        "replication_pad2d": (image, [2, -1, 0, 3]),
        "replication_pad3d": (volume, [1] * 6),
        "repeat": (x, [2, 1, 2]),
        "scalar_tensor": (2,),
        "scatter.src": (x, 0, index[:1], x * 2),
        "scatter.value": (x, 0, index, 2),
        "scatter_add": (x, 0, index, x * 2),
        "scatter_reduce.two": (x, 0, index, x * 2, "amax"),
        "select.int": (x, 0, 1),
        "select_scatter": (x, x[0], 0, 2),
        "slice_scatter": (x, x[:2], 0, 2),
        "split_with_sizes": (x, [1, 3]),
        "upsample_bilinear2d.vec": (image, [9, 4], False, None),
        "upsample_nearest2d.vec": (image, None, [1.5, 2.0]),
        "view": (x, [24]),
        "where.self": (x > 0.5, x, -x),
    }


def guesses(op):
    x = torch.rand(4, 6) + 0.1
    if "bitwise" in op.name():
        x = (x * 50).int()
    options = (
        {"rounding_mode": "floor"}
        if "mode" in op.name()
        else {"out": x * 0}
        if "out" in op.name()
        else {}
    )
    for arguments in [(x, x.flip(0)), (x, 1), (x, [1]), (1.5, x), (x,)]:
        yield arguments, options


def test_every_core_op_is_lowered_and_right():
    table, ops = calls(), list(core_ops())
    assert len(ops) > 170
    for op in ops:
        known = table.get(op.name().removeprefix("aten::"))
        for arguments, options in [(known, {})] if known else guesses(op):
            given, named = tree_map_only(torch.Tensor, lambda t: t.to("xla"), (arguments, options))
            try:
                want = op(*arguments, **options)
                break
            except (RuntimeError, TypeError):
                assert not known, op
        else:
            raise AssertionError(f"No call of {op} was tried")
        if op.overloadpacket in (aten.arange, aten.full, aten.scalar_tensor):
            named["device"] = "xla"
        assert_same(
            op(*given, **named), want, rtol=1e-4, atol=1e-5, msg=lambda why, op=op: f"{op}: {why}"
        )
        assert not unlowered(), op

"""The helper through which PyTorch is patched."""

import inspect
import threading

import pytest
import torch
from torch.nn import functional as F

from _tarry.torch_internals import device_patches
from _tarry.torch_internals.patching import TorchChanged, patch, rewrite

# softmin(input, dim=None, _stacklevel=3, dtype=None)
TARGET = "torch.nn.functional", "softmin"


def test_a_patch_looks_like_the_original_and_is_undone():
    original, x = F.softmin, torch.arange(3.0)
    with patch(*TARGET)(lambda original, input, *args, **kwargs: original(-input, *args, **kwargs)):
        assert inspect.signature(F.softmin) == inspect.signature(original)
        assert (F.softmin.__name__, F.softmin.__doc__) == (original.__name__, original.__doc__)
        assert torch.equal(F.softmin(dim=0, input=x), x.softmax(0))
    assert F.softmin is original


def test_a_patch_stays_until_its_last_thread_leaves():
    original = F.softmin
    ours = rewrite(*TARGET)(lambda old: [old])

    def visit():
        with ours:
            seen.append(F.softmin)

    with ours:
        seen = []
        (thread := threading.Thread(target=visit)).start()
        thread.join()
        assert seen == [F.softmin] == [[original]]
    assert F.softmin is original


def test_an_inherited_method_is_inherited_again():
    with rewrite("torch.nn", "Linear.train")(lambda old: None):
        assert torch.nn.Linear.train is None
    assert "train" not in vars(torch.nn.Linear)


def forward(original, *args, **kwargs):
    return original(*args, **kwargs)


@pytest.mark.parametrize(
    "unfit",
    [
        patch("torch.nn.moved", "softmin")(forward),
        patch("torch.nn.functional", "softmin", "renamed")(forward),
        patch(*TARGET, keywords=["axis"])(forward),
        patch(*TARGET)(lambda original, x, *args, **kwargs: None),
        patch(*TARGET)(lambda original, dim=None, *args, **kwargs: None),
        patch(*TARGET)(lambda original, input, dim, *args, **kwargs: None),
        patch(*TARGET)(lambda original, input, dim=None: None),
        patch(*TARGET)(lambda original, input, *args: None),
        rewrite("torch.nn.functional", "softmin.__code__")(device_patches._like_any_device),
    ],
    ids=[
        "module",
        "name",
        "keyword",
        "renamed",
        "reordered",
        "default",
        "added",
        "by_name",
        "constant",
    ],
)
@pytest.mark.parametrize("use", ["apply", "__enter__"])
def test_a_patch_that_no_longer_fits_raises_and_changes_nothing(unfit, use):
    original = F.softmin
    with pytest.raises(TorchChanged, match=r"Tarry relies on .*(softmin|moved|renamed)"):
        getattr(unfit, use)()
    assert F.softmin is original

"""The compiler behind ``tarry`` and ``torch.compile(backend="tarry")``. All of it is private.

It is a package of its own because importing ``tarry`` makes the device PyTorch's accelerator, which
a program that only compiles CPU tensors has not asked for.
"""

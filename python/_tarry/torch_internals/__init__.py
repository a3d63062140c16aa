"""Every patch of PyTorch, and every use of a name that it keeps private."""

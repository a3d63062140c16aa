"""Graphs that come from ``torch.compile`` and ``torch.export``, and how they run and are saved."""

"""Dumps, logs and explanations."""

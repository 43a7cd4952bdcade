"""Checks an accelerator: its values against the CPU's, its training, and its step times."""

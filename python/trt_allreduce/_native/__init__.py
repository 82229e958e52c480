"""The library through ctypes: its declarations, its handles and arguments, and the GPUs."""

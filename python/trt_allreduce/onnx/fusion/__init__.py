"""Merges the nodes around a collective or a norm into a plugin's. A new fusion goes into `fuse`."""

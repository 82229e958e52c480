"""Splits a model Megatron's way. docs/sharding.md describes the method.

Each module imports only from those before it: `weights`, `arithmetic`, `shapes`, `selection`,
`reshape`, `rules`, `partitions`, `blocks`, `rank_model` and `ranks`.
"""

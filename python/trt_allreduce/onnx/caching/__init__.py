"""Rewrites a decoder with a past into one that reads a cache, which stays in place."""

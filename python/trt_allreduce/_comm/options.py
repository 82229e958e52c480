"""A communicator's settings, as the C API takes them."""

import ctypes
import os

from .._errors import InvalidArgumentError
from .._native.arguments import c_string, parse_flag, parse_path, parse_transport, real, unsigned
from .._native.library import Options


def parse_options(
    timeout: float | None,
    name: str,
    workspace_bytes: int | None,
    allow_inexact: bool | None,
    tuning_table: str | os.PathLike[str] | None,
    max_blocks: int | None,
    transport: str | None,
    compression: str | None,
) -> Options:
    """None leaves a field zero, and the library then reads its variable or takes its default."""
    if 0 in (timeout, workspace_bytes, max_blocks):
        raise InvalidArgumentError("`timeout`, `workspace_bytes` and `max_blocks` cannot be zero")
    options = Options(struct_size=ctypes.sizeof(Options), name=c_string(name, "name"))
    if timeout is not None:
        options.timeout_seconds = real(timeout, "timeout")
    if workspace_bytes is not None:
        options.workspace_bytes = unsigned(workspace_bytes, "workspace_bytes", 63)
    if allow_inexact is not None:
        options.allow_inexact = parse_flag(allow_inexact, "allow_inexact")
        options.exact_only = not options.allow_inexact
    if tuning_table is not None:
        options.tuning_table = c_string(parse_path(tuning_table, "tuning_table"), "tuning_table")
    if max_blocks is not None:
        options.max_blocks = unsigned(max_blocks, "max_blocks", 63)
    if transport is not None:
        options.transport = parse_transport(transport)
    if compression is not None:
        options.compression = c_string(compression, "compression")
    return options

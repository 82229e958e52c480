"""The package's copy of the C API, against the header. ctypes itself checks none of it."""

import ctypes
import re
from ctypes import POINTER, c_char_p, c_int, c_void_p
from pathlib import Path

import pytest
from support import ROOT, need_program, run

import trt_allreduce as ta
from trt_allreduce import _errors
from trt_allreduce._native import arguments, library

HEADER = ROOT / "include/trt_allreduce.h"
CODE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
STRUCTS = {
    "trtar_options": library.Options,
    "trtar_norm": library.Norm,
    "trtar_row_parallel": library.RowParallel,
    "trtar_column_parallel": library.ColumnParallel,
    "trtar_limits": library.Limits,
    "trtar_operation": library.Operation,
    "trtar_plan_info": library.PlanInfo,
}
PACKED = "trtar_norm", "trtar_row_parallel", "trtar_column_parallel"
# The package has no use for these. `trtar_exchange` and `trtar_all_reduce_norm` stand in for
# their short forms.
UNUSED = {
    "trtar_all_gather",
    "trtar_all_reduce_rms_norm",
    "trtar_all_to_all",
    "trtar_comm_create_all",
    "trtar_comm_create_from_all_gather",
    "trtar_plan_load",
    "trtar_reduce_scatter",
}

FUNCTIONS = {
    name: (result, [] if parameters == "void" else parameters.split(","))
    for result, name, parameters in re.findall(r"^(\w[\w *]*) (trtar_\w+)\(([^)]*)\);", CODE, re.M)
}
ENUMS = {
    name: re.findall(r"TRTAR_\w+", body)
    for name, body in re.findall(r"enum (\w*) ?{(.*?)}", CODE, re.S)
}
FIELDS = {
    name: re.findall(r"\s*([^;]+);", body)
    for name, body in re.findall(r"struct (\w+) {(.*?)}", CODE, re.S)
}
C_TYPES = {
    "void": None,
    "int": c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    **dict.fromkeys(["void*", "trtar_comm*", "trtar_plan*"], c_void_p),
    # Operations are passed as packed bytes.
    **dict.fromkeys(["trtar_owner*", "trtar_runner*", "trtar_operation*"], c_void_p),
    **dict.fromkeys(["char*", "trtar_unique_id*"], c_char_p),
    # These go as the bytes that `library.packer` gives.
    **dict.fromkeys([f"{name}*" for name in PACKED], c_char_p),
    **dict.fromkeys(ENUMS, c_int),
    **STRUCTS,
}


def ctypes_type(c_type):
    bare = re.sub(r"\bconst\b|\s", "", c_type)
    if bare not in C_TYPES and bare.endswith("*"):
        return POINTER(ctypes_type(bare[:-1]))
    return C_TYPES[bare]


def type_and_name(declaration):
    c_type, name = declaration.rsplit(maxsplit=1)
    return ctypes_type(c_type), name


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """The values that the C compiler gives to integer expressions."""
    need_program("cc")
    program = tmp_path_factory.mktemp("header") / "print"

    def values(*expressions):
        prints = "".join(f'printf("%ld\\n", (long)({it}));' for it in expressions)
        source = program.with_suffix(".c")
        source.write_text(f'#include <stdio.h>\n#include "{HEADER}"\nint main() {{ {prints} }}')
        run("cc", source, "-o", program)
        return [int(line) for line in run(program).split()]

    return values


def test_the_package_calls_every_function_but_the_unused():
    assert set(FUNCTIONS) == set(re.findall(r"\b(trtar_\w+)\(", CODE))
    sources = "".join(path.read_text() for path in Path(ta.__file__).parent.rglob("*.py"))
    called = set(re.findall(r"[.\"](trtar_\w+)", sources))
    assert called == set(FUNCTIONS) - UNUSED


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - UNUSED))
def test_a_function_has_the_headers_types(name):
    (result, parameters), function = FUNCTIONS[name], getattr(library.library(), name)
    assert function.restype is ctypes_type(result)
    assert function.argtypes == [type_and_name(parameter)[0] for parameter in parameters]


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_headers_layout(evaluate, name):
    struct, fields = STRUCTS[name], [type_and_name(field)[::-1] for field in FIELDS[name]]
    assert list(struct._fields_) == fields
    offsets = [f"offsetof({name}, {field})" for field, _ in fields]
    declared = [getattr(struct, field).offset for field, _ in fields]
    assert evaluate(f"sizeof({name})", *offsets) == [ctypes.sizeof(struct), *declared]


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_struct_has_that_layout_too(name):
    struct = STRUCTS[name]
    values = range(1, len(struct._fields_))
    assert library.packer(struct)(*values) == bytes(struct(ctypes.sizeof(struct), *values))


def test_the_only_other_struct_is_the_unique_id(evaluate):
    assert set(FIELDS) - set(STRUCTS) == {"trtar_unique_id"}
    assert evaluate("sizeof(trtar_unique_id)") == [library.UNIQUE_ID_BYTES]


def test_every_enum_has_the_headers_values(evaluate):
    def values(enum):
        names = [name.removeprefix("TRTAR_").lower() for name in ENUMS[enum]]
        return dict(zip(names, evaluate(*ENUMS[enum]), strict=True))

    dtypes = {name: name for name in ("float16", "bfloat16", "float32")} | {"bytes": "int8"}
    strategies = [arguments.strategy_named(it.upper()) for it in values("trtar_strategy")]
    transports = "auto", "p2p", "shm", "nccl"
    assert arguments.parse_strategy("auto") == library.AUTO_STRATEGY
    assert arguments.parse_strategy("nccl") == library.NCCL_STRATEGY
    declared = {
        "trtar_dtype": {name: arguments.element_type(it).code for name, it in dtypes.items()},
        "trtar_strategy": {it: arguments.parse_strategy(it) for it in strategies},
        "trtar_norm_kind": library.NORMS,
        "trtar_activation": library.ACTIVATIONS,
        "trtar_pattern": library.PATTERNS,
        "trtar_transport": {f"transport_{it}": arguments.parse_transport(it) for it in transports},
        "": {"device_current": library.DEVICE_CURRENT, "device_host": library.DEVICE_HOST},
    }
    assert declared == {enum: values(enum) for enum in ENUMS if enum != "trtar_status"}
    assert set(evaluate(*(f"sizeof({enum})" for enum in ENUMS if enum))) == {ctypes.sizeof(c_int)}
    assert {name: _errors.BY_STATUS.get(it) for name, it in values("trtar_status").items()} == {
        "ok": None,
        "invalid_argument": ta.InvalidArgumentError,
        "unavailable": ta.UnavailableError,
        "system": None,
        "timeout": ta.PeerTimeoutError,
        "mismatch": ta.MismatchError,
        "aborted": ta.AbortedError,
        "peer_failed": ta.PeerFailedError,
        "internal": None,
    }

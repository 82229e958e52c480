"""The helpers, on TensorRT's real lean bindings. Each version needs a process of its own."""

import sys

import pytest
from support import lean_tensorrt, run_python, swap_plan

import trt_allreduce as ta

# The lean runtime has no networks. This one keeps what it is given.
NETWORK = """
class Network:
    num_layers = 7
    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        return inputs, shape_inputs, plugin
"""
# The bindings cannot read a plugin's integer fields back, so this prints those it is given.
PRINT_INTEGERS = """
import tensorrt_lean_bindings as trt
def collect(fields, real=trt.PluginFieldCollection):
    print(*(f"{it.name}={it.data[0]}:{it.type.name}" for it in fields if "INT" in it.type.name))
    return real(fields)
trt.PluginFieldCollection = collect
"""


@pytest.fixture(params=[10, 11])
def with_tensorrt(request):
    path = lean_tensorrt(request.param)
    return lambda code: run_python(f"import trt_allreduce as ta\n{code}", path=path)


@pytest.mark.parametrize("first", ["", "ta.unique_id()", "import tensorrt_lean_bindings"])
def test_the_plugin_loads_in_any_order_and_twice(with_tensorrt, first):
    printed = with_tensorrt(f"""{first}
ta.tensorrt.load_plugin()
creator = ta.tensorrt.load_plugin()
print(creator.name, creator.plugin_version, creator.plugin_namespace)
""")
    assert printed == ["AllReduce 1 trt_allreduce"]


def test_a_layer_has_its_fields(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}{PRINT_INTEGERS}
for tag in (None, 2**32 - 1):
    inputs, shape_inputs, plugin = ta.tensorrt.add_all_reduce(
        Network(), "x", "two-shot", group="mlp", world_size=4, tag=tag)
    build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
    print(inputs, shape_inputs, build.metadata_string)
""")
    assert printed == [
        "world_size=4:INT32 tag=7:INT32",
        "['x'] [] strategy=twoshot group=mlp",
        "world_size=4:INT32 tag=4294967295:INT64",
        "['x'] [] strategy=twoshot group=mlp",
    ]


def test_every_helper_passes_the_rank_to_its_plugin(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}{PRINT_INTEGERS}
helpers, network = ta.tensorrt, Network()
for rank in 0, 3:
    place = dict(world_size=4, rank=rank)
    helpers.create_all_reduce(**place)
    helpers.add_all_reduce(network, "x", **place)
    helpers.add_all_reduce_rms_norm(network, "x", "residual", "weight", **place)
    helpers.add_all_gather(network, "x", **place)
    helpers.add_reduce_scatter(network, "x", **place)
    helpers.add_all_to_all(network, "x", **place)
""")
    assert [line.split()[1] for line in printed] == ["rank=0:INT32"] * 6 + ["rank=3:INT32"] * 6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(rank=-1), "`rank` is -1"),
        (dict(rank="0"), "`rank` is a str"),
        (dict(rank=2, world_size=2), "`rank` is 2, but `world_size` is 2"),
    ],
)
def test_a_bad_rank_is_named(fields, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        ta.tensorrt.create_all_reduce(**fields)


def test_the_other_layers_have_their_inputs_and_fields(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}
import tensorrt_lean_bindings as trt
for inputs, _, plugin in [
    ta.tensorrt.add_all_reduce_rms_norm(Network(), "x", "r", "w", "b", eps=0.5),
    ta.tensorrt.add_all_gather(Network(), "x", world_size=2, axis=-1),
    ta.tensorrt.add_reduce_scatter(Network(), "x", world_size=2),
    ta.tensorrt.add_all_to_all(Network(), "x", plan=ta.Plan({swap_plan()!r})),
    ta.tensorrt.add_all_reduce_layer_norm(Network(), *"xrws", weight_offset=1, out_scale=0.25),
]:
    build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
    print(*inputs, build.num_outputs, build.metadata_string.removeprefix("strategy=auto group=tp "))
""")
    assert printed[:3] == ["x r w b 2 eps=5e-1", "x 1 axis=-1", "x 1 axis=0"]
    assert printed[3].startswith("x 1 plan=")
    assert printed[4] == "x r w s 2 eps=1e-5 weight_offset=1e0 out_scale=2.5e-1"


def test_the_products_have_their_inputs_in_the_plugins_order(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}{PRINT_INTEGERS}
add, network = ta.tensorrt, Network()
print(*add.add_matmul_all_reduce(network, "x", "w", residual="r", rank=1)[0])
print(*add.add_matmul_all_reduce(network, "x", "w", residual="r", bias="b")[0])
print(*add.add_norm_matmul(network, "x", "n", "w", gate="g", activation="silu", rank=1)[0])
every = dict(gate_bias="c", gate="g", bias="b", shift="s", norm="layer")
print(*add.add_norm_matmul(network, "x", "n", "w", **every)[0])
""")
    assert [line.replace(":INT32", "") for line in printed] == [
        *("rank=1 has_residual=1 tag=7", "x w r"),
        *("has_bias=1 has_residual=1 tag=7", "x w b r"),
        *("has_gate=1 rank=1", "x n w g"),
        *("has_bias=1 has_gate=1 has_gate_bias=1", "x n w s b g c"),
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(norm="layer"), "give `shift`"),
        (dict(shift="s"), "give `shift`"),
        (dict(norm="batch"), "`norm` is 'batch'"),
        (dict(activation="relu"), "`activation` is 'relu'"),
        (dict(gate_bias="c"), "`gate_bias` needs `gate`"),
    ],
)
def test_a_norm_matmuls_bad_argument_is_named(fields, message):
    with pytest.raises(ta.InvalidArgumentError, match=message):
        ta.tensorrt.add_norm_matmul(None, "x", "n", "w", **fields)


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [("group", "g" * 128, "g" * 129), ("world_size", 64, 65), ("rank", 63, 64)],
    ids=["group", "world_size", "rank"],
)
def test_a_refused_field_raises(with_tensorrt, field, good, bad):
    printed = with_tensorrt(f"""
ta.tensorrt.create_all_reduce({field}={good!r})
try:
    ta.tensorrt.create_all_reduce({field}={bad!r})
except ta.InvalidArgumentError as error:
    print(error)
""")
    assert printed == ["the plugin refused its fields: TensorRT's log says why"]


def test_a_missing_tensorrt_is_named(monkeypatch):
    for stem in ("tensorrt", "tensorrt_lean"):
        monkeypatch.setitem(sys.modules, stem, None)
        monkeypatch.setitem(sys.modules, f"{stem}_bindings", None)
    with pytest.raises(ta.UnavailableError, match="found no TensorRT"):
        ta.tensorrt.load_plugin()


def test_a_context_keeps_its_memory_alive(with_tensorrt):
    printed = with_tensorrt("""
import weakref, tensorrt_lean_bindings as trt
assert trt.IExecutionContext.__weakrefoffset__  # as the stand-in has
class Context:
    pass
class Engine:
    device_memory_size_v2 = 64
    def create_execution_context(self, strategy):
        return Context()
comm = ta.Communicator(1, ta.unique_id(), 0, "host")
memory = comm.allocate(64)
context = ta.tensorrt.create_context(Engine(), comm, memory=memory)
memory = weakref.ref(memory)
print(memory().address == context.device_memory)
del context
print(memory())
""")
    assert printed == ["True", "None"]

"""The helpers, on TensorRT's real lean bindings. Each version needs a process of its own."""

import os
import sys

import pytest
from support import ROOT, run, swap_plan

import trt_allreduce as ta

# The lean runtime has no networks. This one keeps what it is given.
NETWORK = """
class Network:
    num_layers = 7
    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        return inputs, shape_inputs, plugin
"""


@pytest.fixture(params=[10, 11])
def with_tensorrt(request):
    folders = [ROOT / f".tools/tensorrt-{request.param}{part}" for part in ("", "-bindings")]
    if not all(folder.exists() for folder in folders):
        pytest.skip(f"needs the lean runtime {request.param} and its bindings")
    path = os.pathsep.join([*map(str, folders), *sys.path])
    return lambda code: run(
        sys.executable, "-c", f"import trt_allreduce as ta\n{code}", PYTHONPATH=path
    ).splitlines()


@pytest.mark.parametrize("first", ["", "ta.unique_id()", "import tensorrt_lean_bindings"])
def test_the_plugin_loads_in_any_order_and_twice(with_tensorrt, first):
    printed = with_tensorrt(f"""{first}
ta.tensorrt.load_plugin()
creator = ta.tensorrt.load_plugin()
print(creator.name, creator.plugin_version, creator.plugin_namespace)
""")
    assert printed == ["AllReduce 1 trt_allreduce"]


def test_a_layer_has_its_fields(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}
import tensorrt_lean_bindings as trt
for tag in (None, 2**32 - 1):
    inputs, shape_inputs, plugin = ta.tensorrt.add_all_reduce(
        Network(), "x", "two-shot", group="mlp", world_size=4, tag=tag)
    build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
    print(inputs, shape_inputs, build.metadata_string)
""")
    assert printed == ["['x'] [] strategy=twoshot group=mlp"] * 2


def test_the_other_layers_have_their_inputs_and_fields(with_tensorrt):
    printed = with_tensorrt(f"""{NETWORK}
import tensorrt_lean_bindings as trt
for inputs, _, plugin in [
    ta.tensorrt.add_all_reduce_rms_norm(Network(), "x", "r", "w", "b", eps=0.5),
    ta.tensorrt.add_all_gather(Network(), "x", world_size=2, axis=-1),
    ta.tensorrt.add_reduce_scatter(Network(), "x", world_size=2),
    ta.tensorrt.add_all_to_all(Network(), "x", plan=ta.Plan({swap_plan()!r})),
]:
    build = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD)
    print(*inputs, build.num_outputs, build.metadata_string.removeprefix("strategy=auto group=tp "))
""")
    assert printed[:3] == ["x r w b 2 eps=5e-1", "x 1 axis=-1", "x 1 axis=0"]
    assert printed[3].startswith("x 1 plan=")


@pytest.mark.parametrize("field", ["group='g' * 200", "world_size=2**31 - 1"])
def test_a_refused_field_raises(with_tensorrt, field):
    printed = with_tensorrt(f"""
try:
    ta.tensorrt.create_all_reduce({field})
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

"""flux_1.py FOLDER: writes flux_1.onnx, with FLUX.1's real sizes and a sparse file of weights."""

import sys
from pathlib import Path

import diffusers
import onnx_ir as ir
import torch
from onnxscript import optimizer

with torch.device("meta"):
    model = diffusers.FluxTransformer2DModel(guidance_embeds=True).eval()
# A matrix of zeros takes no memory as a view. The exporter would merge vectors that are equal.
views = {
    name: torch.zeros(1, dtype=torch.half).expand(it.shape)
    if it.ndim > 1
    else torch.rand(it.shape).half()
    for name, it in model.state_dict().items()
}
model.load_state_dict(views, assign=True)
shapes = dict(hidden_states=(1, 4096, 64), encoder_hidden_states=(1, 512, 4096), guidance=(1,))
shapes |= dict(pooled_projections=(1, 768), timestep=(1,), img_ids=(4096, 3), txt_ids=(512, 3))
inputs = {name: torch.zeros(shape, dtype=torch.half) for name, shape in shapes.items()}
exported = torch.onnx.export(model, kwargs=inputs | {"return_dict": False}, optimize=False).model

folder, end = Path(sys.argv[1]), 0
for name, value in exported.graph.initializers.items():
    if len((tensor := value.const_value).shape) > 1:
        where = "flux_1.data", end, tensor.nbytes, tensor.dtype
        value.const_value = ir.ExternalTensor(
            *where, shape=tensor.shape, name=name, base_dir=folder
        )
        end += tensor.nbytes
with open(folder / "flux_1.data", "wb") as data:
    data.truncate(end)
# The exporter's optimiser would fold the matrices' transposes, and so read them all into memory.
optimizer.inline(exported)
optimizer.fold_constants(exported, should_fold=lambda it: it.op_type != "Transpose" and None)
optimizer.remove_unused_nodes(exported)
ir.save(exported, folder / "flux_1.onnx")

"""export.py [NAME...]: writes this folder's models, with the exporters that users have.

Each model is tiny, and is stored without the values of its weights, which
`support_onnx.stock_export` draws. So the tests need no exporter.

It needs the packages of requirements.txt. Optimum needs Transformers 4, and stacked experts came
with 5. So the models in families/ that are not Optimum's need families/requirements.txt instead.
With no names, it writes those that the installed version is for.
"""

import inspect
import math
import sys
import tempfile
from pathlib import Path

import diffusers
import onnx
import torch
import transformers

SIZES = dict(hidden_size=48, intermediate_size=80, num_hidden_layers=2, vocab_size=101)
SIZES |= dict(num_attention_heads=4, max_position_embeddings=64, pad_token_id=0)
GROUPED = SIZES | dict(num_key_value_heads=2)
TOKENS = {"input_ids": (torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "length"})}
MASKED = TOKENS | {"attention_mask": (torch.ones(2, 5, dtype=torch.int64), TOKENS["input_ids"][1])}
IMAGES = {"pixel_values": (torch.ones(2, 3, 8, 8), {0: "batch"})}


def hugging_face(head, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def decoder(model_type, **settings):
    return lambda: hugging_face("ForCausalLM", model_type, **settings)


def encoder(model_type, **settings):
    return lambda: hugging_face("", model_type, **settings)


def pixart():
    sizes = dict(num_attention_heads=4, attention_head_dim=12, cross_attention_dim=48)
    return diffusers.PixArtTransformer2DModel(
        **sizes, num_layers=2, sample_size=8, caption_channels=24, use_additional_conditions=False
    )


CAPTIONED = {
    "hidden_states": (torch.ones(2, 4, 8, 8), {0: "batch"}),
    "encoder_hidden_states": (torch.ones(2, 5, 24), {0: "batch", 1: "length"}),
    "timestep": (torch.ones(2), {0: "batch"}),
}
BATCHED = {0: "batch"}
PROMPT = {"encoder_hidden_states": (torch.ones(2, 5, 24), {0: "batch", 1: "length"})}
POOLED = {"pooled_projections": (torch.ones(2, 8), BATCHED), "timestep": (torch.ones(2), BATCHED)}
HEADS = dict(num_attention_heads=4, attention_head_dim=12)
JOINT = HEADS | dict(joint_attention_dim=24, pooled_projection_dim=8)
EXPERTS = SIZES | dict(num_key_value_heads=4, num_experts_per_tok=2)
STACKED = EXPERTS | dict(experts_implementation="batched_mm")
# With a smaller vocabulary, dynamo would store the tied head as a second matrix.
WHISPER = dict(d_model=48, vocab_size=201, num_mel_bins=4, max_source_positions=8)
WHISPER |= dict(max_target_positions=32, pad_token_id=0, bos_token_id=1, eos_token_id=2)
WHISPER |= dict(decoder_start_token_id=1, suppress_tokens=None, begin_suppress_tokens=None)
WHISPER |= {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=4, ffn_dim=96).items()
}


def diffusion(name, **settings):
    return lambda: getattr(diffusers, name)(**settings)


MODELS = {
    "flux": (
        diffusion(
            "FluxTransformer2DModel",
            **JOINT,
            in_channels=8,
            num_layers=1,
            num_single_layers=1,
            axes_dims_rope=(4, 4, 4),
        ),
        {
            "hidden_states": (torch.ones(2, 6, 8), {0: "batch", 1: "patches"}),
            **PROMPT,
            **POOLED,
            "img_ids": (torch.ones(6, 3), {0: "patches"}),
            "txt_ids": (torch.ones(5, 3), {0: "length"}),
        },
    ),
    "sd3": (
        diffusion(
            "SD3Transformer2DModel",
            **JOINT,
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            caption_projection_dim=48,
            pos_embed_max_size=4,
            qk_norm="rms_norm",
        ),
        {"hidden_states": (torch.ones(2, 4, 8, 8), BATCHED), **PROMPT, **POOLED},
    ),
    "wan": (
        diffusion(
            "WanTransformer3DModel",
            **HEADS,
            in_channels=4,
            out_channels=4,
            text_dim=24,
            freq_dim=16,
            ffn_dim=96,
            num_layers=1,
            rope_max_seq_len=8,
        ),
        {"hidden_states": (torch.ones(2, 4, 2, 4, 4), BATCHED), **PROMPT}
        | {"timestep": POOLED["timestep"]},
    ),
    "mixtral": (decoder("mixtral", **STACKED, num_local_experts=4), MASKED),
    "gpt_oss": (
        decoder("gpt_oss", **STACKED, num_local_experts=4, head_dim=12, sliding_window=4),
        MASKED,
    ),
    "deepseek_v3": (
        decoder(
            "deepseek_v3",
            **STACKED,
            first_k_dense_replace=1,
            moe_intermediate_size=24,
            n_routed_experts=8,
            n_group=2,
            topk_group=1,
            q_lora_rank=24,
            kv_lora_rank=16,
            qk_nope_head_dim=8,
            qk_rope_head_dim=4,
            v_head_dim=12,
        ),
        MASKED,
    ),
    "qwen3_moe": (
        decoder(
            "qwen3_moe",
            **EXPERTS | dict(num_hidden_layers=1),
            num_experts=4,
            moe_intermediate_size=24,
            head_dim=12,
        ),
        MASKED,
    ),
    "whisper": (
        lambda: hugging_face("ForSpeechSeq2Seq", "whisper", **WHISPER),
        {
            "input_features": (torch.ones(2, 4, 16), BATCHED),
            "decoder_input_ids": TOKENS["input_ids"],
        },
    ),
    "llama": (decoder("llama", **GROUPED), MASKED),
    # Three groups of three heads, as in SmolLM2.
    "llama_3_groups": (
        decoder(
            "llama", **SIZES | dict(hidden_size=72, num_attention_heads=9), num_key_value_heads=3
        ),
        MASKED,
    ),
    "mistral": (decoder("mistral", **GROUPED, sliding_window=6), MASKED),
    "qwen2": (decoder("qwen2", **GROUPED), MASKED),
    "qwen3": (decoder("qwen3", **GROUPED, head_dim=16), MASKED),
    "gemma": (decoder("gemma", **SIZES, num_key_value_heads=1, head_dim=16), MASKED),
    "phi3": (decoder("phi3", **GROUPED), MASKED),
    "gpt2": (decoder("gpt2", **SIZES), MASKED),
    "bert": (encoder("bert", **SIZES), MASKED),
    "vit": (encoder("vit", **SIZES, image_size=8, patch_size=4), IMAGES),
    "gpt_neox": (decoder("gpt_neox", **SIZES, rotary_pct=0.5), MASKED),
    "falcon": (decoder("falcon", **SIZES), MASKED),
    "bloom": (decoder("bloom", **SIZES), MASKED),
    "olmo2": (decoder("olmo2", **GROUPED), MASKED),
    "t5": (
        lambda: hugging_face(
            "ForSeq2SeqLM", "t5", **SIZES, d_kv=16, d_ff=80, decoder_start_token_id=0
        ),
        MASKED | {"decoder_input_ids": (TOKENS["input_ids"][0], {0: "batch", 1: "target"})},
    ),
    "pixart": (pixart, CAPTIONED),
}
# MODEL-EXPORTER, and then an opset or a type where it is not the default.
NAMES = [
    *(
        f"{it}-optimum"
        for it in ("llama", "llama_3_groups", "qwen2", "qwen3", "gemma", "phi3", "gpt2", "bert")
    ),
    *(f"{it}-dynamo" for it in ("llama", "qwen3", "gemma", "phi3", "gpt2", "bert", "vit")),
    *(f"{it}-torchscript" for it in ("vit", "pixart")),
    *(f"{it}-optimum" for it in ("mistral", "gpt_neox", "falcon", "bloom", "olmo2")),
    "t5-torchscript",
    "bert-torchscript-14",
    "llama-dynamo-23",
    "gemma-dynamo-float16",
    "llama-optimum-float16",
    "llama-dynamo-bfloat16",
]
FAMILIES = [
    *(f"{it}-dynamo" for it in ("flux", "wan", "mixtral", "gpt_oss", "deepseek_v3", "whisper")),
    "sd3-torchscript",
    "wan-dynamo-23",
    "qwen3_moe-optimum",
    "whisper-optimum",
]


class FirstOutput(torch.nn.Module):
    """Takes the inputs by position, as TorchScript needs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names
        self.extra = (
            {"use_cache": False}
            if "use_cache" in inspect.signature(model.forward).parameters
            else {}
        )

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.extra)[0]


def with_optimum(model, path, opset):
    from optimum.exporters.onnx import onnx_export_from_model

    task = "text-generation-with-past" if model.can_generate() else "feature-extraction"
    if is_speech := model.config.model_type == "whisper":
        task = "automatic-speech-recognition-with-past"
    options = dict(task=task, do_validation=False, no_post_process=is_speech, nb_max_frames=16)
    onnx_export_from_model(model, path.parent, opset, **options)
    if is_speech:
        # The decoder's first step, which gives the caches and takes none.
        path.with_name("decoder_model.onnx").rename(path)


def export(name, path):
    kind, exporter, variant = [*name.split("-"), ""][:3]
    make, inputs = MODELS[kind]
    model = make().eval()
    if (exporter, variant) == ("optimum", "float16"):
        # As in examples/llama, which says why.
        model.set_attn_implementation("eager")
    # Exporters merge equal weights, such as biases that all start as zeros.
    for parameter in model.parameters():
        parameter.data.normal_()
    model = model.to(getattr(torch, variant, torch.float32))
    opset = int(variant) if variant.isdigit() else 18 if exporter == "dynamo" else 17
    if exporter == "optimum":
        return with_optimum(model, path, opset)
    axes = {name: axes for name, (_, axes) in inputs.items()}
    shapes = (
        {"dynamic_shapes": (tuple(axes.values()),)}
        if exporter == "dynamo"
        else {"dynamic_axes": axes}
    )
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(example for example, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        opset_version=opset,
        dynamo=exporter == "dynamo",
        **shapes,
    )


def stripped(model):
    """Without the weights' values, and without the stack traces and paths that exporters record."""
    graph = model.graph
    for tensor in graph.initializer:
        is_real = "FLOAT" in onnx.TensorProto.DataType.Name(tensor.data_type)
        if is_real and math.prod(tensor.dims) > 8:
            tensor.ClearField("raw_data")
    for part in (
        model,
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return model


if __name__ == "__main__":
    newer = [it for it in FAMILIES if "optimum" not in it]
    older = [it for it in NAMES + FAMILIES if it not in newer]
    for name in sys.argv[1:] or (older if transformers.__version__.startswith("4.") else newer):
        with tempfile.TemporaryDirectory() as folder:
            export(name, path := Path(folder, "model.onnx"))
            model = stripped(onnx.load(path))
        target = Path(__file__).parent / ("families" if name in FAMILIES else "") / f"{name}.onnx"
        target.write_bytes(model.SerializeToString())

"""ComfyUI's own model classes at real width, without checkpoints. Needs a ComfyUI checkout on sys.path.

Each builder takes a catalogue workload and returns one forward pass, as a function of transformer_options.
"""

import functools
import importlib

import torch


class Maker:
    """Models with random weights, and inputs for them."""

    def __init__(self, dtype, device, batch=1):
        self.like, self.batch = {"dtype": dtype, "device": device}, batch

    def model(self, path, **sizes):
        module, _, name = f"comfy.ldm.{path}".rpartition(".")
        operations = importlib.import_module("comfy.ops").disable_weight_init
        model = getattr(importlib.import_module(module), name)(**sizes, **self.like, operations=operations)
        for label, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
            else:
                weight.fill_(0.0 if label.endswith("bias") else 1.0)
        return model.to(self.like["device"])

    def noise(self, *shape):
        return torch.randn(self.batch, *shape, **self.like)

    def time(self, value=0.5):
        return torch.full((self.batch,), value, device=self.like["device"])


def forward(model, *args, **kwargs):
    return lambda options: model(*args, **kwargs, transformer_options=options)


def sdxl(make, w):
    depths = {"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]}
    model = make.model(
        "modules.diffusionmodules.openaimodel.UNetModel",
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": [1, 2, 4]},
        **{"num_res_blocks": [2, 2, 2], "transformer_depth_middle": 10, "num_head_channels": 64, **depths},
        **{"use_spatial_transformer": True, "use_linear_in_transformer": True, "context_dim": 2048, "legacy": False},
        **{"num_classes": "sequential", "adm_in_channels": 2816},
    )
    latent = make.noise(4, w.height // 8, w.width // 8)
    return forward(model, latent, make.time(500.0), make.noise(w.text, 2048), y=make.noise(2816))


def sd35(make, w):
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 2432}}
    model = make.model(
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
        **{"input_size": None, "in_channels": 16, "depth": 38, "adm_in_channels": 2048, "qk_norm": "rms"},
        **{"pos_embed_max_size": 192, "num_patches": 192**2, "context_embedder_config": embedder},
    )
    latent = make.noise(16, w.height // 8, w.width // 8)
    return forward(model, latent, make.time(), make.noise(w.text, 4096), y=make.noise(2048))


def flux1(make, w):
    model = make.model(
        "flux.model.Flux",
        **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072},
        **{"mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "patch_size": 2},
        **{"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
    )
    latent = make.noise(16, w.height // 8, w.width // 8)
    return forward(model, latent, make.time(), make.noise(w.text, 4096), y=make.noise(768), guidance=make.time())


def flux2(heads, double, single, text_dim, make, w):
    model = make.model(
        "flux.model.Flux",
        **{"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "context_in_dim": text_dim, "patch_size": 1},
        **{"hidden_size": heads * 128, "num_heads": heads, "depth": double, "depth_single_blocks": single},
        **{"mlp_ratio": 3.0, "axes_dim": [32] * 4, "theta": 2000, "txt_ids_dims": [3], "guidance_embed": False},
        **{"qkv_bias": False, "ops_bias": False, "global_modulation": True, "mlp_silu_act": True},
    )
    return forward(model, make.noise(128, w.height // 16, w.width // 16), make.time(), make.noise(w.text, text_dim))


def z_image(make, w):
    model = make.model(
        "lumina.model.NextDiT",
        **{"in_channels": 16, "dim": 3840, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30, "cap_feat_dim": 2560},
        **{"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3, "qk_norm": True},
        **{"z_image_modulation": True, "pad_tokens_multiple": 32},
    )
    return forward(model, make.noise(16, w.height // 8, w.width // 8), make.time(), make.noise(w.text, 2560), w.text)


def qwen_image(make, w, blocks=60, references=0):
    model = make.model("qwen_image.model.QwenImageTransformer2DModel", num_layers=blocks)
    latent = make.noise(16, 1, w.height // 8, w.width // 8)
    images = [make.noise(16, 1, 128, 128) for _ in range(references)]
    return forward(model, latent, make.time(), make.noise(w.text, 3584), ref_latents=images or None)


def ernie(make, w):
    model = make.model("ernie.model.ErnieImageModel")
    return forward(model, make.noise(128, w.height // 16, w.width // 16), make.time(), make.noise(w.text, 3072))


def ltx(make, w, blocks=48):
    model = make.model("lightricks.av_model.LTXAVModel", num_layers=blocks)
    latents = [make.noise(128, (w.frames - 1) // 8 + 1, w.height // 32, w.width // 32), make.noise(8, w.frames, 16)]
    return forward(model, latents, (make.time(), make.time()), make.noise(w.text, 2 * 3840))


def wan(heads, hidden, channels, scale, make, w, blocks):
    sizes = {"dim": heads * 128, "num_heads": heads, "ffn_dim": hidden, "in_dim": channels, "out_dim": channels}
    model = make.model("wan.model.WanModel", **sizes, num_layers=blocks)
    latent = make.noise(channels, (w.frames - 1) // 4 + 1, w.height // scale, w.width // scale)
    return forward(model, latent, make.time(500.0), make.noise(w.text, 4096))


def hunyuan(make, w):
    model = make.model(
        "hunyuan_video.model.HunyuanVideo",
        **{"in_channels": 65, "out_channels": 32, "vec_in_dim": None, "context_in_dim": 3584, "hidden_size": 2048},
        **{"mlp_ratio": 4.0, "num_heads": 16, "depth": 54, "depth_single_blocks": 0, "axes_dim": [16, 56, 56]},
        **{"theta": 256, "patch_size": [1, 1, 1], "qkv_bias": True, "guidance_embed": False, "byt5": False},
        **{"meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False},
    )
    latent = make.noise(65, (w.frames - 1) // 4 + 1, w.height // 16, w.width // 16)
    return forward(model, latent, make.time(), make.noise(w.text, 3584))


def ace(heads, width, hidden, blocks, make, w):
    sizes = {"num_heads": heads, "hidden_size": width, "intermediate_size": hidden, "num_dit_layers": blocks}
    model, length = make.model("ace.ace_step15.AceStepConditionGenerationModel", **sizes), round(25 * w.seconds)
    more = {"lyric_embed": make.noise(w.text - 74, 1024), "refer_audio": make.noise(64, length), "is_covers": False}
    return forward(model, make.noise(64, length), make.time(), make.noise(74, 1024), **more)


def minimax(make, w):
    video = make.noise(24, 5 * ((w.frames - 5) // 17) + 2, w.height // 16, w.width // 16)
    latents = [video, make.noise(32, 2, round(40 * w.frames / 24))]
    return forward(make.model("minimax.model.MiniMaxH3Model"), latents, make.time(500.0), make.noise(w.text, 5376))


def krea(make, w):
    latent = make.noise(16, w.height // 8, w.width // 8)
    return forward(make.model("krea2.model.SingleStreamDiT"), latent, make.time(), make.noise(w.text, 12 * 2560))


BUILDERS = {
    "sdxl": sdxl,
    "sd35-large": sd35,
    "flux1": flux1,
    "flux2": functools.partial(flux2, 48, 8, 48, 15360),
    "flux2-klein-9b": functools.partial(flux2, 32, 8, 24, 12288),
    "flux2-klein-4b": functools.partial(flux2, 24, 5, 20, 7680),
    "z-image": z_image,
    "qwen-image": qwen_image,
    "qwen-image-edit": functools.partial(qwen_image, references=1),
    "ernie-image": ernie,
    "ltx-2.3": ltx,
    "wan2.2": functools.partial(wan, 40, 13824, 16, 8, blocks=40),
    "wan2.2-5b": functools.partial(wan, 24, 14336, 48, 16, blocks=30),
    "hunyuanvideo-1.5": hunyuan,
    "ace-step-1.5": functools.partial(ace, 16, 2048, 6144, 24),
    "ace-step-1.5-xl": functools.partial(ace, 32, 2560, 9728, 32),
    "minimax-h3": minimax,
    "krea2": krea,
}

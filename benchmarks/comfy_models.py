"""ComfyUI's own model classes at real width, without checkpoints. Needs a ComfyUI checkout on sys.path.

Each builder takes a catalogue workload and returns one forward pass, as a function of transformer_options.
"""

import copy
import functools
import importlib
import math
import re

import torch


class Maker:
    """Models with random weights, and inputs for them."""

    def __init__(self, dtype, device, batch=1):
        self.like, self.batch = {"dtype": dtype, "device": device}, batch

    def model(self, path, package="comfy.ldm", **sizes):
        module, _, name = f"{package}.{path}".rpartition(".")
        operations = importlib.import_module("comfy.ops").disable_weight_init
        model = getattr(importlib.import_module(module), name)(**sizes, **self.like, operations=operations)
        for label, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
            else:
                weight.fill_(0.0 if label.endswith("bias") else 1.0)
        self.last_model = model.to(self.like["device"])
        return self.last_model

    def noise(self, *shape):
        return torch.randn(self.batch, *shape, **self.like)

    def references(self, w, *leading, cell=8):
        return [self.noise(*leading, height // cell, width // cell) for width, height in w.refs] or None

    def time(self, value=0.5):
        return torch.full((self.batch,), value, device=self.like["device"])


def forward(model, *args, **kwargs):
    return lambda options: model(*args, **kwargs, transformer_options=options)


def unet(make, w, depths, text_dim, label_dim=None, **sizes):
    """`depths` has the transformer blocks of each level, from the finest."""
    sizes |= {"image_size": 32, "in_channels": 4, "num_res_blocks": [2] * len(depths), "context_dim": text_dim}
    sizes |= {"use_spatial_transformer": True, "use_linear_in_transformer": bool(label_dim), "legacy": False}
    sizes |= {"transformer_depth": [n for n in depths for _ in range(2)], "transformer_depth_middle": max(depths)}
    sizes |= {"transformer_depth_output": [n for n in depths for _ in range(3)]}
    if label_dim:
        sizes |= {"num_classes": "sequential", "adm_in_channels": label_dim}
    control = w.controls and make.model("cldm.cldm.ControlNet", "comfy", hint_channels=3, **copy.deepcopy(sizes))
    model = make.model("modules.diffusionmodules.openaimodel.UNetModel", out_channels=4, **sizes)
    latent, time, text = make.noise(4, w.height // 8, w.width // 8), make.time(500.0), make.noise(w.text, text_dim)
    label = label_dim and make.noise(label_dim)
    run = forward(model, latent, time, text, y=label)
    if control:
        return lambda options: (control(latent, make.noise(3, w.height, w.width), time, text, y=label), run(options))
    return run


def sd15(make, w):
    return unet(make, w, [1, 1, 1, 0], 768, model_channels=320, channel_mult=[1, 2, 4, 4], num_heads=8)


def sdxl(make, w):
    return unet(make, w, [0, 2, 10], 2048, 2816, model_channels=320, channel_mult=[1, 2, 4], num_head_channels=64)


def sdxl_refiner(make, w):
    return unet(make, w, [0, 4, 4, 0], 1280, 2560, model_channels=384, channel_mult=[1, 2, 4, 4], num_head_channels=64)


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
    more = {"y": make.noise(768), "guidance": make.time(), "ref_latents": make.references(w, 16)}
    return forward(model, latent, make.time(), make.noise(w.text, 4096), **more)


def flux2(heads, double, single, text_dim, make, w):
    model = make.model(
        "flux.model.Flux",
        **{"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "context_in_dim": text_dim, "patch_size": 1},
        **{"hidden_size": heads * 128, "num_heads": heads, "depth": double, "depth_single_blocks": single},
        **{"mlp_ratio": 3.0, "axes_dim": [32] * 4, "theta": 2000, "txt_ids_dims": [3], "guidance_embed": False},
        **{"qkv_bias": False, "ops_bias": False, "global_modulation": True, "mlp_silu_act": True},
    )
    latent, images = make.noise(128, w.height // 16, w.width // 16), make.references(w, 128, cell=16)
    return forward(model, latent, make.time(), make.noise(w.text, text_dim), ref_latents=images)


def chroma(make, w):
    model = make.model(
        "chroma.model.Chroma",
        **{"in_channels": 64, "out_channels": 64, "vec_in_dim": None, "context_in_dim": 4096, "hidden_size": 3072},
        **{"mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "patch_size": 2},
        **{"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "txt_ids_dims": []},
        **{"in_dim": 64, "out_dim": 3072, "hidden_dim": 5120, "n_layers": 5},
    )
    return forward(
        model, make.noise(16, w.height // 8, w.width // 8), make.time(), make.noise(w.text, 4096), make.time()
    )


def on_a_quarter(expert, tokens):
    return expert(tokens[: len(tokens) // 4 + 1]).repeat(4, 1)[: len(tokens)]


def hidream(make, w):
    model = make.model(
        "hidream.model.HiDreamImageTransformer2DModel",
        **{"patch_size": 2, "in_channels": 16, "caption_channels": [4096] * 2, "axes_dims_rope": [64, 32, 32]},
        llama_layers=[min(block, 31) for block in range(48)],
    )
    for name, expert in model.named_modules():
        if make.like["device"] == "meta" and re.search(r"\.experts\.\d$", name):  # each of four gets every token there
            expert.forward = functools.partial(on_a_quarter, expert.forward)
    texts = make.noise(2048), make.noise(w.text, 4096), make.noise(32, w.text, 4096)
    return forward(model, make.noise(16, w.height // 8, w.width // 8), make.time(), *texts)


def z_image(make, w):
    model = make.model(
        "lumina.model.NextDiT",
        **{"in_channels": 16, "dim": 3840, "n_layers": 30, "n_heads": 30, "n_kv_heads": 30, "cap_feat_dim": 2560},
        **{"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3, "qk_norm": True},
        **{"z_image_modulation": True, "pad_tokens_multiple": 32},
    )
    return forward(model, make.noise(16, w.height // 8, w.width // 8), make.time(), make.noise(w.text, 2560), w.text)


def qwen_image(make, w, blocks=60):
    control = w.controls and make.model("qwen_image.controlnet.QwenImageControlNetModel", num_layers=5)
    model = make.model("qwen_image.model.QwenImageTransformer2DModel", num_layers=blocks)
    inputs = make.noise(16, 1, w.height // 8, w.width // 8), make.time(), make.noise(w.text, 3584)
    run = forward(model, *inputs, ref_latents=make.references(w, 16, 1))
    return (lambda options: (run(options), control(*inputs, hint=inputs[0]))) if control else run


def anima(make, w):
    model = make.model(
        "anima.model.Anima",
        **{"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16},
        **{"patch_spatial": 2, "patch_temporal": 1, "model_channels": 2048, "num_blocks": 28, "num_heads": 16},
        **{"pos_emb_cls": "rope3d", "use_adaln_lora": True, "rope_enable_fps_modulation": False},
    )
    return forward(model, make.noise(16, 1, w.height // 8, w.width // 8), make.time(), make.noise(w.text, 1024))


def ernie(make, w):
    model = make.model("ernie.model.ErnieImageModel")
    return forward(model, make.noise(128, w.height // 16, w.width // 16), make.time(), make.noise(w.text, 3072))


def ltx_inputs(make, w):
    grid = (w.frames - 1) // 8 + 1 + len(w.refs), w.height // 32, w.width // 32
    guides, tokens, time = {}, len(w.refs) * grid[1] * grid[2], make.time()
    if w.refs:
        time = time[:, None].expand(-1, math.prod(grid))
        # The model reads these values, so they cannot be on the meta device.
        guides = {"denoise_mask": torch.ones(make.batch, 1, *grid), "keyframe_idxs": torch.zeros(1, 3, tokens, 2)}
        guides["guide_attention_entries"] = [{"pre_filter_count": tokens, "strength": 0.7 if w.soft_refs else 1.0}]
    return make.noise(128, *grid), time, guides


def ltx(make, w, blocks=48):
    model = make.model("lightricks.av_model.LTXAVModel", num_layers=blocks)
    video, time, guides = ltx_inputs(make, w)
    latents = [video, make.noise(8, round(w.frames / w.fps * 25), 16)]
    return forward(model, latents, (time, make.time()), make.noise(w.text, 2 * 3840), **guides)


def ltxv(head_dim, blocks, make, w):
    sizes = {"attention_head_dim": head_dim, "cross_attention_dim": 32 * head_dim, "num_layers": blocks}
    model, (video, time, guides) = make.model("lightricks.model.LTXVModel", **sizes), ltx_inputs(make, w)
    return forward(model, video, time, make.noise(w.text, 4096), make.noise(w.text).long(), **guides)


def wan(heads, hidden, channels, scale, make, w, blocks, vace_blocks=0):
    sizes = {"dim": heads * 128, "num_heads": heads, "ffn_dim": hidden, "in_dim": channels, "out_dim": channels}
    frames, area, more = (w.frames - 1) // 4 + 1, (w.height // scale, w.width // scale), {}
    if vace_blocks:
        frames += len(w.refs)
        sizes |= {"vace_layers": vace_blocks, "vace_in_dim": 96}
        more = {"vace_context": make.noise(1, 96, frames, *area), "vace_strength": [1.0]}
    elif w.refs:
        sizes["in_dim_ref_conv"], more["reference_latent"] = channels, make.noise(channels, *area)
    if w.vision:
        sizes["model_type"], more["clip_fea"] = "i2v", make.noise(w.vision, 1280)
    model = make.model("wan.model.VaceWanModel" if vace_blocks else "wan.model.WanModel", **sizes, num_layers=blocks)
    return forward(model, make.noise(channels, frames, *area), make.time(500.0), make.noise(w.text, 4096), **more)


def wan_animate(make, w):
    model = make.model("wan.model_animate.AnimateWanModel", dim=5120, num_heads=40, ffn_dim=13824, num_layers=40)
    latent = make.noise(16, (w.frames - 1) // 4 + 2, w.height // 8, w.width // 8)
    picture = make.noise(w.vision, 1280) if w.vision else None
    return forward(model, latent, make.time(500.0), make.noise(w.text, 4096), clip_fea=picture)


def hunyuan1(make, w):
    model = make.model(
        "hunyuan_video.model.HunyuanVideo",
        **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072},
        **{"mlp_ratio": 4.0, "num_heads": 24, "depth": 20, "depth_single_blocks": 40, "axes_dim": [16, 56, 56]},
        **{"theta": 256, "patch_size": [1, 2, 2], "qkv_bias": True, "guidance_embed": True, "byt5": False},
        **{"meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False},
    )
    latent = make.noise(16, (w.frames - 1) // 4 + 1, w.height // 8, w.width // 8)
    return forward(model, latent, make.time(), make.noise(w.text, 4096), make.noise(768), guidance=make.time())


def hunyuan(make, w):
    model = make.model(
        "hunyuan_video.model.HunyuanVideo",
        **{"in_channels": 65, "out_channels": 32, "vec_in_dim": None, "context_in_dim": 3584, "hidden_size": 2048},
        **{"mlp_ratio": 4.0, "num_heads": 16, "depth": 54, "depth_single_blocks": 0, "axes_dim": [16, 56, 56]},
        **{"theta": 256, "patch_size": [1, 1, 1], "qkv_bias": True, "guidance_embed": False, "byt5": False},
        **{"meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": 1152, "meanflow_sum": False},
    )
    latent = make.noise(65, (w.frames - 1) // 4 + 1, w.height // 16, w.width // 16)
    picture = make.noise(w.vision, 1152) if w.vision else None
    return forward(model, latent, make.time(), make.noise(w.text, 3584), clip_fea=picture)


def ace(heads, width, hidden, blocks, make, w):
    sizes = {"num_heads": heads, "hidden_size": width, "intermediate_size": hidden, "num_dit_layers": blocks}
    model, length = make.model("ace.ace_step15.AceStepConditionGenerationModel", **sizes), round(25 * w.seconds)
    more = {"lyric_embed": make.noise(w.text - 74, 1024), "refer_audio": make.noise(64, length), "is_covers": False}
    return forward(model, make.noise(64, length), make.time(), make.noise(74, 1024), **more)


def minimax(make, w):
    video = make.noise(24, 5 * ((w.frames - 5) // 17) + 2, w.height // 16, w.width // 16)
    latents = [video, make.noise(32, 2, round(40 * w.frames / 24))]
    images = make.references(w, 24, 1, cell=16) or []
    refs = [{"kind": "image", "latent_h": one.shape[3], "latent_w": one.shape[4], "latent": one} for one in images]
    more = {"minimax_payload": {"refs": refs, "cond_video_latents": images}} if refs else {}
    model = make.model("minimax.model.MiniMaxH3Model")
    return forward(model, latents, make.time(500.0), make.noise(w.text, 5376), **more)


def krea(make, w):
    latent = make.noise(16, w.height // 8, w.width // 8)
    more = {"ref_latents": make.references(w, 16), "ref_latents_method": "index"}
    model = make.model("krea2.model.SingleStreamDiT")
    return forward(model, latent, make.time(), make.noise(w.text, 12 * 2560), **more)


BUILDERS = {
    "sdxl": sdxl,
    "sd35-large": sd35,
    "flux1": flux1,
    "flux2": functools.partial(flux2, 48, 8, 48, 15360),
    "flux2-klein-9b": functools.partial(flux2, 32, 8, 24, 12288),
    "flux2-klein-4b": functools.partial(flux2, 24, 5, 20, 7680),
    "z-image": z_image,
    "qwen-image": qwen_image,
    "qwen-image-edit": qwen_image,
    "ernie-image": ernie,
    "ltx-2.3": ltx,
    "wan2.2": functools.partial(wan, 40, 13824, 16, 8, blocks=40),
    "wan2.2-5b": functools.partial(wan, 24, 14336, 48, 16, blocks=30),
    "hunyuanvideo-1.5": hunyuan,
    "ace-step-1.5": functools.partial(ace, 16, 2048, 6144, 24),
    "ace-step-1.5-xl": functools.partial(ace, 32, 2560, 9728, 32),
    "minimax-h3": minimax,
    "krea2": krea,
    "sd15": sd15,
    "sdxl-refiner": sdxl_refiner,
    "anima": anima,
    "ltx-2": ltx,
    "ltx-2.5": ltx,
    "wan2.1": functools.partial(wan, 40, 13824, 16, 8, blocks=40),
    "wan2.1-1.3b": functools.partial(wan, 12, 8960, 16, 8, blocks=30),
    "wan2.1-vace": functools.partial(wan, 40, 13824, 16, 8, blocks=40, vace_blocks=8),
    "wan2.1-vace-1.3b": functools.partial(wan, 12, 8960, 16, 8, blocks=30, vace_blocks=15),
    "hidream-i1": hidream,
    "chroma1": chroma,
    "ltxv-2b": functools.partial(ltxv, 64, 28),
    "ltxv-13b": functools.partial(ltxv, 128, 48),
    "wan2.2-animate": wan_animate,
    "hunyuanvideo-1": hunyuan1,
}

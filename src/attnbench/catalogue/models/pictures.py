"""The models that make pictures: the attention calls of one forward pass, and the record of each."""

import dataclasses

from .record import (
    BF16_FIRST,
    BF16_ONLY,
    FP16_FIRST,
    MEGAPIXEL,
    Bulk,
    FileName,
    Formula,
    Header,
    Model,
    ModelCall,
    Variant,
    Workload,
    cell_count,
    patch_count,
    round_up,
    self_and_cross,
    self_attention,
    two_streams,
)

QWEN_PICTURE_TEXT = 196  # any picture is first scaled to about 384x384


def _of_controlnets(calls: list[ModelCall], w: Workload) -> list[ModelCall]:
    """`calls` are those of one ControlNet. ComfyUI passes it no options, so no node can choose its kernel."""
    return [
        dataclasses.replace(call, role=f"control-{call.role}", calls=count, patchable=False)
        for call in calls
        if (count := round(call.calls * w.controls))
    ]


def unet_calls(*levels: tuple[str, int, int, int, int, int]) -> Formula:
    """A level is its name, the latent cells to a token's side, heads, head dim, blocks and a ControlNet's blocks."""

    def calls(w: Workload) -> list[ModelCall]:
        own, copied = [], []
        for name, side, heads, head_dim, blocks, control_blocks in levels:
            length = patch_count([w.size], patch=side)
            own += self_and_cross(f"-{name}", heads, head_dim, blocks, length, w.text)
            copied += self_and_cross(f"-{name}", heads, head_dim, control_blocks, length, w.text)
        return own + _of_controlnets(copied, w)

    return calls


def sd35_calls(w: Workload) -> list[ModelCall]:
    return [self_attention("joint", 38, 38, patch_count([w.size]) + w.text, "NHD", 64)]


def flux1_calls(w: Workload) -> list[ModelCall]:
    return two_streams(24, 19, 38, 7, patch_count([w.size, *w.refs]) + w.text)


def flux2_calls(heads: int, double: int, single: int) -> Formula:
    return lambda w: two_streams(heads, double, single, 9, cell_count([w.size, *w.refs]) + max(512, w.text))


def flux3_calls(w: Workload) -> list[ModelCall]:
    return [
        self_attention("image", 24, 5, cell_count([w.size]), "NHD"),
        self_attention("joint", 24, 28, cell_count([w.size, *w.refs]) + w.text, "NHD"),
    ]


def hidream_calls(w: Workload) -> list[ModelCall]:
    """The text joins three times: once from T5, and twice from Llama."""
    return [self_attention("joint", 20, 48, patch_count([w.size]) + 3 * max(128, w.text), "NHD")]


def z_image_calls(w: Workload) -> list[ModelCall]:
    text, image, layout = round_up(w.text, 32), round_up(patch_count([w.size]), 32), "HND:nhd/nhd/nhd"
    return [
        self_attention("text", 30, 2, text, layout),
        self_attention("image", 30, 2, image, layout),
        self_attention("joint", 30, 30, image + text, layout),
    ]


def qwen_calls(w: Workload) -> list[ModelCall]:
    control = _of_controlnets([self_attention("joint", 24, 5, patch_count([w.size]) + w.text, "HND")], w)
    return [self_attention("joint", 24, 60, patch_count([w.size, *w.refs]) + w.text, "HND"), *control]


def qwen21_calls(w: Workload) -> list[ModelCall]:
    """The text and the references are worked out once a prompt, and kept as keys."""
    return [ModelCall("joint", 32, 128, 32, cell_count([w.size]), cell_count([w.size, *w.refs]) + w.text, "NHD")]


def ernie_calls(w: Workload) -> list[ModelCall]:
    return [self_attention("joint", 32, 36, cell_count([w.size]) + w.text, "NHD")]


def krea_calls(w: Workload) -> list[ModelCall]:
    return [
        self_attention("text", 20, 2, w.text, "HND:hnd/hnd/nhd"),
        self_attention("joint", 48, 28, patch_count([w.size, *w.refs]) + w.text, "HND"),
    ]


def anima_calls(w: Workload) -> list[ModelCall]:
    image, layout = patch_count([w.size]), "HND:nhd/nhd/nhd"
    return [
        self_attention("self", 16, 28, image, layout),
        ModelCall("cross", 16, 128, 28, image, max(512, w.text), layout),
    ]


def _picture(text: int, side: int = 1024) -> Workload:
    return Workload(side, side, text=text)


def _unet_header(text_width: int, blocks: int) -> tuple[Header]:
    block_list = "middle_block.1.transformer_blocks"
    return (Header(f"{block_list}.0.attn2.to_k.weight", text_width, block_list, blocks),)


def _flux2_header(blocks: int) -> tuple[Header]:
    return (Header("double_stream_modulation_img.lin.weight", 0, "single_blocks", blocks),)


_SD15 = unet_calls(
    ("high", 1, 8, 40, 5, 2), ("mid", 2, 8, 80, 5, 2), ("low", 4, 8, 160, 5, 2), ("core", 8, 8, 160, 1, 1)
)
_SDXL = unet_calls(("high", 2, 10, 64, 10, 4), ("low", 4, 20, 64, 60, 30))
_REFINER = unet_calls(("high", 2, 12, 64, 20, 0), ("low", 4, 24, 64, 20, 0), ("core", 8, 24, 64, 4, 0))
_UNET_CONTROLNETS = ((r"^(?!.*(t2i|adapter|lllite|small|[-_]mid|sparse))", 1),)
_QWEN_CONTROLNETS = ((r"instantx.*inpaint", 6 / 5), (r"instantx.*union", 1))

# fmt: off
PICTURE_MODELS = (
    Model("sd15", "SD 1.5", _SD15, _picture(77, side=512),
          20, 8, FP16_FIRST, Bulk(0.08, 1637),
          FileName(r"sd_?v?1_?5(?![0-9])|v1_5_(pruned|inpainting)|dreamshaper_8", 4), _unet_header(768, 1),
          aliases="sd1 stable-diffusion-1.5", popular_rank=10, batches_cfg=True, controlnets=_UNET_CONTROLNETS),
    Model("sdxl", "SDXL-1.0", _SDXL, _picture(77),
          25, 7, FP16_FIRST, Bulk(0.73, 5419),
          FileName(r"sd_?xl|[a-z]*(?<!x)xl(_|$|v?[0-9])", 3), _unet_header(2048, 10),
          aliases="pony illustrious noobai", popular_rank=9, batches_cfg=True, controlnets=_UNET_CONTROLNETS),
    Model("sdxl-refiner", "SDXL Refiner", _REFINER, _picture(77),
          5, 8, FP16_FIRST, Bulk(0.74, 3647), FileName(r"(sd_?)?xl_?refiner", 3), _unet_header(1536, 4),
          batches_cfg=True),
    Model("sd35-large", "SD3.5-Large", sd35_calls, _picture(154),
          20, 4, FP16_FIRST, Bulk(2.70, 5206), FileName(r"sd_?3_?5_?large", 3),
          (Header("joint_blocks.0.context_block.attn.qkv.weight", 0, "joint_blocks", 38),),
          aliases="sd3.5", batches_cfg=True),
    Model("flux1", "Flux.1-Dev (Kontext, Krea)", flux1_calls, _picture(256),
          20, 1, BF16_FIRST, Bulk(6.46, 4248), FileName(r"flux|kontext", 3),
          (Header("vector_in.in_layer.weight", 3072, "single_blocks", 38),),
          aliases="flux flux-dev flux1-dev flux-krea flux1-krea flux-fill flux1-fill", popular_rank=11, takes_refs=True,
          variants=(Variant("flux-kontext flux1-kontext kontext", refs=1),
                    Variant("flux-schnell flux1-schnell", steps=4))),
    Model("flux2", "Flux.2-Dev", flux2_calls(48, 8, 48), _picture(512),
          20, 1, BF16_FIRST, Bulk(27.49, 3117), FileName(r"flux_?2(?![0-9])", 2), _flux2_header(48),
          popular_rank=13, pixel_step=16, takes_refs=True),
    Model("flux2-klein-9b", "Flux.2-Dev (Klein 9B)", flux2_calls(32, 8, 24), _picture(512),
          20, 5, BF16_FIRST, Bulk(6.99, 2085), FileName(r"klein.*9b|9b.*klein"), _flux2_header(24),
          aliases="klein-9b", popular_rank=12, pixel_step=16, takes_refs=True),
    Model("flux2-klein-4b", "Flux.2 Klein 4B", flux2_calls(24, 5, 20), _picture(512),
          20, 5, BF16_FIRST, Bulk(3.07, 1586), FileName(r"^(?!.*9b).*(klein.*4b|4b.*klein)"), _flux2_header(20),
          aliases="klein-4b", popular_rank=14, pixel_step=16, takes_refs=True),
    Model("z-image", "Z-Image (Turbo)", z_image_calls, _picture(32),
          8, 1, BF16_FIRST, Bulk(5.66, 3163), FileName(r"z_?image|zit"),
          (Header("cap_embedder.1.weight", 3840, "layers", 30),),
          aliases="zit", popular_rank=4),
    Model("qwen-image", "Qwen-Image-2512", qwen_calls, _picture(89, side=1328),
          50, 4, BF16_ONLY, Bulk(6.80, 9095), FileName(r"qwen_?image|qwen_rapid", 2),
          (Header("txt_norm.weight", 3584, "transformer_blocks", 60),),
          aliases="qwen", takes_refs=True, picture_text=lambda size: QWEN_PICTURE_TEXT, controlnets=_QWEN_CONTROLNETS),
    Model("qwen-image-edit", "Qwen-Image-Edit-2511", qwen_calls, Workload(1024, 1024, text=220, refs=(MEGAPIXEL,)),
          40, 4, BF16_ONLY, Bulk(6.80, 9133), FileName(r"(qwen|firered).*edit", 2),
          (Header("txt_norm.weight", 3584, "transformer_blocks", 60, needs_name=True),),
          aliases="qwen-edit qwen-image-edit-2509", popular_rank=7, takes_refs=True,
          picture_text=lambda size: QWEN_PICTURE_TEXT, controlnets=_QWEN_CONTROLNETS),
    Model("ernie-image", "ERNIE-Image (Turbo)", ernie_calls, _picture(256),
          20, 4, BF16_ONLY, Bulk(7.85, 2745), FileName(r"ernie_?image", 3),
          (Header("layers.0.mlp.linear_fc2.weight", 0, "layers", 36),),
          pixel_step=16, patchable=False),
    Model("anima", "Anima", anima_calls, _picture(512),
          30, 4, BF16_FIRST, Bulk(1.66, 4078), FileName(r"anima", 6),
          (Header("llm_adapter.blocks.0.cross_attn.q_proj.weight", 0, "blocks", 28),),
          batches_cfg=True),
    Model("qwen-image-2.1", "Qwen-Image-2.1", qwen21_calls, _picture(256),
          25, 1, BF16_ONLY, Bulk(6.98, 2100), FileName(r"qwen_?image_?(edit_?)?2_?1(?![0-9])"),
          (Header("txt_in.text_norm.weight", 0, "transformer_blocks", 32),),
          popular_rank=2, pixel_step=16, observed=False, takes_refs=True),
    Model("krea2", "Krea 2", krea_calls, _picture(256),
          8, 1, BF16_FIRST, Bulk(12.29, 3558), FileName(r"krea_?2(?![0-9])", 2),
          (Header("txtfusion.projector.weight", 0, "blocks", 28),),
          popular_rank=6, takes_refs=True, refs_need_method=True),
    Model("flux3-klein", "FLUX 3 Klein", flux3_calls, _picture(320),
          50, 3.5, BF16_FIRST, Bulk(4.00, 2100), FileName(r"flux_?3.*klein"),
          (Header("emb_in.image.weight", 3072, "single_blocks", 28),),
          popular_rank=15, pixel_step=16, observed=False, takes_refs=True),
    Model("hidream-i1", "HiDream-I1", hidream_calls, _picture(128),
          28, 1, BF16_ONLY, Bulk(7.58, 9207), FileName(r"hi_?dream", 2),
          (Header("caption_projection.0.linear.weight", 0, "single_stream_blocks", 32),),
          aliases="hidream"),
    Model("chroma1", "Chroma1", flux1_calls, _picture(128),
          26, 3.5, BF16_FIRST, Bulk(6.48, 4158), FileName(r"chroma", 2),
          (Header("distilled_guidance_layer.in_proj.weight", 0, "single_blocks", 38),),
          aliases="chroma chroma1-hd"),
)
# fmt: on

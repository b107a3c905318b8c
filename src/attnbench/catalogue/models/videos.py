"""The models that make video or sound: the attention calls of one forward pass, and the record of each."""

import dataclasses

from .record import (
    BF16_ONLY,
    FP16_FIRST,
    Bulk,
    FileName,
    Formula,
    Header,
    Model,
    ModelCall,
    Size,
    Variant,
    Workload,
    ceil_div,
    cell_count,
    patch_count,
    round_up,
    self_and_cross,
    self_attention,
    two_streams,
)

_SIGLIP_TOKENS = 729


def _latent_frames(w: Workload, step: int = 4) -> int:
    return (w.frames - 1) // step + 1


def _ltx_self_attention(w: Workload, head_dim: int, blocks: int) -> list[ModelCall]:
    guides = cell_count(w.refs, 32)
    video = _latent_frames(w, 8) * cell_count([w.size], 32) + guides
    whole = self_attention("self", 32, blocks, video, "NHD", head_dim)
    if not (guides and w.soft_refs):
        return [whole]
    masked = dataclasses.replace(whole, masked=True, low_precision=False)
    return [
        dataclasses.replace(masked, q_len=video - guides, mask_per_key=True),
        dataclasses.replace(masked, role="self-guide", q_len=guides),
    ]


def ltxv_calls(head_dim: int, blocks: int) -> Formula:
    def calls(w: Workload) -> list[ModelCall]:
        own, text = _ltx_self_attention(w, head_dim, blocks), max(128, w.text)
        return [*own, ModelCall("cross", 32, head_dim, blocks, own[0].kv_len, text, "NHD", True, mask_per_key=True)]

    return calls


def ltx_calls(w: Workload) -> list[ModelCall]:
    own = _ltx_self_attention(w, 128, 48)
    video, audio = own[0].kv_len, max(1, round(w.frames / w.fps * 25))
    text = round_up(max(1024, w.text), 128)
    return [
        *own,
        ModelCall("cross", 32, 128, 48, video, text, "NHD"),
        ModelCall("audio-self", 32, 64, 48, audio, audio, "NHD"),
        ModelCall("audio-cross", 32, 64, 48, audio, text, "NHD"),
        ModelCall("audio-to-video", 32, 64, 48, video, audio, "NHD"),
        ModelCall("video-to-audio", 32, 64, 48, audio, video, "NHD"),
    ]


def wan_calls(heads: int, blocks: int, latent: int = 8) -> Formula:
    def calls(w: Workload) -> list[ModelCall]:
        video = _latent_frames(w) * patch_count([w.size], latent) + patch_count(w.refs, latent)
        found = self_and_cross("", heads, 128, blocks, video, w.text)
        if w.vision:
            found.append(ModelCall("cross-image", heads, 128, blocks, video, w.vision, "NHD", low_precision=False))
        return found

    return calls


def wan_animate_calls(w: Workload) -> list[ModelCall]:
    """It always has one reference, and takes the text for a missing picture. A face's tiny calls are left out."""
    return wan_calls(40, 40)(dataclasses.replace(w, refs=(w.size,), vision=w.vision or w.text))


def hunyuan1_calls(w: Workload) -> list[ModelCall]:
    joint = two_streams(24, 20, 40, 7, _latent_frames(w) * patch_count([w.size]) + w.text)
    return [self_attention("text", 24, 2, w.text, "HND:fused3/fused3/fused3"), *joint]


def hunyuan_calls(w: Workload) -> list[ModelCall]:
    return [
        self_attention("text", 16, 2, w.text, "HND:fused3/fused3/fused3"),
        self_attention("joint", 16, 54, _latent_frames(w) * cell_count([w.size]) + w.text + w.vision, "HND"),
    ]


def minimax_calls(w: Workload) -> list[ModelCall]:
    video = (5 * ((w.frames - 5) // 17) + 2) * cell_count([w.size], 32)
    length = video + cell_count(w.refs, 32) + 2 * round(40 * w.frames / 24) + w.text
    return [self_attention("joint", 56, 50, length, "HND:fused3/fused3/nhd")]


def minimax_picture_text(size: Size) -> int:
    return cell_count([size], 32) + 8


def ace_calls(heads: int, blocks: int) -> Formula:
    def calls(w: Workload) -> list[ModelCall]:
        latent, layout = round(25 * w.seconds), "HND:nhd/nhd/nhd"
        audio = ceil_div(latent, 2)
        lyrics = max(1, w.text - 74)  # the text is a caption of 74 tokens, then the lyrics
        found = [
            self_attention("lyric-encoder", 16, 8, lyrics, layout),
            self_attention("timbre-encoder", 16, 4, latent, layout),
            ModelCall("self-window", heads, 128, blocks // 2, audio, audio, layout, masked=True),
            ModelCall("cross", heads, 128, blocks, audio, w.text + 1, layout),
            self_attention("self", heads, blocks // 2, audio, layout),
        ]
        return [dataclasses.replace(call, kv_heads=8) for call in found]

    return calls


def _wan_header(width: int, blocks: int, needs_name: bool = False) -> Header:
    return Header("head.modulation", width, "blocks", blocks, is_vague=True, needs_name=needs_name)


def _ace_header(blocks: int) -> tuple[Header]:
    return (Header("encoder.lyric_encoder.layers.0.input_layernorm.weight", 0, "decoder.layers", blocks),)


_WAN_CLIP = Workload(832, 480, 81, text=512)
_SONG = Workload(seconds=120, text=400)
_CLIP_VISION_TOKENS = 257


# fmt: off
def _ltx(model_id: str, file_name: str, popular_rank: int = 0, is_usual: bool = False) -> Model:
    return Model(model_id, model_id.upper(), ltx_calls, Workload(1280, 720, 126, text=1024),
                 11, 1, BF16_ONLY, Bulk(13.07, 22518), FileName(file_name),
                 (Header("audio_adaln_single.linear.weight", 0, "transformer_blocks", 48, needs_name=not is_usual),),
                 popular_rank=popular_rank, pixel_step=32, frame_step=8, half_size_steps=8, takes_refs=True)


def _ltxv(size: str, head_dim: int, blocks: int, bulk: Bulk) -> Model:
    return Model(f"ltxv-{size}", f"LTXV 0.9 {size.upper()}", ltxv_calls(head_dim, blocks),
                 Workload(768, 512, 97, text=128), 30, 3, BF16_ONLY, bulk,
                 FileName(rf"ltx_?v(ideo)?.*(?<![0-9]){size}"),
                 (Header("adaln_single.linear.weight", 32 * head_dim, "transformer_blocks", blocks, is_vague=True),),
                 pixel_step=32, frame_step=8, takes_refs=True)


VIDEO_MODELS = (
    _ltx("ltx-2", r"ltx_?2(?![0-9b]|_[0-9]_)"),
    _ltx("ltx-2.3", r"ltx_?2_?3(?![0-9b])", popular_rank=3, is_usual=True),
    _ltx("ltx-2.5", r"ltx_?2_?5(?![0-9b])", popular_rank=8),
    _ltxv("2b", 64, 28, Bulk(1.65, 3487)),
    _ltxv("13b", 128, 48, Bulk(11.32, 5887)),
    Model("wan2.1", "Wan2.1 14B", wan_calls(40, 40), _WAN_CLIP,
          20, 6, FP16_FIRST, Bulk(11.99, 4747), FileName(r"wan_?2_?1.*14b", 3),
          (Header("img_emb.proj.3.bias", 5120, "blocks", 40), _wan_header(5120, 40, needs_name=True)),
          aliases="wan2.1-t2v", vision_tokens=_CLIP_VISION_TOKENS,
          variants=(Variant("wan2.1-i2v", sees_start_image=True),)),
    Model("wan2.1-1.3b", "Wan2.1 1.3B", wan_calls(12, 30), _WAN_CLIP,
          30, 6, FP16_FIRST, Bulk(1.25, 3597), FileName(r"wan.*1_?3b", 2), (_wan_header(1536, 30),),
          vision_tokens=_CLIP_VISION_TOKENS, variants=(Variant("wan2.1-1.3b-i2v", sees_start_image=True),)),
    Model("wan2.1-vace", "Wan2.1 VACE 14B", wan_calls(40, 40 + 8), _WAN_CLIP,
          20, 6, FP16_FIRST, Bulk(14.62, 5677), FileName(r"vace.*14b|14b.*vace", 2),
          (Header("vace_patch_embedding.weight", 5120, "vace_blocks", 8),),
          aliases="vace wan-vace", takes_refs=True),
    Model("wan2.1-vace-1.3b", "Wan2.1 VACE 1.3B", wan_calls(12, 30 + 15), _WAN_CLIP,
          20, 6, FP16_FIRST, Bulk(1.92, 5377), FileName(r"vace.*1_?3b|1_?3b.*vace", 2),
          (Header("vace_patch_embedding.weight", 1536, "vace_blocks", 15),),
          takes_refs=True),
    Model("wan2.2", "Wan2.2", wan_calls(40, 40), Workload(640, 640, 81, text=512),
          20, 3.5, FP16_FIRST, Bulk(11.99, 4747), FileName(r"wan_?2_?2", 3), (_wan_header(5120, 40),),
          aliases="wan2.2-14b wan2.2-t2v wan2.2-i2v", popular_rank=5),
    Model("wan2.2-5b", "Wan2.2 5B", wan_calls(24, 30, 16), Workload(1280, 704, 121, text=512),
          20, 5, FP16_FIRST, Bulk(4.35, 3597), FileName(r"^(?!.*(vace|1_?3b)).*(?<![a-z])wan.*((?<![0-9])5b|ti2v)", 2),
          (_wan_header(3072, 30),),
          pixel_step=16),
    Model("wan2.2-animate", "Wan2.2 Animate", wan_animate_calls,
          Workload(832, 480, 77, text=512, vision=_CLIP_VISION_TOKENS),
          6, 1, FP16_FIRST, Bulk(12.00, 5959), FileName(r"wan_?2_?2.*animate", -2),
          (Header("pose_patch_embedding.weight", 5120, "face_adapter.fuser_blocks", 8),),
          aliases="wan-animate", takes_refs=True, vision_tokens=_CLIP_VISION_TOKENS),
    Model("hunyuanvideo-1", "HunyuanVideo 1", hunyuan1_calls, Workload(848, 480, 73, text=77),
          20, 1, BF16_ONLY, Bulk(6.80, 4558), FileName(r"(hunyuan|hy)_?video", 2),
          (Header("txt_in.individual_token_refiner.blocks.0.norm1.weight", 3072, "single_blocks", 40),)),
    Model("hunyuanvideo-1.5", "HunyuanVideo-1.5", hunyuan_calls, Workload(1280, 720, 121, text=77),
          20, 6, FP16_FIRST, Bulk(2.72, 6658), FileName(r"hunyuan_?video_?1_?5"),
          (Header("txt_in.individual_token_refiner.blocks.0.norm1.weight", 0, "double_blocks", 54),),
          aliases="hunyuan-1.5", pixel_step=16, vision_tokens=_SIGLIP_TOKENS,
          variants=(Variant("hunyuanvideo-1.5-i2v", sees_start_image=True),)),
    Model("ace-step-1.5", "ACE-Step-1.5", ace_calls(16, 24), _SONG,
          8, 1, BF16_ONLY, Bulk(1.19, 5464), FileName(r"ace_?step.*1_?5"), _ace_header(24),
          low_precision=False, patchable=False),
    Model("ace-step-1.5-xl", "ACE-Step-1.5 XL", ace_calls(32, 32), _SONG,
          50, 7, BF16_ONLY, Bulk(2.45, 6724), FileName(r"ace_?step.*1_?5.*xl"), _ace_header(32),
          low_precision=False, patchable=False),
    Model("minimax-h3", "MiniMax H3", minimax_calls, Workload(864, 480, 124, text=256),
          20, 1, BF16_ONLY, Bulk(19.27, 5651), FileName(r"minimax_?h3|fasth3"),
          (Header("video_patch_proj.weight", 0, "blocks", 50),),
          aliases="h3", popular_rank=1, pixel_step=32, frame_step=17, first_frames=5, frames_round_up=True,
          takes_refs=True, picture_text=minimax_picture_text, takes_batch=False),
)
# fmt: on

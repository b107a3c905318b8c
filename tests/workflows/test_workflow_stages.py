"""What is read from a workflow, and the advice on it."""

import json

import numpy
import pytest
from safetensors.numpy import save_file

from attnbench.workflows.overrides import Overrides
from attnbench.workflows.reading import read_workflow
from small_workflows import PROMPT, api_workflow, ksampler, node, png_bytes
from support import ROOT, only_result

H100 = ROOT / "results" / "special" / "h100-80gb-hbm3-80_comfyui.json"
WAN = "wan2.2_i2v_high_noise_14B_fp8_scaled.safetensors"
CLIP = {"width": 832, "height": 480, "length": 81}
PROMPTS = {"positive": ["text", 0], "negative": ["text", 0]}
FROM_VIDEO_NODE = {"positive": ["latent", 0], "negative": ["latent", 1], "latent_image": ["latent", 2]}


@pytest.fixture
def read(cli, saved):
    return lambda workflow, *options: cli("advise", saved(workflow), "--dry-run", "--json", *options)


@pytest.fixture
def calls(saved):
    """Query and key lengths, and the calls of the whole generation, by role."""

    def planned(workflow, **options):
        reading = read_workflow(saved(workflow), Overrides(**options))
        assert reading.unknown == []
        cases = reading.generation(lambda model: "bf16").cases
        found = {}
        for case in cases:
            found.setdefault(case.label.partition("] ")[2].split()[0], []).append((case.seq, case.key_len, case.calls))
        return found

    return planned


def column(answer, *names):
    return [tuple(map(stage.get, names)) for stage in answer["stages"]]


def two_experts(**changes):
    def expert(**more):
        return ksampler("KSamplerAdvanced", cfg=3.5, **FROM_VIDEO_NODE | more)

    nodes = {
        "latent": node("WanImageToVideo", **PROMPTS, **CLIP, batch_size=1, start_image=["picture", 0]),
        "first": expert(start_at_step=0, end_at_step=5, return_with_leftover_noise="enable"),
        "sampler": expert(start_at_step=5, end_at_step=10000, latent_image=["first", 0]),
    }
    return api_workflow(WAN, **nodes | changes)


def ltx_in_two_sizes(**changes):
    def sampler(sigmas, latent):
        return node(
            "SamplerCustomAdvanced", guider=["guider", 0], sampler=["euler", 0], sigmas=sigmas, latent_image=latent
        )

    nodes = {
        "latent": node("EmptyLTXVLatentVideo", width=640, height=360, length=121, batch_size=1),
        "rate": node("LTXVConditioning", **PROMPTS, frame_rate=24.0),
        "guider": node("CFGGuider", model=["model", 0], positive=["rate", 0], negative=["rate", 1], cfg=1),
        "euler": node("KSamplerSelect", sampler_name="euler"),
        "sigmas": node("ManualSigmas", sigmas="1., 0.99, 0.9, .7, 0.4, 0.0"),
        "split": node("SplitSigmas", sigmas=["sigmas", 0], step=3),
        "first": sampler(["split", 0], ["latent", 0]),
        "upscaler": node("LatentUpscaleModelLoader", model_name="ltx-2.3-spatial-upscaler-x2-1.1.safetensors"),
        "larger": node("LTXVLatentUpsampler", samples=["first", 0], upscale_model=["upscaler", 0]),
        "sampler": sampler(["split", 1], ["larger", 0]),
    }
    return api_workflow("ltx-2.3-22b-dev-fp8.safetensors", **nodes | changes)


def kontext(**changes):
    nodes = {
        "scaled": node("FluxKontextImageScale", image=["picture", 0]),
        "latent": node("VAEEncode", pixels=["scaled", 0]),
        "ref": node("ReferenceLatent", conditioning=["text", 0], latent=["latent", 0]),
        "sampler": ksampler(positive=["ref", 0]),
    }
    return api_workflow(**nodes | changes)


def patched(kind, **inputs):
    return api_workflow(patch=node(kind, model=["model", 0], **inputs), sampler=ksampler(model=["patch", 0]))


def test_samplers_add_up_and_one_size_is_measured_once(read, calls):
    assert column(read(two_experts()), "model", "frames", "steps") == [("wan2.2", 81, 5), ("wan2.2", 81, 15)]
    assert calls(two_experts()) == {"self": [(32760, 32760, 40 * 40)], "cross": [(32760, 512, 40 * 40)]}


def test_a_latent_is_enlarged_in_whole_cells(read, calls):
    assert column(read(ltx_in_two_sizes()), "width", "height", "steps") == [(640, 360, 3), (1280, 704, 2)]
    found = calls(ltx_in_two_sizes())
    assert found["self"] == [(3520, 3520, 48 * 3), (14080, 14080, 48 * 2)] and found["audio-self"][0][0] == 126


def test_options_win_and_samplers_keep_their_proportions(read):
    answer = read(ltx_in_two_sizes(), "--size", "1920x1088", "--frames", 49, "--steps", 10, "--cfg", 3, "--batch", 2)
    assert column(answer, "width", "height", "frames", "steps", "cfg", "batch") == [
        (960, 544, 49, 6, 3, 2),
        (1920, 1088, 49, 4, 3, 2),
    ]
    assert column(read(api_workflow(), "--model", "pony"), "model") == [("sdxl",)]


def test_an_option_supplies_what_cannot_be_read(read):
    latent = node("EmptyLTXVLatentVideo", width=["slider", 0], height=["slider", 1], length=121)
    workflow = ltx_in_two_sizes(latent=latent, slider=node("SizeSlider"))
    assert column(read(workflow), "width", "frames", "assumed") == [(w, 121, ["width", "height"]) for w in (640, 1280)]
    assert read(workflow)["unknown"] == [
        "The size is assumed: it comes from SizeSlider (node slider), which attnbench cannot read. --size WxH sets it."
    ]
    answer = read(workflow, "--size", "1280x704")
    assert column(answer, "width", "height") == [(640, 352), (1280, 704)] and answer["unknown"] == []


def test_an_option_that_supplies_one_sampler_leaves_the_others(read):
    workflow = two_experts(odd=node("StepCounter"))
    workflow["first"]["inputs"]["cfg"] = ["odd", 0]
    assert column(read(workflow, "--cfg", 1), "cfg") == [(1,), (3.5,)]


def test_switches_and_arithmetic(read):
    def switched(is_on):
        return api_workflow(
            on=node("PrimitiveBoolean", value=is_on),
            sides=node("ResolutionSelector", aspect_ratio="16:9 (Widescreen)", megapixels=0.4, multiple=32),
            half=node("ComfyMathExpression", expression="a / 2", values__a=["sides", 0]),
            width=node("ComfySwitchNode", switch=["on", 0], on_false=["sides", 0], on_true=["half", 1]),
            latent=node("EmptyLatentImage", width=["width", 0], height=["sides", 1]),
            second=ksampler(steps=4, latent_image=["sampler", 0]),
            result=node("ComfySwitchNode", switch=["on", 0], on_false=["sampler", 0], on_true=["second", 0]),
            decode=node("VAEDecode", samples=["result", 0]),
        )

    assert column(read(switched(False)), "width", "height", "steps") == [(864, 480, 20)]
    assert column(read(switched(True)), "width", "height", "steps") == [(432, 480, 20), (432, 480, 4)]
    doubtful = read(switched(True) | {"on": node("CoinToss")})
    assert any("whether it runs" in text for text in doubtful["unknown"])


def test_an_empty_latent_is_fitted_to_the_models_cells(read):
    workflow = api_workflow("flux2_dev.safetensors", latent=node("EmptyLatentImage", width=1368, height=768))
    assert column(read(workflow), "width") == [(1376,)]


def test_an_inputs_size_comes_from_its_file_or_the_option(read, calls, tmp_path):
    assert ["--input-size" in text and "cat.png" in text for text in read(kontext())["unknown"]] == [True] * 2
    (tmp_path / "input").mkdir()
    (tmp_path / "input" / "cat.png").write_bytes(png_bytes(300, 200))
    assert column(read(kontext()), "width", "height", "refs") == [(1248, 832, 1)]
    assert calls(kontext(), input_size=(500, 500))["joint-double"] == [(8448, 8448, 19 * 20)]
    assert calls(kontext(), refs=3)["joint-double"][0][0] == 2 * 4056 + 2 * 4096 + 256


def test_a_workflow_cannot_point_outside_the_folders(read, tmp_path):
    (tmp_path / "input").mkdir()
    (tmp_path / "cat.png").write_bytes(png_bytes())
    for name in ("../cat.png", str(tmp_path / "cat.png")):
        assert "not found" in read(kontext(picture=node("LoadImage", image=name)))["unknown"][0]


def test_a_negative_pass_without_the_reference_is_shorter(calls):
    workflow = kontext(sampler=ksampler(positive=["ref", 0], cfg=2.5))
    assert calls(workflow, input_size=(64, 64))["joint-double"] == [(8448, 8448, 380), (4352, 4352, 380)]


@pytest.mark.parametrize(("with_vae", "tokens"), [(True, 3072 + 2 * 4096 + 416), (False, 3072 + 416)])
def test_qwens_edit_node(calls, with_vae, tokens):
    pictures = {"image1": ["picture", 0], "image3": ["picture", 0]} | ({"vae": ["vae", 0]} if with_vae else {})
    text = node("TextEncodeQwenImageEditPlus", clip=["clip", 0], prompt=PROMPT, **pictures)
    workflow = api_workflow("qwen_image_edit_2511_bf16.safetensors", text=text)
    assert calls(workflow, input_size=(300, 300))["joint"] == [(tokens, tokens, 60 * 20)]


def test_minimax_keyframes_follow_the_size_and_references_do_not(calls):
    def minimax(kind, **pictures):
        latent = node(kind, prompt=PROMPT, width=864, height=480, length=110, **pictures)
        sampler = ksampler(positive=["latent", 0], latent_image=["latent", 1])
        return api_workflow("minimax_h3_fl2va.safetensors", latent=latent, sampler=sampler)

    keyframes = minimax("MiniMaxH3ImageToVideo", first_frame=["picture", 0], last_frame=["picture", 0])
    assert calls(keyframes)["joint"][0][0] == 15655 + 2 * 405 + 2 * 413
    assert calls(keyframes, size=(640, 640), text=256)["joint"][0][0] == (37 + 2) * 400 + 414 + 256
    references = minimax("MiniMaxH3ReferenceToVideo", ref_image_size="match", ref_images__ref_image_0=["picture", 0])
    assert calls(references, input_size=(2000, 2000), text=256)["joint"][0][0] == 15655 + 400
    assert calls(references, input_size=(320, 320), text=256)["joint"][0][0] == 15655 + 100


def test_wan_variants(calls):
    def wan(checkpoint, kind, **inputs):
        latent = node(kind, **PROMPTS, **CLIP, **inputs)
        return api_workflow(checkpoint, latent=latent, sampler=ksampler(**FROM_VIDEO_NODE))

    seen = {"clip_vision_output": ["picture", 0]}
    assert calls(wan("wan2.1_i2v_480p_14B.safetensors", "WanImageToVideo", **seen))["cross-image"] == [
        (32760, 257, 800)
    ]
    assert "cross-image" not in calls(wan(WAN, "WanImageToVideo", **seen))
    vace = wan("wan2.1_vace_1.3B_fp16.safetensors", "WanVaceToVideo", reference_image=["picture", 0])
    assert calls(vace)["self"] == [(34320, 34320, 45 * 20)]


@pytest.mark.parametrize(("strength", "gains"), [(1.0, True), (0.7, False)])
def test_a_weakened_ltx_guide_keeps_sage_from_self_attention(saved, strength, gains):
    guide = node("LTXVAddGuide", **PROMPTS, latent=["latent", 0], image=["picture", 0], strength=strength)
    workflow = ltx_in_two_sizes(guide=guide, sampler=ksampler(latent_image=["guide", 2]))
    first = read_workflow(saved(workflow), Overrides()).generation(lambda model: "bf16").cases[0]
    assert (first.key_len, first.low_precision, bool(first.mask)) == (17 * 220, gains, not gains)


def test_a_controlnet_adds_calls_for_its_share_of_the_steps(read, calls):
    def controlled(checkpoint, name="control_v11p_canny.pth"):
        control = node("ControlNetApplyAdvanced", **PROMPTS, control_net=["net", 0], strength=1, end_percent=0.5)
        net, sampler = node("ControlNetLoader", control_net_name=name), ksampler(positive=["control", 0], cfg=7)
        return api_workflow(checkpoint, net=net, control=control, sampler=sampler)

    assert calls(controlled("ponyDiffusionV6XL.safetensors"))["control-self-low"] == [(768, 768, 15 * 40)]
    for workflow in (controlled("flux1-dev.gguf"), controlled("sd_xl_base.safetensors", "t2i-adapter_xl.safetensors")):
        assert read(workflow)["unknown"][0].startswith("The ControlNet")


@pytest.mark.parametrize(
    ("name", "passes"), [("euler", 20), ("heun", 39), ("euler_ancestral_cfg_pp", 40), ("seeds_3", 58)]
)
def test_some_samplers_make_more_passes(calls, name, passes):
    assert calls(api_workflow(sampler=ksampler(sampler_name=name)))["joint-double"][0][2] == 19 * passes


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (patched("EasyCache"), "EasyCache (node patch) may change the work"),
        (patched("BlockSparseAttention"), "skips most of attention"),
        (api_workflow(sampler=ksampler(sampler_name="res_2s")), "more than once a step"),
        (api_workflow(face=node("FaceDetailer", model=["model", 0], **PROMPTS)), "FaceDetailer (node face)"),
        (api_workflow(text=node("ConditioningCombine")), "ConditioningCombine (node text)"),
        (
            two_experts(
                one=node("WanVaceToVideo", **PROMPTS), latent=node("WanVaceToVideo", positive=["one", 0], **CLIP)
            ),
            "A second VACE input",
        ),
        (api_workflow(clip=node("StartLoop")), "several times"),
        (api_workflow("mochi_preview.safetensors"), "Give --model NAME"),
        (api_workflow(sampler=node("WanVideoSampler")), "No sampler"),
        (api_workflow(sampler=ksampler(steps=["text", 0])), "--steps N sets it"),
        (api_workflow(sampler=ksampler(cfg=PROMPT)), "--cfg X sets it"),
        (api_workflow(latent=node("EmptyLatentImage", width=8, height=8)), "each side must be"),
        (kontext(scaled=node("RemoveBackground", image=["picture", 0])), "The size of a reference image is assumed"),
    ],
)
def test_what_is_not_read_or_modelled_is_named(read, workflow, message):
    unknown = " ".join(read(workflow, "--input-size", "64x64")["unknown"])
    assert message in unknown and PROMPT not in unknown


def test_loras_and_gguf_change_nothing(read):
    gguf = node("UnetLoaderGGUF", unet_name="FLUX1\\flux1-dev-Q4_K_S.gguf")
    assert read(patched("Power Lora Loader (rgthree)") | {"model": gguf}) == read(api_workflow())
    assert read(api_workflow())["unknown"] == []


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("v1-5-pruned-emaonly-fp16.safetensors", "sd15"),
        ("juggernautXL_v9.safetensors", "sdxl"),
        ("Illustrious\\someMix_v3.safetensors", "sdxl"),
        ("anima_pencil-XL-v5.safetensors", "sdxl"),
        ("sd_xl_refiner_1.0.safetensors", "sdxl-refiner"),
        ("flux1-krea-dev.safetensors", "flux1"),
        ("flux/flux-2-klein-base-4b-fp8.safetensors", "flux2-klein-4b"),
        ("qwen_image_2512_fp8.safetensors", "qwen-image"),
        ("qwen_image_2.1_int8_convrot.safetensors", "qwen-image-2.1"),
        ("Qwen-Image-Edit-2509-Q4_0.gguf", "qwen-image-edit"),
        ("Wan2.2-I2V-A14B-HighNoise-Q5_K_M.gguf", "wan2.2"),
        ("Wan2_1-T2V-1_3B_bf16.safetensors", "wan2.1-1.3b"),
        ("wan2.2_ti2v_5B_fp16.safetensors", "wan2.2-5b"),
        ("flux/Chroma1-HD.gguf", "chroma1"),
        ("ltx-video-2b-v0.9.5.safetensors", "ltxv-2b"),
        ("ltxv-13b-0.9.8-distilled.safetensors", "ltxv-13b"),
        ("Wan2_2-Animate-14B_fp8.safetensors", "wan2.2-animate"),
        ("hunyuan_video_720_cfgdistill.safetensors", "hunyuanvideo-1"),
        ("hunyuanvideo1.5_720p_t2v.safetensors", "hunyuanvideo-1.5"),
        ("ltx-2-19b-dev.safetensors", "ltx-2"),
        ("ltx-2.5-22b-distilled.safetensors", "ltx-2.5"),
        *((name, None) for name in ("ltx-2.7-22b.gguf", "ltxv_mix.gguf", "wan2.6_14B.gguf", "wan2.1_t2v.gguf")),
        *((name, None) for name in ("swan22.safetensors", "influx_v2.safetensors")),
        *((name, None) for name in ("chroma-radiance.gguf", "qwen_image_layered.gguf", "wan_animate_2.gguf")),
        *((name, None) for name in ("hidream_e1_full.gguf", "hunyuan3d-dit.gguf", "hunyuanvideo_foley.gguf")),
    ],
)
def test_a_model_by_its_files_name(read, name, model):
    assert column(read(api_workflow(name)), "model") == [(model,)]


@pytest.fixture
def comfyui_with(tmp_path):
    """A ComfyUI with a checkpoint of Wan's form."""

    def make(name, width=5120, blocks=40, **more):
        folder = tmp_path / "elsewhere" / "ComfyUI"
        for part in ("comfy", "models/diffusion_models"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "comfy" / "ops.py").touch()
        (folder / "comfyui_version.py").write_text('__version__ = "0.45.1"')
        tensors = {f"blocks.{block}.modulation": numpy.zeros(1) for block in range(blocks)} | more
        tensors["head.modulation"] = numpy.zeros((1, 2, width))
        save_file(
            {f"model.diffusion_model.{k}": v for k, v in tensors.items()}, folder / "models/diffusion_models" / name
        )
        return "--comfyui", folder

    return make


def test_the_header_wins_over_the_name(read, comfyui_with):
    assert column(read(two_experts(), *comfyui_with(WAN, 1536, 30)), "model")[0] == ("wan2.1-1.3b",)
    for options in ({"blocks": 32}, {"audio_proj.weight": numpy.zeros(1)}):
        assert "by its header" in read(two_experts(), *comfyui_with(WAN, **options))["unknown"][0]
    phantom = "Wan2.1_Phantom_14B.safetensors"  # it has Wan's tensors, and more tokens
    assert column(read(api_workflow(phantom), *comfyui_with(phantom)), "model") == [(None,)]
    option, folder = comfyui_with(WAN)
    (folder / "models" / "diffusion_models" / WAN).write_bytes(b"half a download")
    assert column(read(two_experts(), option, folder), "model")[0] == ("wan2.2",)


def test_a_checkpoint_that_names_its_own_kernel(cli, saved, comfyui_with):
    def advice(**tensors):
        return " ".join(
            cli("advise", saved(two_experts()), "--from", H100, "--verbose", *comfyui_with(WAN, **tensors)).split()
        )

    config = numpy.frombuffer(b'{"attention": "comfy_kitchen_int8"}', numpy.uint8)
    out = advice(**{"blocks.0.self_attn.comfy_attention.config": config})
    assert "by its header. It names its own kernel: comfy_kitchen_int8" in out and "No flag changes those" in out
    assert "Startup Args" not in out and "python main.py" not in out and "Add the node" in out
    assert "own kernel" not in advice()


def test_what_was_read_comes_before_the_answer(cli, saved):
    workflow = patched("PathchSageAttentionKJ", sage_attention="auto")
    workflow["cache"], workflow["patch"]["inputs"]["model"] = node("TeaCache", model=["model", 0]), ["cache", 0]
    out = " ".join(cli("advise", saved(workflow), "--from", H100, "--verbose").split())
    parts = (
        "KSampler (node sampler): flux1, 1024x768, 20 steps, CFG 1",
        "Attention node: PathchSageAttentionKJ (node patch), set to auto",
        "this answer is not whole. TeaCache (node cache)",
        "No flag reaches this model",
        "Prompts are not read",
    )
    assert sorted(parts, key=out.index) == list(parts) and PROMPT not in out
    assert "Attention node" not in cli("shapes", saved(patched("PathchSageAttentionKJ", sage_attention="disabled")))


def test_a_workflow_gets_the_same_answer_as_its_model(cli, saved, advise):
    same = ("wan2.2", "--size", "832x480", "--frames", 81)
    answer, options = advise(H100, saved(two_experts()))
    assert options == advise(H100, *same)[1] and answer["unknown"] == [] and len(answer["stages"]) == 2
    assert cli("shapes", saved(two_experts()), "--json") == cli("shapes", *same, "--json")


def test_there_is_no_advice_while_the_model_is_not_known(cli, saved):
    for command in (("advise", "--from", H100), ("shapes",)):
        error = cli(*command, saved(api_workflow("mochi_preview.safetensors")), status=2)
        assert "Give --model NAME" in " ".join(error.split()) and "Attention Capture" in error
    assert "no use for --frames" in cli("advise", saved(api_workflow()), "--frames", 81, status=2)


@pytest.mark.parametrize("checkpoint", ["ltx-2.3.safetensors", "acestep_v1.5_turbo.safetensors"])
def test_masked_and_grouped_calls_can_be_measured(cli, saved, checkpoint):
    video = node("EmptyLTXVLatentVideo", width=128, height=96, length=9, batch_size=2)
    guided = node("LTXVAddGuide", **PROMPTS, latent=["video", 0], image=["picture", 0], strength=0.5)
    sound = node("EmptyAceStep1.5LatentAudio", seconds=2.0)
    sampler = ksampler(latent_image=["guided", 2] if "ltx" in checkpoint else ["latent", 0])
    workflow = api_workflow(checkpoint, video=video, guided=guided, latent=sound, sampler=sampler)
    answer = cli("advise", saved(workflow), "--backends", "sdpa", "--iters", 1, "--dtype", "fp32", "--json")
    assert answer["best"] == "sdpa" and answer["unknown"] == []


def test_a_workflow_is_measured_and_its_prompt_is_not_saved(cli, saved, tmp_path):
    workflow = api_workflow("sd15.safetensors", latent=node("EmptyLatentImage", width=64, height=64, batch_size=2))
    (tmp_path / "out").mkdir()
    answer = cli("advise", saved(workflow), "--backends", "sdpa", "--iters", 2, "--out", "out", "--json")
    result = only_result(tmp_path / "out")
    assert answer["best"] == "sdpa" and PROMPT not in json.dumps([answer, result])
    assert {(row["batch"], row["head_dim"], row["sdpa"]["status"]) for row in result["configs"]} == {
        (2, head_dim, "ok") for head_dim in (40, 80, 160)
    }


def test_a_workflow_that_has_attention_auto_is_not_told_to_add_or_bypass_it(cli, saved):
    out = cli("advise", saved(patched("AttentionAuto", quality="balanced")), "--from", H100)
    assert "This workflow has Attention Auto" in out and "custom_nodes" not in out and "bypass" not in out


def test_a_compiled_model_is_not_sent_to_attention_auto(advise, saved):
    assert advise(H100, saved(patched("ModelSamplingFlux")))[0]["with_node"]
    assert advise(H100, saved(patched("TorchCompileModel")))[0]["with_node"] is None


def test_a_workflow_with_many_cautions_still_gets_a_short_answer(cli, saved):
    workflow = patched("PathchSageAttentionKJ", sage_attention="auto")
    workflow["cache"], workflow["patch"]["inputs"]["model"] = node("TeaCache", model=["model", 0]), ["cache", 0]
    out = cli("advise", saved(workflow), "--from", H100, "--max-vram", 6)
    assert len(out.split()) <= 150 and "this answer is not whole" in out and "keeps it out: set it to disabled" in out

"""Workflows with nodes that have no rule: what is read, what is assumed, and which widget decides."""

import json

import numpy
import pytest
from safetensors.numpy import save_file

from attnbench.catalogue.comfyui.widgets import MENUS
from attnbench.cli import main
from small_workflows import PROMPT, Canvas, api_workflow, ksampler, node, wan_wrapper
from support import ROOT

FAULTS, H100 = ROOT / "tests" / "data" / "faults", ROOT / "results" / "h100-80gb-hbm3-80.json"
PROMPTS = {"positive": ["text", 0], "negative": ["text", 0]}
SIZE = ["width", "height"]


@pytest.fixture
def stages(cli, saved):
    def read(workflow, *names):
        answer = cli("advise", saved(workflow), "--dry-run", "--json")
        assert PROMPT not in json.dumps(answer)
        return [tuple(map(stage.get, names)) for stage in answer["stages"]]

    return read


@pytest.fixture
def said(cli, saved):
    return lambda workflow, *options: " ".join(cli("advise", saved(workflow), "--from", H100, *options).split())


def test_a_model_and_a_latent_are_followed_through_nodes_that_pass_them_on(stages):
    workflow = api_workflow(
        patch=node("SomePatch", model=["model", 0], amount=3),
        blend=node("SomeNoiseInjector", samples=["latent", 0]),
        sampler=ksampler("SomeSampler", model=["patch", 0], latent_image=["blend", 0], steps=9, cfg=2.0),
    )
    assert stages(workflow, "model", *SIZE, "steps", "cfg", "assumed") == [("flux1", 1024, 768, 9, 2, [])]


@pytest.mark.parametrize(("most", "steps"), [(-1, 20), (5, 5)])
def test_a_sampler_that_runs_a_part_of_its_steps(stages, most, steps):
    assert stages(api_workflow(sampler=ksampler("ClownsharKSampler_Beta", steps_to_run=most)), "steps") == [(steps,)]


def test_a_pipe_brings_all_that_its_loader_was_given(stages):
    workflow = {
        "1": node("easy fullLoader", ckpt_name="juggernautXL.safetensors", empty_latent_width=832, batch_size=2),
        "2": node("easy preSampling", pipe=["1", 0], steps=12, cfg=5.0, sampler_name="euler"),
        "3": node("easy kSampler", pipe=["2", 0]),
    }
    workflow["1"]["inputs"]["empty_latent_height"] = 1216
    assert stages(workflow, "model", *SIZE, "batch", "steps", "assumed") == [("sdxl", 832, 1216, 2, 12, [])]


@pytest.mark.parametrize(
    ("changes", "assumed"),
    [
        ({"big": node("SomeUpscaler", samples=["latent", 0]), "sampler": ksampler(latent_image=["big", 0])}, SIZE),
        ({"latent": node("SomeLatent", width=512, height=512, aspect_ratio="16:9")}, SIZE),
        ({"sampler": ksampler("SomeSampler", upscale_method="bicubic", factor=1.5)}, SIZE),
        ({"dice": node("RandomInt", value=3), "sampler": ksampler(steps=["dice", 0])}, ["steps"]),
        ({"sampler": ksampler(steps="randomize", cfg=20, sampler_name=6)}, ["steps", "cfg"]),
    ],
)
def test_what_a_node_may_have_changed_is_assumed(stages, changes, assumed):
    assert stages(api_workflow(**changes), "assumed") == [(assumed,)]


@pytest.mark.parametrize(
    ("widgets", "stage"),
    [
        (["Sample", 24, 6, "dpmpp_2m", "karras"], (24, 6, [])),
        (["Sample", 20, 4, 6, "dpmpp_2m", "karras"], (25, 6, ["steps"])),
        ([24, 6], (25, 7, ["steps", "cfg"])),
    ],
)
def test_widgets_without_names_are_read_only_where_they_are_ksamplers(stages, widgets, stage):
    canvas = Canvas().add_sampler()
    canvas.data["nodes"][3] |= {"type": "SomeSampler", "widgets_values": widgets}
    assert stages(canvas.data, "steps", "cfg", "assumed") == [stage]


@pytest.mark.parametrize(
    ("widgets", "stage"),
    [
        (["[]", 720, 480, 49, 1, 220], (720, 49, [])),
        ([720, 480, 49, 9], (720, 49, ["batch"])),
        ([720, 480, 50], (640, 81, [*SIZE, "frames", "batch"])),
    ],
)
def test_a_videos_size_is_read_from_its_usual_row(stages, widgets, stage):
    canvas = Canvas().add_sampler()
    canvas.data["nodes"][0]["widgets_values"] = ["wan2.2_14B.safetensors"]
    canvas.data["nodes"][2] |= {"type": "SomethingToVideo", "widgets_values": widgets}
    assert stages(canvas.data, "width", "frames", "assumed") == [stage]


def test_a_batch_without_a_name_is_not_taken_for_one(stages):
    canvas = Canvas().add_sampler(latent_image=(7, 0, "LATENT"))
    canvas.add(6, "PrimitiveInt", [640])
    canvas.add(7, "SomeLatent", [512, 512, 4], width=(6, 0, "INT", True), height=(6, 0, "INT", True))
    assert stages(canvas.data, "width", "assumed") == [(640, ["batch"])]


def test_a_link_wins_over_the_widget_of_a_wrappers_node(stages):
    canvas = Canvas()
    canvas.add(1, "WanVideoModelLoader", ["Wan2_1-T2V-14B.safetensors", "fp16", "disabled", "main_device", "sdpa"])
    canvas.add(2, "PrimitiveInt", [33])
    canvas.add(3, "WanVideoEmptyEmbeds", [832, 480, 81], num_frames=(2, 0, "INT", True))
    canvas.add(4, "WanVideoSampler", [6, 1], model=(1, 0, "WANVIDEOMODEL"), image_embeds=(3, 0, "WANVIDIMAGE_EMBEDS"))
    assert stages(canvas.data, "frames", "steps", "assumed") == [(33, 6, [])]


def test_a_sliders_one_makes_no_negative_pass(cli, saved):
    nearly = cli("shapes", saved(api_workflow(sampler=ksampler(cfg=1.0000000000000002))), "--json")
    assert nearly == cli("shapes", saved(api_workflow()), "--json")


@pytest.mark.parametrize(("other", "model"), [("flux1-dev-Q4_0.gguf", "flux1"), ("qwen_image-Q4_0.gguf", None)])
def test_a_switch_that_cannot_be_read_matters_only_between_two_models(stages, other, model):
    workflow = api_workflow(
        coin=node("CoinToss"),
        other=node("UnetLoaderGGUF", unet_name=other),
        either=node("ComfySwitchNode", switch=["coin", 0], on_false=["model", 0], on_true=["other", 0]),
        sampler=ksampler(model=["either", 0]),
    )
    assert stages(workflow, "model") == [(model,)]


def fine_tune(name, side):
    latent = node("EmptyLatentImage", width=side, height=side)
    return api_workflow(model=node("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors"), latent=latent, clip=None)


@pytest.mark.parametrize(
    ("workflow", "model", "is_guess"),
    [
        (json.loads((FAULTS / "pony_sd15.json").read_bytes()), "sd15", False),
        (json.loads((FAULTS / "hidream_in_flux_folder.json").read_bytes()), "hidream-i1", False),
        (fine_tune("SDXL\\swan22", 1024), "sdxl", True),
        (fine_tune("Pony\\influx_v2", 512), "sdxl", True),
        (api_workflow("Wan2.2-Animate-14B.gguf", clip=node("CLIPLoader", name="umt5.gguf")), "wan2.2-animate", False),
        (fine_tune("myMix", 512) | {"text": node("SomeEncoder", version="SDXL")}, "sdxl", True),
        (fine_tune("mixFlux_mixV16SDXL", 1024), "sdxl", True),
        (fine_tune("mixXL_flux", 1024) | {"text": node("FluxGuidance")}, "flux1", True),
        (fine_tune("animaPencil_v5", 1024), "sdxl", True),
        (
            api_workflow("acestep_v1.5_xl.gguf", latent=node("EmptyAceStep1.5LatentAudio", seconds=9)),
            "ace-step-1.5-xl",
            False,
        ),
        (fine_tune("myMix", 512), "sd15", True),
        (
            api_workflow("myMix.gguf", clip=node("CLIPLoader", name="qwen_3_4b.safetensors", type="lumina2")),
            "z-image",
            True,
        ),
        (api_workflow("myMix.gguf", latent=node("EmptyFlux2LatentImage", width=64, height=64)), "flux2-klein-9b", True),
    ],
)
def test_a_guess_at_the_model_is_called_one(stages, cli, saved, workflow, model, is_guess):
    assert stages(workflow, "model", "assumed") == [(model, ["model"] * is_guess)]
    assert "Nothing is left unknown" not in cli("advise", saved(workflow), "--dry-run") or (model and not is_guess)


def test_a_header_is_found_through_extra_model_paths(stages, tmp_path):
    (tmp_path / "D" / "unets").mkdir(parents=True)
    tensors = {f"blocks.{block}.modulation": numpy.zeros(1) for block in range(30)}
    save_file(tensors | {"head.modulation": numpy.zeros((1, 2, 1536))}, tmp_path / "D" / "unets" / "mix.safetensors")
    assert stages(api_workflow("mix.safetensors"), "model") == [(None,)]
    config = "mine:\r\n  base_path: D\r\n  diffusion_models: |\r\n    absent\r\n    unets\r\n"
    (tmp_path / "extra_model_paths.yaml").write_text(config, "utf-8-sig")
    assert stages(api_workflow("mix.safetensors"), "model") == [("wan2.1-1.3b",)]


def test_assumed_values_stand_in_one_line_with_what_other_sizes_would_change(said):
    out = said(api_workflow(latent=node("SomePicker"), sampler=ksampler(steps=["latent", 1])))
    assert "Assumed, and not read from the file: 1024x1024, batch 1, 20 steps (to set your own: --size" in out
    assert "The choice is the same at half and at twice the size." in out
    assert "twice the size" not in said(api_workflow())
    unread = wan_wrapper(size=node("SomeEmbeds"))
    assert "At twice the size, the choice would be PyTorch SDPA." in said(unread, "--max-vram", 3)


def test_a_wrapper_gets_its_widget_and_never_a_flag_or_our_node(said, stages, advise, saved):
    decider = {"node": "WanVideoModelLoader", "widget": "attention_mode", "value": "sdpa"}
    assert stages(wan_wrapper(), "model", "frames", "steps", "set_in") == [("wan2.1", 81, 6, decider)]
    out = said(wan_wrapper(), "--verbose")
    assert "In WanVideoModelLoader (node model), change attention_mode from sdpa to sageattn." in out
    assert "--use-" not in out and "Attention Auto" not in out
    assert advise(H100, saved(wan_wrapper("sageattn")))[0]["verdict"] == "keep_setting"
    assert "nothing can be called quicker" in said(wan_wrapper("radial_sage_attention"))


@pytest.mark.parametrize("kind", MENUS)
def test_no_value_of_a_deciding_widget_gets_a_flag(saved, capsys, kind):
    menu = MENUS[kind]
    source = {"model": ["model", 0]} if kind.startswith(("Pathch", "ModelAtt")) else {"model_name": "wan2.2_14B.gguf"}
    for value in {*menu.kernels, "something_new", PROMPT} - {menu.hands_back}:
        decider = node(kind, **source, **{menu.widget: value})
        workflow = saved(api_workflow("wan2.2_14B.gguf", decider=decider, sampler=ksampler(model=["decider", 0])))
        for options in ((H100,), (H100, "--verbose"), (H100, "--json"), (H100.parent,)):
            assert main(list(map(str, ["advise", workflow, "--from", *options]))) in (0, 1)
            out = capsys.readouterr().out
            assert menu.widget in out and "--use-" not in out and PROMPT not in out, (value, options)


def test_a_wrapper_that_hands_back_gets_the_flag_but_not_our_node(said, stages):
    assert stages(wan_wrapper("comfy"), "set_in") == [(None,)]
    assert "--use-sage-attention" in said(wan_wrapper("comfy")) and "Attention Auto" not in said(wan_wrapper("comfy"))


@pytest.mark.parametrize("options", [(), ("--model", "flux1")])
def test_nunchaku_gets_its_own_widget(said, options):
    loader = node("NunchakuFluxDiTLoader", model_path="svdq-int4-flux.1-dev", attention="flash-attention2")
    out = said(api_workflow(model=loader), *options)
    assert "attention" in out and "flash-attention2" in out and "nunchaku-fp16" in out
    assert "Sage" not in out and "--use-" not in out


def test_an_unknown_loader_that_names_a_kernel_gets_no_flag(said, stages):
    workflow = api_workflow(model=node("SomeModelLoader", model="flux1-dev.safetensors", attn="sdpa"))
    assert stages(workflow, "set_in") == [({"node": "SomeModelLoader", "widget": "attn", "value": "sdpa"},)]
    assert "--use-" not in said(workflow)


def test_a_weakened_guide_is_named(said):
    video = node("EmptyLTXVLatentVideo", width=1280, height=704, length=121)
    guide = node("LTXVAddGuide", **PROMPTS, latent=["latent", 0], image=["picture", 0], strength=0.7)
    workflow = api_workflow("ltx-2.3.gguf", latent=video, guide=guide, sampler=ksampler(latent_image=["guide", 2]))
    assert "LTXVAddGuide (node guide)" in said(workflow) and "Use SageAttention" not in said(workflow)


@pytest.mark.parametrize("result", sorted((ROOT / "results").glob("*.json")), ids=lambda path: path.name)
def test_sd15_has_an_answer_from_the_shipped_files(advise, saved, result):
    assert advise(result, saved(fine_tune("v1-5-pruned", 512)))[0]["best"]


def test_a_sampler_whose_model_is_not_known_leaves_the_others_their_answer(said):
    other = node("UNETLoader", unet_name="mochi.gguf")
    out = said(
        api_workflow(other=other, first=ksampler(model=["other", 0]), sampler=ksampler(latent_image=["first", 0]))
    )
    assert "KSampler (node first)" in out and "Use " in out

"""Small workflows in both of ComfyUI's forms."""

import json
import struct
import zlib

PROMPT = "a secret otter"


def node(kind, **inputs):
    return {"class_type": kind, "inputs": {name.replace("__", "."): value for name, value in inputs.items()}}


def ksampler(kind="KSampler", **changes):
    wires = {"model": ["model", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0]}
    return node(kind, **{"seed": 1, "steps": 20, "cfg": 1.0, "sampler_name": "euler", "denoise": 1.0} | wires | changes)


def api_workflow(checkpoint="flux1-dev.safetensors", **changes):
    """A node that is given as None is left out."""
    nodes = {
        "model": node("UNETLoader", unet_name=checkpoint),
        "clip": node("CLIPLoader"),
        "vae": node("VAELoader"),
        "text": node("CLIPTextEncode", clip=["clip", 0], text=PROMPT),
        "picture": node("LoadImage", image="cat.png"),
        "latent": node("EmptyLatentImage", width=1024, height=768, batch_size=1),
        "sampler": ksampler(),
        "decode": node("VAEDecode", samples=["sampler", 0]),
        "save": node("SaveImage", images=["decode", 0]) | {"_meta": {"title": PROMPT}},
    }
    return {key: value for key, value in (nodes | changes).items() if value}


def wan_wrapper(mode="sdpa", **changes):
    nodes = {
        "model": node("WanVideoModelLoader", model="Wan2_1-T2V-14B_fp8_e4m3fn.safetensors", attention_mode=mode),
        "size": node("WanVideoEmptyEmbeds", width=832, height=480, num_frames=81),
        "text": node("WanVideoTextEncode", positive_prompt=PROMPT),
        "sampler": node(
            "WanVideoSampler", model=["model", 0], image_embeds=["size", 0], text_embeds=["text", 0], steps=6, cfg=1.0
        ),
        "save": node("VHS_VideoCombine", images=["sampler", 0]),
    }
    return nodes | changes


class Canvas:
    """The editor's form. An input is given as (node, slot, type), and one that is a widget also as a fourth True."""

    def __init__(self, subgraph=None, inputs=()):
        self.data = {"nodes": [], "links": []}
        if subgraph:
            self.data |= {"id": subgraph, "inputs": [{"name": name} for name in inputs]}

    def link(self, origin, slot, target, target_slot):
        values = [len(self.data["links"]) + 1, origin, slot, target, target_slot]
        names = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
        self.data["links"].append(dict(zip(names, values, strict=True)) if "id" in self.data else [*values, "*"])
        return values[0]

    def add(self, key, kind, widgets=(), outputs=(), mode=0, properties=None, **inputs):
        slots = [
            {"name": name, "type": given[2], "link": self.link(*given[:2], key, place)}
            | ({"widget": {"name": name}} if given[3:] else {})
            for place, (name, given) in enumerate(inputs.items())
        ]
        fields = {"id": key, "type": kind, "mode": mode, "title": PROMPT, "widgets_values": list(widgets)}
        fields |= {"inputs": slots, "outputs": [{"type": one} for one in outputs], "properties": properties or {}}
        self.data["nodes"].append(fields)

    def add_sampler(self, model=(1, 0, "MODEL"), **inputs):
        """With nodes 1 to 5: a loader, a prompt, a latent, 20 steps at CFG 7, and an output."""
        self.add(1, "CheckpointLoaderSimple", ["sd_xl_base_1.0.safetensors"])
        self.add(2, "CLIPTextEncode", [PROMPT], clip=(1, 1, "CLIP"))
        self.add(3, "EmptyLatentImage", [832, 1216, 2])
        wires = {"positive": (2, 0, "CONDITIONING"), "negative": (2, 0, "CONDITIONING")}
        wires |= {"model": model, "latent_image": (3, 0, "LATENT")} | inputs
        self.add(4, "KSampler", [7, "fixed", 20, 7, "euler", "simple", 1], **wires)
        self.add(5, "SaveLatent", samples=(4, 0, "LATENT"))
        return self

    def holding(self, *subgraphs):
        return self.data | {"definitions": {"subgraphs": [one.data for one in subgraphs]}}


def png_bytes(width=8, height=8, *chunks):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = (b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = (b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*one) for one in (header, *chunks, pixels, (b"IEND", b"")))


def text_chunk(key, workflow):
    return b"tEXt", key.encode() + b"\0" + json.dumps(workflow).encode()

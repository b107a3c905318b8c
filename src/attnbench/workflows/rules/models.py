"""Rules for loaders and patches, and what is made of a node that has no rule."""

import dataclasses
import re

from ...catalogue.models.generation import KernelNode
from ..values import Conditioning, Guider, ModelChain, Opaque, Unread, attempt, joined, with_gap
from .record import NodeInputs, Outputs, RuleBook, not_modelled

MODEL_RULES = RuleBook()

# Patches that leave the attention calls, and the number of passes, as they are.
_NEUTRAL_PATCH = re.compile(
    r"(?i:.*lora.*)|ModelSampling.*|ModelMerge.*|FreeU.*|.*ChunkFeedForward|AttentionCapture"
    r"|CFGNorm|CFGZeroStar|RescaleCFG|RenormCFG|APG|TCFG|FreSca|Mahiro|Epsilon Scaling|TemporalScoreRescaling"
    r"|Video(Linear|Triangle)CFGGuidance|LatentApplyOperationCFG|DifferentialDiffusion|ModelNoiseScale|ScaleROPE"
    r"|MiniMaxH3SigmaShift|UNet\w+AttentionMultiply|ModelPatchTorchSettings|PatchModelPatcherOrder|SelectModelDevice"
)
_KERNEL_PATCH = re.compile(r"(?i)(?<!u)sage|flash.?att|AttentionAuto")
_SPARSE_PATCH = re.compile(r"(?i)sparse|radial|nabla")
_PICTURE_INPUT = re.compile(r"(?i)im(a)?g|latent|vae|video|pixels|ref|vision|audio|mask|cond|positive|negative")


def _with_kernel_node(chain: ModelChain, inputs: NodeInputs, setting: object = None) -> ModelChain:
    if setting == "disabled":
        return chain
    is_plain = isinstance(setting, str) and re.fullmatch(r"(pytorch|comfy kitchen) attention|[\w+]{1,40}", setting)
    text = f"{inputs.label}, set to {setting}" if is_plain else inputs.label
    return dataclasses.replace(chain, kernel_nodes=joined(chain.kernel_nodes, KernelNode(inputs.node.type, text)))


@MODEL_RULES.rule("UNETLoader", "unet_name weight_dtype")
@MODEL_RULES.rule("UnetLoaderGGUF UnetLoaderGGUFAdvanced", "unet_name")
@MODEL_RULES.rule("CheckpointLoaderSimple ImageOnlyCheckpointLoader unCLIPCheckpointLoader", "ckpt_name")
@MODEL_RULES.rule("CheckpointLoader", "_ ckpt_name")
@MODEL_RULES.rule("LoaderGGUF LoaderGGUFAdvanced", "gguf_name")
@MODEL_RULES.rule("CheckpointLoaderKJ", "ckpt_name weight_dtype _ _ sage_attention")
@MODEL_RULES.rule("DiffusionModelLoaderKJ", "model_name weight_dtype _ _ sage_attention")
def _loader(inputs: NodeInputs) -> Outputs:
    names = filter(inputs.has, ("unet_name", "ckpt_name", "gguf_name", "model_name"))
    file_name = inputs.of(next(names, "file name"), str)
    is_cast = str(inputs.values.get("weight_dtype")).startswith("fp8")
    chain = ModelChain(file_name, inputs.world.checkpoint(file_name), is_cast=is_cast)
    # A checkpoint's other outputs need only be there.
    return [_with_kernel_node(chain, inputs, inputs.values.get("sage_attention", "disabled")), "CLIP", "VAE", "other"]


@MODEL_RULES.rule("ModelAttentionBackend", "attention")
@MODEL_RULES.rule("PathchSageAttentionKJ", "sage_attention")
def _kernel_choice(inputs: NodeInputs) -> Outputs:
    return [
        _with_kernel_node(inputs.chain(), inputs, inputs.values.get("attention", inputs.values.get("sage_attention")))
    ]


@MODEL_RULES.rule("QwenImage21Cache", "device")
def _prefix_cache(inputs: NodeInputs) -> Outputs:
    if inputs.of("device", str) == "off":
        return [with_gap(inputs.chain(), not_modelled(f"{inputs.label}, when off,"))]
    return [inputs.chain()]


def _patched(inputs: NodeInputs) -> ModelChain:
    kind, source = inputs.node.type[:100], next(filter(inputs.has, ("model", "model1")), None)
    if source is None:
        return _other_loader(inputs)
    chain = inputs.chain(source)
    if _SPARSE_PATCH.search(kind):
        gap = f"{inputs.label} skips most of attention, which is not modelled. "
        gap += "It may well be quicker than any kernel here: figures are for full attention."
        return with_gap(_with_kernel_node(chain, inputs), gap)
    if _KERNEL_PATCH.search(kind):
        return _with_kernel_node(chain, inputs)
    if kind.startswith("TorchCompileModel"):
        return dataclasses.replace(chain, is_compiled=True)
    return chain if _NEUTRAL_PATCH.fullmatch(kind) else with_gap(chain, not_modelled(inputs.label))


def _other_loader(inputs: NodeInputs) -> ModelChain:
    """Its file still tells the model, but it may bring LoRAs, a cache or attention code of its own."""
    texts = (value for value in inputs.values.values() if isinstance(value, str))
    file_name = next((text for text in texts if text.endswith((".safetensors", ".gguf", ".ckpt", ".sft"))), None)
    if file_name is None or not re.search(r"(?i)unet|checkpoint|diffusion.?model|gguf", inputs.node.type):
        return ModelChain(Unread(f"it comes from {inputs.label}, which attnbench cannot read"))
    return ModelChain(file_name, inputs.world.checkpoint(file_name), gaps=(not_modelled(inputs.label),))


def _conditioned(inputs: NodeInputs) -> Conditioning:
    wired = inputs.node.wires
    if "clip" in wired and not any(map(_PICTURE_INPUT.search, set(wired) - {"negative_prompt"})):
        return Conditioning()  # it encodes text alone
    source = next(filter(inputs.has, ("positive", "conditioning", "conditioning_1")), None)
    conditioning = inputs.conditioning(source) if source else Conditioning()
    return with_gap(conditioning, not_modelled(inputs.label))


def opaque_output(inputs: NodeInputs) -> Opaque:
    chain, conditioning = _patched(inputs), _conditioned(inputs)
    cfg = attempt(lambda: inputs.number("cfg"))
    return Opaque(inputs.label, chain, conditioning, Guider(chain, conditioning, conditioning, cfg))

"""Loaders and patches. Few need a rule: a loader names a file, and a patch takes a model."""

import dataclasses
import re
from collections.abc import Sequence

from ...catalogue.comfyui.widgets import MENUS, KernelNode, menu_of_other_loader, plain_setting
from ...catalogue.models.record import Model
from ...catalogue.models.registry import readings_of_name
from ..local_files import shown_file_name
from ..values import ModelChain, Unread, joined, with_gap
from .record import MODEL_FILE, NodeInputs, Outputs, RuleBook, comes_from, not_modelled

MODEL_RULES = RuleBook()

# Patches that leave the attention calls, and the number of passes, as they are.
_NEUTRAL_PATCH = re.compile(
    r"(?i:.*lora.*)|ModelSampling.*|ModelMerge.*|FreeU.*|.*ChunkFeedForward|AttentionCapture"
    r"|CFGNorm|CFGZeroStar|RescaleCFG|RenormCFG|APG|TCFG|FreSca|Mahiro|Epsilon Scaling|TemporalScoreRescaling"
    r"|Video(Linear|Triangle)CFGGuidance|LatentApplyOperationCFG|DifferentialDiffusion|ModelNoiseScale|ScaleROPE"
    r"|MiniMaxH3SigmaShift|UNet\w+AttentionMultiply|ModelPatchTorchSettings|PatchModelPatcherOrder|SelectModelDevice"
    r"|(?i:.*block.?swap)|CFGZeroStarAndInit|.*PreviewOverride|ApplyRifleXRoPE.*|(To|From|Edit)BasicPipe.*"
    r"|WanVideoSampler(v2)?"
)
_ADDED_WORK = re.compile(r"(?<!swap)_args|_options|(?<!text)(?<!image)_embeds|_poses")
_KERNEL_PATCH = re.compile(r"(?i)(?<!u)sage|flash.?att|AttentionAuto")
_SPARSE_PATCH = re.compile(r"(?i)sparse|radial|nabla")
_LOADER = re.compile(
    r"(?i)^(?!.*(lora|vae|(?<!un)clip|control|adapter|upscal|encoder)).*(load|unet|checkpoint|ckpt|gguf)"
)
# Any other loader may bring LoRAs, a cache or attention code of its own.
_PLAIN_LOADER = re.compile(r"(?i)unet|checkpoint|diffusion.?model|gguf|^Nunchaku(Qwen|ZImage)\w*DiTLoader")
_FILE_WIDGETS = "unet_name ckpt_name gguf_name model_name model_path base_ckpt_name model"
_IDLE_LOADER_INPUT = re.compile(r"lora|block_swap|vram|compile|dependencies")


def _with_kernel_node(chain: ModelChain, node: KernelNode) -> ModelChain:
    if node.menu and node.value == node.menu.hands_back:
        return chain
    return dataclasses.replace(chain, kernel_nodes=joined(chain.kernel_nodes, node))


def _own_choice(inputs: NodeInputs) -> KernelNode | None:
    if menu := MENUS.get(inputs.node.type):
        value = inputs.values.get(menu.widget, menu.hands_back if menu.is_override else None)
        return KernelNode(inputs.node.type, inputs.label, menu, plain_setting(value))
    for name, text in inputs.texts().items():
        if menu := menu_of_other_loader(plain_setting(name) or "", text):
            return KernelNode(inputs.node.type, inputs.label, menu, text)
    return None


def _loaded_chain(inputs: NodeInputs) -> ModelChain:
    kind, texts = inputs.node.type[:100], inputs.texts()
    file_name = texts.get(inputs.first(_FILE_WIDGETS)) or next(filter(MODEL_FILE.fullmatch, texts.values()), None)
    if not (file_name and _LOADER.match(kind)):
        return ModelChain(comes_from(inputs.label))
    choice = _own_choice(inputs)
    is_wrapper = bool(choice and choice.menu and not choice.menu.is_override)
    chain = ModelChain(
        file_name,
        inputs.world.files.checkpoint(file_name),
        is_cast=any(text.startswith("fp8") for text in texts.values()),
        is_wrapped=is_wrapper,
        takes_patch_nodes=not (is_wrapper or kind.startswith("NunchakuQwen")),
    )
    has_additions = any(not _IDLE_LOADER_INPUT.search(name) for name in set(inputs.node.wires) - set(texts))
    if has_additions or not (kind in MENUS or _PLAIN_LOADER.search(kind)):
        chain = with_gap(chain, not_modelled(inputs.label))
    return _with_kernel_node(chain, choice) if choice else chain


@MODEL_RULES.rule("CheckpointLoader", "_ ckpt_name")
@MODEL_RULES.rule("CheckpointLoaderKJ DiffusionModelLoaderKJ", "model_name _ _ _ sage_attention")
@MODEL_RULES.rule("GGUFLoaderKJ", "model_name _ _ _ _ _ attention_override")
@MODEL_RULES.rule("WanVideoModelLoader HyVideoModelLoader", "model _ quantization _ attention_mode")
@MODEL_RULES.rule("NunchakuFluxDiTLoader", "model_path _ attention")
def _loader(inputs: NodeInputs) -> Outputs:
    return [_loaded_chain(inputs), "CLIP", "VAE"]  # the other outputs need only be there


@MODEL_RULES.rule("ModelAttentionBackend", "attention")
@MODEL_RULES.rule("PathchSageAttentionKJ", "sage_attention")
def _kernel_choice(inputs: NodeInputs) -> Outputs:
    return [_with_kernel_node(inputs.chain(), _own_choice(inputs) or KernelNode(inputs.node.type, inputs.label))]


@MODEL_RULES.rule("QwenImage21Cache", "device")
def _prefix_cache(inputs: NodeInputs) -> Outputs:
    if inputs.of("device", str) == "off":
        return [with_gap(inputs.chain(), not_modelled(f"{inputs.label}, when off,"))]
    return [inputs.chain()]


def patched_chain(chain: ModelChain, inputs: NodeInputs) -> ModelChain:
    kind, node = inputs.node.type[:100], KernelNode(inputs.node.type, inputs.label)
    if _SPARSE_PATCH.search(kind):
        gap = f"{inputs.label} skips most of attention, which is not modelled. "
        gap += "It may well be quicker than any kernel here: figures are for full attention."
        return with_gap(chain if chain.is_wrapped else _with_kernel_node(chain, node), gap)
    if _KERNEL_PATCH.search(kind):
        return _with_kernel_node(chain, node)
    if kind.startswith("TorchCompile"):
        return dataclasses.replace(chain, is_compiled=True)
    is_neutral = _NEUTRAL_PATCH.fullmatch(kind) and not any(map(_ADDED_WORK.search, inputs.node.wires))
    return chain if is_neutral else with_gap(chain, not_modelled(inputs.label))


def either_chain(inputs: NodeInputs, names: Sequence[str]) -> ModelChain:
    """Which one is taken need not be known if they are one model, such as its fp8 and its GGUF, and are set alike."""

    def kind_of(chain: ModelChain) -> object:
        told = readings_of_name(shown_file_name(chain.file_name))[:1] if isinstance(chain.file_name, str) else []
        choices = [(node.type, node.value) for node in chain.kernel_nodes]
        return [one for one in told if isinstance(one, Model)] or chain.file_name, chain.is_wrapped, choices

    first, *others = map(inputs.chain, names)
    if any(kind_of(other) != kind_of(first) for other in others):
        return ModelChain(Unread(f"it depends on which model {inputs.label} chooses"))
    return with_gap(first, not_modelled(inputs.label)) if others else first


def incoming_chain(inputs: NodeInputs) -> ModelChain | None:
    """A merge or a switch has several. A merge keeps the kind of model."""
    names = [name for name in inputs.linked("model") if not isinstance(inputs.values[name], str)]
    if "model" in names:
        return inputs.chain()
    return either_chain(inputs, names[:1] if "Merge" in inputs.node.type else names) if names else None


def chain_after(inputs: NodeInputs, piped: ModelChain | None) -> ModelChain:
    """The model that a node without a rule passes on."""
    chain = incoming_chain(inputs) or piped
    return patched_chain(chain, inputs) if chain else _loaded_chain(inputs)

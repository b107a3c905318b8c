"""The words of every note. The first sentence of each stands alone, since a short answer may stop there."""

from collections.abc import Iterable

from ...catalogue.notes import Note, NoteKind
from .console import wrapped

USE_THE_NODES = (
    "The nodes Attention Auto and Attention Capture work from the calls that ComfyUI really makes. "
    "To get them, copy this script into ComfyUI's custom_nodes folder and restart ComfyUI."
)
UNMEASURED_GPU = "{} GPUs are not measured: attnbench times NVIDIA and AMD cards only. Keep the torch that you have."
_DEFAULT_LEFT_OUT = "Take care: ComfyUI's default here, {0} ({1}), was not measured. "
_MEASURE_THE_DEFAULT = " Run again without --backends, or add {0} to it."
_HAS_AUTO = "This workflow has Attention Auto, which chooses by itself and needs no flag: "
_ROOM = "the {} that ComfyUI can use of this card's {}"
_TOO_LARGE = f" more than {_ROOM}. Choose a smaller size or fewer frames for it."
_MEASURE_AGAIN = " Close other programs, and measure again to be sure."
_ERROR = "It differs from exact attention by {}"
_UNTESTED = "Not tested, but this card could run {}: "
_RANDOM_ONLY = ", so accuracy is judged on random inputs only."

NOTE_TEXTS: dict[NoteKind, str] = {
    "size_snapped": "Size {} is snapped to {}, as in ComfyUI: {} takes multiples of {}.",
    "frames_snapped": "{} frames are snapped to {}, as in ComfyUI: {} makes {}k+{} frames.",
    "source_only": "{} is known from ComfyUI's source only: its calls have not been observed.",
    "half_size_steps": "{} of the steps run at half size, as in ComfyUI's template; --steps ends that.",
    "usual_controlnet": "{} is counted as a ControlNet of the usual size for {}.",
    "assumed": "Assumed, and not read from the file: {} (to set your own: {}).",
    "set_elsewhere": "Take care: this leaves out {}, whose kernel is set in another place.",
    "unread_sampler": "Take care: this leaves out {}, whose model or size is not known. --dry-run says why.",
    "soft_guides": "The guide {} is not at strength 1, so ComfyUI masks self-attention and keeps 8-bit kernels off it.",
    "text_assumed": "Prompts are not read: the text is taken as {} tokens. --text-tokens changes that.",
    "logger_lines": "The old logger's lines lack the batch, key length, mask, layout and call count. Each shape is "
    "replayed as one square, unmasked call, so totals are not a generation's. The Attention Capture node records them "
    "all.",
    "stopped_early": "Sampling stopped early in {}, so its counts cover only part of a generation.",
    "unrecorded_calls": "{} calls in {} could not be described, and are left out.",
    "sparse_node": "Model Sparse Attention was in the workflow: its sparse calls are counted as dense, and on some "
    "models it makes calls that no capture sees. For true totals, bypass it and capture again.",
    "own_kernel_calls": "The checkpoint names its own kernel for {} calls in {}. They are counted as the default's, "
    "and only a node changes them, not a flag.",
    "tensors_absent": "{} is not beside the capture" + _RANDOM_ONLY,
    "tensors_need_library": "Saved tensors need the packages safetensors and numpy. ComfyUI's Python has them, and "
    "this one does not" + _RANDOM_ONLY,
    "ignores_patch_nodes": "this model ignores patch nodes",
    "refuses_low_precision": "this model refuses low precision, so it runs SDPA",
    "masks_fall_back": "masked calls fall back to SDPA",
    "others_fall_back": "calls that it cannot serve fall back to SDPA",
    "failure": "{}",
    "known_fault": "{}",
    "cell_warning": "{}",
    "no_time_for_call": "no time is known for the call {}",
    "skipped": "it was far behind, so some of its times are worked out from like rows",
    "not_timed": "that value's kernel was not timed",
    "kernel_only": "the old tool timed its kernel only, without quantising",
    "old_tool": "Take care: the old tool wrote this file, so its outputs were not checked and the gains may "
    "be much too large. Its SDPA can be far slower than ComfyUI's default. Run attnbench on that card to be sure.",
    "damaged": "This file was edited or damaged, so no advice is given from it ({}).",
    "default_unmeasured": _DEFAULT_LEFT_OUT + "No gain is known." + _MEASURE_THE_DEFAULT,
    "default_stood_in": _DEFAULT_LEFT_OUT
    + "Gains are over {2} instead, and may differ in ComfyUI."
    + _MEASURE_THE_DEFAULT,
    "older_comfyui": "Take care: that file was measured for a ComfyUI before {}, which had another default. For a "
    "current one, add --comfyui {}.",
    "sub_quadratic": "Take care: on this AMD chip ComfyUI by default runs its own attention code "
    "(sub-quadratic), which was not measured. Gains are over PyTorch's attention, which "
    "--use-pytorch-cross-attention turns on.",
    "unmeasured_gpu": "Take care: this was measured on a CPU. " + UNMEASURED_GPU,
    "measured_on_cpu": "Take care: this was measured on a CPU. The quick kernels need a graphics card, so run "
    "it on one.",
    "unfinished": "Take care: that run is unfinished. Add --resume to its command to test the rest.",
    "workflow_gaps": "Take care: this answer is not whole. {}",
    "has_auto_node": _HAS_AUTO + "what follows is for use without it.",
    "has_auto_nodes_gain": _HAS_AUTO + "you have this gain already.",
    "has_kernel_nodes": "Take care: this workflow chooses its own kernel, with {}. A node wins over any flag, "
    "so a flag does nothing until that node is bypassed. Gains are over ComfyUI's default, and not over that node.",
    "has_checkpoint_kernel": "Take care: the checkpoint names its own kernel ({}) for some layers. No flag changes "
    "those; only a node does. Gains are over ComfyUI's default for other checkpoints, so you may have most of the gain "
    "already.",
    "default_fails": "Warning: ComfyUI's default fails here: {}.",
    "kernel_fails": "Do not use {} for this: {}.",
    "fails_large_values": "Warning: {} failed the large-value stress input: {}.",
    "too_large": "Warning: with {}, attention alone needs about {}," + _TOO_LARGE,
    "ran_out_of_memory": "Warning: with {}, attention alone ran out of memory; it needs" + _TOO_LARGE,
    "wrong": "its output was wrong",
    "crashed": "it crashed",
    "timeout": "it hung",
    "overflows": "it gave NaN or infinity, so it may give black frames on some models",
    "inaccurate": "it was inaccurate, so compare a picture with and without it",
    "may_crash": "it crashed, and may do so on some models",
    "choice_in_doubt": "Some times were not steady, so another setting may be as quick." + _MEASURE_AGAIN,
    "figures_in_doubt": "Some times were not steady, so the figures are less sure than the choice." + _MEASURE_AGAIN,
    "host_paced": "The CPU sets the pace of some steps, so the time to launch a kernel counts, and figures are rough.",
    "memory_need": "Attention alone needs about {} of " + _ROOM + "; the model needs room too.",
    "plain_weights": "A step's gain assumes unquantised weights that fit the card. It is smaller with "
    "offloaded or GGUF weights, and larger where fp8 or int8 weights speed up the rest.",
    "sparse": "Sparse kernels skip most of the work, and can change the picture. Random inputs cannot judge that, so "
    "they are checked with every block kept, and never recommended. The Attention Auto node, at quality fast, checks "
    "them on your own tensors.",
    "same_at_other_sizes": "The choice is the same at half and at twice the size.",
    "other_size": "At {} the size, {}.",
    "quicker_without_widget": "{} would be quicker still, but {} keeps it out: {}, and ask again.",
    "unchecked": "Its output was not checked.",
    "error_unrated": _ERROR + ".",
    "error_unusual": _ERROR + ", more than is usual for {} kernels: compare a picture with and without it.",
    "error_of_4_bit": _ERROR
    + ", which is usual for 4-bit kernels but can show: compare a picture with and without it.",
    "error_usual": _ERROR + ", which is usual for {} kernels.",
    "not_ranked": "{} is not ranked: {}.",
    "broken": _UNTESTED + "it is installed but does not load; doctor gives the remedy.",
    "not_reached": _UNTESTED + "the run did not get to it.",
    "left_out": _UNTESTED + "the run left it out.",
    "package_left_out": _UNTESTED + "the run left it out. To get it: {}.",
    "not_installed": _UNTESTED + "it is not installed. To get it: {}.",
    "ask_doctor": "doctor says how",
    "install": "First install {} with ComfyUI's Python: attnbench's doctor says how.",
    "install_from": "First install {} with ComfyUI's Python: {}.",
    "is_installed": "{} is installed.",
    "comes_with_comfyui": "{} comes with ComfyUI.",
    "add_auto_node": "Copy the attnbench script into ComfyUI/custom_nodes, restart ComfyUI, right-click the canvas, "
    'and choose "Add Attention Auto to this workflow".',
    "add_node": "Add {}.",
    "set_widget": "No flag reaches this model. In {}, change {} from {} to {}.",
    "add_node_or_flag": "Simplest, with no restart: add {}. Or use the flag:",
    "or_without_node": "Or, without the node:",
    "flag_portable": "Portable: open {1} in Notepad, add {0} to the end of the line with main.py, and restart.",
    "flag_desktop": "Desktop: add {0} under Manage > Startup Args, and restart.",
    "flag_old_desktop": 'Desktop: close it; add {2} to "Comfy.Server.LaunchArgs" in user/default/comfy.settings.json.',
    "flag_manual": "Command line: python main.py {0}",
    "checkpoint_may_ignore": "Some checkpoints, such as certain int8 files, name their own kernel and ignore "
    "the flag.{}",
    "node_beats_checkpoint": " For those, add {}.",
    "keep_because": "{}",
    "without_node": "Without the node, use {}: {} ({}).",
    "without_node_keep": "Without the node, set nothing: no tested flag does better than the default.",
    "no_advice": "No advice: {}.",
    "no_advice_for": "No advice for {}: {}.",
    "for_models": "{}: {}",
    "no_stress_rows": "That file has no large-value stress rows: run doctor on your own machine for that test.",
    "judged_on_capture": "Accuracy was judged on the captured tensors.",
    "interpolated": "Interpolated from that file's other rows, not measured or checked at this shape: {}.",
    "some_interpolated": "Some times are interpolated from a file's other rows.",
}


def note_text(note: Note) -> str:
    return NOTE_TEXTS[note.kind].format(*(note_text(fact) if isinstance(fact, Note) else fact for fact in note.facts))


def note_texts(notes: Iterable[Note]) -> list[str]:
    return [note_text(note) for note in dict.fromkeys(notes)]


def note_lines(notes: Iterable[Note]) -> list[str]:
    return [line for text in note_texts(notes) for line in wrapped(f"Note: {text}")]

"""What can be said beside an answer. A note is a kind and its facts; cli/views/notes.py alone has the words."""

from typing import Literal, NamedTuple

WorkloadNote = Literal[
    "size_snapped",
    "frames_snapped",
    "source_only",
    "half_size_steps",
    "usual_controlnet",
    "assumed",
    "set_elsewhere",
    "unread_sampler",
    "soft_guides",
    "text_assumed",
    "logger_lines",
    "stopped_early",
    "unrecorded_calls",
    "sparse_node",
    "own_kernel_calls",
    "tensors_absent",
    "tensors_need_library",
]
Detour = Literal["ignores_patch_nodes", "refuses_low_precision", "masks_fall_back", "others_fall_back"]
OptionNote = Literal[
    "failure", "known_fault", "no_time_for_call", "kernel_only", "cell_warning", "not_timed", "skipped"
]
Caveat = Literal[
    "old_tool",
    "damaged",
    "default_unmeasured",
    "default_stood_in",
    "older_comfyui",
    "sub_quadratic",
    "unmeasured_gpu",
    "measured_on_cpu",
    "unfinished",
    "workflow_gaps",
    "has_auto_node",
    "has_auto_nodes_gain",
    "has_kernel_nodes",
    "has_checkpoint_kernel",
]
WarningNote = Literal["default_fails", "kernel_fails", "fails_large_values", "too_large", "ran_out_of_memory"]
FaultNote = Literal["wrong", "crashed", "timeout", "overflows", "inaccurate", "may_crash"]
Caution = Literal["choice_in_doubt", "figures_in_doubt", "host_paced", "memory_need", "plain_weights", "sparse"]
OtherChoice = Literal["same_at_other_sizes", "other_size", "quicker_without_widget"]
AccuracyNote = Literal["unchecked", "error_unrated", "error_unusual", "error_of_4_bit", "error_usual"]
Untested = Literal["not_ranked", "broken", "not_reached", "left_out", "package_left_out", "not_installed", "ask_doctor"]
Step = Literal[
    "install",
    "install_from",
    "is_installed",
    "comes_with_comfyui",
    "add_auto_node",
    "add_node",
    "set_widget",
    "add_node_or_flag",
    "or_without_node",
    "flag_portable",
    "flag_desktop",
    "flag_old_desktop",
    "flag_manual",
    "checkpoint_may_ignore",
    "node_beats_checkpoint",
]
Remark = Literal["keep_because", "without_node", "without_node_keep", "no_advice", "no_advice_for", "for_models"]
Basis = Literal["no_stress_rows", "judged_on_capture", "interpolated", "some_interpolated"]
NoteKind = Literal[
    WorkloadNote,
    Detour,
    OptionNote,
    Caveat,
    WarningNote,
    FaultNote,
    Caution,
    OtherChoice,
    AccuracyNote,
    Untested,
    Step,
    Remark,
    Basis,
]


class Note(NamedTuple):
    kind: NoteKind
    facts: tuple[object, ...] = ()  # names, figures, or other notes


def noted(kind: NoteKind, *facts: object) -> Note:
    return Note(kind, facts)

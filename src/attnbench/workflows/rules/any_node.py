"""What is made of a node that has no rule, from the types of its links and the usual names of its widgets."""

import dataclasses
import re
from collections.abc import Sequence

from ..values import Conditioning, Extent, Guider, Opaque, Schedule, Solver, Unread, attempt, joined, known, with_gap
from .models import chain_after, incoming_chain
from .record import NodeInputs, comes_from, not_modelled, unread_extent
from .samplers import linked_guider, own_schedule, sample, solver_named, solver_of

_SAMPLER = re.compile(
    r"(?i)^(?!.*(pre.?sampl|select|samplersettings|config|param|option|args|schedul|provider|hook|preview|detailerpipe(?<!facedetailerpipe)))"
    r".*(sampler|detailer|sdupscale)"
)
_CHANGES_SIZE = re.compile(r"(?i)scale|upsampl|size|crop|pad|stitch|hires|outpaint|expand|rotate|zoom|resolution|tile")
_CHANGES_LENGTH = re.compile(
    r"(?i)concat|batch|range|select|trim|cut|slice|extend|addlatents|repeat|merge|split|loop|interpol|combine|frame"
    r"|temporal|AudioVideoMask"
)
# With one of these beside them, width and height may not be the last word.
_SIZE_WIDGET = re.compile(r"(?i)(?<![a-z])(resolution|aspect|preset|ratio|(up)?scale|megapixel|orient|swap|dimension)")
_SCALING_METHODS = {"nearest-exact", "bilinear", "area", "bicubic", "lanczos", "bislerp"}  # some samplers enlarge first
_SIDE_LATENT = re.compile(r"ref|extra|audio|guid|cond|control|pose|prev|mask|init|noise")
_PICTURE_INPUT = re.compile(r"(?i)im(a)?g|latent|vae|video|pixels|ref|vision|audio|mask|cond|positive|negative")
_HOLDS_A_NUMBER = re.compile(
    r"(?i)^(?!.*(rand|seed|count)).*((?<!po)(?<!pa)int|float|number|slider|constant|primitive|literal|value)"
)
_HANDS_NUMBERS_ON = re.compile(r"(?i)switch|reroute|to.?(int|float|number)|convert")
_ANYTHING = re.compile(r"(?i)any.*|value|input.*|source|\*|number|float|int|a|")


def video_widget_names(node_type: str, values: Sequence[object]) -> list[str]:
    """Nodes that begin a video have a row of width, height, a length of 4n + 1, and mostly a batch of one."""
    numbers = [value if type(value) is int else 0 for value in values[:20]]
    for place in range(len(numbers) - 2) if re.search(r"ToVideo|[IT]2V|Conditioning$", node_type[:100]) else ():
        width, height, length, batch = [*numbers, 0][place : place + 4]
        if min(width, height) >= 128 and width % 8 == height % 8 == 0 and length > 0 and length % 4 == 1:
            return ["_"] * place + ["width", "height", "length"] + ["batch_size"] * (batch == 1)
    return []


def sampler_widget_names(node_type: str, values: Sequence[object]) -> list[str]:
    """Packs copy KSampler's row of steps, CFG, solver and scheduler, which the solver's name gives away."""
    for place in range(2, len(values)):
        steps, cfg, name = values[place - 2 : place + 1]
        if type(steps) is int and type(cfg) in (int, float) and isinstance(name, str) and solver_named(name[:60]):
            ending = ["_", "start_at_step", "end_at_step"] if "Adv" in node_type else []
            before = values[place - 3] if place > 2 else None
            has_two_counts = type(before) is int and 0 < before <= 200  # such as a base's and a refiner's
            return ["_"] * (place - 2) + ["_" if has_two_counts else "steps", "cfg", "sampler_name", *ending]
    return []


def _handed_on(inputs: NodeInputs) -> object:
    """This is the one value of a constant, a reroute or a switch with one input. It is None for any other node."""
    kind, wires = inputs.node.type[:100], inputs.node.wires
    numbers = [value for name, value in inputs.values.items() if name not in wires and type(value) in (int, float)]
    if not wires:
        values = list(inputs.values.values())
        is_number = len(values) == 1 and re.fullmatch(r"-?[0-9.]{1,24}", str(values[0])[:30])
        return values[0] if is_number and _HOLDS_A_NUMBER.match(kind) else None
    name, *others = wires
    if others or not _ANYTHING.fullmatch(name[:60]) or _CHANGES_SIZE.search(kind) or _CHANGES_LENGTH.search(kind):
        return None
    value = inputs.values[name]
    if isinstance(value, int | float):
        return value if _HANDS_NUMBERS_ON.search(kind) and (value % 1 == 0 or "witch" in kind) else None
    return None if numbers and "witch" not in kind else value


def _has_size_widget(inputs: NodeInputs) -> bool:
    return any(_SIZE_WIDGET.search(name[:60]) for name in inputs.values)


def _made_latent(inputs: NodeInputs) -> Extent:
    size = attempt(
        lambda: inputs.size(inputs.first("width empty_latent_width"), inputs.first("height empty_latent_height"))
    )
    if _has_size_widget(inputs):
        size = comes_from(inputs.label)
    frames = attempt(lambda: inputs.whole(inputs.first("length num_frames frames video_frames frame_count"), 0))
    if inputs.has("frame_window_size"):
        frames = Unread(f"{inputs.label} cuts the video into windows")
    batch = attempt(lambda: inputs.whole("batch_size", 1, least=1))
    unnamed = [value for name, value in inputs.values.items() if name.startswith("#") and type(value) is int]
    if not inputs.has("batch_size") and any(1 < value < 64 for value in unnamed):
        batch = comes_from(inputs.label)
    return Extent(size, frames, batch, is_empty=True)


def _incoming_latent(inputs: NodeInputs, pipe: Opaque | None) -> Extent | None:
    names = [name for name in inputs.linked("latent") if not _SIDE_LATENT.search(name)]
    if "image_embeds" in names:  # a wrapper takes its size from these
        return inputs.extent("image_embeds")
    latents, pictures = list(map(inputs.extent, names)), inputs.linked("picture")
    if len({(latent.size, latent.frames, latent.batch) for latent in latents}) > 1:
        return None
    if latents:
        return latents[0]
    if pictures:
        is_encoder = len(pictures) == 1 and re.search(r"(?i)(vae|video)_?encode(?!r)", inputs.node.type)
        return dataclasses.replace(inputs.extent(pictures[0]), cell=0) if is_encoder else None
    return pipe.latent if pipe else None


def _latent_after(inputs: NodeInputs, pipe: Opaque | None, is_sampler: bool) -> Extent:
    kind, why, latent = inputs.node.type[:100], comes_from(inputs.label), _incoming_latent(inputs, pipe)
    is_scaler = _CHANGES_SIZE.search(kind) and (latent or inputs.linked("picture"))
    if any(map(inputs.has, ("width", "empty_latent_width"))) and not is_scaler:
        return _made_latent(inputs)
    if latent is None:
        return unread_extent(why)
    has_scaling_method = not _SCALING_METHODS.isdisjoint(inputs.texts().values())
    if has_scaling_method if is_sampler else (is_scaler or _has_size_widget(inputs)):
        latent = dataclasses.replace(latent, size=why, zoom=1)
    if _CHANGES_LENGTH.search(kind):
        latent = dataclasses.replace(latent, frames=why, batch=why)
    strengths = [value for name, value in inputs.values.items() if re.fullmatch(r".*strength(_[0-9]+)?", name[:60])]
    if re.search(r"LTX.*Guide", kind) and any(type(value) is float and value != 1 for value in strengths):
        latent = dataclasses.replace(
            latent, guides=latent.guides + 1, soft_guides=joined(latent.soft_guides, inputs.label)
        )
    return latent if is_sampler else with_gap(latent, not_modelled(inputs.label))


def _prompt_after(inputs: NodeInputs, pipe: Opaque | None, side: str, is_sampler: bool) -> Conditioning:
    wired, prompts = set(inputs.node.wires), inputs.linked("prompt")
    names = [name for name in prompts if ("neg" in name) == (side == "negative")] or prompts
    if names:
        conditioning = inputs.conditioning(names[0])
    elif pipe:
        conditioning = getattr(pipe.guider, side) or pipe.guider.positive
    elif any(map(_PICTURE_INPUT.search, wired - {"negative_prompt"})) or not (wired & {"clip", "t5"}):
        conditioning = Conditioning()
    else:
        return Conditioning()  # it encodes text alone
    return conditioning if is_sampler else with_gap(conditioning, not_modelled(inputs.label))


def _schedule_after(inputs: NodeInputs, pipe: Opaque | None, is_sampler: bool) -> Schedule:
    for name in ("sigmas", "scheduler"):
        if isinstance(inputs.values.get(name), Schedule | Opaque) and is_sampler:
            return inputs.schedule(name)
    if any("sigmas" in name for name in inputs.node.wires):
        raise comes_from(inputs.label)
    if not inputs.has("steps"):
        return known(pipe.schedule if pipe else comes_from(inputs.label))
    schedule, share = own_schedule(inputs), inputs.number("denoise_strength", 1)  # WanVideoWrapper skips the rest
    return Schedule(min(schedule.steps, int(schedule.steps * share) + 1))


def _cut_short(schedule: Schedule, inputs: NodeInputs) -> Schedule:
    most = int(inputs.number("steps_to_run", -1))  # RES4LYF's samplers have this
    return Schedule(most, finishes=False) if 0 <= most < schedule.steps else schedule


def _guider_after(inputs: NodeInputs, pipe: Opaque | None, is_sampler: bool) -> Guider:
    if "guider" in inputs.node.wires:
        guider = linked_guider(inputs)
        return dataclasses.replace(guider, chain=with_gap(guider.chain, not_modelled(inputs.label)))
    cfg = pipe.guider.cfg if pipe and not inputs.has("cfg") else attempt(lambda: inputs.number("cfg"))
    positive, negative = (_prompt_after(inputs, pipe, side, is_sampler) for side in ("positive", "negative"))
    chain = chain_after(inputs, pipe.guider.chain if pipe else None)
    options = [value for name, value in inputs.values.items() if name.endswith(("_args", "_options"))]
    windows = [chain.windows, *(one.guider.chain.windows for one in options if isinstance(one, Opaque))]
    windows += [inputs.label] if re.search(r"Context(Window|Options)", inputs.node.type) else []
    return Guider(dataclasses.replace(chain, windows=next(filter(None, windows), "")), positive, negative, cfg)


def _is_sampler(inputs: NodeInputs, pipe: Opaque | None) -> bool:
    has_model = pipe or incoming_chain(inputs) or "guider" in inputs.node.wires
    has_canvas = pipe or inputs.linked("latent") or inputs.linked("picture") or inputs.has("width")
    has_a_samplers_inputs = inputs.has("steps") and inputs.linked("latent") and inputs.linked("prompt")
    return bool(has_model and has_canvas and (_SAMPLER.match(inputs.node.type[:100]) or has_a_samplers_inputs))


def _note_work_on_parts(inputs: NodeInputs) -> None:
    samplings, key = inputs.world.samplings, inputs.node.id
    parts = unread_extent(Unread(f"{inputs.label} works on parts of a picture"))
    samplings[key] = dataclasses.replace(samplings[key], latent=parts, works_on_parts=True)


def any_nodes_output(inputs: NodeInputs) -> object:
    """It stands for each of the node's outputs."""
    if (value := _handed_on(inputs)) is not None:
        return value
    pipe = next((value for name in inputs.linked("pipe") if isinstance(value := inputs.values[name], Opaque)), None)
    is_sampler, has_picture = _is_sampler(inputs, pipe), bool(inputs.linked("picture"))
    guider, latent = _guider_after(inputs, pipe, is_sampler), _latent_after(inputs, pipe, is_sampler)
    schedule = attempt(lambda: _cut_short(_schedule_after(inputs, pipe, is_sampler), inputs))
    solver = solver_of(inputs) if inputs.has("sampler_name") or inputs.has("sampler") else pipe.solver if pipe else None
    picture = unread_extent(comes_from(inputs.label)) if has_picture else latent
    if is_sampler:
        latent = sample(inputs, guider, schedule, latent, solver or Solver())
        if re.search(r"(?i)detailer|sdupscale", inputs.node.type):
            _note_work_on_parts(inputs)
        elif not has_picture:
            picture = latent
    return Opaque(inputs.label, guider, latent, picture, schedule, solver)

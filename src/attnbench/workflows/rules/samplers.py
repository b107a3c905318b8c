"""Rules for samplers, and for their guiders and schedules."""

import dataclasses
import re

from ...catalogue.models.families import model_by_surroundings
from ...catalogue.models.generation import snapped_size
from ...catalogue.models.record import Model
from ...catalogue.models.registry import names_other_calls
from ..local_files import shown_file_name
from ..values import Extent, Guider, ModelChain, ModelOrigin, Opaque, SamplerInputs, Schedule, Solver, Unread, attempt
from .record import NodeInputs, Outputs, RuleBook

SAMPLER_RULES = RuleBook()

# How often each calls the model in a step. The endings that all share are left off.
_SOLVER_CALLS = {
    1: "euler lms dpm_fast dpmpp_2m dpmpp_2m_sde dpmpp_2m_sde_heun dpmpp_3m_sde ddpm lcm ipndm ipndm_v deis ddim "
    "res_multistep gradient_estimation er_sde sa_solver uni_pc uni_pc_bh2",
    2: "heun exp_heun_2_x0 exp_heun_2_x0_sde dpm_2 dpmpp_2s dpmpp_sde seeds_2 sa_solver_pece",
    3: "heunpp2 seeds_3",
}
_SOLVER_NODES = {
    "SamplerEulerAncestral": "euler",
    "SamplerEulerAncestralCFGPP": "euler_cfg_pp",
    "SamplerEulerCFGpp": "euler_cfg_pp",
    "SamplerLMS": "lms",
    "SamplerLCM": "lcm",
    "SamplerER_SDE": "er_sde",
    "SamplerDPMPP_2M_SDE": "dpmpp_2m_sde",
    "SamplerDPMPP_3M_SDE": "dpmpp_3m_sde",
    "SamplerDPMPP_SDE": "dpmpp_sde",
    "SamplerDPMPP_2S_Ancestral": "dpmpp_2s",
    "SamplerSEEDS2": "seeds_2",
}


def solver_named(name: str) -> Solver | None:
    stem = re.sub(r"_ancestral|_cfg_pp|_gpu", "", name)
    calls = next((calls for calls, names in _SOLVER_CALLS.items() if stem in names.split()), None)
    return Solver(calls, calls if stem == "heunpp2" else calls - 1, "_cfg_pp" in name) if calls else None


def solver_of(inputs: NodeInputs) -> Solver:
    name = _SOLVER_NODES.get(inputs.node.type) or attempt(lambda: inputs.of("sampler_name", str))
    given = inputs.values.get("sampler")
    solver = given if isinstance(given, Solver) else solver_named(name) if isinstance(name, str) else None
    solver = solver or (given.solver if isinstance(given, Opaque) else None)
    where = given.label if isinstance(given, Opaque) else inputs.label
    return solver or Solver(gaps=(f"The sampler chosen in {where} may call the model more than once a step.",))


@SAMPLER_RULES.rule(" ".join(_SOLVER_NODES))
@SAMPLER_RULES.rule("KSamplerSelect", "sampler_name")
def _selected_solver(inputs: NodeInputs) -> Outputs:
    return [solver_of(inputs)]


@SAMPLER_RULES.rule("BasicScheduler AlignYourStepsScheduler OptimalStepsScheduler GITSScheduler", "_ steps denoise")
@SAMPLER_RULES.rule("Flux2Scheduler LTXVScheduler KarrasScheduler ExponentialScheduler SDTurboScheduler", "steps")
@SAMPLER_RULES.rule("PolyexponentialScheduler BetaSamplingScheduler VPScheduler", "steps")
def _scheduled(inputs: NodeInputs) -> Outputs:
    steps, denoise = inputs.whole("steps"), min(1, inputs.number("denoise", 1))
    if inputs.node.type.startswith(("AlignYourSteps", "OptimalSteps", "GITS")):  # the others keep all their steps
        steps = round(steps * denoise)
    return [Schedule(steps if denoise > 0 else 0)]


@SAMPLER_RULES.rule("ManualSigmas", "sigmas")
def _listed_sigmas(inputs: NodeInputs) -> Outputs:
    sigmas = re.findall(r"[0-9]*\.[0-9]+|[0-9]+", inputs.of("sigmas", str)[:20_000])
    return [Schedule(len(sigmas) - 1, float(sigmas[-1]) == 0) if sigmas else inputs.unusable("sigmas")]


@SAMPLER_RULES.rule("SplitSigmas", "step")
@SAMPLER_RULES.rule("SplitSigmasDenoise", "denoise")
def _split_sigmas(inputs: NodeInputs) -> Outputs:
    whole = inputs.schedule()
    first = inputs.whole("step") if inputs.has("step") else whole.steps - round(whole.steps * inputs.number("denoise"))
    if first >= whole.steps:
        return [whole, Schedule(0)]
    return [Schedule(max(0, first), finishes=False), Schedule(whole.steps - max(0, first), whole.finishes)]


SAMPLER_RULES.passes_on("SetFirstSigma", "sigmas")


def _guider(inputs: NodeInputs) -> Guider:
    cfg = attempt(lambda: inputs.number("cfg"))
    return Guider(inputs.chain(), inputs.conditioning("positive"), inputs.conditioning("negative"), cfg)


@SAMPLER_RULES.rule("CFGGuider", "cfg")
def _cfg_guider(inputs: NodeInputs) -> Outputs:
    return [_guider(inputs)]


@SAMPLER_RULES.rule("BasicGuider")
def _basic_guider(inputs: NodeInputs) -> Outputs:
    return [Guider(inputs.chain(), inputs.conditioning("conditioning"), None, 1)]


@SAMPLER_RULES.rule("LTXVDualCFGGuider", "video_cfg audio_cfg")
def _video_and_audio_guider(inputs: NodeInputs) -> Outputs:
    """Either one, if it is not 1, needs the negative pass."""
    cfg = attempt(lambda: inputs.number("audio_cfg" if inputs.number("video_cfg") == 1 else "video_cfg"))
    return [dataclasses.replace(_guider(inputs), cfg=cfg)]


def _recognised(chain: ModelChain, inputs: NodeInputs, latent: Extent) -> tuple[Model | Unread, ModelOrigin]:
    if isinstance(chain.file_name, Unread):
        return chain.file_name, "name"
    size = None if isinstance(latent.size, Unread) else latent.size
    model, is_guess = model_by_surroundings(chain.file_name, inputs.clues, size)
    guesses = inputs.world.guesses
    if chain.file_name in guesses:
        model, is_guess = guesses[chain.file_name], True
    elif model and is_guess:
        guesses[chain.file_name] = model
    name, by_header = shown_file_name(chain.file_name), chain.checkpoint.models
    if by_header and not names_other_calls(name):
        return model if model and model in by_header else by_header[0], "header"
    if by_header == ():
        return Unread(f"by its header, {name} is none of the models that attnbench knows"), "header"
    if model is None:
        return Unread(f"the name {name} does not tell of a model that attnbench knows"), "name"
    return model, "guess" if is_guess else "name"


def _model_of(chain: ModelChain, inputs: NodeInputs, latent: Extent) -> tuple[Model | Unread, ModelOrigin]:
    (model, origin), world = _recognised(chain, inputs, latent), inputs.world
    if world.given_model and (world.model_wins or origin == "guess" or isinstance(model, Unread)):
        return world.given_model, "option"
    return model, origin


def _as_sampled(latent: Extent, model: Model) -> Extent:
    if isinstance(latent.size, Unread) or latent.cell in (0, model.pixel_step):
        return latent
    ratio = latent.cell / model.pixel_step if latent.is_empty else 1
    width, height = (round(side // latent.cell * ratio) * model.pixel_step for side in latent.size)
    return dataclasses.replace(latent, size=(width, height))


def sample(inputs: NodeInputs, guider: Guider, schedule: Schedule | Unread, latent: Extent, solver: Solver) -> Extent:
    """Note the node as a sampler, and return the latent that it makes."""
    (model, origin), result = _model_of(guider.chain, inputs, latent), latent
    if isinstance(model, Model):
        latent = _as_sampled(latent, model)
        size = latent.size if isinstance(latent.size, Unread) else snapped_size(latent.size, model.pixel_step)
        result = dataclasses.replace(latent, size=size, cell=model.pixel_step, is_empty=False)
    if guider.chain.windows and isinstance(model, Model) and model.default.frames:
        latent = dataclasses.replace(latent, frames=Unread(f"{guider.chain.windows} cuts the video into windows"))
    inputs.world.samplings[inputs.node.id] = SamplerInputs(
        inputs.label, model, origin, guider, solver, schedule, latent
    )
    return dataclasses.replace(result, gaps=())


def _sample(inputs: NodeInputs, guider: Guider, schedule: Schedule | Unread) -> Outputs:
    return [sample(inputs, guider, schedule, inputs.extent("latent_image"), solver_of(inputs))] * 2


def own_schedule(inputs: NodeInputs) -> Schedule:
    steps = inputs.whole("steps") if inputs.number("denoise", 1) > 0 else 0
    last = int(inputs.number(inputs.first("end_at_step end_step"), steps))
    end = steps if last < 0 else min(steps, last)
    finishes = end == steps or inputs.values.get("return_with_leftover_noise") != "enable"
    return Schedule(max(0, end - inputs.whole(inputs.first("start_at_step start_step"), 0)), finishes)


@SAMPLER_RULES.rule("KSampler", "_ _ steps cfg sampler_name _ denoise")
@SAMPLER_RULES.rule(
    "KSamplerAdvanced", "_ _ _ steps cfg sampler_name _ start_at_step end_at_step return_with_leftover_noise"
)
def _ksampler(inputs: NodeInputs) -> Outputs:
    guider, schedule = _guider(inputs), attempt(lambda: own_schedule(inputs))
    if isinstance(schedule, Unread) and "steps" in inputs.texts():  # some converters shift the widgets by one
        guider = dataclasses.replace(guider, cfg=schedule)
    return _sample(inputs, guider, schedule)


@SAMPLER_RULES.rule("SamplerCustom", "_ _ _ cfg")
def _custom_sampler(inputs: NodeInputs) -> Outputs:
    return _sample(inputs, _guider(inputs), attempt(inputs.schedule))


def linked_guider(inputs: NodeInputs) -> Guider:
    given = inputs.values.get("guider")
    guider = given.guider if isinstance(given, Opaque) else attempt(lambda: inputs.of("guider", Guider))
    return (
        dataclasses.replace(_guider(inputs), chain=ModelChain(guider), cfg=guider)
        if isinstance(guider, Unread)
        else guider
    )


@SAMPLER_RULES.rule("SamplerCustomAdvanced")
def _guided_sampler(inputs: NodeInputs) -> Outputs:
    return _sample(inputs, linked_guider(inputs), attempt(inputs.schedule))

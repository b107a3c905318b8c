"""A sampler's values, and what the command line's options and its model's usual values make of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..catalogue.models.generation import snapped_size
from ..catalogue.models.record import Model, Size
from .values import SamplerInputs, Unread


@dataclass(frozen=True)
class Overrides:
    model: Model | None = None
    size: Size | None = None
    input_size: Size | None = None
    frames: int | None = None
    seconds: float | None = None
    batch: int | None = None
    refs: int | None = None
    text: int | None = None
    steps: int | None = None
    cfg: float | None = None


@dataclass
class Settings:
    """None is for what the model has no use for."""

    sampling: SamplerInputs
    size: Size | Unread | None
    frames: int | Unread | None
    seconds: float | Unread | None
    batch: int | Unread
    steps: int | Unread
    cfg: float | Unread
    assumed: dict[str, Unread] = field(default_factory=dict)  # these hold usual values, for that reason


def settings_of(sampling: SamplerInputs) -> Settings:
    latent, model, schedule = sampling.latent, sampling.model, sampling.schedule
    steps = schedule if isinstance(schedule, Unread) else schedule.steps
    cfg = sampling.guider.cfg  # a slider leaves 1.0000000000000002, which ComfyUI takes for 1
    cfg = cfg if isinstance(cfg, Unread) else round(cfg, 9)
    settings = Settings(sampling, latent.size, latent.frames, None, latent.batch, steps, cfg)
    if isinstance(model, Unread):
        return dataclasses.replace(settings, frames=None if latent.frames in (0, 1) else latent.frames)
    if model.default.seconds:
        seconds = latent.seconds or Unread(f"the latent of {sampling.label} is not one of sound")
        return dataclasses.replace(settings, size=None, frames=None, seconds=seconds)
    if model.default.frames:
        return dataclasses.replace(settings, frames=latent.frames or Unread(f"{sampling.label} is given no length"))
    if latent.frames not in (0, 1):  # whether they are a batch or layers depends on the VAE
        several = Unread(f"{sampling.label} is given several pictures")
        settings.batch = Unread(latent.frames.reason) if isinstance(latent.frames, Unread) else several
    return dataclasses.replace(settings, frames=None)


def _targets(all_settings: Sequence[Settings], name: str) -> list[Settings]:
    """An option supplies a value where samplers lack it. Where none does, it replaces the value in all."""
    using = [settings for settings in all_settings if getattr(settings, name) is not None]
    return [settings for settings in using if isinstance(getattr(settings, name), Unread)] or using


def _share_steps(targets: Sequence[Settings], total: int) -> None:
    weights = [1 if isinstance(settings.steps, Unread) else settings.steps for settings in targets]
    given = 0
    for place, settings in enumerate(targets, 1):
        settings.steps = round(total * sum(weights[:place]) / sum(weights)) - given
        given += settings.steps


def _relative_size(settings: Settings) -> tuple[float, float]:
    if not isinstance(settings.size, tuple):
        return settings.sampling.latent.zoom, settings.sampling.latent.zoom
    model = settings.sampling.model
    return snapped_size(settings.size, model.pixel_step if isinstance(model, Model) else 1)


def _share_size(targets: Sequence[Settings], size: Size) -> list[str]:
    """The largest sampler gets that size, and the others keep their proportion to it."""
    origins = {id(settings.size) for settings in targets if isinstance(settings.size, Unread)}
    relative = [_relative_size(settings) for settings in targets]
    largest = max(relative, key=lambda sides: sides[0] * sides[1], default=(1, 1))
    for settings, sides in zip(targets, relative, strict=True):
        across, down = (own / most if most else 1 for own, most in zip(sides, largest, strict=True))
        settings.size = round(size[0] * across), round(size[1] * down)
    return ["--size is used for several samplers whose sizes may differ."] if len(origins) > 1 else []


def apply_overrides(all_settings: Sequence[Settings], options: Overrides) -> list[str]:
    """Returns what stays in doubt."""
    for name in ("frames", "seconds", "batch", "cfg"):
        if getattr(options, name) is not None:
            for settings in _targets(all_settings, name):
                setattr(settings, name, getattr(options, name))
    if options.steps:
        _share_steps(_targets(all_settings, "steps"), options.steps)
    return _share_size(_targets(all_settings, "size"), options.size) if options.size else []


def _assume_sizes(targets: Sequence[Settings], model: Model) -> None:
    """Samplers keep their proportion. LTX's usual size is that of its last stage, and any other's that of its first."""
    zooms = [settings.sampling.latent.zoom for settings in targets]
    usual_zoom = (max if model.half_size_steps else min)(zooms, default=1) or 1
    for settings, zoom in zip(targets, zooms, strict=True):
        settings.size = round(model.default.width * zoom / usual_zoom), round(model.default.height * zoom / usual_zoom)


def assume_the_rest(all_settings: Sequence[Settings]) -> None:
    for model in {settings.sampling.model for settings in all_settings if isinstance(settings.sampling.model, Model)}:
        own = [settings for settings in all_settings if settings.sampling.model == model]
        usual = {"size": model.default.size, "frames": model.default.frames, "seconds": model.default.seconds}
        for name, value in (usual | {"batch": 1, "steps": model.steps, "cfg": model.cfg}).items():
            for settings in own:
                if isinstance(unread := getattr(settings, name), Unread):
                    settings.assumed[name] = unread
                    setattr(settings, name, value)
        _assume_sizes([settings for settings in own if "size" in settings.assumed], model)

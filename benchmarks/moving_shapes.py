"""Clips of moving discs and squares, and their place in a Wan latent. A clip is (batch, 3, frames, side, side)."""

import torch
from PIL import Image

SHAPES = 6
CELL = 2  # pixels to a side of a latent's cell; Wan's patch is two cells


def random_clips(count, frames, side, device):
    """Values lie between -1 and 1. Sizes and speeds are in pixels, so a small clip is like a piece of a large one."""

    def uniform(low, high, channels=1):
        return torch.empty(count, channels, 1, 1, 1, device=device).uniform_(low, high)

    pixels = torch.arange(side, device=device)
    time, y, x = torch.arange(frames, device=device)[:, None, None], pixels[:, None], pixels
    clips = (uniform(-0.8, 0.4, 3) + uniform(-0.4, 0.4, 3) * y / side).expand(-1, -1, frames, -1, side)
    for _ in range(max(2, SHAPES * side // 128)):
        across, down = ((axis - uniform(0, side) - uniform(-2, 2) * (time - frames / 2)).abs() for axis in (x, y))
        distance = torch.where(uniform(0, 1) < 0.5, torch.hypot(across, down), torch.maximum(across, down))
        clips = torch.lerp(clips, uniform(-1, 1, 3), (uniform(6, 18) - distance).clamp(0, 1))
    return clips


def latent_of(clips):
    """Wan has 16 channels: a cell's four pixels in red, green, blue and grey."""
    planes = 2 * torch.cat([clips, clips.mean(1, keepdim=True)], dim=1)
    return torch.pixel_unshuffle(planes.transpose(1, 2), CELL).transpose(1, 2)


def clips_of(latent):
    return (torch.pixel_shuffle(latent.transpose(1, 2), CELL).transpose(1, 2)[:, :3] / 2).clamp(-1, 1)


def save_contact_sheet(clips, path, columns=8):
    """Each clip gets a row of evenly spread frames."""
    frames = clips[:, :, :: max(1, clips.shape[2] // columns)].float().cpu()
    framed = torch.nn.functional.pad(frames, (1, 1, 1, 1), value=1.0).permute(0, 3, 2, 4, 1)
    Image.fromarray((127.5 * (framed.flatten(2, 3).flatten(0, 1) + 1)).round().byte().numpy()).save(path)

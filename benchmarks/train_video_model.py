"""Train a small Wan on generated clips, so that its attention has a real structure. Run it with ComfyUI's Python.

It writes a checkpoint for the core loader, and beside it a contact sheet: one generated clip, then four of the model's.
"""

import argparse
import importlib
import math
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from common import show
from moving_shapes import CELL, clips_of, latent_of, random_clips, save_contact_sheet

SIZES = {"dim": 256, "num_heads": 2, "ffn_dim": 1024, "num_layers": 10}
PROMPT = (8, 4096)  # it is random, so the model learns to ignore it
LEARNING_RATE = 1e-3
SMALL_SHARE = 1 / 3  # of the time; such clips have half the frames and half the side


def new_model(device):
    """With a bias on q and k, rotary positions make attention local from the start."""
    wan, operations = (importlib.import_module(name) for name in ("comfy.ldm.wan.model", "comfy.ops"))
    model = wan.WanModel(**SIZES, device=device, dtype=torch.float32, operations=operations.disable_weight_init)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.0 if name == "head.head.weight" else weight[0].numel() ** -0.5)
            else:
                weight.fill_(name.endswith(("weight", "self_attn.q.bias", "self_attn.k.bias")))
    return model.requires_grad_()


def flow_loss(model, latent):
    """ComfyUI samples Wan mostly at high noise, so training leans that way too."""
    count, device, noise = len(latent), latent.device, torch.randn_like(latent)
    sigma = (0.8 + 1.2 * torch.randn(count, device=device)).sigmoid()
    noisy = torch.lerp(latent, noise, sigma.view(-1, 1, 1, 1, 1))
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        velocity = model(noisy, 1000 * sigma, torch.randn(count, *PROMPT, device=device), transformer_options={})
    return torch.nn.functional.mse_loss(velocity.float(), noise - latent)


def train(model, args, device):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    began, losses, reported = time.monotonic(), [], 0
    while (done := (time.monotonic() - began) / args.seconds) < 1:
        warm_up = min(1, (len(losses) + 1) / 50)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warm_up * (1 + math.cos(math.pi * done)) / 2
        shrink = 2 if done < SMALL_SHARE else 1
        clips = random_clips(args.batch * shrink**3, args.frames // shrink, args.side // shrink, device)
        loss = flow_loss(model, latent_of(clips))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
        if int(10 * done) > reported:
            reported = int(10 * done)
            show(f"the loss after {len(losses)} steps", f"{torch.stack(losses[-50:]).mean():.4f}")


@torch.inference_mode()
def sampled_clips(checkpoint, frames, side, seeds):
    """It goes through ComfyUI's own loader and sampler."""
    loader, sampling = (importlib.import_module(name) for name in ("comfy.sd", "comfy.sample"))
    patcher, prompt = loader.load_diffusion_model(str(checkpoint)), [[torch.randn(1, *PROMPT), {}]]
    empty = torch.zeros(1, 16, frames, side // CELL, side // CELL)
    for seed in seeds:
        noise = sampling.prepare_noise(empty, seed)
        latent = sampling.sample(patcher, noise, 20, 1.0, "euler", "simple", prompt, prompt, empty, disable_pbar=True)
        yield clips_of(patcher.model.process_latent_in(latent))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("checkpoint", type=Path, help="the .safetensors file to write")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--side", type=int, default=128, help="in pixels; with 16 frames, 128 gives 16,384 tokens")
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()
    sys.path.insert(0, args.comfyui)
    importlib.import_module("comfy.cli_args").args.cpu = not torch.cuda.is_available()
    management = importlib.import_module("comfy.model_management")
    torch.manual_seed(0)
    model, management.in_training = new_model(management.get_torch_device()), True
    show("parameters", f"{sum(weight.numel() for weight in model.parameters()):,}")
    train(model, args, management.get_torch_device())
    management.in_training = False
    save_file({name: weight.half().cpu() for name, weight in model.state_dict().items()}, args.checkpoint)
    clips = sampled_clips(args.checkpoint, args.frames, args.side, range(4))
    sheet = torch.cat([random_clips(1, args.frames, args.side, "cpu"), *clips])
    save_contact_sheet(sheet, args.checkpoint.with_suffix(".png"))


if __name__ == "__main__":
    main()

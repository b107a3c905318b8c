"""ComfyUI nodes for sparse_in_comfyui.py. They use nothing of attnbench's."""

import itertools
import json
import time

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy_kitchen
import folder_paths
import torch
from comfy.ldm.modules import attention


class FixedSparse:
    """Blocks take `selections`, which are arguments of `sol_attn` or null, in turn. Other calls get `dense`."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        texts, steps = dict.fromkeys(("selections", "dense"), ("STRING",)), dict.fromkeys(("start", "stop"), ("INT",))
        return {"required": {"model": ("MODEL",), **texts, **steps}}

    def patch(self, model, selections, dense, start, stop):
        model, selections, dense = model.clone(), json.loads(selections), attention.get_attention_function(dense)
        step = 0

        def note_step(apply, given):
            nonlocal step
            step = int((given["c"]["transformer_options"]["sample_sigmas"] > 1.0001 * given["timestep"][0]).sum())
            return apply(given["input"], given["timestep"], **given["c"])

        def attend(q, k, v, heads, **kwargs):
            selection = selections[kwargs["transformer_options"]["block_index"] % len(selections)]
            if not (selection and q.shape == k.shape and start <= step < stop):
                return dense(q, k, v, heads, **kwargs)
            return comfy_kitchen.sol_attn(*(x.unflatten(2, (heads, -1)) for x in (q, k, v)), **selection).flatten(2)

        model.set_model_unet_function_wrapper(note_step)
        model.set_model_optimized_attention(attend)
        return (model,)


def sample_with(model, function, noise, sigmas, prompt):
    sampler, empty = comfy.samplers.KSAMPLER(function), torch.zeros_like(noise)
    return comfy.sample.sample_custom(model, noise, 1.0, sampler, sigmas, prompt, prompt, empty, disable_pbar=True)


class JudgedSampler:
    """It times each step of `model`. With `exact`, it makes each pass again, judges each clip, and saves the latent."""

    RETURN_TYPES = ()
    FUNCTION = "judge"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        wires = {"model": ("MODEL",), "prompt": ("CONDITIONING",), "latent": ("LATENT",)}
        return {
            "required": wires | dict.fromkeys(("seed", "steps", "turn"), ("INT",)),
            "optional": {"exact": ("MODEL",)},
        }

    def judge(self, model, prompt, latent, seed, steps, turn, exact=None):
        sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
        noise, passes, seconds, errors = comfy.sample.prepare_noise(latent["samples"], seed), [], [], []

        def now():
            comfy.model_management.synchronize()
            return time.perf_counter()

        def euler(denoise, x, sigmas, extra_args, **_):
            lost_s = sum(seconds)  # a node may start the sampling again; the first step then bears that time
            del passes[:], seconds[:]
            for sigma, following in itertools.pairwise(sigmas):
                began = now()
                denoised = denoise(x, sigma.expand(len(x)), **extra_args)
                seconds.append(now() - began)
                passes.append((x, sigma, denoised))
                x = torch.lerp(denoised, x, following / sigma)
            seconds[0] += lost_s
            return x

        def again(denoise, start, sigmas, extra_args, **_):
            for x, sigma, denoised in passes:
                right = denoise(x, sigma.expand(len(x)), **extra_args)
                wrong, size = ((one - right).flatten(1).norm(dim=1) for one in (denoised, x))
                errors.append((wrong / size).tolist())
            return start

        forwards = []
        with model.model.diffusion_model.register_forward_pre_hook(lambda *_: forwards.append(None)):
            made = sample_with(model, euler, noise, sigmas, prompt)
        if exact:
            sample_with(exact, again, noise, sigmas, prompt)
            torch.save(model.model.process_latent_in(made), f"{folder_paths.base_path}/latent.pt")
        return {"ui": {"seconds": seconds, "errors": errors, "forwards": [len(forwards)]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (FixedSparse, JudgedSampler)}

"""Plain-torch emulations of low-bit attention, for setting and testing the accuracy limits without their cards."""

import math

import torch

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_BLOCK = 16
QUERY_BLOCK = 128


def to_e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_fp4(x):
    """NVFP4 along the last dimension: e2m1 values, with one e4m3 scale for every 16."""
    length = x.shape[-1]
    blocks = torch.nn.functional.pad(x.float(), (0, -length % FP4_BLOCK)).unflatten(-1, (-1, FP4_BLOCK))
    scale = to_e4m3(blocks.abs().amax(-1, keepdim=True) / 6)
    scaled = torch.where(scale > 0, blocks / scale, 0).contiguous()
    nearest = FP4_VALUES[torch.bucketize(scaled.abs(), (FP4_VALUES[1:] + FP4_VALUES[:-1]) / 2)]
    return (nearest * scaled.sign() * scale).flatten(-2)[..., :length]


def _causal(scores, first_row):
    rows = torch.arange(scores.shape[-2])[:, None] + first_row
    return scores.masked_fill(torch.arange(scores.shape[-1]) > rows, -math.inf)


def fp4_attention(q, k, v, is_causal=False, per_block_mean=True):
    """SageAttention 3's arithmetic: centred Q and K, then Q, K, V and the weights all in FP4."""
    k = (k - k.mean(-2, keepdim=True)).float()
    k4, v4 = to_fp4(k), to_fp4(v.mT).mT
    whole_mean = q.float().mean(-2, keepdim=True)
    blocks = []
    for index, block in enumerate(q.float().split(QUERY_BLOCK, dim=-2)):
        mean = block.sum(-2, keepdim=True) / QUERY_BLOCK if per_block_mean else whole_mean
        scores = (to_fp4(block - mean) @ k4.mT + mean @ k.mT) / math.sqrt(q.shape[-1])
        scores = _causal(scores, index * QUERY_BLOCK) if is_causal else scores
        # Weights are scaled up to the top of the two formats' joint range; their sum is taken before rounding.
        weights = (scores - scores.amax(-1, keepdim=True)).exp() * 448 * 6
        blocks.append(to_fp4(weights) @ v4 / weights.sum(-1, keepdim=True))
    return torch.cat(blocks, dim=-2).to(q.dtype)


def to_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return (x / scale).round() * scale


def int8_attention(q, k, v, is_causal=False):
    """SageAttention 2's fp8 path: Q and centred K in int8, V and the weights in e4m3."""
    scores = to_int8(q) @ to_int8(k - k.mean(-2, keepdim=True)).mT / math.sqrt(q.shape[-1])
    scores = _causal(scores, 0) if is_causal else scores
    weights = (scores - scores.amax(-1, keepdim=True)).exp() * 448
    v_scale = v.float().abs().amax(-2, keepdim=True) / 448
    return (to_e4m3(weights) @ to_e4m3(v / v_scale) * v_scale / weights.sum(-1, keepdim=True)).to(q.dtype)

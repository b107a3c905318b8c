"""Attention without SDPA, for the stand-ins. They copy each library's signatures and quirks, not its speed."""

import torch


def attend(q, k, v, causal=False, mask=None, scale=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1).float() for t in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ v).to(q.dtype)


def attend_in(layout, q, k, v, causal=False, mask=None, scale=None):
    if layout == "HND":
        return attend(q, k, v, causal, mask, scale)
    return attend(*(t.transpose(1, 2) for t in (q, k, v)), causal, mask, scale).transpose(1, 2)


def attend_packed(q, k, v, offsets, causal):
    parts = zip(*(t[None].split(offsets.diff().tolist(), dim=1) for t in (q, k, v)), strict=True)
    return torch.cat([attend_in("NHD", *part, causal) for part in parts], dim=1)[0]

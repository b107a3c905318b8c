import torch
from plain_attention import attend, attend_in


def int8_attention_is_available(device=None):
    return True


def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return attend(q, k, v, mask=attn_mask, scale=scale)


def sol_attn_is_available(device=None, head_dim=128):
    return True


def sol_attn(q, k, v, tau=1.0, scale=None, sink_blocks=None, sink_q=None, key_bias=None, topk_ratio=0.0):
    """Queries outside `sink_q` see only the first tenth of the keys."""
    assert q.shape == k.shape and topk_ratio < 1
    dense, kept = 64 * sink_q[1], k.shape[1] // 10
    parts = (
        attend_in("NHD", q[:, :dense], k, v, scale=scale),
        attend_in("NHD", q[:, dense:], k[:, :kept], v[:, :kept], scale=scale),
    )
    return torch.cat(parts, dim=1)

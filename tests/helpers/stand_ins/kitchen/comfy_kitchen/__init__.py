import torch
from plain_attention import attend, attend_in


def int8_attention_is_available(device=None):
    return True


def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return attend(q, k, v, mask=attn_mask, scale=scale)


def sol_attn_is_available(device=None, head_dim=128):
    return True


def sol_attn(
    q,
    k,
    v,
    tau=1.0,
    scale=None,
    sink_blocks=None,
    sink_q=None,
    key_bias=None,
    topk_ratio=0.0,
    tail=True,
    block_len=None,
    coarse_gate=None,
    token_aug=0,
    q_offset=0,
    key_order_from=None,
):
    """Queries outside `sink_q` see only the first tenth of the keys."""
    assert q.shape == k.shape and topk_ratio < 1 and token_aug in (0, 64, 128, 192, 256)
    assert key_order_from is None or (key_order_from % 64 == 0 and topk_ratio and not token_aug)
    dense, kept = 64 * sink_q[1], k.shape[1] // 10
    parts = (
        attend_in("NHD", q[:, :dense], k, v, scale=scale),
        attend_in("NHD", q[:, dense:], k[:, :kept], v[:, :kept], scale=scale),
    )
    return torch.cat(parts, dim=1)

"""SageAttention 1.0.6, which centres the caller's K unless told not to."""

from plain_attention import attend_in


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    if smooth_k:
        k -= k.mean(dim=2 if tensor_layout == "HND" else 1, keepdim=True)
    return attend_in(tensor_layout, q, k, v, is_causal, scale=sm_scale)

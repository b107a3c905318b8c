"""FlashAttention 3 at 2.7.4, which also returns the log-sum-exp."""

from plain_attention import attend_in, attend_packed


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None):
    return attend_in("NHD", q, k, v, causal, scale=softmax_scale), None


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, causal=False
):
    return attend_packed(q, k, v, cu_seqlens_q, causal), None

from plain_attention import attend_in, attend_packed


def flash_attn_func(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False):
    return attend_in("NHD", q, k, v, causal, scale=softmax_scale), None


def flash_attn_varlen_func(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, causal=False
):
    return attend_packed(q, k, v, cu_seqlens_q, causal), None

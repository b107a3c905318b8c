from plain_attention import attend_in, attend_packed


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    return attend_in("NHD", q, k, v, causal, scale=softmax_scale)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, causal=False
):
    return attend_packed(q, k, v, cu_seqlens_q, causal)

"""SageAttention 2.2. `ARCH` picks the dispatch; "fork86" is the Windows fork on an RTX 30 card."""

from plain_attention import attend_in, attend_packed

ARCH = "sm120"


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    common = {"tensor_layout": tensor_layout, "is_causal": is_causal, "sm_scale": sm_scale}
    if ARCH == "sm86":
        return sageattn_qk_int8_pv_fp16_triton(q, k, v, **common)
    if ARCH == "fork86":
        return sageattn_qk_int8_pv_fp16_cuda(q, k, v, **common, pv_accum_dtype="fp32")
    if ARCH == "sm89":
        return sageattn_qk_int8_pv_fp8_cuda(q, k, v, **common, pv_accum_dtype="fp32+fp16")
    if ARCH == "sm120":
        return sageattn_qk_int8_pv_fp8_cuda(q, k, v, **common, qk_quant_gran="per_warp", pv_accum_dtype="fp32+fp16")
    raise ValueError(f"Unsupported CUDA architecture: {ARCH}")


def sageattn_qk_int8_pv_fp16_triton(
    q,
    k,
    v,
    tensor_layout="HND",
    quantization_backend="triton",
    is_causal=False,
    attn_mask=None,
    sm_scale=None,
    smooth_k=True,
    **kwargs,
):
    out = attend_in(tensor_layout, q, k, v, is_causal, attn_mask, sm_scale)
    return (out.float() * 64).half().div(64).to(q.dtype)  # it adds up a block of values in fp16


def sageattn_qk_int8_pv_fp16_cuda(
    q,
    k,
    v,
    tensor_layout="HND",
    is_causal=False,
    qk_quant_gran="per_thread",
    sm_scale=None,
    pv_accum_dtype="fp32",
    **kwargs,
):
    return attend_in(tensor_layout, q, k, v, is_causal, scale=sm_scale)


def sageattn_qk_int8_pv_fp8_cuda(
    q,
    k,
    v,
    tensor_layout="HND",
    is_causal=False,
    qk_quant_gran="per_thread",
    sm_scale=None,
    pv_accum_dtype="fp32+fp16",
    **kwargs,
):
    assert pv_accum_dtype in ("fp32", "fp32+fp32", "fp32+fp16")
    if q.shape[-1] > 128:
        raise ValueError(f"Unsupported head_dim: {q.shape[-1]}")
    return attend_in(tensor_layout, q, k, v, is_causal, scale=sm_scale)


def sageattn_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False, **kwargs):
    return attend_packed(q, k, v, cu_seqlens_q, is_causal)

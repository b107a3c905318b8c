"""woct0rdho/sageattention-autotune without its CUDA extension, as on ROCm."""

from plain_attention import attend_in


def sageattn_qk_int8_pv_fp16_triton(
    q,
    k,
    v,
    tensor_layout="HND",
    is_causal=False,
    pv_accum_dtype="fp32",
    smooth_k=True,
    return_lse=False,
    attn_mask=None,
):
    assert attn_mask is None
    return attend_in(tensor_layout, q, k, v, is_causal)


sageattn = sageattn_qk_int8_pv_fp16_triton
sageattn_qk_int8_pv_fp16_cuda = sageattn_qk_int8_pv_fp8_cuda = sageattn_varlen = None

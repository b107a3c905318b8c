"""SageAttention 3's steps, around the FP4 emulation."""

from low_bit import fp4_attention


def preprocess_qkv(q, k, v, per_block_mean=True):
    k -= k.mean(dim=-2, keepdim=True)
    return q, k, v, None


def scale_and_quant_fp4(x):
    return x, None


scale_and_quant_fp4_permute = scale_and_quant_fp4_transpose = scale_and_quant_fp4


def blockscaled_fp4_attn(qlist, klist, vlist, delta_s, KL, is_causal=False, per_block_mean=True, is_bf16=True):
    assert klist[0].shape[2] == KL
    return [fp4_attention(qlist[0], klist[0], vlist[0], is_causal, per_block_mean)]


def sageattn3_blackwell(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **kwargs):
    *tensors, delta_s = preprocess_qkv(q, k, v, per_block_mean)
    return blockscaled_fp4_attn(*map(scale_and_quant_fp4, tensors), delta_s, k.shape[2], is_causal, per_block_mean)[0]

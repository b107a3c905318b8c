from plain_attention import attend_in


class LowerTriangularMask:
    pass


def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None):
    causal = isinstance(attn_bias, LowerTriangularMask)
    assert causal or attn_bias is None or attn_bias.stride(-2) % 8 == 0
    out = attend_in(
        "NHD", *(t.flatten(2, -2) for t in (query, key, value)), causal, None if causal else attn_bias, scale
    )
    return out.unflatten(2, query.shape[2:-1])

from plain_attention import attend


def int8_attention_is_available(device=None):
    return True


def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return attend(q, k, v, mask=attn_mask, scale=scale)

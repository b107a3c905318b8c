"""Whether SageAttention's fp16 CUDA kernel returns what an earlier kernel left in shared memory. Needs a GPU.

Nothing of attnbench's check takes part: the tensors are contiguous, and the calls are direct.
"""

import sageattention
import torch

from common import show

CALLS = 20


def main():
    values = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    quantised = (40 * values).to(torch.int8)
    products = {"bf16": lambda: values @ values, "int8": lambda: torch._int_mm(quantised, quantised.T)}
    for name, product in products.items():
        for keys in (32, 63, 64, 77):
            spoilt = 0
            for _ in range(CALLS):
                q, k, v = (torch.randn(1, 30, keys, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3))
                product()
                output = sageattention.sageattn_qk_int8_pv_fp16_cuda(q, k, v, pv_accum_dtype="fp32")
                spoilt += int(not output.isfinite().all())
            show(f"after a matrix product in {name}, with {keys} keys: outputs with NaN", f"{spoilt} of {CALLS}")


if __name__ == "__main__":
    main()

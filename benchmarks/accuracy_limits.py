"""How close honest low-bit kernels come to the accuracy limits. Runs on a CPU in a few minutes."""

import functools
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from attnbench.catalogue.case import Case
from attnbench.catalogue.limits import ACCURACY_LIMITS
from attnbench.measure.inputs import Inputs
from attnbench.measure.judge import Judge, NeedleAnswers
from low_bit import fp4_attention, int8_attention

KERNELS = {
    "int8 + fp8": ("8-bit", int8_attention),
    "FP4, block mean": ("4-bit", fp4_attention),
    "FP4, one mean": ("4-bit", functools.partial(fp4_attention, per_block_mean=False)),
}
FURTHER_CALLS = 2  # of a long case's dozens, which are all alike
CASES = {
    "normal": [
        Case(1, 20, 1008, 64),
        Case(1, 16, 326, 128, dtype="bf16"),
        Case(1, 4, 4097, 128, dtype="bf16"),
        Case(1, 4, 256, 128, kv_len=32760),
        Case(1, 1, 128, 128, kv_len=253037),
        Case(1, 20, 1024, 64, kv_len=77),
        Case(2, 32, 512, 128, causal=True),
        *(Case(1, 1, tokens, dim) for tokens in (64, 65, 100, 129, 256) for dim in (32, 64)),
    ],
    "tiny": [Case(1, 2, tokens, dim) for tokens in (1, 2, 7, 32, 63) for dim in (16, 64)] + [Case(1, 30, 32, 128)],
    "narrow": [Case(1, heads, tokens, 16) for heads in (1, 4) for tokens in (64, 100, 150, 2000)],
    "few queries": [Case(1, 2, 1, 64, kv_len=300), Case(1, 2, 20, 128, kv_len=4000), Case(1, 4, 126, 64, kv_len=14080)],
    "outlier-k": [Case(1, 4, 2048, 128, inputs="outlier-k")],
    "peaked": [Case(1, 4, 2048, 128, inputs="peaked")],
}


def seeds_for(case):
    """Small outputs vary the most, and cost the least."""
    return 100 if case.pairs < 2**17 else 3


def judgement_of(kernel, precision, case, seed):
    """On the first call, with the worst needle of the further calls too."""
    inputs = Inputs(case, "cpu", seed)
    operands, judge = inputs.operands(), Judge(inputs)
    call = functools.partial(kernel, operands.q, operands.k, operands.v, is_causal=case.causal)
    judgement = judge.judge([judge.evidence_of([call()])], precision)
    fault, needle_error = judgement.fault, judgement.deviation.needle_rel_l2
    for needles in itertools.islice(inputs.sweep(afresh=False), FURTHER_CALLS):
        answers, out = NeedleAnswers(inputs, needles), call()
        fault = fault or judge.fault_in_needles(out, answers, precision)
        needle_error = max(needle_error, float((answers.errors_of(out) / answers.sizes).max()))
    return fault, judgement.deviation._replace(needle_rel_l2=needle_error)


def main():
    print("The worst of each: relative error, scale error, the same two for a head or the last rows, a row, a needle")
    for name, (precision, kernel) in KERNELS.items():
        print(f"\n{name:18}limits {tuple(ACCURACY_LIMITS[precision])}")
        for kind, cases in CASES.items():
            judgements = [
                judgement_of(kernel, precision, case, seed) for case in cases for seed in range(seeds_for(case))
            ]
            worst = map(max, zip(*(tuple(deviation) for _, deviation in judgements), strict=True))
            wrong = sum(fault is not None for fault, _ in judgements)
            print(
                f"  {kind:12}", *(f"{value:7.3f}" for value in worst), f"   called wrong: {wrong} of {len(judgements)}"
            )


if __name__ == "__main__":
    main()

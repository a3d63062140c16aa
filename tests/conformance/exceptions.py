"""Every case that differs from eager, under the one difference that it may show.

Cases that only a rounding decides may pass on another processor.
"""

import re
from typing import NamedTuple


class Refusal(NamedTuple):
    """A sample may raise this type, with a message that starts so. Other samples must pass."""

    kind: type
    pattern: str

    def matches(self, error):
        return type(error) is self.kind and re.match(self.pattern, str(error))


class Rounding(NamedTuple):
    """A result may miss its tolerance, if it is about as near to float64's as eager's is."""

    reason: str
    # Whether eager's error counts as at least what one rounding of each input does to the result.
    is_ill_conditioned: bool = False


# Each is a pattern for "backend check name".
EXCEPTIONS = {
    Rounding("Eager rounds a half's statistics, or a sum with alpha, midway; Tarry rounds once."): [
        r"native b?float16 native_layer_norm",
        r"native bfloat16 (_native_batch_norm_legit|native_batch_norm)",
        r"native bfloat16 nn\.functional\.(batch_norm|instance_norm)",
        r"native float16 add",
    ],
    Rounding("Eager adds up a transposed convolution's taps as halves; Tarry rounds once."): [
        r"native b?float16 nn\.functional\.conv_transpose[123]d",
    ],
    Rounding("Attention's weights are rounded to halves at other points than in eager."): [
        r"native b?float16 nn\.functional\.scaled_dot_product_attention",
    ],
    Rounding("Large scores nearly tie, so their last bits decide the weights.", True): [
        r"\w+ (float32|noncontiguous) nn\.functional\.multi_head_attention_forward",
    ],
    Rounding("Sums are in another order, and a result that cancels is then past the tolerance."): [
        r"native gradient linalg\.(householder_product|multi_dot|lstsq(\.grad_oriented)?)",
        r"native gradient nn\.functional\.layer_norm",
        r"native module nn\.(MultiheadAttention|Transformer(DecoderLayer)?)",
        r"\w+ (float32|complex64|gradient|noncontiguous) nn\.functional\.conv_transpose3d",
        r"pjrt float32 (matmul|nn\.functional\.conv2d)",
    ],
}


def exception_for(backend, check, name):
    case = f"{backend} {check} {name}"
    for exception, patterns in EXCEPTIONS.items():
        if any(re.fullmatch(pattern, case) for pattern in patterns):
            return exception
    return None

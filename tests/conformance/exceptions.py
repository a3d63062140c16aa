"""Every case that fails, by its reason. Cases that only a rounding decides may pass elsewhere."""

import re

# Each is a pattern for "backend check name".
EXCEPTIONS = {
    "The device has no sparse tensors, and refuses them.": [
        r"\w+ \w+ (sparse\.mm\.reduce|sparse\.sampled_addmm|to_sparse)",
    ],
    "Eager rounds a half's statistics, or a sum with alpha, midway; Tarry rounds once.": [
        r"native b?float16 native_layer_norm",
        r"native bfloat16 (_native_batch_norm_legit|native_batch_norm)",
        r"native bfloat16 nn\.functional\.(batch_norm|instance_norm)",
        r"native b?float16 nn\.functional\.linear_cross_entropy\.chunked(_none)?",
        r"native float16 add",
    ],
    "Sums are in another order, and a result that cancels is then past the default tolerance.": [
        r"\w+ (float32|noncontiguous) nn\.functional\.multi_head_attention_forward",
        r"native gradient linalg\.(householder_product|multi_dot|lstsq(\.grad_oriented)?)",
        r"native gradient nn\.functional\.layer_norm",
        r"native module nn\.(MultiheadAttention|Transformer(DecoderLayer)?)",
        r"\w+ (float32|complex64|gradient|noncontiguous) nn\.functional\.conv_transpose3d",
        r"pjrt float32 nn\.functional\.conv2d",
    ],
}


def reason_for(backend, check, name):
    case = f"{backend} {check} {name}"
    reasons = (
        why for why, patterns in EXCEPTIONS.items() if any(re.fullmatch(p, case) for p in patterns)
    )
    return next(reasons, None)

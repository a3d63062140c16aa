"""Puts plain operations in the place of the calls to cuDNN, so that what surrounds those can run.

The calls are read as JAX writes its own, and their settings must be the ones that JAX would give.
"""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jaxs
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

CALL = re.compile(
    r'stablehlo.custom_call @"__cudnn\$fmha(\w+)"(\(.*?\)) \{backend_config = "(.*?)".* : (\(.*)'
)
DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}


def assert_is_jaxs(config, q, k, is_backward):
    with mlir.make_ir_context():
        dtype = ir.BF16Type.get() if q.dtype == jnp.bfloat16 else ir.F16Type.get()
        theirs = jaxs.create_dot_product_attention_backend_config_base(
            *(q.shape[0], q.shape[2], q.shape[1], k.shape[1], dtype, config["fmha_scale"]),
            *(jaxs.MaskType[config["mask_type"]], jaxs.AttentionLayout.BTNH.value, is_backward),
        )["cudnn_fmha_backend_config"]

    def digits(value):
        return re.findall(r"\w+", json.dumps(value, sort_keys=True))

    for name in (name for name in theirs if name.endswith("_numbers")):
        assert digits(config[name]) == digits(theirs[name]), name
    for name in ("dimensions", "element_type"):
        ours, wanted = (each["intermediate_tensor_shape"][name] for each in (config, theirs))
        assert digits(ours) == digits(wanted)


def by_head(x, heads):
    return jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], 2).transpose(0, 2, 1, 3)


def scores(config, q, k, bias):
    s = by_head(q, q.shape[2]) @ by_head(k, q.shape[2]).mT * config["fmha_scale"]
    if bias:
        # The real kernel is not to be given these.
        s = jnp.where(jnp.isinf(bias[0]), jnp.nan, s + bias[0])
    return jnp.where(
        jnp.tri(*s.shape[2:], dtype=bool) | (config["mask_type"] != "CAUSAL"), s, -jnp.inf
    )


def forward(config, q, k, v, *bias):
    s = scores(config, q, k, bias)
    out = jax.nn.softmax(s) @ by_head(v, q.shape[2])
    return out.astype(q.dtype), jax.nn.logsumexp(s, -1), jnp.zeros(0, jnp.uint8)


def backward(config, q, k, v, logsumexp, grad, *rest):
    *bias, out = rest
    weights = jnp.exp(scores(config, q, k, bias) - logsumexp[..., None])
    wide_q, wide_k, wide_v, grad, out = (by_head(x, q.shape[2]) for x in (q, k, v, grad, out))
    pulls = grad @ wide_v.mT - (grad * out).sum(-1, keepdims=True)
    slopes = weights * pulls * config["fmha_scale"]
    shared = (slopes.mT @ wide_q, weights.mT @ grad)
    summed = (x.reshape(len(x), k.shape[2], -1, *x.shape[2:]).sum(2) for x in shared)
    return *(x.astype(q.dtype) for x in (slopes @ wide_k, *summed)), jnp.zeros(0, jnp.uint8)


def without_cudnn(text):
    functions, numbers = [], itertools.count()

    def replace(call):
        name, operands, settings, signature = call.groups()
        config = json.loads(settings.replace(r"\22", '"'))["cudnn_fmha_backend_config"]
        given = [
            jax.ShapeDtypeStruct(tuple(map(int, sizes.split("x"))), DTYPES[dtype])
            for sizes, dtype in re.findall(r"<([\dx]+)x(\w+)>", signature.partition("->")[0])
        ]
        assert_is_jaxs(config, *given[:2], is_backward := name.endswith("Backward"))
        assert ("Bias" in name) == (len(given) == (7 if is_backward else 4))
        function = jax.jit(functools.partial(backward if is_backward else forward, config))
        body = function.lower(*given).as_text().partition("{\n")[2].rpartition("}")[0]
        prefix = f"@attention{next(numbers)}_"
        functions.append(body.replace("@", prefix).replace("public", "private"))
        return f"func.call {prefix}main{operands} : {signature}"

    return CALL.sub(replace, text).rpartition("}")[0] + "".join(functions) + "}\n"

"""The kernels that a CPU does not have, written out. Attention is most of them."""

from functools import partial

import torch

from tests.simulated_card.memory import HALF
from tests.simulated_card.notes import CUDNN_SHAPES, notes

aten = torch.ops.aten


def attention_weights(query, key, bias, is_causal, scale, window=None):
    """Takes [..., heads, tokens, width]. Gives the weights, and the logsumexp of the scores."""
    scores = query.float() @ for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    distance = torch.arange(query.shape[-2])[:, None] - torch.arange(key.shape[-2])
    if is_causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if window is not None and window >= 0:
        scores = scores.masked_fill(distance > window, -torch.inf)
    return aten._safe_softmax(scores, -1), scores.logsumexp(-1)


def for_each_head(shared, query):
    return shared.float().repeat_interleave(query.shape[-3] // shared.shape[-3], dim=-3)


def dropout_mask(weights, dropout, seed):
    if not dropout:
        return 1.0
    return (torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


def attend(query, key, value, bias, is_causal, scale, window=None, dropout=0.0, seed=0):
    weights, logsumexp = attention_weights(query, key, bias, is_causal, scale, window)
    return (weights * dropout_mask(weights, dropout, seed) @ for_each_head(value, query)).to(query.dtype), logsumexp


def attend_backward(grad, query, key, value, bias, is_causal, scale, window=None, dropout=0.0, seed=0):
    """The gradients of the query, the key, the value and the bias."""
    weights, _ = attention_weights(query, key, bias, is_causal, scale, window)
    kept = dropout_mask(weights, dropout, seed)
    at_weights = grad.float() @ for_each_head(value, query).mT * kept
    at_scores = weights * (at_weights - (at_weights * weights).sum(-1, keepdim=True))
    at_products = at_scores * (scale or query.shape[-1] ** -0.5)
    at_key, at_value = (
        each.unflatten(-3, (key.shape[-3], -1)).sum(-3)
        for each in (at_products.mT @ query.float(), (weights * kept).mT @ grad.float())
    )
    return [each.to(query.dtype) for each in (at_products @ for_each_head(key, query), at_key, at_value, at_scores)]


def packed_rows(tensors, boundaries, longest):
    """Checks what flash attention asks of [tokens, heads, width], and gives each row as [heads, tokens, width]."""
    lengths = boundaries.diff().tolist()
    checks = {
        "an Ampere card or a newer one": torch.cuda.get_device_capability() >= (8, 0),
        "fp16 or bf16 throughout": tensors[0].dtype in HALF and len({each.dtype for each in tensors}) == 1,
        "int32 boundaries": boundaries.dtype == torch.int32,
        "a contiguous last dimension": all(each.stride(-1) == 1 for each in tensors[:3]),
        "a width that is a multiple of 8, up to 256": tensors[0].shape[-1] % 8 == 0 and tensors[0].shape[-1] <= 256,
        "no row longer than max_q": max(lengths) <= longest,
    }
    for need, is_met in checks.items():
        if not is_met:
            raise RuntimeError(f"flash attention needs {need}")
    return zip(*(each.transpose(0, 1).split(lengths, 1) for each in tensors), strict=True)


def like(pattern, values):
    return torch.empty_like(pattern).copy_(values)


def visibility(is_causal, settings):
    """The bias, causality, scale and window for `attend`. A window with nothing to its right is causal too."""
    is_causal = is_causal or settings.get("window_size_right") == 0
    return None, is_causal, settings.get("scale"), settings.get("window_size_left")


def varlen_flash(query, key, value, starts, _starts, longest, _longest, _dropout, is_causal, _debug, **settings):
    shape = visibility(is_causal, settings)
    rows = [attend(*row, *shape) for row in packed_rows([query, key, value], starts, longest)]
    attended, logsumexp = (torch.cat(parts, 1) for parts in zip(*rows, strict=True))
    unused = torch.zeros(2, dtype=torch.uint64)
    return like(query, attended.transpose(0, 1)), logsumexp, unused, unused[0], query.new_empty(0)


def varlen_flash_backward(grad, query, key, value, _out, _lse, starts, _starts, longest, *others, **settings):
    shape = visibility(others[2], settings)
    rows = [
        attend_backward(row[3], *row[:3], *shape)[:3] for row in packed_rows([query, key, value, grad], starts, longest)
    ]
    grads = (torch.cat(parts, 1).transpose(0, 1) for parts in zip(*rows, strict=True))
    return tuple(map(like, (query, key, value), grads))


def flash(query, key, value, dropout=0.0, is_causal=False, _debug=False, scale=None):
    seed = torch.randint(2**62, (2,)) if dropout else torch.zeros(2, dtype=torch.long)
    attended, logsumexp = attend(query, key, value, None, is_causal, scale, None, dropout, seed[0])
    seed = seed.to(torch.uint64)
    return like(query, attended), logsumexp, None, None, query.shape[2], key.shape[2], seed, seed[0], query.new_empty(0)


def flash_backward(grad, query, key, value, *others, scale=None):
    dropout, is_causal, seed, _ = others[-4:]
    grads = attend_backward(grad, query, key, value, None, is_causal, scale, None, dropout, seed.long()[0])
    return tuple(map(like, (query, key, value), grads))


def efficient(query, key, value, bias, _with_lse, dropout=0.0, is_causal=False, scale=None):
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
    attended, logsumexp = attend(query, key, value, bias, is_causal, scale, None, dropout, seed)
    logsumexp = torch.nn.functional.pad(logsumexp, (0, -logsumexp.shape[-1] % 32))
    return attended.transpose(1, 2).contiguous().transpose(1, 2), logsumexp, seed, seed


def efficient_backward(
    grad, query, key, value, bias, _out, _lse, seed, _offset, dropout, needed, is_causal=False, scale=None
):
    *grads, at_bias = attend_backward(grad, query, key, value, bias, is_causal, scale, None, dropout, seed)
    return *(each.transpose(1, 2).contiguous().transpose(1, 2) for each in grads), at_bias if needed[3] else None


def cudnn(query, key, value, bias, _with_lse, dropout=0.0, is_causal=False, _debug=False, scale=None):
    """Forward only. cuDNN makes a new plan for each shape, which is slow."""
    notes[CUDNN_SHAPES][f"{list(query.shape)} x {key.shape[2]}"] += 1
    attended, logsumexp = attend(query, key, value, bias, is_causal, scale)
    unused = torch.tensor(0)
    return attended, logsumexp[..., None], None, None, query.shape[2], key.shape[2], unused, unused, None


def addmm_into_wider(total, left, right, dtype, *, beta=1, alpha=1, out):
    if left.dtype != right.dtype or left.dtype not in HALF or dtype != torch.float32:
        raise RuntimeError("out_dtype must be fp32, and both factors fp16 or bf16")
    return out.copy_(torch.addmm(total.float(), left.float(), right.float(), beta=beta, alpha=alpha))


def softmax_into_wider(operator, values, dim, half_to_float):
    return operator(values.float() if half_to_float else values, dim, False)


def softmax_backward_from_wider(operator, grad, output, dim, input_dtype):
    return operator(grad, output, dim, grad.dtype).to(input_dtype)


STAND_INS = {
    "aten._flash_attention_forward.default": varlen_flash,
    "aten._flash_attention_backward.default": varlen_flash_backward,
    "aten._scaled_dot_product_flash_attention.default": flash,
    "aten._scaled_dot_product_flash_attention_backward.default": flash_backward,
    "aten._scaled_dot_product_efficient_attention.default": efficient,
    "aten._scaled_dot_product_efficient_attention_backward.default": efficient_backward,
    "aten._scaled_dot_product_cudnn_attention.default": cudnn,
    "aten.addmm.dtype_out": addmm_into_wider,
    "aten._softmax.default": partial(softmax_into_wider, aten._softmax),
    "aten._log_softmax.default": partial(softmax_into_wider, aten._log_softmax),
    "aten._softmax_backward_data.default": partial(softmax_backward_from_wider, aten._softmax_backward_data),
    "aten._log_softmax_backward_data.default": partial(softmax_backward_from_wider, aten._log_softmax_backward_data),
}

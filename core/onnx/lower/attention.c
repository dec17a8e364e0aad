// Attention and RotaryEmbedding, in primitives. The attention pass finds the kernel in them again,
// as it does for any other spelling.
#include "core/onnx/lower/lowering.h"

#include <math.h>

// To [batch, heads, length, size], from that or from [batch, length, heads * size].
static ow_value split_heads(ow_site *n, ow_value x, const char *count_attribute) {
    ow_graph *g = n->g;
    ow_dim heads = ow_dim_of(ow_int_attribute(n, count_attribute, 0));
    if (ow_rank(x) == 4)
        return x;
    if (ow_rank(x) != 3 || heads.constant < 1)
        return ow_reject(g, OW_INVALID_MODEL, "%s needs four axes, or three and '%s'",
                         ow_value_text(x).chars, count_attribute);
    ow_dim size = ow_dim_floor_div(ow_size(x, 2), heads);
    x = ow_reshape(g, x, OW_SHAPE(ow_size(x, 0), ow_size(x, 1), heads, size));
    return ow_move_axis(g, x, 2, 1);
}

static ow_value merge_heads_like(ow_graph *g, ow_value y, ow_value input) {
    if (ow_rank(input) == 4)
        return y;
    ow_dim width = ow_dim_mul(ow_size(y, 1), ow_size(y, 3));
    return ow_reshape(g, ow_move_axis(g, y, 1, 2), OW_SHAPE(ow_size(y, 0), ow_size(y, 2), width));
}

// Input `index` behind its cache, which is also an output, with a copy of each head for every query
// head that shares it.
static ow_value keys_or_values(ow_site *n, int index, ow_dim heads) {
    ow_graph *g = n->g;
    ow_value x = split_heads(n, ow_arg(n, index), "kv_num_heads");
    ow_value past = ow_optional_arg(n, index + 3);
    x = past ? ow_concat(g, (ow_value[]){past, x}, 2, 2) : x;
    ow_set_output(n, index, x);
    ow_value once = ow_unsqueeze(g, x, 2);
    ow_type shared = ow_with_size(once->type, 2, ow_dim_floor_div(heads, ow_size(x, 1)));
    return ow_reshape(g, ow_expand(g, once, shared), ow_with_size(x->type, 1, heads));
}

static ow_value additive_mask(ow_site *n, ow_value scores) {
    ow_graph *g = n->g;
    ow_value mask = ow_optional_arg(n, 3), past = ow_optional_arg(n, 4);
    ow_value open = ow_like(g, scores, 0), shut = ow_like(g, scores, -INFINITY);
    if (mask && ow_dtype_of(mask) == OW_BOOL)
        mask = ow_where(g, mask, open, shut);
    mask = mask ? ow_cast(g, mask, ow_dtype_of(scores)) : open;
    ow_dim missing = ow_dim_sub(ow_size(scores, -1), ow_size(mask, -1));
    if (!ow_dim_is(ow_size(mask, -1), 1) && ow_dim_at_most(ow_dim_of(1), missing) == OW_YES)
        mask = ow_pad(g, mask, -1, ow_dim_of(0), missing, shut);
    if (!ow_int_attribute(n, "is_causal", false))
        return mask;
    ow_value key = ow_positions(g, OW_I64, &scores->type, -1);
    ow_value query = ow_positions(g, OW_I64, &scores->type, -2);
    query = past ? ow_add(g, query, ow_dim_scalar(g, ow_size(past, 2))) : query;
    return ow_where(g, ow_at_most(g, key, query), mask, shut);
}

ow_value ow_lower_attention(ow_graph *g, ow_site *n) {
    if (ow_optional_arg(n, 6) || ow_wants_output(n, 3))
        return ow_reject(g, OW_UNSUPPORTED,
                         "nonpad_kv_seqlen and qk_matmul_output are not supported");
    (void)ow_attribute(n, "qk_matmul_output_mode");
    (void)ow_attribute(n, "softmax_precision"); // Softmax is never computed in less than f32.
    ow_value q = split_heads(n, ow_arg(n, 0), "q_num_heads");
    ow_value k = keys_or_values(n, 1, ow_size(q, 1)), v = keys_or_values(n, 2, ow_size(q, 1));
    double scale = ow_float_attribute(n, "scale", 1 / sqrt((double)ow_fixed(g, ow_size(q, 3))));
    double cap = ow_float_attribute(n, "softcap", 0);

    ow_value scores = ow_times(g, ow_matmul(g, q, ow_transpose(g, k)), scale);
    if (cap > 0)
        scores = ow_times(g, ow_unary(g, OW_OP_Tanh, ow_times(g, scores, 1 / cap)), cap);
    ow_value mask = ow_expand(g, additive_mask(n, scores), scores->type);
    ow_value weights = ow_softmax(g, ow_add(g, scores, mask), -1);
    weights = ow_only_where(g, ow_equal(g, weights, weights), weights);
    return merge_heads_like(g, ow_matmul(g, weights, v), ow_arg(n, 0));
}

// To [batch, 1, length, half].
static ow_value angles(ow_site *n, int index, ow_dim half) {
    ow_value table = ow_arg(n, index), positions = ow_optional_arg(n, 3);
    table = positions ? ow_select_along(n->g, table, 0, positions) : table;
    return ow_unsqueeze(n->g, ow_require_size(n->g, table, -1, half), 1);
}

ow_value ow_lower_rotary_embedding(ow_graph *g, ow_site *n) {
    ow_value x = split_heads(n, ow_arg(n, 0), "num_heads");
    int64_t size = ow_fixed(g, ow_size(x, 3)),
            turned = ow_int_attribute(n, "rotary_embedding_dim", 0);
    turned = turned ? turned : size;
    if (turned < 0 || turned > size || turned % 2)
        return ow_reject(g, OW_INVALID_MODEL, "it must turn an even number of a head's elements");
    bool is_interleaved = ow_int_attribute(n, "interleaved", false);
    ow_dim half = ow_dim_of(turned / 2);
    ow_value cosine = angles(n, 1, half), sine = angles(n, 2, half);
    ow_value real = ow_slice(g, x, 3, ow_dim_of(0), half, 1 + is_interleaved);
    ow_value imaginary =
        ow_slice(g, x, 3, is_interleaved ? ow_dim_of(1) : half, half, 1 + is_interleaved);

    ow_value pair[] = {ow_mul(g, real, cosine), NULL};
    pair[0] = ow_sub(g, pair[0], ow_mul(g, imaginary, sine));
    pair[1] = ow_mul(g, real, sine);
    pair[1] = ow_add(g, pair[1], ow_mul(g, imaginary, cosine));
    for (int i = 0; is_interleaved && i < 2; i++)
        pair[i] = ow_unsqueeze(g, pair[i], -1);
    ow_value parts[] = {ow_concat(g, pair, 2, -1), NULL};
    parts[0] = ow_reshape(g, parts[0], ow_with_size(x->type, 3, ow_dim_of(turned)));
    parts[1] = ow_slice(g, x, 3, ow_dim_of(turned), ow_dim_of(size - turned), 1);
    return merge_heads_like(g, ow_concat(g, parts, 2, 3), ow_arg(n, 0));
}

// Products in which each row chooses its matrix, as the tokens of a mixture of experts do.
#include "core/graph/grouped.h"

ow_value ow_grouped_matmul(ow_graph *g, ow_value x, ow_value matrices, ow_value groups) {
    ow_dim rows = ow_size(x, 0), inner = ow_size(x, 1);
    if (ow_rank(x) != 2 || ow_rank(matrices) != 3 || ow_rank(groups) != 1 ||
        ow_dtype_of(x) != ow_dtype_of(matrices) ||
        ow_dim_equals(inner, ow_size(matrices, 1)) == OW_NO)
        return ow_reject(
            g, OW_INVALID_MODEL,
            "the rows of %s cannot be multiplied by the matrices of %s that %s chooses",
            ow_value_text(x).chars, ow_value_text(matrices).chars, ow_value_text(groups).chars);
    ow_value inputs[] = {x, ow_require_size(g, matrices, 1, inner), NULL};
    inputs[2] = ow_require_size(g, groups, 0, rows);
    if (!ow_is_float(ow_dtype_of(x)))
        return ow_spell_grouped_matmul(g, inputs);
    return ow_build(g, OW_OP_GroupedMatMul, NULL, inputs, OW_COUNT(inputs),
                    ow_with_size(x->type, 1, ow_size(matrices, 2)));
}

// Each group's rows fill blocks of their own, as in MegaBlocks (Gale et al. 2022), and one batched
// product takes all blocks. A block holds as many rows as a group has on average, so however the
// rows are spread, twice as many blocks as groups are enough.
ow_value ow_spell_grouped_matmul(ow_graph *g, const ow_value *inputs) {
    ow_value x = inputs[0], matrices = inputs[1], groups = inputs[2];
    ow_dim one = ow_dim_of(1), rows = ow_size(x, 0), count = ow_size(matrices, 0);
    ow_dim height = ow_dim_max(ow_dim_ceil_div(rows, ow_dim_max(count, one)), one);
    ow_dim blocks = ow_dim_min(rows, ow_dim_add(count, count));
    ow_value block_rows = ow_dim_scalar(g, height), all_groups = ow_iota(g, OW_I64, count);

    // These are [rows, groups] or [1, groups].
    ow_value is_member = ow_cast(g, ow_equal(g, ow_unsqueeze(g, groups, 1), all_groups), OW_I64);
    ow_value sizes = ow_sum(g, is_member, 1U << 0);
    ow_value own_blocks = ow_div(g, ow_plus(g, ow_add(g, sizes, block_rows), -1), block_rows);
    ow_value ends = ow_cumsum(g, own_blocks, 1);
    ow_value first_rows = ow_mul(g, ow_sub(g, ends, own_blocks), block_rows);
    ow_value next_rows = ow_add(g, first_rows, ow_cumsum(g, is_member, 0));

    ow_value places = ow_flatten(g, ow_sum(g, ow_mul(g, is_member, next_rows), 1U << 1));
    places = ow_plus(g, places, -1);
    ow_value is_past = ow_at_most(g, ends, ow_unsqueeze(g, ow_iota(g, OW_I64, blocks), 1));
    ow_value owners = ow_flatten(g, ow_sum(g, ow_cast(g, is_past, OW_I64), 1U << 1));
    owners = ow_binary(g, OW_OP_Min, owners, ow_dim_scalar(g, ow_dim_sub(count, one)));

    ow_value zeros = ow_full(g, ow_with_size(x->type, 0, ow_dim_mul(blocks, height)), 0);
    ow_value padded = ow_scatter(g, zeros, places, x, false);
    padded = ow_reshape(g, padded, OW_SHAPE(blocks, height, ow_size(x, 1)));
    ow_value products = ow_matmul(g, padded, ow_gather(g, matrices, owners));
    return ow_gather(g, ow_as_matrix(g, products, 2), places);
}

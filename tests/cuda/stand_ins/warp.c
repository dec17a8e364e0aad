// shfl, ldmatrix and mma, by the layouts that core/cuda/kernels/primitives.cuh states.
#include "core/base/dtype.h"
#include "tests/cuda/stand_ins/stand_in.h"

static void shuffle(machine_lane *const lanes[WARP]) {
    for (int l = 0; l < WARP; l++) {
        REQUIRE(lanes[l]->source >= 0 && lanes[l]->source < WARP, "a shuffle from no lane");
        lanes[l]->a[0] = lanes[lanes[l]->source]->b[0];
    }
}

static void load_fragments(machine_lane *const lanes[WARP], bool is_transposed) {
    uint16_t rows[WARP][8];
    for (int l = 0; l < WARP; l++)
        memcpy(rows[l], lanes[l]->row, sizeof rows[l]);
    for (int l = 0; l < WARP; l++)
        for (int r = 0, g = l / 4, t = l % 4; r < 4; r++) {
            unsigned halves[2];
            for (int h = 0; h < 2; h++)
                halves[h] = is_transposed ? rows[8 * r + 2 * t + h][g] : rows[8 * r + g][2 * t + h];
            lanes[l]->a[r] = halves[0] | halves[1] << 16;
        }
}

static float half_of(unsigned pair, int h, bool is_bf16) {
    uint16_t bits = (uint16_t)(pair >> 16 * h);
    return is_bf16 ? ow_bf16_to_f32(bits) : ow_f16_to_f32(bits);
}

static void multiply_fragments(machine_lane *const lanes[WARP], bool is_bf16) {
    float a[16][16], b[16][8], c[16][8] = {0};
    for (int l = 0; l < WARP; l++)
        for (int h = 0, g = l / 4, t = l % 4; h < 2; h++) {
            for (int r = 0; r < 4; r++)
                a[g + 8 * (r % 2)][2 * t + h + 8 * (r / 2)] = half_of(lanes[l]->a[r], h, is_bf16);
            for (int r = 0; r < 2; r++)
                b[2 * t + h + 8 * r][g] = half_of(lanes[l]->b[r], h, is_bf16);
        }
    for (int k = 0; k < 16; k++)
        for (int row = 0; row < 16; row++)
            for (int column = 0; column < 8; column++)
                c[row][column] += a[row][k] * b[k][column];
    for (int l = 0; l < WARP; l++)
        for (int r = 0, g = l / 4, t = l % 4; r < 4; r++)
            lanes[l]->c[r] += c[g + 8 * (r / 2)][2 * t + r % 2];
}

void stand_in_run_warp_operation(machine_lane *const lanes[WARP]) {
    switch (lanes[0]->operation) {
    case MACHINE_SHUFFLE: shuffle(lanes); break;
    case MACHINE_LOAD_FRAGMENTS: load_fragments(lanes, false); break;
    case MACHINE_LOAD_TRANSPOSED: load_fragments(lanes, true); break;
    case MACHINE_MULTIPLY_F16: multiply_fragments(lanes, false); break;
    case MACHINE_MULTIPLY_BF16: multiply_fragments(lanes, true); break;
    }
}

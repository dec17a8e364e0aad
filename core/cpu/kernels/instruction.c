#include "core/cpu/kernels/instruction.h"

#include "core/cpu/kernels/kernels.h"
#include "core/cpu/vector/maths.h"

bool ow_instruction_fits_lanes(const ow_program *program, int at) {
    const ow_instruction *instruction = &program->instructions[at];
    ow_dtype dtype = instruction->dtype;
    bool is_number = ow_is_vector_float(dtype) || dtype == OW_BOOL;
    switch (instruction->op) {
    case OW_OP_Input:
    case OW_OP_Constant:
    case OW_OP_Where: return is_number || dtype == OW_I32;
    case OW_OP_Cast: return is_number;
    case OW_OP_And:
    case OW_OP_Or:
    case OW_OP_Xor: return dtype == OW_BOOL;
    default:
        return ow_op_is(instruction->op, OW_TEST)
                   ? program->instructions[instruction->operands[0]].dtype != OW_I32
                   : ow_is_vector_float(dtype);
    }
}

// The functions that are too rare to have a vector form.
static ow_vf lane_by_lane(ow_op op, ow_vf first, ow_vf second) {
    ow_vf result = {0};
    for (int lane = 0; lane < OW_LANES; lane++) {
        double a = first[lane], b = second[lane];
        switch (op) {
#define NONE 0
#define OW_FUNCTION(name, arity, kind, of_reals, of_integers)                                      \
    case OW_OP_##name:                                                                             \
        result[lane] = (float)(of_reals);                                                          \
        break;
#include "core/graph/functions.def"
        default: break;
        }
    }
    return result;
}

OW_INLINE ow_vf truth(ow_vi condition) {
    return ow_vf_keep(condition, ow_vf_splat(1));
}

OW_INLINE ow_vf rounded_to_half(ow_dtype dtype, ow_vf x) {
    uint16_t lanes[OW_LANES];
    ow_vf_store_half(dtype, lanes, x);
    return ow_vf_load_half(dtype, lanes);
}

// Stores `formula` of the vectors a, b and c, which come from the tiles x, y and z. The compiler
// drops the loads that a formula does not use.
#define APPLY(formula)                                                                             \
    for (int64_t row = 0; row < rows; row++) {                                                     \
        const float *pa = x.data + row * x.row_step, *pb = y.data + row * y.row_step;              \
        const float *pc = z.data + row * z.row_step;                                               \
        float *to = out.data + row * out.row_step;                                                 \
        OW_EACH_VECTOR(column, width) {                                                            \
            ow_vf a = ow_vf_load(pa), b = ow_vf_load(pb), c = ow_vf_load(pc);                      \
            (void)a, (void)b, (void)c;                                                             \
            ow_vf_store(to + column, formula);                                                     \
            pa += x.vector_step, pb += y.vector_step, pc += z.vector_step;                         \
        }                                                                                          \
    }

#define CASE(name, formula)                                                                        \
    case OW_OP_##name: APPLY(formula) break;

static void round_to_half(ow_dtype dtype, ow_tile out, int64_t rows, int64_t width) {
    const ow_tile x = out, y = out, z = out;
    APPLY(rounded_to_half(dtype, a))
}

static ow_vf constant_of(const ow_instruction *constant) {
    ow_number number = constant->number;
    if (constant->dtype == OW_I32)
        return (ow_vf)((ow_vu){0} + (uint32_t)number.integer);
    return ow_vf_splat(constant->dtype == OW_BOOL ? (float)(number.integer != 0)
                                                  : (float)number.real);
}

// NOLINTNEXTLINE(readability-function-*): a table, with a loop in each of its rows.
void ow_run_instruction(const ow_program *program, int at, const ow_tile *registers, int64_t rows,
                        int64_t width) {
    const ow_instruction *instruction = &program->instructions[at];
    const int *operands = instruction->operands, arity = ow_instruction_arity(instruction);
    const ow_tile out = registers[at], x = arity > 0 ? registers[operands[0]] : out;
    const ow_tile y = arity > 1 ? registers[operands[1]] : x;
    const ow_tile z = arity > 2 ? registers[operands[2]] : x;
    switch (instruction->op) {
        CASE(Neg, -a)
        CASE(Abs, ow_vf_abs(a))
        CASE(Sign, ow_vf_select(ow_vf_is_nan(a), a, truth(a > 0) - truth(a < 0)))
        CASE(Relu, ow_vf_at_least(a, ow_vf_splat(0)))
        CASE(Sqrt, ow_vf_sqrt(a))
        CASE(Exp, ow_vf_exp(a))
        CASE(Log, ow_vf_log(a))
        CASE(Tanh, ow_vf_tanh(a))
        CASE(Erf, ow_vf_erf(a))
        CASE(Sigmoid, ow_vf_sigmoid(a))
        CASE(Add, a + b)
        CASE(Sub, a - b)
        CASE(Mul, a * b)
        CASE(Div, a / b)
        CASE(Max, ow_vf_max(a, b))
        CASE(Min, ow_vf_min(a, b))
        CASE(Equal, truth(a == b))
        CASE(Less, truth(a < b))
        CASE(LessOrEqual, truth(a <= b))
        CASE(And, (ow_vf)((ow_vu)a & (ow_vu)b))
        CASE(Or, (ow_vf)((ow_vu)a | (ow_vu)b))
        CASE(Xor, (ow_vf)((ow_vu)a ^ (ow_vu)b))
        CASE(Silu, a * ow_vf_sigmoid(a))
        CASE(SiluGrad, b * ow_vf_gated_slope(ow_vf_sigmoid(a), a))
        CASE(Gelu, a * ow_vf_gelu_gate(a))
        CASE(GeluGrad, b * ow_vf_gelu_slope(a))
        CASE(GeluTanh, a * ow_vf_gelu_tanh_gate(a))
        CASE(GeluTanhGrad, b * ow_vf_gelu_tanh_slope(a))
        CASE(Where, ow_vf_select(a != 0, b, c))
    case OW_OP_Constant: ow_vf_store(out.data, constant_of(instruction)); break;
    case OW_OP_Cast: {
        bool of_integers = program->instructions[operands[0]].dtype == OW_I32;
        if (instruction->dtype == OW_BOOL)
            APPLY(truth(of_integers ? (ow_vi)a != 0 : a != 0))
        else
            APPLY(of_integers ? __builtin_convertvector((ow_vi)a, ow_vf) : a)
        break;
    }
    case OW_OP_Dropout: {
        unsigned threshold = ow_dropout_threshold(instruction->number.real);
        float boost = (float)(1 / (1 - instruction->number.real));
        APPLY(ow_vf_keep(ow_vi_dropout_keeps((ow_vu)b, (ow_vu)c, threshold), a * boost))
        break;
    }
    default: APPLY(lane_by_lane(instruction->op, a, b))
    }
    if (ow_is_half(instruction->dtype))
        round_to_half(instruction->dtype, out, rows, width);
}

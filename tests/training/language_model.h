// A one-layer language model with a tied head and dropout, in the text of model_text.h.
#pragma once

#define LANGUAGE_MODEL                                                                             \
    "input ids: i64[B,S] below 11; input labels: i64[B,S] below 11 holed -100;"                    \
    "weight tokens: T[11,8]; weight places: T[64,8]; weight mix: T[8,8]; weight scale: T[8];"      \
    "x = Add(Gather(tokens, ids), Slice(places, [0], Shape<start=1>(ids)));"                       \
    "q = Reshape(MatMul(LayerNormalization(x, scale), mix), [0, 0, 2, 4]);"                        \
    "heads = Transpose<perm=[0,2,1,3]>(q); s = MatMul(heads, Transpose<perm=[0,2,3,1]>(q));"       \
    "p = Softmax(Add(s, Trilu(Expand(lowest, Shape<start=2>(s)), 1)));"                            \
    "a = Reshape(Transpose<perm=[0,2,1,3]>(MatMul(p, heads)), [0, 0, 8]);"                         \
    "y = MatMul(Add(x, Dropout(Gelu(a), 0.25, true)), Transpose(tokens));"                         \
    "loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(Reshape(y, [-1, 11]), Reshape(labels, "     \
    "[-1]))"

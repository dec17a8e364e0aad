// Writes ONNX files, one weight at a time, so that saving needs no second copy of them all.
#pragma once

#include "core/graph/graph.h"
#include "core/io/tensors.h"
#include "core/onnx/model.h"

// The model as it was loaded, with new weights, and with Dropout and BatchNormalization in
// inference mode. The reader is asked for `model->weights` by index, each in its own type.
OW_MUST_USE ow_status ow_onnx_save(const ow_model *model, const ow_tensor_reader *weights,
                                   const char *path, ow_error *err);
OW_MUST_USE ow_status ow_onnx_save_memory(const ow_model *model, const ow_tensor_reader *weights,
                                          void **bytes, size_t *size, ow_error *err);

// Writes a graph of primitives, built without a batch, in standard operators. Its inputs from the
// batch are `inputs`, in which every symbol is an axis, and its state is the model's weights.
OW_MUST_USE ow_status ow_onnx_save_graph(const ow_model *model, ow_graph *graph,
                                         const ow_value *inputs, size_t input_count,
                                         const char *path, ow_error *err);

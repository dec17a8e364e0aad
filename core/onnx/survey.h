// What loading finds out about a decoded model, in this order.
#pragma once

#include "core/onnx/model.h"

// Indexes the local functions, lists the unsupported operators, and applies the limits on size.
OW_MUST_USE ow_status ow_onnx_survey_nodes(ow_model *model, ow_error *err);

// Tells from its first bytes what a file holds, so that a wrong one gets a useful message.
#pragma once

#include "core/base/file.h"

typedef enum ow_format {
    OW_UNKNOWN_FORMAT,
    OW_FOREIGN_FORMAT, // One that Onward recognises but does not read.
    OW_LFS_POINTER,
    OW_ONNX_FORMAT,
    OW_SAFETENSORS_FORMAT,
    OW_NPY_FORMAT,
    OW_ZIP_FORMAT,
} ow_format;

typedef struct ow_format_guess {
    ow_format format;
    const char *description; // Completes "it is ...".
} ow_format_guess;

OW_MUST_USE ow_status ow_guess_format(const ow_file *file, ow_format_guess *out, ow_error *err);

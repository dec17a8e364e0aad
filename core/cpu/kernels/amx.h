// Products of bf16 on Intel's matrix unit. Only the AVX-512 kernels have them.
#pragma once

#include "core/cpu/kernels/pack.h"

extern const ow_multiplier ow_amx_multiplier;

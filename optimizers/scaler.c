#include "optimizers/scaler.h"

#include <math.h>

static bool is_dynamic(const ow_trainer_options *options) {
    return options->precision == OW_PRECISION_FP16 && options->loss_scale_interval > 0;
}

ow_scaler ow_scaler_start(const ow_trainer_options *options) {
    return (ow_scaler){options->precision == OW_PRECISION_FP16 ? options->loss_scale : 1};
}

bool ow_scaler_can_fall(const ow_scaler *scaler, const ow_trainer_options *options) {
    return is_dynamic(options) && scaler->scale > options->min_loss_scale;
}

void ow_scaler_update(ow_scaler *scaler, const ow_trainer_options *options, bool was_finite) {
    if (!was_finite && ow_scaler_can_fall(scaler, options))
        scaler->scale = fmax(scaler->scale / 2, options->min_loss_scale);
    scaler->good_steps = was_finite ? scaler->good_steps + 1 : 0;
    if (is_dynamic(options) && scaler->good_steps >= options->loss_scale_interval) {
        scaler->scale = fmax(scaler->scale, fmin(scaler->scale * 2, options->max_loss_scale));
        scaler->good_steps = 0;
    }
}

#include "training/parallel/cut.h"

ow_status ow_settle_stages(ow_trainer *trainer, const ow_batch *batch, ow_error *err) {
    (void)batch;
    return trainer->state.is_laid_out ? OW_OK : ow_lay_out_state(trainer, err);
}

#include "training/parallel/replicas.h"

ow_status ow_run_to_sums(ow_trainer *trainer, ow_work *work, ow_phase first, bool is_last_part,
                         ow_error *err) {
    (void)trainer, (void)is_last_part;
    return ow_run_phases(&work->run, first, OW_UPDATE, err);
}

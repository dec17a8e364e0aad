// Keeps a run from training what an exporter has damaged, unless the user has named what trains.
#pragma once

#include "training/setup/setup.h"

// A model with damage still runs and is evaluated, so this is asked only before an update.
OW_MUST_USE ow_status ow_refuse_damage(const ow_setup *setup, ow_error *err);

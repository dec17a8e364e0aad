// Accuracy and F1. The device counts for each part of the data, and the host adds the counts up, so
// that the parts' sizes change nothing.
#pragma once

#include "training/trainer.h"

// Counts the labels of every cross-entropy, and those that its largest logit names. If there is
// just one, the result is its tallies, to be the last output; otherwise it is NULL.
ow_value ow_count_correct(ow_graph *g, ow_dim examples, ow_compiled *compiled, ow_value *report);

// Adds the tallies of the part that has just run to the split's.
OW_MUST_USE ow_status ow_add_tallies(ow_trainer *trainer, ow_split_batch *split, ow_error *err);

OW_MUST_USE ow_status ow_join_tallies(ow_trainer *trainer, ow_group *group, int knower,
                                      ow_split_batch *split,
                                      ow_error *err); // Of all replicas.

double ow_f1_score(const ow_split_batch *split); // NaN without tallies.

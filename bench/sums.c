// What it costs ranks on the CPU to add up BERT's gradients, in buckets, and to add one number.
//
//     scripts/build bench_sums && mpirun -n 2 build/bench/bench_sums
#include "core/base/clock.h"
#include "core/cpu/cpu.h"
#include "training/parallel/communicator.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { BUCKETS = 20, BUCKET_BYTES = 22 * 1000 * 1000, ROUNDS = 7, SMALL_SUMS = 1000 };

static double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static ow_status add_buckets(ow_group *group, char *gradients, ow_error *err) {
    ow_ticket last = 0;
    for (size_t i = 0; i < BUCKETS; i++)
        OW_CHECK(ow_group_start(
            group, (ow_transfer){OW_SUM_FOR_ALL, 0, gradients + i * BUCKET_BYTES, BUCKET_BYTES},
            &last, err));
    return ow_group_await(group, last, err);
}

static ow_status measure(ow_group *group, char *gradients, ow_error *err) {
    double elapsed = INFINITY, spent = INFINITY, small = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        memset(gradients, 0, (size_t)BUCKETS * BUCKET_BYTES);
        double start = ow_seconds();
        for (int i = 0; i < SMALL_SUMS; i++)
            OW_CHECK(ow_group_sum(group, &(double){1}, 1, err));
        small = fmin(small, (ow_seconds() - start) / SMALL_SUMS);
        double before = processor_seconds();
        start = ow_seconds();
        OW_CHECK(add_buckets(group, gradients, err));
        elapsed = fmin(elapsed, ow_seconds() - start);
        spent = fmin(spent, processor_seconds() - before);
    }
    printf("rank %d: 440 MB in %.3f s, for %.3f s of the processor; one number in %.1f us\n",
           ow_group_rank(group), elapsed, spent, small * 1e6);
    return OW_OK;
}

int main(void) {
    const size_t bytes = (size_t)BUCKETS * BUCKET_BYTES;
    ow_status status = OW_OK;
    ow_error err = {0};
    ow_ranks *ranks = NULL;
    ow_backend *cpu = NULL;
    ow_group *group = NULL;
    void *gradients = NULL;
    OW_TRY(ow_ranks_create(NULL, &ranks, &err));
    OW_TRY(ow_cpu_create(1, &cpu, &err));
    OW_TRY(ow_group_open(ranks, cpu, &group, &err));
    OW_TRY(cpu->allocate(cpu, bytes, &gradients, &err));
    OW_TRY(measure(group, gradients, &err));
done:
    if (ow_ranks_finish(ranks, &err) && err.status != OW_OK)
        fprintf(stderr, "%s\n", err.message);
    ow_group_close(group);
    if (cpu) {
        cpu->release(cpu, gradients, bytes);
        cpu->destroy(cpu);
    }
    ow_ranks_destroy(ranks);
    return status != OW_OK;
}

// The command under mpirun: who speaks, what is refused, and how a run ends when a rank does.
#include "tests/cli/command.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA "--device cpu --batch-size 4 "

static int count_of(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

START_TEST(a_lone_process_does_not_load_mpi)
{
    run_command(0, "env LD_DEBUG=files LD_DEBUG_OUTPUT=loaded " TRAIN "--steps 1");
    run_command(0, "grep -q libjansson loaded.*");
    run_command(1, "grep -q libmpi loaded.*");
    ASSERT_SAYS(run_command(1, "env PMI_SIZE=2 " TRAIN).err, "no way to meet");
    ASSERT_SAYS(run_command(1, "env SLURM_STEP_NUM_TASKS=2 " TRAIN).err, "srun --mpi=pmix");
}
END_TEST

START_TEST(only_the_first_rank_speaks)
{
    outcome done = run_command(0, MPIRUN "-n 3 " TRAIN "--threads 1 --steps 2 --log -");
    json_t *lines = parse_json_lines(done.out);
    ck_assert_uint_eq(json_array_size(lines), 2);
    json_decref(lines);
    ck_assert_int_eq(count_of(done.err, "rank 2 of 3 is running on cpu"), 1);
    ck_assert_int_eq(count_of(done.err, "2 steps in"), 1);
    done = run_command(0, MPIRUN "-n 2 " ONWARD "eval" MODEL_AND_DATA "--device cpu");
    ck_assert_int_eq(count_of(done.out, "loss"), 1);
    done = run_command(2, MPIRUN "-n 2 " TRAIN "--stps 2");
    ck_assert_int_eq(count_of(done.err, "did you mean --steps?"), 1);
}
END_TEST

START_TEST(ranks_share_the_cores)
{
    cpu_set_t allowed;
    ck_assert_int_eq(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    int core = 0;
    while (!CPU_ISSET(core, &allowed))
        core++;
    outcome alone = run_command(0, TRAIN "--steps 1");
    long cores = strtol(strchr(alone.err, ',') + 1, NULL, 10);
    outcome shared = run_command(0, MPIRUN "-n 2 " TRAIN "--steps 1");
    ck_assert_int_eq(strtol(strchr(shared.err, ',') + 1, NULL, 10), ow_max_i64(cores / 2, 1));
    outcome bound = run_command(0, MPIRUN "-n 2 taskset -c %d " TRAIN "--steps 1", core);
    ck_assert_int_eq(count_of(bound.err, "to one core"), sysconf(_SC_NPROCESSORS_ONLN) > 1);
}
END_TEST

// ---- Ranks that are not alike

static const struct {
    const char *second; // The second rank's model and flags.
    int status;
    const char *message;
} differences[] = {
    {"model.onnx --data data.safetensors --lr 0.1", 2, "ranks 0 and 1 differ in --lr"},
    {"model.onnx --data data.safetensors --out m.onnx", 2, "ranks 0 and 1 differ in --out"},
    {"model.onnx --data other.safetensors", 1, "ranks 0 and 1 differ in the data"},
    {"tuned.onnx --data data.safetensors", 1, "ranks 0 and 1 differ in the model's"},
    {"model.onnx --data absent.npz", 1, "onward: rank 1: loading 'absent.npz'"},
    {"absent.onnx --data data.safetensors", 1, "onward: rank 1: loading 'absent.onnx'"},
    {"model.onnx --data data.safetensors --device tpu", 2, "rank 1: there is no device 'tpu'"},
    {"model.onnx --data data.safetensors --nonsense", 2, "rank 1: unknown flag"},
};

START_TEST(ranks_that_differ_are_refused)
{
    save_text_rows("other.safetensors", '!');
    run_command(0, TRAIN "--steps 1 --out tuned.onnx");
    outcome done = run_command(differences[_i].status,
                               MPIRUN "-n 1 " TRAIN ": -n 1 env ASAN_OPTIONS=detect_leaks=0 " ONWARD
                                      "train --loss causal-lm --device cpu --batch-size 4 %s",
                               differences[_i].second);
    ASSERT_SAYS(done.err, differences[_i].message);
    ck_assert_int_eq(count_of(done.err, "onward: "), 1);
}
END_TEST

START_TEST(ranks_that_load_other_weights_are_refused)
{
    run_command(0, TRAIN "--steps 1 --out 0.safetensors");
    run_command(0, TRAIN "--steps 2 --out 1.safetensors");
    outcome done =
        run_command(1, MPIRUN "-n 2 sh -c 'exec \"$@\" $OMPI_COMM_WORLD_RANK.safetensors' sh " TRAIN
                              "--weights");
    ASSERT_SAYS(done.err, "differ in the weights that they load");
}
END_TEST

// ---- Signals

// Sends one to the second rank alone, once a step is done and its checkpoint has been saved.
static outcome signal_second_rank(int number, const char *flags, int *steps) {
    char line[2048], process[32] = "";
    ck_assert_int_eq(mkfifo("log", 0600), 0);
    snprintf(line, sizeof line,
             MPIRUN "-n 2 sh -c 'echo $$ >process$OMPI_COMM_WORLD_RANK; exec \"$@\"' sh " TRAIN
                    "--threads 1 --steps 100000000 --checkpoint saved --log log %s",
             flags);
    pid_t launcher = start_command(line);
    FILE *log = fopen("log", "r");
    for (*steps = 0; fgets(line, sizeof line, log);) {
        if (++*steps != 2)
            continue;
        get_file("process1", process, sizeof process - 1);
        ck_assert_int_eq(kill((pid_t)strtol(process, NULL, 10), number), 0);
    }
    fclose(log);
    return await_command(launcher);
}

static int resumed_step(void) {
    outcome done = run_command(0, TRAIN "--steps 1 --checkpoint saved --resume");
    ASSERT_SAYS(done.err, "after step ");
    return (int)strtol(strstr(done.err, "after step ") + strlen("after step "), NULL, 10);
}

START_TEST(a_signal_to_one_rank_stops_all_with_a_checkpoint)
{
    int number = _i ? SIGINT : SIGTERM, steps = 0;
    outcome done = signal_second_rank(number, "--out tuned.onnx", &steps);
    ck_assert_int_eq(done.status, 128 + number);
    ASSERT_SAYS(done.err, "stopped by a signal");
    ck_assert_int_ne(access("tuned.onnx", F_OK), 0);
    ck_assert_int_eq(resumed_step(), steps);
}
END_TEST

START_TEST(a_death_ends_all_and_the_checkpoint_holds)
{
    int steps = 0;
    outcome done = signal_second_rank(SIGKILL, "--checkpoint-every 1", &steps);
    ck_assert_int_eq(done.status, 128 + SIGKILL);
    ck_assert_int_ge(resumed_step(), steps - 1);
}
END_TEST

START_TEST(a_hang_trips_the_time_out)
{
    int steps = 0;
    outcome done = signal_second_rank(SIGSTOP, "--checkpoint-every 1 --rank-timeout 8", &steps);
    ck_assert_int_eq(done.status, 1);
    ASSERT_SAYS(done.err, "no answer from rank 1 in 8 s");
    ck_assert_int_ge(resumed_step(), steps - 1);
}
END_TEST

// ---- Profiles

START_TEST(a_trace_has_a_row_for_each_rank)
{
    enum { RANKS = 3 };
    outcome done = run_command(
        0, MPIRUN "-n %d " TRAIN "--threads 1 --steps 2 --trace t.json --profile", RANKS);
    ck_assert_int_eq(count_of(done.err, "all kernels"), 1);
    json_t *trace = json_load_file("t.json", 0, NULL), *event = NULL;
    ck_assert_ptr_nonnull(trace);
    size_t i = 0;
    int depths[RANKS] = {0}, steps[RANKS] = {0}, names = 0;
    json_array_foreach(json_object_get(trace, "traceEvents"), i, event) {
        int rank = (int)json_number_at(event, "pid") - 1;
        const char *phase = json_string_value(json_object_get(event, "ph"));
        ck_assert(rank >= 0 && rank < RANKS);
        names += *phase == 'M';
        steps[rank] += *phase == 'B' && depths[rank] == 0;
        depths[rank] += (*phase == 'B') - (*phase == 'E');
    }
    ck_assert_int_eq(names, RANKS);
    for (int rank = 0; rank < RANKS; rank++)
        ck_assert(depths[rank] == 0 && steps[rank] == 2);
    json_decref(trace);
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, a_lone_process_does_not_load_mpi);
    tcase_add_test(tests, only_the_first_rank_speaks);
    tcase_add_test(tests, ranks_share_the_cores);
    tcase_add_loop_test(tests, ranks_that_differ_are_refused, 0, OW_COUNT(differences));
    tcase_add_test(tests, ranks_that_load_other_weights_are_refused);
    tcase_add_loop_test(tests, a_signal_to_one_rank_stops_all_with_a_checkpoint, 0, 2);
    tcase_add_test(tests, a_death_ends_all_and_the_checkpoint_holds);
    tcase_add_test(tests, a_hang_trips_the_time_out);
    tcase_add_test(tests, a_trace_has_a_row_for_each_rank);
}

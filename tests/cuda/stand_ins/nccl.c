// The stand-in for NCCL, between real processes of one host. A send ends only when its receive has
// taken all of it. A call is in its stream only after the communicator has been polled twice. Ranks
// may connect at any collective call, and do at the first send between two, so those are in the
// stream only once all have made them. A process's transfers, of all its communicators, must be
// ordered by streams and events: the manual says that they may deadlock otherwise.
//
// STAND_IN_NCCL_FAILS names the transfer of each communicator, from 1, that meets a network error.
#include "core/base/numbers.h"
#include "tests/cuda/stand_ins/stand_in.h"

#include <fcntl.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 8, PIECE = 1 << 20, BUSY_POLLS = 2 };

typedef enum kind { SEND, RECEIVE, ALL_REDUCE, REDUCE, BROADCAST } kind;

// What both sides must agree on.
typedef struct terms {
    int64_t kind, root, type, count;
} terms;

typedef struct mailbox {
    _Atomic bool has_sender, has_receiver, is_full;
    terms terms;
    _Alignas(16) char piece[PIECE];
} mailbox;

typedef struct meeting {
    struct {
        _Atomic int size;         // 0 until it has come.
        _Atomic long collectives; // That it has called.
        int device;
        char host[64];
    } ranks[MOST_RANKS];
    mailbox mail[MOST_RANKS][MOST_RANKS]; // By sender, then receiver.
} meeting;

// A transfer is a row of legs, each of which carries all of its data to or from one rank.
typedef struct leg {
    int peer;
    enum { GIVES, TAKES, ADDS } way;
} leg;

typedef struct operation {
    ncclComm_t comm;
    terms terms;
    char *data;
    size_t bytes, done;
    leg legs[2 * MOST_RANKS];
    int leg_count, legs_done;
    long earlier; // Transfers of this process.
    bool is_posted, fails;
} operation;

struct ncclComm {
    meeting *meeting;
    ncclUniqueId id;
    int rank, size, device;
    enum { JOINING, READY, ISSUING, FINALIZING, FINALIZED, ABORTED } state;
    ncclResult_t error;
    int polls_left;
    long issued, running;
    operation next;
    cudaStream_t stream;
};

static const char *last_error = "";
static long enqueued_in_process, ended_in_process;

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "remote process exited or network error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return last_error;
}

// ---- Running a transfer

static mailbox *mailbox_of(ncclComm_t comm, leg l) {
    return l.way == GIVES ? &comm->meeting->mail[comm->rank][l.peer]
                          : &comm->meeting->mail[l.peer][comm->rank];
}

static bool give(operation *op, mailbox *box, size_t bytes) {
    if (!op->is_posted) {
        box->terms = op->terms;
        memcpy(box->piece, op->data + op->done, bytes);
        box->is_full = true;
    }
    op->is_posted = box->is_full;
    return !op->is_posted;
}

static bool take(operation *op, mailbox *box, size_t bytes, bool adds) {
    if (!box->is_full)
        return false;
    REQUIRE(memcmp(&box->terms, &op->terms, sizeof op->terms) == 0,
            "NCCL: call %ld of %ld elements meets call %ld of %ld, or another type or root",
            (long)op->terms.kind, (long)op->terms.count, (long)box->terms.kind,
            (long)box->terms.count);
    for (size_t i = 0; adds && i < bytes / sizeof(float); i++)
        ((float *)(op->data + op->done))[i] += ((float *)box->piece)[i];
    if (!adds)
        memcpy(op->data + op->done, box->piece, bytes);
    box->is_full = false;
    return true;
}

static bool attempt(void *data) {
    operation *op = data;
    ncclComm_t comm = op->comm;
    REQUIRE(op->earlier == ended_in_process, "NCCL: two communicators work at once");
    if (op->fails) {
        comm->error = ncclRemoteError;
        last_error = "the stand-in has lost a connection";
    }
    while (comm->state != ABORTED && op->legs_done < op->leg_count) {
        leg l = op->legs[op->legs_done];
        size_t bytes = (size_t)ow_min_i64(PIECE, (int64_t)(op->bytes - op->done));
        if (op->fails || !(l.way == GIVES ? give(op, mailbox_of(comm, l), bytes)
                                          : take(op, mailbox_of(comm, l), bytes, l.way == ADDS)))
            return false;
        op->done = op->done + bytes < op->bytes ? op->done + bytes : 0;
        op->legs_done += op->done == 0;
    }
    if (op->legs_done < op->leg_count && op->bytes > 0)
        memset(op->data, POISON, op->bytes);
    ended_in_process++;
    if (--comm->running == 0 && comm->state == ABORTED)
        stand_in_free(comm);
    return true;
}

// ---- Issuing one

static void add_legs(operation *op, int root, int way_of_root, int way_of_others) {
    ncclComm_t comm = op->comm;
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank && (comm->rank == root || peer == root))
            op->legs[op->leg_count++] = (leg){peer, peer == root ? way_of_others : way_of_root};
}

static ncclResult_t issue(kind what, const void *from, void *to, size_t count, ncclDataType_t type,
                          int peer, ncclComm_t comm, cudaStream_t stream) {
    IN_CONTEXT;
    bool adds = what == ALL_REDUCE || what == REDUCE, is_pair = what == SEND || what == RECEIVE;
    size_t bytes = count * (type == ncclFloat32 ? sizeof(float) : 1);
    REQUIRE(comm->state == READY && comm->error == ncclSuccess,
            "NCCL: a communicator is not ready");
    REQUIRE(comm->device == stand_in_device(), "NCCL: a communicator is of another device");
    REQUIRE(!comm->stream || comm->stream == stream, "NCCL: a communicator has two streams");
    REQUIRE(type == ncclFloat32 || (type == ncclUint8 && !adds), "NCCL: type %d", (int)type);
    REQUIRE(from == to, "NCCL: only transfers in place have a stand-in");
    REQUIRE(peer >= 0 && peer < comm->size && !(is_pair && peer == comm->rank), "NCCL: rank %d",
            peer);
    REQUIRE(!adds || (uintptr_t)to % sizeof(float) == 0, "NCCL: floats are not aligned");
    stand_in_require_no_capture("NCCL");
    if (bytes > 0)
        stand_in_require_on_device(to, bytes, "what NCCL transfers");

    operation *op = &comm->next;
    *op = (operation){comm,
                      {is_pair ? SEND : what, is_pair ? 0 : peer, type, (int64_t)count},
                      to,
                      bytes,
                      .fails = ++comm->issued == stand_in_setting("STAND_IN_NCCL_FAILS", 0)};
    if (is_pair) {
        op->legs[op->leg_count++] = (leg){peer, what == SEND ? GIVES : TAKES};
        mailbox *box = mailbox_of(comm, op->legs[0]);
        *(what == SEND ? &box->has_sender : &box->has_receiver) = true;
    }
    comm->meeting->ranks[comm->rank].collectives += !is_pair;
    if (adds)
        add_legs(op, peer, ADDS, GIVES);
    if (what == ALL_REDUCE || what == BROADCAST)
        add_legs(op, peer, GIVES, TAKES);
    comm->stream = stream;
    comm->state = ISSUING;
    comm->polls_left = BUSY_POLLS;
    return ncclInProgress;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return issue(SEND, sendbuff, (void *)sendbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return issue(RECEIVE, recvbuff, recvbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    REQUIRE(op == ncclSum, "NCCL: only sums have a stand-in");
    return issue(ALL_REDUCE, sendbuff, recvbuff, count, datatype, 0, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(op == ncclSum, "NCCL: only sums have a stand-in");
    return issue(REDUCE, sendbuff, recvbuff, count, datatype, root, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return issue(BROADCAST, sendbuff, recvbuff, count, datatype, root, comm, stream);
}

// ---- Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    static _Atomic int made;
    *uniqueId = (ncclUniqueId){0};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "/onward-nccl-%d-%d", getpid(), made++);
    shm_unlink(uniqueId->internal);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    IN_CONTEXT;
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    REQUIRE(config->size == fresh.size && config->magic == fresh.magic, "NCCL: a bad config");
    REQUIRE(config->blocking == 0, "NCCL: a communicator that blocks cannot be aborted safely");
    REQUIRE(rank >= 0 && rank < nranks && nranks <= MOST_RANKS, "NCCL: rank %d of %d", rank,
            nranks);
    int file = shm_open(commId.internal, O_RDWR | O_CREAT, 0600);
    REQUIRE(file >= 0 && ftruncate(file, sizeof(meeting)) == 0, "NCCL: a bad id");
    meeting *m = mmap(NULL, sizeof *m, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    REQUIRE(m != MAP_FAILED && !m->ranks[rank].size, "NCCL: rank %d joins twice", rank);
    const char *host = getenv("NCCL_HOSTID");
    snprintf(m->ranks[rank].host, sizeof m->ranks[rank].host, "%s", host ? host : "");
    m->ranks[rank].device = stand_in_device();
    m->ranks[rank].size = nranks;
    *comm = stand_in_new(sizeof **comm);
    **comm =
        (struct ncclComm){m, commId, rank, nranks, stand_in_device(), .polls_left = BUSY_POLLS};
    return ncclInProgress;
}

static bool have_all_joined(ncclComm_t comm) {
    const meeting *m = comm->meeting;
    for (int a = 0; a < comm->size; a++) {
        if (!m->ranks[a].size)
            return false;
        REQUIRE(m->ranks[a].size == comm->size, "NCCL: the ranks differ in their number");
        for (int b = 0; b < a; b++)
            if (m->ranks[a].device == m->ranks[b].device &&
                strcmp(m->ranks[a].host, m->ranks[b].host) == 0) {
                comm->error = ncclInvalidUsage;
                last_error = "two ranks have the same GPU";
            }
    }
    shm_unlink(comm->id.internal);
    return true;
}

static bool is_connected(ncclComm_t comm) {
    const meeting *m = comm->meeting;
    const mailbox *box = mailbox_of(comm, comm->next.legs[0]);
    if (comm->next.terms.kind == SEND)
        return box->has_sender && box->has_receiver;
    for (int rank = 0; rank < comm->size; rank++)
        if (m->ranks[rank].collectives < m->ranks[comm->rank].collectives)
            return false;
    return true;
}

static void go_on(ncclComm_t comm) {
    if (comm->state == JOINING && have_all_joined(comm)) {
        comm->state = READY;
    } else if (comm->state == ISSUING && is_connected(comm)) {
        comm->next.earlier = enqueued_in_process++;
        stand_in_enqueue_attempts(comm->stream, attempt, &comm->next, sizeof comm->next);
        comm->running++;
        comm->state = READY;
    } else if (comm->state == FINALIZING) {
        comm->state = FINALIZED;
    }
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    IN_CONTEXT;
    REQUIRE(comm->state != ABORTED, "NCCL: an aborted communicator is used");
    if (--comm->polls_left <= 0)
        go_on(comm);
    bool is_busy = comm->state != READY && comm->state != FINALIZED;
    *asyncError = comm->error == ncclSuccess && is_busy ? ncclInProgress : comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    IN_CONTEXT;
    REQUIRE(comm->state == READY && !comm->running, "NCCL: a busy communicator is finalized");
    comm->state = FINALIZING;
    comm->polls_left = BUSY_POLLS;
    return ncclInProgress;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    IN_CONTEXT;
    shm_unlink(comm->id.internal);
    munmap(comm->meeting, sizeof *comm->meeting);
    comm->state = ABORTED;
    if (!comm->running)
        stand_in_free(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    REQUIRE(comm->state == FINALIZED, "NCCL: a communicator is destroyed that is not finalized");
    return ncclCommAbort(comm);
}

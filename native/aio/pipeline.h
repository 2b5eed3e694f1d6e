/* A pipeline runs jobs: read, verify, run a kernel, checksum, write. Each stage is optional.
 *
 * A job covers a range of elements in several operands. It is cut into *chunks*, each at most one
 * *request* (one read or write) of every operand, and many chunks are at different stages at once.
 * An operand without memory of its own passes through the staging buffers. Checksums are kept per
 * *page*, which is small enough that verifying, computing and summing share one trip to RAM.
 *
 * Operands move in whole pages. One page of a narrow operand, such as an array of scales, may go
 * with several chunks. Those then run one after the other in the same staging buffers: the first
 * reads the page, and the last writes it.
 *
 * Ownership: the caller owns a job and all it points to, and leaves them alone from submission
 * until sw_pipeline_reap returns the job or sw_pipeline_stop returns.
 * Threads: any thread may call anything, but no submission may overlap or follow sw_pipeline_stop,
 * and no call at all sw_pipeline_free.
 * Forks: a child must not call anything, since the pipeline's threads are not there.
 */
#ifndef SW_PIPELINE_H
#define SW_PIPELINE_H

#include <stdint.h>

/* cffi: begin */
enum { SW_MAX_DRIVES = 64, SW_DRIVE_SHIFT = 56 };
enum { SW_NO_DRIVE = SW_MAX_DRIVES }; /* under which operands with SW_FILE are counted */
/* Two operands can share a staging buffer, so the fewest buffers serve any job. */
enum { SW_MIN_STAGING_SLOTS = 6, SW_MAX_OPERANDS = 12 };

enum {
    SW_READ = 1, /* read and verify first; a page whose checksum is 0 holds zeros instead */
    SW_SUM = 2,  /* note the checksums after the kernel */
    SW_WRITE = 4, /* write last */
    /* With SW_READ: the operand is a stretch of `fd`, which may end with the file. A page whose
     * checksum is 0 has not been read before, and gets its checksum now. */
    SW_FILE = 8
};

struct sw_operand {
    uintptr_t memory; /* the operand's first byte, aligned if it is read or written; 0 to stage */
    uintptr_t places; /* uint64_t per request: drive << SW_DRIVE_SHIFT | file offset */
    uintptr_t sums;   /* uint32_t per page */
    /* `width` bytes go with each `block` elements, and with a last block that is not full. Both are
     * powers of two, and the job's largest block fits in a page of each operand. A job's only
     * operand may have any width up to a page, if it has memory and no flags. */
    uint32_t width, block;
    uint32_t flags;
    int32_t fd;      /* with SW_FILE, in place of `places` */
    uint64_t origin; /* the aligned offset in `fd` of the operand's first byte */
};

/* Called from several threads at once; `operands` point at element `first`, which starts a block
 * of each. So does `first + count`, unless it is the job's end. */
typedef void (*sw_kernel)(const void *arguments, void *const *operands, uint64_t first,
                          uint64_t count);

struct sw_job {
    struct sw_operand operands[SW_MAX_OPERANDS];
    uint32_t operand_count;
    uint64_t first; /* on a page boundary of every operand */
    uint64_t end;   /* likewise, or the operands' end */
    uintptr_t kernel; /* an sw_kernel, or 0 */
    uintptr_t arguments;
    uint32_t urgent;
    uint64_t id;

    /* The first failure: a negative errno, -EBADMSG for a wrong checksum. The operands that the
     * job changes are then partly changed. */
    int32_t error;
    uint32_t failed_operand, failed_drive, failed_writing;
    uint64_t failed_offset;

    /* The pipeline's own. */
    struct sw_job *next;
    uint64_t cursor, chunk_elements, page_elements; /* the last in the narrowest operand */
    uint32_t active_chunks, staging_slots;
    uint64_t staged_at[SW_MAX_OPERANDS]; /* in a chunk's staging buffers, taken end to end */
};

struct sw_settings {
    const char *library; /* libaio's shared object, or NULL for threads */
    int fds[SW_MAX_DRIVES];
    uint32_t drive_count, queue_depth, workers;
    uint32_t alignment, page_size, request_size; /* powers of two; a request is two pages or more */
    uintptr_t staging; /* `staging_slots` requests: SW_MIN_STAGING_SLOTS or more, or none */
    uint32_t staging_slots;
    uint32_t padding; /* after each of them; a multiple of the alignment */
};

enum { SW_LATENCY_BUCKETS = 18, SW_LEAST_LATENCY_NS = 64000 };

/* May be read at any time. All but `requests_in_flight` only ever grow. */
struct sw_counters {
    uint64_t events; /* jobs finished, plus calls of sw_pipeline_wake */
    uint64_t read_bytes[SW_MAX_DRIVES + 1], written_bytes[SW_MAX_DRIVES];
    uint64_t requests, requests_in_flight;
    /* Of reads and of writes. Each bucket ends at twice the time of the last; the last, never. */
    uint64_t latencies[2][SW_LATENCY_BUCKETS], latency_ns[2];
    uint64_t disk_busy_ns; /* with a request outstanding */
    uint64_t kernel_ns;    /* workers' time on jobs that have a kernel and no file, summed */
};

struct sw_pipeline;

/* Returns 0, -ELIBACC if the library cannot be loaded, or another negative errno. */
int sw_pipeline_open(struct sw_pipeline **pipeline, const struct sw_settings *settings);
const struct sw_counters *sw_pipeline_counters(struct sw_pipeline *pipeline);
void sw_pipeline_submit(struct sw_pipeline *pipeline, struct sw_job *job);
/* Moves what has not started of a job to the front of the queue. */
void sw_pipeline_hurry(struct sw_pipeline *pipeline, struct sw_job *job);
/* Stores the ids of up to `most` finished jobs, and returns how many. */
uint32_t sw_pipeline_reap(struct sw_pipeline *pipeline, uint64_t *ids, uint32_t most);
/* Returns once `events` differs from `seen`, or after the timeout. Given GOMP_parallel, it puts the
 * caller's OpenMP threads to sleep too, which would otherwise spin on the workers' cores. */
void sw_pipeline_wait(struct sw_pipeline *pipeline, uint64_t seen, uint32_t timeout_ms,
                      uintptr_t parallel);
void sw_pipeline_wake(struct sw_pipeline *pipeline);
/* Abandons queued work, lets requests in flight end, and ends the threads. */
void sw_pipeline_stop(struct sw_pipeline *pipeline);
void sw_pipeline_free(struct sw_pipeline *pipeline);

/* A kernel that copies between bytes [first, end) of a job's one operand and `memory`. */
struct sw_copy {
    uintptr_t memory;
    uint64_t first, end;
    uint32_t into_operand;
};
void sw_copy_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

/* A kernel whose one operand is an array of calls, so that many small ones cost a single job. */
struct sw_call {
    uintptr_t kernel, arguments;
    uint64_t count;
    uintptr_t operands[SW_MAX_OPERANDS];
};
void sw_batch_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

/* One pass over memory that copies it, notes its checksums and shows it to a kernel, a piece at a
 * time. Each of the three is left out if its address is 0. It returns when all is done. */
enum { SW_PIECE = 65536 };
struct sw_copy_pass {
    uintptr_t source, target;
    uint64_t size;
    uintptr_t sums;
    uint32_t page_size; /* at most SW_PIECE */
    uintptr_t kernel, arguments; /* its elements are bytes, and it must not change them */
    /* GOMP_parallel, or 0 for this thread alone. torch's OpenMP threads spin for a while after
     * each operation, so borrowing them is quick, and any other helper would compete with them. */
    uintptr_t parallel;
};
void sw_copy_and_checksum(const struct sw_copy_pass *copy);

/* The alignment that direct I/O on `fd` needs, or 0 if the kernel does not say. */
uint32_t sw_direct_alignment(int fd);
/* Makes a hole in a file. Returns 0 or a negative errno. */
int sw_punch(int fd, uint64_t offset, uint64_t count);
/* Returns once `fd` can be read, or after the timeout. `parallel` is as for sw_pipeline_wait. */
void sw_await_input(int fd, uint32_t timeout_ms, uintptr_t parallel);
/* cffi: end */

typedef void (*sw_gomp_parallel)(void (*run)(void *), void *data, unsigned threads, unsigned flags);

#endif

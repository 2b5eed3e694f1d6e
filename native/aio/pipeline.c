#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pipeline.h"

#include "compute.h"
#include "ring.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { WORKERS_PER_REAPER = 4 };

struct transfer {
    struct sw_request request; /* first, so that a request is also its transfer */
    struct chunk *chunk;
    uint32_t drive;
    uint64_t since;
};

struct chunk {
    struct sw_job *job;
    uint64_t first, end;
    uint64_t shared_end; /* of the chunks that share a page with it, and follow in its place */
    char *memory[SW_MAX_OPERANDS]; /* of the page that holds element `first` */
    char *slots[SW_MAX_OPERANDS];
    struct transfer transfers[SW_MAX_OPERANDS];
    unsigned outstanding;
    struct chunk *next;
};

/* Requests are gathered under the lock and submitted after it is released. */
struct batch {
    struct sw_request *head, *tail;
};

struct job_list {
    struct sw_job *head, *tail;
};

struct sw_pipeline {
    struct sw_settings settings;
    struct sw_ring *ring;
    pthread_t *workers;
    unsigned worker_count;
    struct chunk *chunks;

    pthread_mutex_t lock; /* guards the rest, and the jobs' private and failure fields */
    pthread_cond_t work, progress;
    struct sw_counters counters;
    /* Two queues, so that jobs waiting for staging buffers hold up no others. */
    struct job_list waiting[2], finished;
    struct chunk *spare_chunks, *ready_head, *ready_tail;
    char **spare_slots;
    unsigned spare_slot_count, active_chunks;
    uint64_t busy_since;
    bool stopping;
};

static uint64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static void push_job(struct job_list *list, struct sw_job *job, bool at_front) {
    struct sw_job **link = at_front || !list->head ? &list->head : &list->tail->next;
    job->next = *link;
    *link = job;
    if (!job->next)
        list->tail = job;
}

static bool remove_job(struct job_list *list, struct sw_job *job) {
    struct sw_job **link = &list->head, *before = NULL;
    for (; *link && *link != job; link = &before->next)
        before = *link;
    if (!*link)
        return false;
    *link = job->next;
    if (list->tail == job)
        list->tail = before;
    return true;
}

static struct job_list *queue_of(struct sw_pipeline *pipeline, const struct sw_job *job) {
    return &pipeline->waiting[job->staging_slots > 0];
}

/* Where byte `at` of an operand lies on disk. */
static uint64_t locate(const struct sw_settings *settings, const struct sw_operand *operand,
                       uint64_t at, uint32_t *drive) {
    if (operand->flags & SW_FILE) {
        *drive = SW_NO_DRIVE;
        return operand->origin + at;
    }
    uint64_t place = ((const uint64_t *)operand->places)[at / settings->request_size];
    *drive = (uint32_t)(place >> SW_DRIVE_SHIFT);
    return (place & ((1ull << SW_DRIVE_SHIFT) - 1)) + at % settings->request_size;
}

static void fail(struct sw_pipeline *pipeline, struct sw_job *job, int error, unsigned operand,
                 uint64_t at, bool writing) {
    if (job->error)
        return;
    job->error = error;
    job->failed_operand = operand;
    job->failed_writing = writing;
    job->failed_offset =
        locate(&pipeline->settings, &job->operands[operand], at, &job->failed_drive);
    remove_job(queue_of(pipeline, job), job);
    job->cursor = job->end;
}

static void finish_job(struct sw_pipeline *pipeline, struct sw_job *job) {
    push_job(&pipeline->finished, job, false);
    pipeline->counters.events++;
    pthread_cond_broadcast(&pipeline->progress);
}

static void retire(struct sw_pipeline *pipeline, struct chunk *chunk) {
    struct sw_job *job = chunk->job;
    for (unsigned i = 0; i < job->staging_slots; i++)
        pipeline->spare_slots[pipeline->spare_slot_count++] = chunk->slots[i];
    chunk->next = pipeline->spare_chunks;
    pipeline->spare_chunks = chunk;
    if (--pipeline->active_chunks == 0 && pipeline->stopping)
        pthread_cond_broadcast(&pipeline->work);
    if (--job->active_chunks == 0 && job->cursor == job->end)
        finish_job(pipeline, job);
}

static bool ever_written(const struct sw_operand *operand, uint64_t from, uint64_t to,
                         uint32_t page_size) {
    for (uint64_t page = from / page_size; page * page_size < to; page++)
        if (((const uint32_t *)operand->sums)[page])
            return true;
    return false;
}

/* Adds the chunk's reads or writes to the batch, and says whether there are any. */
static bool request(struct sw_pipeline *pipeline, struct chunk *chunk, uint32_t stage,
                    struct batch *batch) {
    const struct sw_settings *settings = &pipeline->settings;
    const struct sw_job *job = chunk->job;
    for (unsigned i = 0; i < job->operand_count; i++) {
        const struct sw_operand *operand = &job->operands[i];
        struct sw_range pages = sw_pages_of(job, operand, chunk->first, chunk->end,
                                            settings->page_size, stage == SW_READ);
        uint64_t from = pages.from, to = pages.to;
        bool in_file = operand->flags & SW_FILE;
        if (!(operand->flags & stage) || from == to ||
            (stage == SW_READ && !in_file && !ever_written(operand, from, to, settings->page_size)))
            continue;
        struct transfer *transfer = &chunk->transfers[i];
        uint64_t offset = locate(settings, operand, from, &transfer->drive);
        uint64_t length = (to - from + settings->alignment - 1) & -(uint64_t)settings->alignment;
        transfer->chunk = chunk;
        transfer->request = (struct sw_request){
            .fd = in_file ? operand->fd : settings->fds[transfer->drive],
            .write = stage == SW_WRITE,
            .urgent = job->urgent,
            .buffer = chunk->memory[i],
            .offset = offset,
            .length = length,
            .needed = in_file ? to - from : length,
        };
        *(batch->head ? &batch->tail->next : &batch->head) = &transfer->request;
        batch->tail = &transfer->request;
        chunk->outstanding++;
        transfer->since = now_ns(CLOCK_MONOTONIC);
        if (pipeline->counters.requests_in_flight++ == 0)
            pipeline->busy_since = transfer->since;
    }
    return chunk->outstanding > 0;
}

static void begin_at(struct sw_pipeline *pipeline, struct chunk *chunk, uint64_t first,
                     struct batch *batch);

static void after_writing(struct sw_pipeline *pipeline, struct chunk *chunk, struct batch *batch) {
    if (chunk->end == chunk->shared_end || chunk->job->error || pipeline->stopping)
        retire(pipeline, chunk);
    else
        begin_at(pipeline, chunk, chunk->end, batch);
}

static void after_computing(struct sw_pipeline *pipeline, struct chunk *chunk,
                            struct batch *batch) {
    if (chunk->job->error || pipeline->stopping || !request(pipeline, chunk, SW_WRITE, batch))
        after_writing(pipeline, chunk, batch);
}

static void after_reading(struct sw_pipeline *pipeline, struct chunk *chunk, struct batch *batch) {
    const struct sw_job *job = chunk->job;
    bool computes = job->kernel;
    for (unsigned i = 0; i < job->operand_count; i++)
        computes |= (job->operands[i].flags & (SW_READ | SW_SUM)) != 0;
    if (!computes || job->error || pipeline->stopping) {
        after_computing(pipeline, chunk, batch);
        return;
    }
    struct chunk **link = job->urgent && !job->kernel ? &pipeline->ready_head
                          : pipeline->ready_head      ? &pipeline->ready_tail->next
                                                      : &pipeline->ready_head;
    chunk->next = *link;
    *link = chunk;
    if (!chunk->next)
        pipeline->ready_tail = chunk;
    pthread_cond_signal(&pipeline->work);
}

static void begin_at(struct sw_pipeline *pipeline, struct chunk *chunk, uint64_t first,
                     struct batch *batch) {
    const struct sw_settings *settings = &pipeline->settings;
    const struct sw_job *job = chunk->job;
    chunk->first = first;
    chunk->end = MIN(chunk->shared_end, first + job->chunk_elements);
    for (unsigned i = 0; i < job->operand_count; i++) {
        const struct sw_operand *operand = &job->operands[i];
        uint64_t at = job->staged_at[i];
        chunk->memory[i] =
            operand->memory
                ? (char *)operand->memory + sw_page_of(operand, first, settings->page_size)
                : chunk->slots[at / settings->request_size] + at % settings->request_size;
    }
    if (!request(pipeline, chunk, SW_READ, batch))
        after_reading(pipeline, chunk, batch);
}

static void start_chunk(struct sw_pipeline *pipeline, struct sw_job *job, struct batch *batch) {
    uint64_t first = job->cursor, elements = MAX(job->chunk_elements, job->page_elements);
    struct chunk *chunk = pipeline->spare_chunks;
    pipeline->spare_chunks = chunk->next;
    pipeline->active_chunks++;
    job->active_chunks++;
    chunk->job = job;
    chunk->shared_end = job->cursor = MIN(job->end, (first / elements + 1) * elements);
    if (job->cursor == job->end)
        remove_job(queue_of(pipeline, job), job);
    for (unsigned i = 0; i < job->staging_slots; i++)
        chunk->slots[i] = pipeline->spare_slots[--pipeline->spare_slot_count];
    begin_at(pipeline, chunk, first, batch);
}

/* Starts all that can start, releases the lock, and submits the batch. */
static void proceed_and_unlock(struct sw_pipeline *pipeline, struct batch *batch) {
    while (pipeline->spare_chunks && !pipeline->stopping) {
        struct sw_job *direct = pipeline->waiting[0].head, *staged = pipeline->waiting[1].head;
        if (staged && staged->staging_slots > pipeline->spare_slot_count)
            staged = NULL;
        struct sw_job *job = direct && (!staged || direct->urgent) ? direct : staged;
        if (!job)
            break;
        start_chunk(pipeline, job, batch);
    }
    pthread_mutex_unlock(&pipeline->lock);
    sw_ring_submit(pipeline->ring, batch->head);
}

static void note_latency(struct sw_counters *counters, bool write, uint64_t elapsed) {
    unsigned bucket = 0;
    while (bucket < SW_LATENCY_BUCKETS - 1 && elapsed > (uint64_t)SW_LEAST_LATENCY_NS << bucket)
        bucket++;
    counters->latencies[write][bucket]++;
    counters->latency_ns[write] += elapsed;
}

static void request_completed(void *context, struct sw_request *request) {
    struct sw_pipeline *pipeline = context;
    struct sw_counters *counters = &pipeline->counters;
    struct transfer *transfer = (struct transfer *)request;
    struct chunk *chunk = transfer->chunk;
    unsigned operand = (unsigned)(transfer - chunk->transfers);
    struct batch batch = {0};

    pthread_mutex_lock(&pipeline->lock);
    (request->write ? counters->written_bytes : counters->read_bytes)[transfer->drive] +=
        request->moved;
    counters->requests++;
    uint64_t now = now_ns(CLOCK_MONOTONIC);
    counters->disk_busy_ns += now - pipeline->busy_since;
    pipeline->busy_since = now;
    counters->requests_in_flight--;
    note_latency(counters, request->write, now - transfer->since);
    if (request->error)
        fail(pipeline, chunk->job, request->error, operand,
             sw_page_of(&chunk->job->operands[operand], chunk->first, pipeline->settings.page_size),
             request->write);
    if (--chunk->outstanding == 0) {
        if (request->write)
            after_writing(pipeline, chunk, &batch);
        else
            after_reading(pipeline, chunk, &batch);
    }
    proceed_and_unlock(pipeline, &batch);
}

static void *run_worker(void *argument) {
    struct sw_pipeline *pipeline = argument;
    pthread_mutex_lock(&pipeline->lock);
    while (!pipeline->stopping || pipeline->active_chunks) {
        struct chunk *chunk = pipeline->ready_head;
        if (!chunk) {
            pthread_cond_wait(&pipeline->work, &pipeline->lock);
            continue;
        }
        pipeline->ready_head = chunk->next;
        pthread_mutex_unlock(&pipeline->lock);

        uint64_t bad_at = 0, started = now_ns(CLOCK_MONOTONIC);
        int bad_operand = sw_compute(chunk->job, chunk->memory, chunk->first, chunk->end,
                                     pipeline->settings.page_size, &bad_at);
        uint64_t elapsed = now_ns(CLOCK_MONOTONIC) - started;

        struct batch batch = {0};
        pthread_mutex_lock(&pipeline->lock);
        if (chunk->job->kernel && !(chunk->job->operands[0].flags & SW_FILE))
            pipeline->counters.kernel_ns += elapsed;
        if (bad_operand >= 0)
            fail(pipeline, chunk->job, -EBADMSG, (unsigned)bad_operand, bad_at, false);
        after_computing(pipeline, chunk, &batch);
        proceed_and_unlock(pipeline, &batch);
        pthread_mutex_lock(&pipeline->lock);
    }
    pthread_mutex_unlock(&pipeline->lock);
    return NULL;
}

int sw_pipeline_open(struct sw_pipeline **opened, const struct sw_settings *settings) {
    struct sw_pipeline *pipeline = calloc(1, sizeof *pipeline);
    if (!pipeline)
        return -ENOMEM;
    pipeline->settings = *settings;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&pipeline->lock, NULL);
    pthread_cond_init(&pipeline->work, NULL);
    pthread_cond_init(&pipeline->progress, &monotonic);
    pthread_condattr_destroy(&monotonic);

    unsigned chunk_count = 2 * (settings->queue_depth + settings->workers) + settings->staging_slots;
    pipeline->chunks = calloc(chunk_count, sizeof *pipeline->chunks);
    pipeline->spare_slots = calloc(settings->staging_slots + 1, sizeof *pipeline->spare_slots);
    pipeline->workers = calloc(settings->workers, sizeof *pipeline->workers);
    int error = pipeline->chunks && pipeline->spare_slots && pipeline->workers ? 0 : -ENOMEM;
    for (unsigned i = 0; !error && i < chunk_count; i++) {
        pipeline->chunks[i].next = pipeline->spare_chunks;
        pipeline->spare_chunks = &pipeline->chunks[i];
    }
    for (uint64_t i = 0; !error && i < settings->staging_slots; i++)
        pipeline->spare_slots[pipeline->spare_slot_count++] =
            (char *)settings->staging + i * (settings->request_size + settings->padding);
    if (!error && settings->drive_count)
        error = sw_ring_open(&pipeline->ring, settings->library, settings->queue_depth,
                             MAX(settings->drive_count, settings->workers / WORKERS_PER_REAPER),
                             settings->alignment, request_completed, pipeline);
    while (!error && pipeline->worker_count < settings->workers) {
        error = sw_thread_start(&pipeline->workers[pipeline->worker_count], "swapstore-work",
                                run_worker, pipeline);
        pipeline->worker_count += !error;
    }
    if (error)
        sw_pipeline_free(pipeline);
    else
        *opened = pipeline;
    return error;
}

const struct sw_counters *sw_pipeline_counters(struct sw_pipeline *pipeline) {
    return &pipeline->counters;
}

/* Lays a chunk's staged operands out in as few buffers as can be. Their sizes are powers of two,
 * so with the largest first none spans two. */
static void pack(const struct sw_settings *settings, struct sw_job *job, uint64_t most_bytes) {
    uint64_t used = 0;
    job->chunk_elements = sw_elements_within(job, most_bytes);
    for (uint64_t size = settings->request_size; size >= settings->page_size; size /= 2)
        for (unsigned i = 0; i < job->operand_count; i++) {
            uint64_t bytes = sw_bytes_for(&job->operands[i], job->chunk_elements);
            if (!job->operands[i].memory && MAX(bytes, settings->page_size) == size) {
                job->staged_at[i] = used;
                used += size;
            }
        }
    job->staging_slots = (uint32_t)((used + settings->request_size - 1) / settings->request_size);
}

/* Chooses the size of the job's chunks, and counts the staging buffers that each needs. */
static void divide(const struct sw_settings *settings, struct sw_job *job) {
    job->page_elements = 0;
    for (unsigned i = 0; i < job->operand_count; i++) {
        const struct sw_operand *operand = &job->operands[i];
        uint64_t elements = (uint64_t)(settings->page_size / operand->width) * operand->block;
        job->page_elements = MAX(job->page_elements, elements);
    }
    pack(settings, job, settings->request_size);
    if (job->staging_slots > settings->staging_slots)
        pack(settings, job, settings->request_size / 2);
}

void sw_pipeline_submit(struct sw_pipeline *pipeline, struct sw_job *job) {
    job->error = 0;
    job->cursor = job->first;
    job->active_chunks = 0;
    divide(&pipeline->settings, job);

    struct batch batch = {0};
    pthread_mutex_lock(&pipeline->lock);
    if (job->first == job->end)
        finish_job(pipeline, job);
    else
        push_job(queue_of(pipeline, job), job, job->urgent);
    proceed_and_unlock(pipeline, &batch);
}

void sw_pipeline_hurry(struct sw_pipeline *pipeline, struct sw_job *job) {
    pthread_mutex_lock(&pipeline->lock);
    if (remove_job(queue_of(pipeline, job), job))
        push_job(queue_of(pipeline, job), job, true);
    pthread_mutex_unlock(&pipeline->lock);
}

uint32_t sw_pipeline_reap(struct sw_pipeline *pipeline, uint64_t *ids, uint32_t most) {
    uint32_t count = 0;
    pthread_mutex_lock(&pipeline->lock);
    for (; count < most && pipeline->finished.head; count++) {
        ids[count] = pipeline->finished.head->id;
        pipeline->finished.head = pipeline->finished.head->next;
    }
    pthread_mutex_unlock(&pipeline->lock);
    return count;
}

struct vigil {
    struct sw_pipeline *pipeline;
    uint64_t seen;
    struct timespec deadline;
};

static void await_event(void *argument) {
    const struct vigil *vigil = argument;
    struct sw_pipeline *pipeline = vigil->pipeline;
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->counters.events == vigil->seen &&
           pthread_cond_timedwait(&pipeline->progress, &pipeline->lock, &vigil->deadline) == 0) {
    }
    pthread_mutex_unlock(&pipeline->lock);
}

void sw_pipeline_wait(struct sw_pipeline *pipeline, uint64_t seen, uint32_t timeout_ms,
                      uintptr_t parallel) {
    uint64_t until = now_ns(CLOCK_MONOTONIC) + timeout_ms * 1000000ull;
    struct vigil vigil = {
        pipeline, seen, {(time_t)(until / 1000000000u), (long)(until % 1000000000u)}};
    if (parallel)
        ((sw_gomp_parallel)parallel)(await_event, &vigil, 0, 0);
    else
        await_event(&vigil);
}

void sw_pipeline_wake(struct sw_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    pipeline->counters.events++;
    pthread_cond_broadcast(&pipeline->progress);
    pthread_mutex_unlock(&pipeline->lock);
}

void sw_pipeline_stop(struct sw_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    pipeline->stopping = true;
    pthread_cond_broadcast(&pipeline->work);
    pthread_mutex_unlock(&pipeline->lock);
    for (; pipeline->worker_count; pipeline->worker_count--)
        pthread_join(pipeline->workers[pipeline->worker_count - 1], NULL);
    if (pipeline->ring)
        sw_ring_close(pipeline->ring);
    pipeline->ring = NULL;
    pipeline->finished.head = NULL;
    sw_pipeline_wake(pipeline);
}

void sw_pipeline_free(struct sw_pipeline *pipeline) {
    sw_pipeline_stop(pipeline);
    pthread_cond_destroy(&pipeline->work);
    pthread_cond_destroy(&pipeline->progress);
    pthread_mutex_destroy(&pipeline->lock);
    free(pipeline->chunks);
    free(pipeline->spare_slots);
    free(pipeline->workers);
    free(pipeline);
}

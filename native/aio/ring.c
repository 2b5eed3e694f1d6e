#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "ring.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { THREADS_PER_LANE = 16, BATCH = 64, MAX_FRUITLESS = 64 };

/* libaio is loaded at run time, so that building needs no headers beyond the kernel's. */
struct libaio {
    void *handle;
    int (*setup)(int, aio_context_t *);
    int (*destroy)(aio_context_t);
    int (*submit)(aio_context_t, long, struct iocb **);
    int (*getevents)(aio_context_t, long, long, struct io_event *, struct timespec *);
};

struct sw_ring {
    struct libaio aio; /* `handle` is NULL when threads do the work */
    aio_context_t aio_context;
    unsigned depth, alignment;
    sw_completion completed;
    void *context;
    pthread_t *threads;
    unsigned thread_count;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t work;
    struct sw_request *head, *tail, *last_urgent;
    unsigned in_flight; /* places taken in the ring */
    int in_kernel;      /* dips below 0 if an event is reaped before its submitter counts it */
    bool reaping;       /* one thread at a time, or another could take the event that it waits for */
    bool closing;
};

int sw_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return -error;
}

static void enqueue(struct sw_ring *ring, struct sw_request *request) {
    struct sw_request *after = request->urgent ? ring->last_urgent : ring->tail;
    struct sw_request **link = after ? &after->next : &ring->head;
    request->next = *link;
    *link = request;
    if (!request->next)
        ring->tail = request;
    if (request->urgent)
        ring->last_urgent = request;
}

static struct sw_request *dequeue(struct sw_ring *ring) {
    struct sw_request *request = ring->head;
    ring->head = request->next;
    if (!ring->head)
        ring->tail = NULL;
    if (ring->last_urgent == request)
        ring->last_urgent = NULL;
    return request;
}

/* Accounts for one transfer's result, and says whether the request is over. */
static bool advance(const struct sw_ring *ring, struct sw_request *request, int64_t result) {
    if (result < 0 && result != -EINTR && result != -EAGAIN) {
        request->error = (int)result;
        return true;
    }
    if (result > 0 && request->moved + (uint64_t)result >= request->needed) {
        request->moved += (uint64_t)result;
        return true;
    }
    /* Direct I/O can only resume at an aligned offset. */
    uint64_t progress = result < 0 ? 0 : (uint64_t)result - (uint64_t)result % ring->alignment;
    request->moved += progress;
    request->fruitless = progress ? 0 : request->fruitless + 1;
    if (result != 0 && request->fruitless < MAX_FRUITLESS)
        return false;
    request->error = result < 0 ? (int)result : request->write ? -ENOSPC : -ENODATA;
    return true;
}

static void transfer_blocking(const struct sw_ring *ring, struct sw_request *request) {
    ssize_t result;
    do {
        char *buffer = request->buffer + request->moved;
        size_t length = request->length - request->moved;
        off_t offset = (off_t)(request->offset + request->moved);
        result = request->write ? pwrite(request->fd, buffer, length, offset)
                                : pread(request->fd, buffer, length, offset);
    } while (!advance(ring, request, result < 0 ? -errno : result));
}

static void *run_blocking(void *argument) {
    struct sw_ring *ring = argument;
    pthread_mutex_lock(&ring->lock);
    while (!ring->closing) {
        if (!ring->head) {
            pthread_cond_wait(&ring->work, &ring->lock);
            continue;
        }
        struct sw_request *request = dequeue(ring);
        pthread_mutex_unlock(&ring->lock);
        transfer_blocking(ring, request);
        ring->completed(ring->context, request);
        pthread_mutex_lock(&ring->lock);
    }
    pthread_mutex_unlock(&ring->lock);
    return NULL;
}

static struct iocb *describe(struct sw_request *request) {
    request->iocb = (struct iocb){
        .aio_data = (uintptr_t)request,
        .aio_lio_opcode = request->write ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
        .aio_fildes = (uint32_t)request->fd,
        .aio_buf = (uintptr_t)(request->buffer + request->moved),
        .aio_nbytes = request->length - request->moved,
        .aio_offset = (int64_t)(request->offset + request->moved),
    };
    return &request->iocb;
}

/* Hands waiting requests to the kernel while there is room. Called, and returns, locked. */
static void feed_kernel(struct sw_ring *ring) {
    while (ring->head && ring->in_flight < ring->depth) {
        struct sw_request *request = dequeue(ring);
        struct iocb *iocb = describe(request);
        ring->in_flight++;
        pthread_mutex_unlock(&ring->lock);
        /* One at a time: the drive starts on the first while the next one's pages are pinned. */
        bool accepted = ring->aio.submit(ring->aio_context, 1, &iocb) == 1;
        if (!accepted) {
            /* The plain call either succeeds or names the real cause. */
            transfer_blocking(ring, request);
            ring->completed(ring->context, request);
        }
        pthread_mutex_lock(&ring->lock);
        if (!accepted)
            ring->in_flight--;
        else if (++ring->in_kernel == 1)
            pthread_cond_signal(&ring->work);
    }
}

static void *run_reaper(void *argument) {
    struct sw_ring *ring = argument;
    struct io_event events[BATCH];
    struct sw_request *over[BATCH];
    pthread_mutex_lock(&ring->lock);
    while (!ring->closing) {
        if (ring->in_kernel <= 0 || ring->reaping) {
            pthread_cond_wait(&ring->work, &ring->lock);
            continue;
        }
        ring->reaping = true;
        pthread_mutex_unlock(&ring->lock);
        /* With a live context and our own array, the only possible failure is EINTR. */
        int count = ring->aio.getevents(ring->aio_context, 1, BATCH, events, NULL);
        int over_count = 0;
        pthread_mutex_lock(&ring->lock);
        for (int i = 0; i < count; i++) {
            struct sw_request *request = (struct sw_request *)(uintptr_t)events[i].data;
            ring->in_kernel--;
            ring->in_flight--;
            if (advance(ring, request, events[i].res))
                over[over_count++] = request;
            else
                enqueue(ring, request);
        }
        /* Submitting pins pages, which takes long. Another thread reaps meanwhile. */
        ring->reaping = false;
        if (ring->in_kernel > 0)
            pthread_cond_signal(&ring->work);
        feed_kernel(ring);
        pthread_mutex_unlock(&ring->lock);
        for (int i = 0; i < over_count; i++)
            ring->completed(ring->context, over[i]);
        pthread_mutex_lock(&ring->lock);
    }
    pthread_mutex_unlock(&ring->lock);
    return NULL;
}

static int load_libaio(struct sw_ring *ring, const char *library) {
    struct libaio *aio = &ring->aio;
    if (!(aio->handle = dlopen(library, RTLD_NOW | RTLD_LOCAL)))
        return -ELIBACC;
    *(void **)&aio->setup = dlsym(aio->handle, "io_setup");
    *(void **)&aio->destroy = dlsym(aio->handle, "io_destroy");
    *(void **)&aio->submit = dlsym(aio->handle, "io_submit");
    *(void **)&aio->getevents = dlsym(aio->handle, "io_getevents");
    if (!aio->setup || !aio->destroy || !aio->submit || !aio->getevents)
        return -ELIBACC;
    return aio->setup((int)ring->depth, &ring->aio_context);
}

int sw_ring_open(struct sw_ring **opened, const char *library, unsigned depth, unsigned lanes,
                 unsigned alignment, sw_completion completed, void *context) {
    struct sw_ring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return -ENOMEM;
    ring->depth = depth;
    ring->alignment = alignment;
    ring->completed = completed;
    ring->context = context;
    pthread_mutex_init(&ring->lock, NULL);
    pthread_cond_init(&ring->work, NULL);

    unsigned threads = library ? lanes : lanes * THREADS_PER_LANE;
    threads = threads < depth ? threads : depth;
    ring->threads = calloc(threads, sizeof *ring->threads);
    int error = !ring->threads ? -ENOMEM : library ? load_libaio(ring, library) : 0;
    while (!error && ring->thread_count < threads) {
        error = sw_thread_start(&ring->threads[ring->thread_count], "swapstore-io",
                                library ? run_reaper : run_blocking, ring);
        ring->thread_count += !error;
    }
    if (error)
        sw_ring_close(ring);
    else
        *opened = ring;
    return error;
}

void sw_ring_submit(struct sw_ring *ring, struct sw_request *requests) {
    if (!requests)
        return;
    pthread_mutex_lock(&ring->lock);
    for (struct sw_request *request = requests, *next; request; request = next) {
        next = request->next;
        request->moved = 0;
        request->fruitless = 0;
        request->error = 0;
        enqueue(ring, request);
        if (!ring->aio.handle)
            pthread_cond_signal(&ring->work);
    }
    if (ring->aio.handle)
        feed_kernel(ring);
    pthread_mutex_unlock(&ring->lock);
}

void sw_ring_close(struct sw_ring *ring) {
    pthread_mutex_lock(&ring->lock);
    ring->closing = true;
    pthread_cond_broadcast(&ring->work);
    pthread_mutex_unlock(&ring->lock);
    for (unsigned i = 0; i < ring->thread_count; i++)
        pthread_join(ring->threads[i], NULL);
    if (ring->aio_context)
        ring->aio.destroy(ring->aio_context);
    if (ring->aio.handle)
        dlclose(ring->aio.handle);
    pthread_cond_destroy(&ring->work);
    pthread_mutex_destroy(&ring->lock);
    free(ring->threads);
    free(ring);
}

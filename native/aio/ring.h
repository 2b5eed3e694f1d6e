/* A ring carries reads and writes to files, through libaio or through pread/pwrite threads.
 *
 * Any thread may submit. The caller owns a request and its buffer, and leaves both alone from
 * submission until its callback has been called, exactly once. The callback may run on any
 * thread, the submitting one included, and may submit. Nothing here survives a fork.
 */
#ifndef SW_RING_H
#define SW_RING_H

#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct sw_request {
    int fd;
    bool write;
    bool urgent; /* goes ahead of requests that are waiting for room in the ring */
    char *buffer;
    uint64_t offset;
    uint64_t length;
    uint64_t needed; /* the file may end after this much of it */
    int error; /* 0, or a negative errno; -ENODATA means that the file ended early */
    struct sw_request *next;

    /* The ring's own. */
    uint64_t moved;
    unsigned fruitless;
    struct iocb iocb;
};

struct sw_ring;
typedef void (*sw_completion)(void *context, struct sw_request *request);

/* `library` names libaio's shared object; NULL selects threads. At most `depth` requests are in
 * flight. It starts `lanes` threads to reap and submit them, or else up to 16 a lane to carry them.
 * Returns 0, -ELIBACC if the library cannot be loaded, or another negative errno. */
int sw_ring_open(struct sw_ring **ring, const char *library, unsigned depth, unsigned lanes,
                 unsigned alignment, sw_completion completed, void *context);

/* Takes a list linked through `next`. */
void sw_ring_submit(struct sw_ring *ring, struct sw_request *requests);

/* Every submitted request must have completed. */
void sw_ring_close(struct sw_ring *ring);

/* Starts a named thread that leaves signals to the application. Returns 0 or a negative errno. */
int sw_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

#endif

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pipeline.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

/* struct statx, spelt out as words: headers before Linux 6.1 lack these fields, and a wheel built
 * with them must still ask a newer kernel. */
enum { WORDS = 64, MASK = 0, MEMORY_ALIGN = 38, OFFSET_ALIGN = 39, WANT_DIOALIGN = 0x2000 };

uint32_t sw_direct_alignment(int fd) {
    _Alignas(8) uint32_t status[WORDS] = {0};
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH, WANT_DIOALIGN, status) ||
        !(status[MASK] & WANT_DIOALIGN))
        return 0;
    return status[MEMORY_ALIGN] > status[OFFSET_ALIGN] ? status[MEMORY_ALIGN]
                                                       : status[OFFSET_ALIGN];
}

int sw_punch(int fd, uint64_t offset, uint64_t count) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return fallocate(fd, mode, (off_t)offset, (off_t)count) ? -errno : 0;
}

struct vigil {
    int fd, timeout_ms;
};

static void await_input(void *argument) {
    const struct vigil *vigil = argument;
    poll(&(struct pollfd){.fd = vigil->fd, .events = POLLIN}, 1, vigil->timeout_ms);
}

void sw_await_input(int fd, uint32_t timeout_ms, uintptr_t parallel) {
    struct vigil vigil = {fd, (int)timeout_ms};
    if (parallel)
        ((sw_gomp_parallel)parallel)(await_input, &vigil, 0, 0);
    else
        await_input(&vigil);
}

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pipeline.h"

#include <fcntl.h>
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

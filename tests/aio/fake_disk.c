/* A seeded, misbehaving disk over real files.
 *
 * Loaded in libaio's place, it completes requests in random order. Preloaded, it also stands in for
 * pread and pwrite on files opened for direct I/O. The seed fixes the sequence of faults; which
 * request meets which fault still depends on the threads' timing.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Set by the test. Chances are in percent. */
volatile struct {
    uint64_t seed;
    uint64_t shorten, interrupt, refuse, delay, fail_reads, fail_writes, corrupt;
    uint64_t error;       /* the errno of failed transfers; 0 makes them move nothing */
    uint64_t setup_error; /* the errno of io_setup */
    uint64_t held;        /* while set, libaio completes nothing */
    uint64_t injected;    /* counts faults */
    uint64_t lose_writes, corrupt_writes; /* reported as done */
    uint64_t misplace;                    /* a transfer goes to another offset of the file */
    uint64_t rarity; /* divides the chances of failures and of damage, for long runs */
    uint64_t harmed; /* counts those */
} fake_disk;

struct context {
    int depth, count;
    struct iocb *pending[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t random_below(uint64_t limit) {
    uint64_t z = __atomic_add_fetch(&fake_disk.seed, 0x9e3779b97f4a7c15u, __ATOMIC_RELAXED);
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (z ^ z >> 31) % limit;
}

static bool happens(uint64_t percent) {
    bool fault = percent && random_below(100) < percent;
    __atomic_add_fetch(&fake_disk.injected, fault, __ATOMIC_RELAXED);
    return fault;
}

static bool harms(uint64_t percent) {
    uint64_t rarity = fake_disk.rarity;
    bool fault = percent && (!rarity || !random_below(rarity)) && happens(percent);
    __atomic_add_fetch(&fake_disk.harmed, fault, __ATOMIC_RELAXED);
    return fault;
}

static off_t somewhere_in(int fd, size_t length) {
    struct stat status;
    if (fstat(fd, &status) || (size_t)status.st_size < length)
        return 0;
    return (off_t)random_below(((size_t)status.st_size - length) / 4096 + 1) * 4096;
}

static void flip_stored_bit(int fd, off_t offset) {
    _Alignas(4096) char block[4096];
    if (syscall(SYS_pread64, fd, block, sizeof block, offset) != sizeof block)
        return;
    block[random_below(sizeof block)] ^= (char)(1 << random_below(8));
    syscall(SYS_pwrite64, fd, block, sizeof block, offset);
}

/* Returns a count or a negative errno. */
static int64_t transfer(bool write, int fd, char *buffer, size_t length, off_t offset) {
    if (happens(fake_disk.delay))
        usleep((useconds_t)random_below(500));
    if (happens(fake_disk.interrupt))
        return random_below(2) ? -EINTR : -EAGAIN;
    if (harms(write ? fake_disk.fail_writes : fake_disk.fail_reads))
        return -(int64_t)fake_disk.error;
    if (write && harms(fake_disk.lose_writes))
        return (int64_t)length;
    if (harms(fake_disk.misplace))
        offset = somewhere_in(fd, length);
    size_t reported = happens(fake_disk.shorten) ? 1 + random_below(length + 4096) : length;
    reported = reported < length ? reported : length;
    /* The real file takes whole blocks only. */
    int64_t moved = syscall(write ? SYS_pwrite64 : SYS_pread64, fd, buffer,
                            (reported + 4095) / 4096 * 4096, offset);
    if (moved < 0)
        return -errno;
    if (write && moved && harms(fake_disk.corrupt_writes))
        flip_stored_bit(fd, offset + (off_t)random_below((uint64_t)moved) / 4096 * 4096);
    if (!write && moved && harms(fake_disk.corrupt))
        buffer[random_below((uint64_t)moved)] ^= (char)(1 << random_below(8));
    return (size_t)moved < reported ? moved : (int64_t)reported;
}

static ssize_t plain_call(bool write, int fd, char *buffer, size_t length, off_t offset) {
    if (!(fcntl(fd, F_GETFL) & O_DIRECT))
        return syscall(write ? SYS_pwrite64 : SYS_pread64, fd, buffer, length, offset);
    int64_t result = transfer(write, fd, buffer, length, offset);
    if (result < 0)
        errno = (int)-result;
    return result < 0 ? -1 : result;
}

ssize_t pread(int fd, void *buffer, size_t length, off_t offset) {
    return plain_call(false, fd, buffer, length, offset);
}

ssize_t pwrite(int fd, const void *buffer, size_t length, off_t offset) {
    return plain_call(true, fd, (char *)buffer, length, offset);
}

ssize_t pread64(int, void *, size_t, off64_t) __attribute__((alias("pread")));
ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));

int io_setup(int depth, struct context **context) {
    if (fake_disk.setup_error)
        return -(int)fake_disk.setup_error;
    *context = calloc(1, sizeof **context + (size_t)depth * sizeof(struct iocb *));
    (*context)->depth = depth;
    return 0;
}

int io_destroy(struct context *context) {
    if (context->count)
        abort(); /* a buffer was given up with its request in flight */
    free(context);
    return 0;
}

int io_submit(struct context *context, long count, struct iocb **requests) {
    if (happens(fake_disk.refuse))
        return random_below(2) ? -EAGAIN : 0;
    pthread_mutex_lock(&lock);
    if (context->count + count > context->depth)
        abort();
    for (long i = 0; i < count; i++)
        context->pending[context->count++] = requests[i];
    pthread_mutex_unlock(&lock);
    return (int)count;
}

int io_getevents(struct context *context, long least, long most, struct io_event *events,
                 void *timeout) {
    (void)least, (void)timeout;
    while (fake_disk.held)
        usleep(200);
    if (happens(fake_disk.interrupt))
        return -EINTR;
    int count = 0;
    do {
        pthread_mutex_lock(&lock);
        struct iocb *request = NULL;
        if (context->count) {
            struct iocb **chosen = &context->pending[random_below((uint64_t)context->count)];
            request = *chosen;
            *chosen = context->pending[--context->count];
        }
        pthread_mutex_unlock(&lock);
        if (!request && !count)
            abort(); /* the real call would wait for ever */
        if (!request)
            break;
        events[count++] = (struct io_event){
            .data = request->aio_data,
            .obj = (uintptr_t)request,
            .res = transfer(request->aio_lio_opcode == IOCB_CMD_PWRITE, (int)request->aio_fildes,
                            (char *)(uintptr_t)request->aio_buf, request->aio_nbytes,
                            request->aio_offset),
        };
    } while (count < most && random_below(2));
    return count;
}

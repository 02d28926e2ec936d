/* Atomics and system calls. All that is Linux-only is in this folder, beside a POSIX version. */
#ifndef SPACECODEC_PLATFORM_H
#define SPACECODEC_PLATFORM_H

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#if defined(__linux__) && !defined(SPACECODEC_PORTABLE)
#define SC_LINUX 1
#include <linux/futex.h>
#include <sys/syscall.h>
#else
#define SC_LINUX 0
#endif

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* Python ignores SIGPIPE unless it is told otherwise. */
#endif

/* Sequentially consistent, which the sleep protocols need: each side stores its own word, then loads the other's. */
static inline uint32_t sc_load(uint32_t *word) { return atomic_load((_Atomic uint32_t *)word); }
static inline void sc_store(uint32_t *word, uint32_t value) { atomic_store((_Atomic uint32_t *)word, value); }
static inline uint32_t sc_swap(uint32_t *word, uint32_t value) {
    return atomic_exchange((_Atomic uint32_t *)word, value);
}
static inline uint32_t sc_add(uint32_t *word, uint32_t amount) {
    return atomic_fetch_add((_Atomic uint32_t *)word, amount) + amount;
}

/* Orders earlier writes before this one, and no more. */
static inline void sc_publish(uint32_t *word, uint32_t value) {
    atomic_store_explicit((_Atomic uint32_t *)word, value, memory_order_release);
}

/* A write that changes nothing, even while another thread writes the same word. */
static inline void sc_touch(uint32_t *word) {
    uint32_t seen = sc_load(word);
    atomic_compare_exchange_strong((volatile _Atomic uint32_t *)word, &seen, seen);
}

static inline double sc_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
static inline double sc_now(void) { return sc_seconds(CLOCK_MONOTONIC); }
static inline double sc_wall_time(void) { return sc_seconds(CLOCK_REALTIME); }

static inline struct timespec sc_timespec(double seconds) {
    struct timespec result = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    return result;
}

/* sc_sleep waits while *word is `expected`: until a sc_wake that shares a bit of `bits`, a signal, or `deadline`.
 * It may return early. `since` is when the caller's wait began. */
#if SC_LINUX
static inline void sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, double since, double deadline) {
    struct timespec until = sc_timespec(deadline);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected, &until, NULL, bits);
}
static inline void sc_wake(uint32_t *word, uint32_t bits) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, bits);
}
#else
/* POSIX has no wait between processes that survives the death of one, so nap, for a sixteenth of the wait so far. */
static inline void sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, double since, double deadline) {
    double now = sc_now(), nap = 2e-5 + (now - since) / 16;
    if (nap > 0.02) nap = 0.02;
    if (nap > deadline - now) nap = deadline - now;
    if (nap > 0 && sc_load(word) == expected) {
        struct timespec length = sc_timespec(nap);
        nanosleep(&length, NULL);
    }
}
static inline void sc_wake(uint32_t *word, uint32_t bits) {}
#endif

/* Where `workers` fill every core, moves this thread to the core that spreads them evenly, and leaves it free to move
 * again. The scheduler cannot tell a worker that spins from one that works, and would let busy ones share a core.
 * The only way to move is to narrow the affinity for a moment, so it stops for good once another has changed that. */
static inline void sc_spread(int worker, int workers) {
#if SC_LINUX
    static cpu_set_t first;
    static int is_managed;
    cpu_set_t allowed, home, after;
    if (is_managed || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    if (CPU_COUNT(&first) == 0) first = allowed;
    is_managed = !CPU_EQUAL(&first, &allowed);
    if (is_managed || workers < CPU_COUNT(&allowed)) return;
    int cpu = -1;
    for (int left = worker % CPU_COUNT(&allowed); left >= 0; left -= CPU_ISSET(cpu, &allowed) != 0) cpu++;
    if (cpu == sched_getcpu()) return;
    CPU_ZERO(&home);
    CPU_SET(cpu, &home);
    if (sched_setaffinity(0, sizeof home, &home) != 0) return;
    is_managed = sched_getaffinity(0, sizeof after, &after) == 0 && !CPU_EQUAL(&after, &home);
    if (!is_managed) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

/* The C library may be too old to have memfd_create, as the one that conda's Python is built against is. */
static inline int sc_memory_file(void) {
#if SC_LINUX
    return (int)syscall(SYS_memfd_create, "spacecodec", 1 /* MFD_CLOEXEC */);
#else
    return errno = ENOSYS, -1;
#endif
}

/* Whether a private mapping of a file may have a page of its own, which no longer follows the file. */
static inline int sc_has_diverged(int pagemap, const char *data, size_t size) {
#if SC_LINUX
    const uint64_t PRESENT_OR_SWAPPED = 3ull << 62, IN_FILE = 1ull << 61; /* see the kernel's pagemap.rst */
    uint64_t entries[512];
    size_t page = (size_t)sysconf(_SC_PAGESIZE), first = (uintptr_t)data / page, end = first + size / page;
    for (size_t count; first < end; first += count) {
        count = end - first < 512 ? end - first : 512;
        if (pread(pagemap, entries, 8 * count, (off_t)(8 * first)) != (ssize_t)(8 * count)) return 1;
        for (size_t i = 0; i < count; i++)
            if ((entries[i] & PRESENT_OR_SWAPPED) && !(entries[i] & IN_FILE)) return 1;
    }
    return 0;
#else
    return 1;
#endif
}

/* Writes only to the pages that are not zero already. */
static inline void sc_zero_by_page(char *data, size_t size, size_t page) {
    for (size_t step; size > 0; data += step, size -= step) {
        step = page - (uintptr_t)data % page;
        if (step > size) step = size;
        if (data[0] != 0 || memcmp(data, data + 1, step - 1) != 0) memset(data, 0, step);
    }
}

/* Even reading a page of a shared mapping brings it into memory, so absent pages are cut out of their file instead.
 * Resident ones never are: a device may have pinned them, and would go on using the old page. */
static inline void sc_zero_lazily(char *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
#if SC_LINUX
    unsigned char resident[4096];
    size_t head = (page - (uintptr_t)data % page) % page;
    if (head > size) head = size;
    sc_zero_by_page(data, head, page);
    for (data += head, size -= head; size >= page;) {
        size_t pages = size / page < sizeof resident ? size / page : sizeof resident;
        if (mincore(data, pages * page, resident) != 0) break;
        for (size_t first = 0, end; first < pages; first = end) {
            for (end = first + 1; end < pages && !((resident[end] ^ resident[first]) & 1);) end++;
            char *run = data + first * page;
            if ((resident[first] & 1) || madvise(run, (end - first) * page, MADV_REMOVE) != 0)
                sc_zero_by_page(run, (end - first) * page, page);
        }
        data += pages * page, size -= pages * page;
    }
#endif
    sc_zero_by_page(data, size, page);
}

#endif

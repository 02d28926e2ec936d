/* Linux. platform.h says what each function does. */

#include "posix.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define SC_SYSTEM "linux"
#define SC_HAS_EPOLL 1
#define SC_HAS_PAGEMAP 1

static inline double sc_now(void) { return sc_seconds(CLOCK_MONOTONIC); }

/* ---- Sleeping and waking: one call wakes any number of sleepers, and bells stay silent ---- */

static inline int sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, sc_handle bell, double timeout) {
    struct timespec until = sc_timespec(sc_now() + timeout);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected, &until, NULL, bits);
    return 0;
}
static inline void sc_wake(uint32_t *word, uint32_t bits) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, bits);
}
static inline void sc_ring(sc_handle bell) {}
static inline void sc_await_ring(sc_handle bell) {}

/* The scheduler cannot tell a worker that spins from one that works, and would let busy ones share a core. The only
 * way to move is to narrow the affinity for a moment, so this stops for good once another has changed that. */
static inline void sc_spread(int worker, int workers) {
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
}

/* ---- Memory ---- */

/* The C library may be too old to have memfd_create, as the one that conda's Python is built against is. */
static inline int sc_memory_file(void) { return (int)syscall(SYS_memfd_create, "spacecodec", 1 /* MFD_CLOEXEC */); }

static inline void sc_find_mapping(const void *address, uint64_t place[3]) { sc_find_mapping_in_proc(address, place); }

static inline sc_handle sc_open_pagemap(void) { return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC); }

static inline int sc_has_diverged(sc_handle pagemap, const char *data, size_t size) {
    const uint64_t PRESENT_OR_SWAPPED = 3ull << 62, IN_FILE = 1ull << 61; /* see the kernel's pagemap.rst */
    uint64_t entries[512];
    size_t page = (size_t)sysconf(_SC_PAGESIZE), first = (uintptr_t)data / page, end = first + size / page;
    for (size_t count; first < end; first += count) {
        count = end - first < 512 ? end - first : 512;
        if (pread((int)pagemap, entries, 8 * count, (off_t)(8 * first)) != (ssize_t)(8 * count)) return 1;
        for (size_t i = 0; i < count; i++)
            if ((entries[i] & PRESENT_OR_SWAPPED) && !(entries[i] & IN_FILE)) return 1;
    }
    return 0;
}

/* Even reading a page of a shared mapping brings it into memory, so absent pages are cut out of their file instead.
 * Resident ones never are: a device may have pinned them, and would go on using the old page. */
static inline void sc_zero_lazily(char *data, size_t size) {
    unsigned char resident[4096];
    size_t page = (size_t)sysconf(_SC_PAGESIZE), head = (page - (uintptr_t)data % page) % page;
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
    sc_zero_by_page(data, size, page);
}

/* ---- A worker and its owner ---- */

static inline void sc_await_exit(pid_t owner, int sentinel) {
#ifdef SYS_pidfd_open
    struct pollfd process = {(int)syscall(SYS_pidfd_open, owner, 0), POLLIN, 0};
    if (process.fd >= 0) {
        while (poll(&process, 1, -1) < 0) {}
        if (process.revents & POLLIN) return;
    }
#endif
    sc_watch_sentinel(owner, sentinel);
}

static inline int sc_survives(pid_t owner, int number) { return sc_survives_by_status(number); }

/* Linux has not enforced RLIMIT_LOCKS since 2.4. Unlike a variable, a limit passes through every fork and exec. */
static uint64_t sc_own_mark;

static inline void sc_set_mark(uint64_t mark) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_LOCKS, &limit) != 0) return;
    limit.rlim_cur = mark;
    if (setrlimit(RLIMIT_LOCKS, &limit) == 0) sc_own_mark = mark;
}

static inline uint64_t sc_mark_of(int pid) {
    struct rlimit limit;
    return prlimit(pid, RLIMIT_LOCKS, NULL, &limit) == 0 ? limit.rlim_cur : 0;
}

/* Without opendir, whose malloc a stuck thread could hold up. */
static inline void sc_kill_marked(void) {
    struct entry {
        uint64_t inode, offset;
        unsigned short size;
        char type, name[];
    } *entry;
    uint64_t entries[512];
    int folder = open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (long size; sc_own_mark && (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
        for (long at = 0; at < size; at += entry->size) {
            entry = (struct entry *)((char *)entries + at);
            int pid = atoi(entry->name);
            if (pid > 0 && pid != getpid() && sc_mark_of(pid) == sc_own_mark) kill(pid, SIGKILL);
        }
    close(folder);
}

/* macOS, and any other POSIX system. platform.h says what each function does. */

#include "posix.h"

#define SC_SYSTEM "portable"
#define SC_HAS_EPOLL 0
#define SC_HAS_PAGEMAP 0

#ifdef __APPLE__
#include <libproc.h>
#include <sys/sysctl.h>

/* There CLOCK_MONOTONIC counts whole microseconds, and goes on while the machine sleeps. */
static inline double sc_now(void) { return sc_seconds(CLOCK_UPTIME_RAW); }

static inline int sc_survives(pid_t owner, int number) {
    int name[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, owner};
    struct kinfo_proc process;
    size_t size = sizeof process;
    if (sysctl(name, 4, &process, &size, NULL, 0) != 0 || size == 0) return 0;
    return ((process.kp_proc.p_sigignore | process.kp_proc.p_sigcatch) & sigmask(number)) != 0;
}

static inline void sc_find_mapping(const void *address, uint64_t place[3]) {
    struct proc_regionwithpathinfo region;
    int size = proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, (uintptr_t)address, &region, sizeof region);
    if (size != (int)sizeof region || region.prp_vip.vip_vi.vi_stat.vst_ino == 0) return;
    place[0] = region.prp_vip.vip_vi.vi_stat.vst_dev, place[1] = region.prp_vip.vip_vi.vi_stat.vst_ino;
    place[2] = region.prp_prinfo.pri_offset + (uintptr_t)address - region.prp_prinfo.pri_address;
}
#else
static inline double sc_now(void) { return sc_seconds(CLOCK_MONOTONIC); }
static inline int sc_survives(pid_t owner, int number) { return sc_survives_by_status(number); }
static inline void sc_find_mapping(const void *address, uint64_t place[3]) { sc_find_mapping_in_proc(address, place); }
#endif

static inline void sc_await_exit(pid_t owner, int sentinel) { sc_watch_sentinel(owner, sentinel); }
static inline void sc_set_mark(uint64_t mark) {}
static inline uint64_t sc_mark_of(int pid) { return 0; }
static inline void sc_kill_marked(void) {}

/* ---- Sleeping and waking: a bell is a socket, and a ring is one byte ----
 * macOS has no timed wait on a semaphore, and no condition variable that survives the death of a process. */

static inline int sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, sc_handle bell, double timeout) {
    sc_polled entry = {(int)bell, POLLIN, 0};
    char ring;
    return sc_poll(&entry, 1, timeout) > 0 && recv((int)bell, &ring, 1, 0) == 1;
}
static inline void sc_wake(uint32_t *word, uint32_t bits) {}
static inline void sc_ring(sc_handle bell) {
    while (send((int)bell, "!", 1, MSG_NOSIGNAL) < 0 && sc_trouble_of(errno) == SC_INTERRUPTED) {}
}
static inline void sc_await_ring(sc_handle bell) {
    char ring;
    while (recv((int)bell, &ring, 1, 0) < 0 && sc_trouble_of(errno) == SC_INTERRUPTED) {}
}
static inline void sc_spread(int worker, int workers) {}

/* ---- Memory ---- */

static inline int sc_memory_file(void) { return errno = ENOSYS, -1; }
static inline sc_handle sc_open_pagemap(void) { return -1; }
static inline int sc_has_diverged(sc_handle pagemap, const char *data, size_t size) { return 1; }
static inline void sc_zero_lazily(char *data, size_t size) {
    sc_zero_by_page(data, size, (size_t)sysconf(_SC_PAGESIZE));
}

/* What linux.h and portable.h have in common. platform.h says what each function does. */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* Each of the two defines these. The first blocks until the process has ended. The second tells whether it handles or
 * ignores a signal, and is safe in a signal handler. */
static inline void sc_await_exit(pid_t owner, int sentinel);
static inline int sc_survives(pid_t owner, int number);

static inline int sc_last_error(void) { return errno; }
static inline int sc_raise(int error) {
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    return -1;
}

/* ---- Atomics ---- */

_Static_assert(ATOMIC_INT_LOCK_FREE == 2, "a lock in an atomic would not be shared between processes");

static inline uint32_t sc_load(uint32_t *word) { return atomic_load((_Atomic uint32_t *)word); }
static inline void sc_store(uint32_t *word, uint32_t value) { atomic_store((_Atomic uint32_t *)word, value); }
static inline uint32_t sc_swap(uint32_t *word, uint32_t value) {
    return atomic_exchange((_Atomic uint32_t *)word, value);
}
static inline int sc_swap_if(uint32_t *word, uint32_t expected, uint32_t value) {
    /* Volatile, or a compiler may drop the write of sc_touch. */
    return atomic_compare_exchange_strong((volatile _Atomic uint32_t *)word, &expected, value);
}
static inline uint32_t sc_add(uint32_t *word, uint32_t amount) {
    return atomic_fetch_add((_Atomic uint32_t *)word, amount) + amount;
}
static inline void sc_publish(uint32_t *word, uint32_t value) {
    atomic_store_explicit((_Atomic uint32_t *)word, value, memory_order_release);
}
static inline void sc_prefetch(const void *address) { __builtin_prefetch(address); }

/* ---- Time ---- */

static inline double sc_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
static inline double sc_wall_time(void) { return sc_seconds(CLOCK_REALTIME); }

static inline struct timespec sc_timespec(double seconds) {
    struct timespec result = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    return result;
}

static inline void sc_yield(void) { sched_yield(); }

/* ---- Memory ---- */

static inline void *sc_map(sc_handle file, size_t offset, size_t size, int is_private) {
    int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | (file < 0 ? MAP_ANON | MAP_NORESERVE : 0);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, (int)file, (off_t)offset);
    return data == MAP_FAILED ? NULL : data;
}
static inline int sc_commit(void *data, size_t size) { return 1; }
static inline void sc_unmap(void *data, size_t size) { munmap(data, size); }
static inline void sc_close(sc_handle file) { close((int)file); }

/* sc_find_mapping, as far as /proc tells. */
static inline void sc_find_mapping_in_proc(const void *address, uint64_t place[3]) {
    unsigned long long start, end, offset, major, minor, inode, wanted = (uintptr_t)address;
    char mode[5];
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL) return;
    while (fscanf(maps, "%llx-%llx %4s %llx %llx:%llx %llu%*[^\n]", &start, &end, mode, &offset, &major, &minor, &inode)
           == 7 && start <= wanted)
        if (wanted < end && mode[3] == 's')
            place[0] = major << 32 | minor, place[1] = inode, place[2] = offset + wanted - start;
    fclose(maps);
}

/* ---- Sockets ---- */

typedef struct pollfd sc_polled;

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* an older macOS, where posix.py sets SO_NOSIGPIPE */
#endif

static inline Py_ssize_t sc_send(sc_handle socket, const sc_part *parts, int count) {
    struct iovec vector[SC_MAX_PARTS];
    struct msghdr message = {.msg_iov = vector, .msg_iovlen = count};
    for (int i = 0; i < count; i++) vector[i].iov_base = parts[i].data, vector[i].iov_len = parts[i].size;
    return sendmsg((int)socket, &message, MSG_NOSIGNAL);
}
static inline Py_ssize_t sc_receive(sc_handle socket, char *data, size_t size) {
    return recv((int)socket, data, size, 0);
}
static inline int sc_poll(void *entries, int count, double timeout) {
    return poll((sc_polled *)entries, (nfds_t)count, sc_milliseconds(timeout));
}
static inline int sc_last_socket_error(void) { return errno; }

/* macOS has ENOBUFS for a passing lack of buffers, and ENOTCONN or EPROTOTYPE for a peer that is just closing. */
static inline sc_trouble sc_trouble_of(int error) {
    if (error == EPIPE || error == ECONNRESET || error == ENOTCONN || error == EPROTOTYPE) return SC_HUNG_UP;
    return error == EAGAIN ? SC_WOULD_BLOCK : error == EINTR || error == ENOBUFS ? SC_INTERRUPTED : SC_FAILED;
}

/* ---- A worker and its owner ---- */

static uint32_t sc_orphaned;
static pid_t sc_owner, sc_worker;
static int sc_sentinel;
static char sc_owner_status[32];

/* The sentinel hangs up when the owner ends, unless a fork of the owner has a copy of its end. So this also asks, four
 * times a second. An unreaped process still answers kill(), but then its children have a new parent. */
static inline void sc_watch_sentinel(pid_t owner, int sentinel) {
    int is_child = getppid() == owner; /* else of a fork server, which may die first */
    struct pollfd peer = {sentinel, POLLIN, 0};
    while ((kill(owner, 0) == 0 || errno != ESRCH) && (!is_child || getppid() == owner)) {
        if (poll(&peer, 1, 250) <= 0) continue;
        if (peer.revents & POLLHUP) return;
        struct timespec pause = sc_timespec(0.25); /* an environment has closed it */
        nanosleep(&pause, NULL);
    }
}

static inline void *sc_watchdog(void *unused) {
    sc_await_exit(sc_owner, sc_sentinel);
    sc_store(&sc_orphaned, 1);
    kill(getpid(), SIGINT); /* the worker's handler then closes its environments, if Python gets to run */
    struct timespec grace = sc_timespec(1);
    nanosleep(&grace, NULL);
    sc_kill_marked();
    kill(getpid(), SIGKILL);
    return NULL;
}

/* Linux's PR_SET_PDEATHSIG would follow the death of the thread that started us. */
static inline int sc_die_with(int owner, sc_handle sentinel) {
    pthread_t thread;
    sigset_t all, before;
    sc_owner = owner, sc_sentinel = (int)sentinel;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, sc_watchdog, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? error : pthread_detach(thread);
}

static inline int sc_is_orphaned(void) { return sc_load(&sc_orphaned) != 0; }

static inline int sc_die_in(int seconds) {
    if (signal(SIGALRM, SIG_DFL) == SIG_ERR) return errno;
    alarm((unsigned)seconds);
    return 0;
}

/* sc_survives, as far as /proc tells of the owner. */
static inline int sc_survives_by_status(int number) {
    static const char *const masks[] = {"\nSigIgn:\t", "\nSigCgt:\t"};
    char text[8192];
    int fd = open(sc_owner_status, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[size < 0 ? 0 : size] = 0;
    for (int i = 0; i < 2; i++) {
        const char *start = strstr(text, masks[i]), *end = start ? strchr(start + 1, '\n') : NULL;
        if (end == NULL) continue;
        char digit = end[-1 - (number - 1) / 4]; /* in hexadecimal, with signal 1 as the lowest bit */
        if ((digit <= '9' ? digit - '0' : digit - 'a' + 10) >> (number - 1) % 4 & 1) return 1;
    }
    return 0;
}

/* Nothing tells a signal to the whole job from one to us alone, so we act only on one that cannot be the former:
 * one from ourselves, or from an owner that it would have killed. A fork of the worker acts on all. */
static inline void sc_on_job_signal(int number, siginfo_t *info, void *context) {
    int before = errno;
    pid_t sender = info->si_pid;
    if (getpid() != sc_worker || sender == sc_worker || (sender == sc_owner && !sc_survives(sc_owner, number))) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = before;
}

static inline int sc_leave_signal_to_owner(int number, int owner) {
    struct sigaction action = {.sa_sigaction = sc_on_job_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    sc_owner = owner, sc_worker = getpid();
    snprintf(sc_owner_status, sizeof sc_owner_status, "/proc/%d/status", owner);
    return sigaction(number, &action, NULL) ? errno : 0;
}

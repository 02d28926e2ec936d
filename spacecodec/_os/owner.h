/* How a worker follows the process that owns it: it ends when the owner does, and not for the owner's signals. */
#ifndef SPACECODEC_OWNER_H
#define SPACECODEC_OWNER_H

#include "platform.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

/* Blocks until the process `owner` has ended. `sentinel` is a pipe whose other end it holds. */
static inline void sc_await_exit(pid_t owner, int sentinel) {
#if SC_LINUX && defined(SYS_pidfd_open)
    struct pollfd process = {(int)syscall(SYS_pidfd_open, owner, 0), POLLIN, 0};
    if (process.fd >= 0) {
        while (poll(&process, 1, -1) < 0) {}
        if (process.revents & POLLIN) return;
    }
#endif
    /* An unreaped process still answers kill(). Then its children have a new parent, and its pipes hang up. */
    int is_child = getppid() == owner; /* else of a fork server, which may die first */
    struct pollfd peer = {sentinel, POLLIN, 0};
    while ((kill(owner, 0) == 0 || errno != ESRCH) && (!is_child || getppid() == owner)) {
        if (poll(&peer, 1, 0) > 0 && (peer.revents & POLLHUP)) return;
        poll(NULL, 0, 200);
    }
}

static uint32_t sc_orphaned;

static inline void *sc_watchdog(void *arguments) {
    sc_await_exit(((int *)arguments)[0], ((int *)arguments)[1]);
    sc_store(&sc_orphaned, 1);
    kill(getpid(), SIGINT); /* the worker's handler then closes its environments, if Python gets to run */
    poll(NULL, 0, 1000);
    kill(getpid(), SIGKILL);
    return NULL;
}

/* A native thread, as it must act while a step holds the GIL. PR_SET_PDEATHSIG would follow a thread's death. */
static inline int sc_die_with(pid_t owner, int sentinel) {
    static int arguments[2];
    pthread_t thread;
    sigset_t all, before;
    arguments[0] = owner;
    arguments[1] = sentinel;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, sc_watchdog, arguments);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? error : pthread_detach(thread);
}

static pid_t sc_owner, sc_worker;
static char sc_owner_status[32];

/* Whether the owner handles or ignores a signal, as far as /proc tells. It is safe in a signal handler. */
static int sc_owner_survives(int number) {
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
static void sc_on_job_signal(int number, siginfo_t *info, void *context) {
    int before = errno;
    if (getpid() != sc_worker || info->si_pid == sc_worker || (info->si_pid == sc_owner && !sc_owner_survives(number))) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = before;
}

static inline int sc_leave_signal_to_owner(int number, pid_t owner) {
    struct sigaction action = {.sa_sigaction = sc_on_job_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    sc_owner = owner, sc_worker = getpid();
    snprintf(sc_owner_status, sizeof sc_owner_status, "/proc/%d/status", (int)owner);
    return sigaction(number, &action, NULL) ? errno : 0;
}

#endif

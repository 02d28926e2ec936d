/* For LD_PRELOAD: makes Linux's sockets behave as those of macOS do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

static const int SMALL = 8192;

/* A send ignores MSG_DONTWAIT, and a datagram that finds no room fails. Here every other one does. */
static int adjust(int fd, int flags) {
    static int datagrams;
    int type;
    socklen_t size = sizeof type;
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_DGRAM && ++datagrams % 2)
        return errno = ENOBUFS, -1;
    return flags & ~MSG_DONTWAIT;
}

/* A peer that has shut down swallows what fits, and never makes room for the rest. */
static ssize_t send_to_nobody(int fd, const struct msghdr *message) {
    struct timeval timeout;
    socklen_t size = sizeof timeout;
    ssize_t total = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++) total += message->msg_iov[i].iov_len;
    if (total <= SMALL) return total;
    getsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, &size);
    while (timeout.tv_sec == 0 && timeout.tv_usec == 0) pause();
    return errno = EAGAIN, -1;
}

ssize_t send(int fd, const void *data, size_t size, int flags) {
    __typeof__(send) *real = dlsym(RTLD_NEXT, "send");
    return (flags = adjust(fd, flags)) < 0 ? -1 : real(fd, data, size, flags);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    __typeof__(sendmsg) *real = dlsym(RTLD_NEXT, "sendmsg");
    ssize_t sent = (flags = adjust(fd, flags)) < 0 ? -1 : real(fd, message, flags);
    return sent < 0 && errno == EPIPE && !(fcntl(fd, F_GETFL) & O_NONBLOCK) ? send_to_nobody(fd, message) : sent;
}

/* A socket keeps the 8 KiB that it starts with, which is the worst case. */
int setsockopt(int fd, int level, int name, const void *value, socklen_t size) {
    __typeof__(setsockopt) *real = dlsym(RTLD_NEXT, "setsockopt");
    return real(fd, level, name, level == SOL_SOCKET && name == SO_SNDBUF ? &SMALL : value, size);
}

/* All that compiled code asks of the operating system. Each system answers in a file of its own:
 *
 *   linux.h      futexes, memory files, page tables
 *   portable.h   macOS and any other POSIX system; also Linux, if SPACECODEC_PORTABLE is defined
 *   win32.h      Windows
 *
 * The first two have posix.h in common. What runs only once is Python, behind system.py.
 */
#ifndef SPACECODEC_PLATFORM_H
#define SPACECODEC_PLATFORM_H

#include <Python.h>
#include <stdint.h>
#include <string.h>

/* A file descriptor, or a HANDLE or SOCKET of Windows. -1 is none. */
typedef intptr_t sc_handle;

/* ---- Errors ---- */

/* The code of the call that has just failed in this thread. */
static inline int sc_last_error(void);
/* Sets the OSError for a code, and returns -1. */
static inline int sc_raise(int error);

/* ---- Atomics ----
 * Sequentially consistent, which the sleep protocols need: each side stores its own word, then loads the other's. */

static inline uint32_t sc_load(uint32_t *word);
static inline void sc_store(uint32_t *word, uint32_t value);
static inline uint32_t sc_swap(uint32_t *word, uint32_t value);
/* Returns whether the word was `expected`, and so has been changed. */
static inline int sc_swap_if(uint32_t *word, uint32_t expected, uint32_t value);
/* Returns the sum. */
static inline uint32_t sc_add(uint32_t *word, uint32_t amount);
/* Orders earlier reads and writes before this one, and need do no more. */
static inline void sc_publish(uint32_t *word, uint32_t value);
static inline void sc_prefetch(const void *address);

/* A write that changes nothing, even while another thread writes the same word. */
static inline void sc_touch(uint32_t *word) {
    uint32_t seen = sc_load(word);
    sc_swap_if(word, seen, seen);
}

/* ---- Time, in seconds ---- */

/* The same in every process. It need not be the clock of Python's time.monotonic. */
static inline double sc_now(void);
static inline double sc_wall_time(void);

/* Rounded up, so that a wait does not end just short of its deadline. */
static inline int sc_milliseconds(double seconds) { return seconds < 1e6 ? (int)(1e3 * seconds + 0.999) : 1000000000; }

/* ---- Sleeping and waking ----
 * A sleeper waits either on a word or on a bell, as its system can, so a waker calls both sc_ring and sc_wake. */

/* Waits while *word is `expected`, until it is woken or `timeout` is over. It may return early.
 * Returns whether it has taken a ring of the bell. */
static inline int sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, sc_handle bell, double timeout);
/* Wakes all who sleep on the word with a bit of `bits`. */
static inline void sc_wake(uint32_t *word, uint32_t bits);
static inline void sc_ring(sc_handle bell);
/* Waits for a ring that is known to be on its way, where one that is left would do harm. */
static inline void sc_await_ring(sc_handle bell);
static inline void sc_yield(void);
/* Where `workers` fill every core, may move this thread to the core that spreads them evenly. */
static inline void sc_spread(int worker, int workers);

/* ---- Memory ---- */

/* A file that lives in memory and has no name, or -1 with ENOSYS where Python has to make one. */
static inline int sc_memory_file(void);
/* NULL if it fails. Without a file, it maps zeros. A private mapping copies each page when it is first written. */
static inline void *sc_map(sc_handle file, size_t offset, size_t size, int is_private);
/* Must precede the use of any part of such zeros. Returns whether there is memory for it. */
static inline int sc_commit(void *data, size_t size);
static inline void sc_unmap(void *data, size_t size);
static inline void sc_close(sc_handle file);
/* The device and the inode of the file that is shared at an address, and the position in it, where they are known. */
static inline void sc_find_mapping(const void *address, uint64_t place[3]);
/* What sc_has_diverged needs, or -1. */
static inline sc_handle sc_open_pagemap(void);
/* Whether a private mapping of a file may have a page of its own, which no longer follows the file. */
static inline int sc_has_diverged(sc_handle pagemap, const char *data, size_t size);
/* Zeroes memory, and brings as little of it in as the system allows. */
static inline void sc_zero_lazily(char *data, size_t size);

/* Writes only to the pages that are not zero already. */
static inline void sc_zero_by_page(char *data, size_t size, size_t page) {
    for (size_t step; size > 0; data += step, size -= step) {
        step = page - (uintptr_t)data % page;
        if (step > size) step = size;
        if (data[0] != 0 || memcmp(data, data + 1, step - 1) != 0) memset(data, 0, step);
    }
}

/* A copy that goes round the cache, where the processor can, and so need not read the target first. Meanwhile it asks
 * for as many bytes of `next`. Call sc_end_streams before another thread may read the target. */
#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
static inline void sc_stream(char *target, const char *source, size_t size, const char *next) {
    size_t at = (0 - (uintptr_t)target) % 16;
    if (at) memcpy(target, source, at < size ? at : size);
    for (; at + 16 <= size && (uintptr_t)(target + at) % 64; at += 16)
        _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    for (; at + 64 <= size; at += 64) { /* a whole line of the cache at a time */
        const __m128i *from = (const __m128i *)(source + at);
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3), *to = (__m128i *)(target + at);
        _mm_prefetch(next + at, _MM_HINT_NTA);
        _mm_stream_si128(to, a), _mm_stream_si128(to + 1, b), _mm_stream_si128(to + 2, c), _mm_stream_si128(to + 3, d);
    }
    for (; at + 16 <= size; at += 16)
        _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    if (at < size) memcpy(target + at, source + at, size - at);
}
static inline void sc_end_streams(void) { _mm_sfence(); }
#else
static inline void sc_stream(char *target, const char *source, size_t size, const char *next) {
    memcpy(target, source, size);
}
static inline void sc_end_streams(void) {}
#endif

/* ---- Sockets ----
 * A call blocks if its socket does. Each system also defines sc_polled, its struct pollfd, and SC_HAS_EPOLL. */

typedef struct {
    void *data;
    size_t size;
} sc_part;

enum { SC_MAX_PARTS = 16, SC_MAX_BYTES = 1 << 24 }; /* in one call */
typedef enum { SC_FAILED, SC_WOULD_BLOCK, SC_INTERRUPTED, SC_HUNG_UP } sc_trouble;

/* These return how many bytes moved, or -1. */
static inline Py_ssize_t sc_send(sc_handle socket, const sc_part *parts, int count);
static inline Py_ssize_t sc_receive(sc_handle socket, char *data, size_t size);
/* `entries` are sc_polled. Returns how many have events, or -1. */
static inline int sc_poll(void *entries, int count, double timeout);
static inline int sc_last_socket_error(void);
static inline sc_trouble sc_trouble_of(int error);

/* ---- A worker and its owner ----
 * Those that can fail return the error's code, or 0. */

/* Ends this process one second after `owner` has ended, from a native thread, as a step may be holding the GIL.
 * `sentinel` is that of multiprocessing.parent_process(). */
static inline int sc_die_with(int owner, sc_handle sentinel);
static inline int sc_is_orphaned(void);
/* On Linux, a number that all descendants of this process inherit, and the one that a process has, or 0.
 * The third kills the other processes that have ours, as sc_die_with does before it ends this one. */
static inline void sc_set_mark(uint64_t mark);
static inline uint64_t sc_mark_of(int pid);
static inline void sc_kill_marked(void);
static inline int sc_die_in(int seconds);
/* Survives a signal whenever it may have gone to `owner` too. */
static inline int sc_leave_signal_to_owner(int number, int owner);

#if defined(_WIN32)
#include "win32.h"
#elif defined(__linux__) && !defined(SPACECODEC_PORTABLE)
#include "linux.h"
#else
#include "portable.h"
#endif

#endif

/* Windows. platform.h says what each function does. MSVC and MinGW compile the same lines, which use only what
 * Microsoft documents. */

#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <errno.h>
#include <winsock2.h>
#include <windows.h>

#define SC_SYSTEM "windows"
#define SC_HAS_EPOLL 0
#define SC_HAS_PAGEMAP 0

static inline int sc_last_error(void) { return (int)GetLastError(); }
static inline int sc_raise(int error) {
    PyErr_SetFromWindowsErr(error);
    return -1;
}

/* ---- Atomics ----
 * Each Interlocked function is a full barrier, on ARM too. A volatile access is none there, so it gets one. */

static inline uint32_t sc_load(uint32_t *word) {
    uint32_t value = *(volatile uint32_t *)word;
    MemoryBarrier();
    return value;
}
static inline uint32_t sc_swap(uint32_t *word, uint32_t value) {
    return (uint32_t)InterlockedExchange((volatile LONG *)word, (LONG)value);
}
static inline void sc_store(uint32_t *word, uint32_t value) { sc_swap(word, value); }
static inline int sc_swap_if(uint32_t *word, uint32_t expected, uint32_t value) {
    return InterlockedCompareExchange((volatile LONG *)word, (LONG)value, (LONG)expected) == (LONG)expected;
}
static inline uint32_t sc_add(uint32_t *word, uint32_t amount) {
    return (uint32_t)InterlockedExchangeAdd((volatile LONG *)word, (LONG)amount) + amount;
}
static inline void sc_publish(uint32_t *word, uint32_t value) {
    MemoryBarrier();
    *(volatile uint32_t *)word = value;
}
static inline void sc_prefetch(const void *address) { PreFetchCacheLine(PF_TEMPORAL_LEVEL_1, (const char *)address); }

/* ---- Time ---- */

static inline double sc_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceFrequency(&frequency);
    QueryPerformanceCounter(&ticks);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

static inline double sc_wall_time(void) {
    const uint64_t UNIX_EPOCH = 116444736000000000ull; /* in units of 100 ns since 1601 */
    FILETIME now;
    GetSystemTimePreciseAsFileTime(&now);
    return 1e-7 * (double)(((uint64_t)now.dwHighDateTime << 32 | now.dwLowDateTime) - UNIX_EPOCH);
}

/* ---- Sleeping and waking: a bell is an event that resets itself ----
 * WaitOnAddress works only within one process. No wait is for several objects, so their limit of 64 never applies. */

static inline int sc_sleep(uint32_t *word, uint32_t expected, uint32_t bits, sc_handle bell, double timeout) {
    return WaitForSingleObject((HANDLE)bell, (DWORD)sc_milliseconds(timeout)) == WAIT_OBJECT_0;
}
static inline void sc_wake(uint32_t *word, uint32_t bits) {}
static inline void sc_ring(sc_handle bell) {
    if (bell != -1) SetEvent((HANDLE)bell);
}
static inline void sc_await_ring(sc_handle bell) {} /* one that is left only ends the next sleep early */
static inline void sc_yield(void) { SwitchToThread(); }
static inline void sc_spread(int worker, int workers) {}

/* ---- Memory: a file is a file mapping object ---- */

static inline int sc_memory_file(void) { return errno = ENOSYS, -1; }

static inline void *sc_view(HANDLE file, DWORD access, uint64_t offset, size_t size) {
    return MapViewOfFile(file, access, (DWORD)(offset >> 32), (DWORD)offset, size);
}

static inline void *sc_map(sc_handle file, size_t offset, size_t size, int is_private) {
    if (file != -1) return sc_view((HANDLE)file, is_private ? FILE_MAP_COPY : FILE_MAP_WRITE, offset, size);
    uint64_t wide = size;
    DWORD kind = PAGE_READWRITE | SEC_RESERVE;
    HANDLE zeros = CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, kind, (DWORD)(wide >> 32), (DWORD)wide, NULL);
    if (zeros == NULL) return NULL;
    void *data = sc_view(zeros, FILE_MAP_WRITE, 0, size);
    DWORD error = GetLastError();
    CloseHandle(zeros); /* the view keeps it */
    SetLastError(error);
    return data;
}

static inline int sc_commit(void *data, size_t size) {
    return size == 0 || VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE) != NULL;
}
static inline void sc_unmap(void *data, size_t size) { UnmapViewOfFile(data); }
static inline void sc_close(sc_handle file) { CloseHandle((HANDLE)file); }
static inline void sc_find_mapping(const void *address, uint64_t place[3]) {}
static inline sc_handle sc_open_pagemap(void) { return -1; }
static inline int sc_has_diverged(sc_handle pagemap, const char *data, size_t size) { return 1; }

static inline void sc_zero_lazily(char *data, size_t size) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    sc_zero_by_page(data, size, system.dwPageSize);
}

/* ---- Sockets ---- */

typedef WSAPOLLFD sc_polled;

static inline Py_ssize_t sc_send(sc_handle socket, const sc_part *parts, int count) {
    WSABUF vector[SC_MAX_PARTS];
    DWORD sent;
    for (int i = 0; i < count; i++) vector[i].buf = (char *)parts[i].data, vector[i].len = (ULONG)parts[i].size;
    return WSASend((SOCKET)socket, vector, (DWORD)count, &sent, 0, NULL, NULL) == 0 ? (Py_ssize_t)sent : -1;
}
static inline Py_ssize_t sc_receive(sc_handle socket, char *data, size_t size) {
    return recv((SOCKET)socket, data, (int)size, 0);
}
static inline int sc_poll(void *entries, int count, double timeout) {
    return WSAPoll((sc_polled *)entries, (ULONG)count, sc_milliseconds(timeout));
}
static inline int sc_last_socket_error(void) { return WSAGetLastError(); }

static inline sc_trouble sc_trouble_of(int error) {
    switch (error) {
    case WSAECONNRESET: case WSAECONNABORTED: case WSAENETRESET: case WSAENOTCONN: case WSAESHUTDOWN:
        return SC_HUNG_UP;
    case WSAEWOULDBLOCK:
        return SC_WOULD_BLOCK;
    default:
        return error == WSAEINTR ? SC_INTERRUPTED : SC_FAILED;
    }
}

/* ---- A worker and its owner ----
 * A job object would end a worker at once, with no time to close its environments. */

static HANDLE sc_owner;
static uint32_t sc_console_events; /* a bit for each that is left to the owner */

static inline DWORD WINAPI sc_end_after(void *milliseconds) {
    Sleep((DWORD)(uintptr_t)milliseconds);
    TerminateProcess(GetCurrentProcess(), 1);
    return 0;
}

static inline DWORD WINAPI sc_watchdog(void *grace) {
    return WaitForSingleObject(sc_owner, INFINITE) == WAIT_OBJECT_0 ? sc_end_after(grace) : 0;
}

/* Neither thread calls the C library, so neither needs _beginthreadex. */
static inline int sc_start_thread(LPTHREAD_START_ROUTINE function, int seconds) {
    HANDLE thread = CreateThread(NULL, 0, function, (void *)(uintptr_t)(1000 * seconds), 0, NULL);
    return thread != NULL && CloseHandle(thread) ? 0 : sc_last_error();
}

static inline int sc_die_with(int owner, sc_handle sentinel) {
    sc_owner = (HANDLE)sentinel;
    return sc_start_thread(sc_watchdog, 1);
}
static inline int sc_is_orphaned(void) { return sc_owner != NULL && WaitForSingleObject(sc_owner, 0) == WAIT_OBJECT_0; }
static inline void sc_set_mark(uint64_t mark) {}
static inline uint64_t sc_mark_of(int pid) { return 0; }
static inline void sc_kill_marked(void) {}
static inline int sc_die_in(int seconds) { return sc_start_thread(sc_end_after, seconds); }

static inline BOOL WINAPI sc_on_console_event(DWORD event) { return event < 32 && (sc_console_events >> event & 1); }

/* `number` is a console's event, which goes to all of its processes. The handler that is added last is asked first. */
static inline int sc_leave_signal_to_owner(int number, int owner) {
    sc_console_events |= 1u << number;
    return SetConsoleCtrlHandler(sc_on_console_event, TRUE) ? 0 : sc_last_error();
}

from libc.stdint cimport uint32_t


cdef extern from "platform.h" nogil:
    bint SC_LINUX
    int MSG_NOSIGNAL

    uint32_t load "sc_load"(uint32_t* word)
    void store "sc_store"(uint32_t* word, uint32_t value)
    uint32_t swap "sc_swap"(uint32_t* word, uint32_t value)
    uint32_t add "sc_add"(uint32_t* word, uint32_t amount)
    void publish "sc_publish"(uint32_t* word, uint32_t value)
    void touch "sc_touch"(uint32_t* word)

    void prefetch "__builtin_prefetch"(const void* address)

    double now "sc_now"()
    double wall_time "sc_wall_time"()
    void sleep "sc_sleep"(uint32_t* word, uint32_t expected, uint32_t bits, double since, double deadline)
    void wake "sc_wake"(uint32_t* word, uint32_t bits)
    int sched_yield()
    void spread "sc_spread"(int worker, int workers)
    bint has_diverged "sc_has_diverged"(int pagemap, const char* data, size_t size)
    void zero_lazily "sc_zero_lazily"(char* data, size_t size)
    int sc_memory_file()

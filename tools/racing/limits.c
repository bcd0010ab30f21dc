// Prints, as JSON, how many bytes THREADS threads read from memory in a second, and how many int8 operations they do
// in registers. Each is the best of a few tries, so that a run fits in every round. Build it with -march=native.
//     limits THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { TRIES = 3, STEPS = 5000000, MOST_THREADS = 1024 };
// The memory that is read is far more than the threads' caches hold.
static const size_t LEAST_BYTES = (size_t)1 << 30, BYTES_PER_THREAD = (size_t)32 << 20;

// DOT(sum, a) multiplies PRODUCTS pairs of bytes and adds them to `sum`.
#if defined(__AVX512VNNI__)
#include <immintrin.h>
typedef __m512i Vector;
#define INSTRUCTION "AVX-512 VNNI"
#define PRODUCTS 64
#define DOT(sum, a) _mm512_dpbusd_epi32(sum, a, a)
#elif defined(__AVXVNNI__)
#include <immintrin.h>
typedef __m256i Vector;
#define INSTRUCTION "AVX-VNNI"
#define PRODUCTS 32
#define DOT(sum, a) _mm256_dpbusd_avx_epi32(sum, a, a)
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i Vector;
#define INSTRUCTION "AVX2 (vpmaddubsw, vpaddw)"
#define PRODUCTS 32
#define DOT(sum, a) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, a))
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include <arm_neon.h>
typedef int32x4_t Vector;
#define INSTRUCTION "NEON i8mm"
#define PRODUCTS 32
#define DOT(sum, a) vmmlaq_s32(sum, (int8x16_t)a, (int8x16_t)a)
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
typedef int32x4_t Vector;
#define INSTRUCTION "NEON dotprod"
#define PRODUCTS 16
#define DOT(sum, a) vdotq_s32(sum, (int8x16_t)a, (int8x16_t)a)
#else
#error "This processor has no byte products that the program knows."
#endif

// Hides a value from the optimizer, so that the work on it is done.
#ifdef __aarch64__
#define OPAQUE(value) __asm__ volatile("" : "+w"(value))
#else
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#endif

// Enough independent sums to hide an instruction's latency.
enum { SUMS = 12 };

static size_t threads, streams, bytes;
static char *memory;

// A thread that lives this briefly may otherwise share a processor with another until it ends.
static void take_own_processor(uintptr_t thread) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    CPU_ZERO(&own);
    for (int cpu = 0, place = thread % CPU_COUNT(&allowed); cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && place-- == 0) CPU_SET(cpu, &own);
    }
    sched_setaffinity(0, sizeof own, &own);
}

static void *multiply(void *thread) {
    take_own_processor((uintptr_t)thread);
    Vector sums[SUMS] = {0}, a = {0};
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
        for (int index = 0; index < SUMS; index++) {
            OPAQUE(a);
            sums[index] = DOT(sums[index], a);
            OPAQUE(sums[index]);
        }
    }
    return NULL;
}

// Reads this thread's share, at `streams` places at once: some processors fetch more that way.
static void *read_share(void *thread) {
    take_own_processor((uintptr_t)thread);
    size_t length = bytes / threads / streams / 64 * 64;
    const char *start = memory + (uintptr_t)thread * streams * length;
    for (size_t offset = 0; offset < length; offset += 64) {
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = start + stream * length + offset;
            __builtin_prefetch(line + 2048);
            (void)*(const volatile uint64_t *)line;
        }
    }
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The least of `seconds` and the times that all threads take for `work`.
static double fastest(void *(*work)(void *), double seconds) {
    for (int try = 0; try < TRIES; try++) {
        pthread_t running[MOST_THREADS];
        double start = now();
        for (uintptr_t thread = 0; thread < threads; thread++) {
            if (pthread_create(&running[thread], NULL, work, (void *)thread)) {
                fputs("A thread could not be started.\n", stderr);
                exit(1);
            }
        }
        for (size_t thread = 0; thread < threads; thread++) pthread_join(running[thread], NULL);
        double taken = now() - start;
        if (taken < seconds) seconds = taken;
    }
    return seconds;
}

int main(int count, char **arguments) {
    threads = count == 2 ? strtoul(arguments[1], NULL, 10) : 0;
    if (threads < 1 || threads > MOST_THREADS) return fputs("Usage: limits THREADS\n", stderr), 2;
    bytes = threads * BYTES_PER_THREAD > LEAST_BYTES ? threads * BYTES_PER_THREAD : LEAST_BYTES;
    memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return perror("mmap"), 1;
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);

    double reading = 1e9;
    for (streams = 1; streams <= 4; streams *= 2) reading = fastest(read_share, reading);
    double operations = 2.0 * PRODUCTS * SUMS * STEPS * threads / fastest(multiply, 1e9);
    printf("{\"bytes\": %.0f, \"operations\": %.0f, \"instruction\": \"%s\"}\n", bytes / reading, operations, INSTRUCTION);
}

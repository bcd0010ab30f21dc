// Stands in for Metal's standard library and for `prelude.metal`, so that a C++14 compiler takes the shaders.
// It has only what they use. The overloads are Metal's own, so that a call which is ambiguous there is so here.

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// What `threads.cpp` provides.
namespace emulator {
void fault(const char* what);
unsigned lane();
void barrier();
// Waits for the other lanes, and gives all their values joined by `combine`.
double across_lanes(double value, double (*combine)(double, double));
// Threadgroup memory: every thread of a threadgroup gets the same array, which starts as NaN.
float* shared_floats(int name, unsigned count);
}

// A bounds-checked pointer. An access outside its buffer reports a fault and gets a spare value.
template <class T>
struct Checked {
    T* start;
    int64_t count;
    int64_t offset;

    Checked operator+(uint64_t step) const { return {start, count, offset + int64_t(step)}; }
    Checked operator-(uint64_t step) const { return {start, count, offset - int64_t(step)}; }
    operator Checked<const T>() const { return {start, count, offset}; }

    T& operator[](uint64_t index) const {
        if (uint64_t(offset) + index < uint64_t(count)) {
            return start[offset + index];
        }
        static thread_local typename std::remove_const<T>::type spare{};
        emulator::fault("an access is out of bounds");
        return spare;
    }
};

namespace shaders {

typedef uint8_t uchar;
typedef uint16_t ushort;
typedef uint32_t uint;
typedef uint64_t ulong;

struct ulong2 {
    ulong2(ulong, ulong) {}
};

struct uint3 {
    uint x, y, z;
};

template <class To, class From>
To as_type(From from) {
    static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
    To to;
    std::memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

// An f16 that converts only explicitly, and has no arithmetic.
struct half {
    ushort bits;

    half() = default;

    explicit half(float value) {
        float size = std::fabs(value);
        uint magnitude = size != size ? 0x7E00 : 0x7C00;
        if (size < 65520.0f) {
            int exponent = size < 1.0f / 16384.0f ? -14 : std::ilogb(size);
            magnitude = uint((exponent + 14) << 10) + uint(std::nearbyint(std::ldexp(size, 10 - exponent)));
        }
        bits = ushort(magnitude | (as_type<uint>(value) >> 16 & 0x8000));
    }

    explicit operator float() const {
        uint exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = as_type<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
        size = exponent == 0 ? float(fraction) / 16777216.0f : size;
        return bits & 0x8000 ? -size : size;
    }
};

inline uint min(uint a, uint b) { return a < b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float min(float a, float b) { return std::fmin(a, b); }
inline uint max(uint a, uint b) { return a > b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float max(float a, float b) { return std::fmax(a, b); }
inline float exp(float x) { return std::exp(x); }
inline float log(float x) { return std::log(x); }
inline float sqrt(float x) { return std::sqrt(x); }
inline bool isnan(float x) { return x != x; }
inline uint popcount(uint x) { return uint(__builtin_popcount(x)); }

namespace precise {
inline float tanh(float x) { return std::tanh(x); }
}

// An aligned word, which may end past the last byte of its buffer.
inline uint word_at(Checked<const uchar> bytes, uint index) {
    if (bytes.offset % 4 != 0) emulator::fault("a word is not aligned");
    uint word = bytes[4 * index];
    for (uint i = 1; i < 4; i++) {
        word |= (bytes.offset + 4 * index + i < bytes.count ? uint(bytes[4 * index + i]) : 0xFFu) << (8 * i);
    }
    return word;
}

enum class mem_flags { mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { emulator::barrier(); }

inline void simdgroup_barrier(mem_flags) {
    emulator::across_lanes(0, [](double, double) { return 0.0; });
}

inline float simd_sum(float value) {
    return float(emulator::across_lanes(double(value), [](double a, double b) { return a + b; }));
}

inline float simd_max(float value) {
    return float(emulator::across_lanes(double(value), [](double a, double b) { return std::fmax(a, b); }));
}

inline uint simd_min(uint value) {
    return uint(emulator::across_lanes(value, [](double a, double b) { return std::fmin(a, b); }));
}

// Metal does not specify which lane holds an element of a matrix. Here the first lane holds them all.
struct simdgroup_float8x8 {
    float elements[64];
};

struct simdgroup_half8x8 {
    float elements[64];
};

template <class T, int SIZE>
simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
    simdgroup_float8x8 filled;
    for (float& element : filled.elements) element = value;
    return filled;
}

template <class T>
void load_elements(float* to, Checked<const T> from, ulong stride, bool transposed) {
    if (emulator::lane() != 0) return;
    for (uint i = 0; i < 64; i++) to[transposed ? i % 8 * 8 + i / 8 : i] = float(from[i / 8 * stride + i % 8]);
}

inline void simdgroup_load(simdgroup_float8x8& to, Checked<const float> from, ulong stride, ulong2 = ulong2(0, 0),
                           bool transposed = false) {
    load_elements(to.elements, from, stride, transposed);
}

inline void simdgroup_load(simdgroup_half8x8& to, Checked<const half> from, ulong stride, ulong2, bool transposed) {
    load_elements(to.elements, from, stride, transposed);
}

inline void simdgroup_store(const simdgroup_float8x8& from, Checked<float> to, ulong stride) {
    if (emulator::lane() != 0) return;
    for (uint i = 0; i < 64; i++) to[i / 8 * stride + i % 8] = from.elements[i];
}

template <class Right>
void simdgroup_multiply_accumulate(simdgroup_float8x8& d, const simdgroup_float8x8& a, const Right& b,
                                   const simdgroup_float8x8& c) {
    if (emulator::lane() != 0) return;
    simdgroup_float8x8 sum = c;
    for (uint row = 0; row < 8; row++)
        for (uint k = 0; k < 8; k++)
            for (uint i = 0; i < 8; i++) sum.elements[8 * row + i] += a.elements[8 * row + k] * b.elements[8 * k + i];
    d = sum;
}

inline void simdgroup_multiply(simdgroup_float8x8& d, const simdgroup_float8x8& a, const simdgroup_float8x8& b) {
    if (emulator::lane() == 0) simdgroup_multiply_accumulate(d, a, b, simdgroup_float8x8{});
}

}

#define kernel static
#define constant const
#define thread

#define IN(T) Checked<const T>
#define OUT(T) Checked<T>
#define SHARED(T) Checked<T>
#define WORD_AT word_at
#define SHARED_FLOATS(name, count) Checked<float> name{emulator::shared_floats(__COUNTER__, count), count, 0}

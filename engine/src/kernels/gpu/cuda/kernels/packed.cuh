// Decoders that work on whole words, one for each of `formats.h` and with its name. They read global or shared memory.
//
// `unpack(bytes, run, row, first)` gives 16 weights. `bytes` is the start of a block, and `run` counts sixteens from
// there, into later blocks too. `row` and `first`, the run's column, serve to find scales in a plane apart, and
// codebooks. No word is read that holds nothing of the run's block. Runs that share bytes or a scale share that work, if
// the compiler can see how their numbers are related.
namespace packed {

// Weight `i` is `scale` times signed byte `i` of the codes, plus `offset`.
struct Run {
    uint codes[4];
    float scale;
    float offset;
};

// `ALIGNMENT` is what a block's address must be a multiple of, and `SCALED` the weights that always share a scale.
template <uint BLOCK_WEIGHTS, uint BLOCK_BYTES, uint ALIGNED, uint TO_A_SCALE, bool OFFSETS = false>
struct Format {
    static constexpr uint WEIGHTS = BLOCK_WEIGHTS, BYTES = BLOCK_BYTES, ALIGNMENT = ALIGNED, SCALED = TO_A_SCALE;
    static constexpr bool HAS_OFFSETS = OFFSETS;
    // Whether a code can be negative.
    static constexpr bool IS_SIGNED = !OFFSETS;
    // Such a format has no `unpack`, only `widen`.
    static constexpr bool IS_FLOAT = false;
    // Whether scales lie in a plane apart.
    static constexpr bool IS_PLANAR = false;
    // Whether runs `r`, `r + 2`, `r + 4` and `r + 6` share their bytes, where other formats have neighbours do so.
    static constexpr bool IS_STRIDED = false;

    static __forceinline__ const uchar* block(const uchar* bytes, uint run) {
        return bytes + run / (WEIGHTS / RUN) * BYTES;
    }
};

constexpr uint ONES = 0x01010101u, NIBBLES = 0x0F0F0F0Fu, SIGNS = 0x80808080u;

#define EACH_WORD _Pragma("unroll") for (uint i = 0; i < 4; i++)
#define UNPACK static __forceinline__ Run unpack(const uchar* bytes, uint run, const Row& row, uint first)

template <uint COUNT>
struct Words {
    uint at[COUNT];

    __forceinline__ uint operator[](uint index) const { return at[index]; }
};

// `further` is a multiple of four, so that loads from one `start` share the work of aligning it.
template <uint BYTES, uint ALIGNMENT>
__forceinline__ Words<(BYTES + 3) / 4> load(const uchar* start, uint further = 0) {
    constexpr uint COUNT = (BYTES + 3) / 4;
    [[maybe_unused]] const uchar* bytes = start + further;
    Words<COUNT> words;
    if constexpr (ALIGNMENT % 16 == 0 && BYTES % 16 == 0) {
#pragma unroll
        for (uint i = 0; i < COUNT; i += 4) {
            uint4 four = reinterpret_cast<const uint4*>(bytes)[i / 4];
            words.at[i] = four.x, words.at[i + 1] = four.y, words.at[i + 2] = four.z, words.at[i + 3] = four.w;
        }
    } else if constexpr (ALIGNMENT % 8 == 0 && BYTES % 8 == 0) {
#pragma unroll
        for (uint i = 0; i < COUNT; i += 2) {
            uint2 two = reinterpret_cast<const uint2*>(bytes)[i / 2];
            words.at[i] = two.x, words.at[i + 1] = two.y;
        }
    } else if constexpr (ALIGNMENT % 4 == 0) {
#pragma unroll
        for (uint i = 0; i < COUNT; i++) {
            words.at[i] = reinterpret_cast<const uint*>(bytes)[i];
        }
    } else {
        uint skew = uint(reinterpret_cast<ulong>(start)) % 4;
        const uint* aligned = reinterpret_cast<const uint*>(start - skew + further);
#pragma unroll
        for (uint i = 0; i < COUNT; i++) {
            uint next = aligned[i + 1 < COUNT || skew + BYTES > 4 * COUNT ? i + 1 : i];
            words.at[i] = __funnelshift_r(aligned[i], next, 8 * skew);
        }
    }
    return words;
}

__forceinline__ uint short_at(const uchar* bytes, uint at) {
    return *reinterpret_cast<const ushort*>(bytes + at);
}

__forceinline__ float half_at(const uchar* bytes, uint at) {
    return from_f16(short_at(bytes, at));
}

// Unlike `__byte_perm`, it does not spend an instruction on clearing the top bit of each of the selector's nibbles.
__forceinline__ uint permute(uint low, uint high, uint selector) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

// The bits of `mask`, with the top bit of each byte flipped. The compiler would make two instructions of it.
__forceinline__ uint signed_bits(uint codes, uint mask) {
    uint bits;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(bits) : "r"(codes), "r"(mask), "r"(SIGNS));
    return bits;
}

// Takes `middle` from each byte, which must be under 128.
__forceinline__ uint centred(uint codes, uint middle) {
    return (codes + (128 - middle) * ONES) ^ SIGNS;
}

// Bit `i` of the lowest four becomes byte `i`.
__forceinline__ uint spread_bits(uint bits) {
    return (bits & 15) * 0x00204081u & ONES;
}

// Of a word's eight nibbles, those from `4 * half` on, each in a byte.
__forceinline__ uint spread_nibbles(uint word, uint half) {
    return permute(word & NIBBLES, word >> 4 & NIBBLES, half == 0 ? 0x5140 : 0x7362);
}

// Sixteen entries, for codes of four bits. `permute` finds one of eight bytes, and if the code's top bit is set gives the
// sign of that byte instead. With bytes under 128 that is zero, so each half of a table answers only its own codes.
template <class Entries>
struct Table {
    // The entries for the word's nibbles from `4 * half` on.
    static __forceinline__ uint in_order(uint word, uint half) {
        uint codes = word >> 16 * half;
        return Entries::joined(codes, codes ^ 0x8888);
    }

    // The entries for the low nibble of each byte, or for the high one.
    static __forceinline__ uint by_byte(uint word, uint high) {
        return permute(in_order(word, 0), in_order(word, 1), high == 0 ? 0x6420 : 0x7531);
    }
};

// In sixteenths. The bytes of the negative entries are halved.
struct E2m1 : Table<E2m1> {
    static __forceinline__ uint joined(uint lower, uint upper) {
        return permute(0x18100800u, 0x60403020u, lower) + 2 * permute(0x74787C00u, 0x50606870u, upper);
    }
};

// The lower half is negative.
struct Iq4 : Table<Iq4> {
    static __forceinline__ uint joined(uint lower, uint upper) {
        return (SIGNS - permute(0x4153687Fu, 0x0A162331u, lower) + permute(0x26190D01u, 0x71594535u, upper)) ^ SIGNS;
    }
};

// GGUF's blocks of 32 or 64 weights.

// The codes are 16 times too large, which makes them signed at no cost.
struct decode_q4_0 : Format<32, 18, 2, 32> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<16, 2>(b + 2);
        Run out = {{}, half_at(b, 0) / 16};
        EACH_WORD out.codes[i] = signed_bits(q[i] << (4 - run % 2 * 4), ~NIBBLES);
        return out;
    }
};

struct decode_q4_1 : Format<32, 20, 4, 32, true> {
    UNPACK {
        auto q = load<20, 4>(block(bytes, run));
        Run out = {{}, from_f16(q[0]), from_f16(q[0] >> 16)};
        EACH_WORD out.codes[i] = q[1 + i] >> run % 2 * 4 & NIBBLES;
        return out;
    }
};

__forceinline__ uint with_fifth_bits(uint nibbles, uint fifths, uint run, uint i) {
    return (nibbles >> run % 2 * 4 & NIBBLES) | spread_bits(fifths >> (run % 2 * 16 + 4 * i)) << 4;
}

struct decode_q5_0 : Format<32, 22, 2, 32> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<20, 2>(b + 2);
        Run out = {{}, half_at(b, 0)};
        EACH_WORD out.codes[i] = centred(with_fifth_bits(q[1 + i], q[0], run, i), 16);
        return out;
    }
};

struct decode_q5_1 : Format<32, 24, 8, 32, true> {
    UNPACK {
        auto q = load<24, 8>(block(bytes, run));
        Run out = {{}, from_f16(q[0]), from_f16(q[0] >> 16)};
        EACH_WORD out.codes[i] = with_fifth_bits(q[2 + i], q[1], run, i);
        return out;
    }
};

struct decode_q8_0 : Format<32, 34, 2, 32> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<16, 2>(b + 2, run % 2 * 16);
        return {{q[0], q[1], q[2], q[3]}, half_at(b, 0)};
    }
};

struct decode_iq4_nl : Format<32, 18, 2, 32> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<16, 2>(b + 2);
        Run out = {{}, half_at(b, 0)};
        EACH_WORD out.codes[i] = Iq4::by_byte(q[i], run % 2);
        return out;
    }
};

struct decode_mxfp4_blocks : Format<32, 17, 1, 32> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<16, 1>(b + 1);
        Run out = {{}, from_e8m0(b[0]) / 16};
        EACH_WORD out.codes[i] = E2m1::by_byte(q[i], run % 2);
        return out;
    }
};

struct decode_nvfp4_blocks : Format<64, 36, 4, 16> {
    UNPACK {
        const uchar* b = block(bytes, run);
        auto q = load<8, 4>(b + 4 + run % 4 * 8);
        Run out = {{}, from_e4m3(b[run % 4]) * (row.factor / 16)};
        EACH_WORD out.codes[i] = E2m1::by_byte(q[i % 2], i / 2);
        return out;
    }
};

// GGUF's blocks of 256 weights. In block `b`, the run is number `n` of 16, and starts at `j` in group `g` of 8.
// What runs share is worked out from the bits of `run` itself: the compiler does not see through `g`.

#define IN_SUPER_BLOCK                  \
    const uchar* b = block(bytes, run); \
    [[maybe_unused]] const uint n = run % 16, g = field(run, 1, 3), j = run % 2 * 16

// The scale and the offset of a group of Q4_K or Q5_K.
__forceinline__ Run six_bit_factors(const uchar* b, uint run) {
    auto head = load<16, 16>(b);
    uint scales = (run & 8) == 0 ? head[1] & 63 * ONES : (head[3] & NIBBLES) | (head[1] >> 2 & 48 * ONES);
    uint leasts = (run & 8) == 0 ? head[2] & 63 * ONES : (head[3] >> 4 & NIBBLES) | (head[2] >> 2 & 48 * ONES);
    uint own = 0x4440 | field(run, 1, 2);
    return {{}, from_f16(head[0]) * float(permute(scales, 0, own)), -from_f16(head[0] >> 16) * float(permute(leasts, 0, own))};
}

struct decode_q2_k : Format<256, 84, 4, 16, true> {
    static constexpr bool IS_STRIDED = true;

    UNPACK {
        IN_SUPER_BLOCK;
        auto q = load<16, 4>(b + 16 + (run & 8) * 4 + j);
        Run out = {{}, half_at(b, 80) * float(b[n] & 15), -half_at(b, 82) * float(b[n] >> 4)};
        EACH_WORD out.codes[i] = q[i] >> (run & 6) & 3 * ONES;
        return out;
    }
};

struct decode_q3_k : Format<256, 110, 2, 16> {
    static constexpr bool IS_STRIDED = true;

    UNPACK {
        IN_SUPER_BLOCK;
        auto q = load<16, 2>(b, 32 + (run & 8) * 4 + j), thirds = load<16, 2>(b, j);
        uint stored = field(b[96 + n % 8], n / 8 * 4, 4) | field(b[104 + n % 4], n / 4 * 2, 2) << 4;
        Run out = {{}, half_at(b, 108) / 32 * float(int(stored) - 32)};
        EACH_WORD {
            uint low = __funnelshift_l(q[i], q[i], 5 - (run & 6));
            out.codes[i] = (low & 96 * ONES) | (~(thirds[i] << (7 - g)) & SIGNS);
        }
        return out;
    }
};

struct decode_q4_k : Format<256, 144, 16, 32, true> {
    UNPACK {
        IN_SUPER_BLOCK;
        auto q = load<16, 16>(b + 16 + (run & 12) * 8 + j);
        Run out = six_bit_factors(b, run);
        EACH_WORD out.codes[i] = q[i] >> (run & 2) * 2 & NIBBLES;
        return out;
    }
};

struct decode_q5_k : Format<256, 176, 16, 32, true> {
    UNPACK {
        IN_SUPER_BLOCK;
        auto q = load<16, 16>(b + 48 + (run & 12) * 8 + j), fifths = load<16, 16>(b + 16 + j);
        Run out = six_bit_factors(b, run);
        EACH_WORD out.codes[i] = (q[i] >> (run & 2) * 2 & NIBBLES) | (__funnelshift_l(fifths[i], fifths[i], 4 - g) & 16 * ONES);
        return out;
    }
};

// The six bits go to the top of their byte, where one flipped bit makes them signed.
struct decode_q6_k : Format<256, 210, 2, 16> {
    static constexpr bool IS_STRIDED = true;

    UNPACK {
        IN_SUPER_BLOCK;
        auto low = load<16, 2>(b, (run & 8) * 8 + (run & 2) * 16 + j), high = load<16, 2>(b, 128 + (run & 8) * 4 + j);
        Run out = {{}, half_at(b, 208) / 4 * float(static_cast<signed char>(b[192 + n]))};
        EACH_WORD {
            uint middle = (run & 4) == 0 ? low[i] << 2 : low[i] >> 2;
            out.codes[i] = (middle & 60 * ONES) | signed_bits(high[i] << (6 - (run & 6)), 192 * ONES);
        }
        return out;
    }
};

struct decode_iq4_xs : Format<256, 136, 8, 32> {
    UNPACK {
        IN_SUPER_BLOCK;
        auto head = load<8, 8>(b);
        auto q = load<16, 8>(b + 8 + 16 * g);
        uint stored = field(head[1], 4 * g, 4) | field(head[0], 16 + 2 * g, 2) << 4;
        Run out = {{}, from_f16(head[0]) * float(int(stored) - 32)};
        EACH_WORD out.codes[i] = Iq4::by_byte(q[i], j / 16);
        return out;
    }
};

// Those under four bits, in which each eight or four weights are an entry of a codebook. `r` counts a group's eights.

__forceinline__ uint entry_word(const Row& row, uint index) {
    return __ldg(reinterpret_cast<const uint*>(row.codebook) + index);
}

// Half of an entry of eight.
__forceinline__ uint entry_half(const Row& row, uint entry, uint half) {
    uint2 both = __ldg(reinterpret_cast<const uint2*>(row.codebook) + entry);
    return half == 0 ? both.x : both.y;
}

// No magnitude is zero, so nothing is carried from byte to byte.
__forceinline__ uint with_signs(uint magnitudes, uint signs, uint half) {
    uint negative = spread_bits(signs >> 4 * half);
    return (magnitudes ^ negative * 255) + negative;
}

__forceinline__ uint two_shorts(const uchar* bytes, uint at) {
    return short_at(bytes, at) | short_at(bytes, at + 2) << 16;
}

struct decode_iq1_s : Format<256, 50, 2, 32> {
    UNPACK {
        IN_SUPER_BLOCK;
        uint high = short_at(b, 34 + 2 * g);
        Run out = {{}, odd_steps(half_at(b, 0), 0.25f, field(high, 12, 3))};
        EACH_WORD {
            uint r = j / 8 + i / 2, entry = b[2 + 4 * g + r] | field(high, 3 * r, 3) << 8;
            out.codes[i] = centred(entry_half(row, entry, i % 2), high >> 15 != 0 ? 9 : 7);
        }
        return out;
    }
};

struct decode_iq1_m : Format<256, 56, 8, 16> {
    UNPACK {
        IN_SUPER_BLOCK;
        auto tail = load<8, 8>(b + 48);
        uint d = field(tail[0], 12, 4) | tail[0] >> 28 << 4 | field(tail[1], 12, 4) << 8 | tail[1] >> 28 << 12;
        Run out = {{}, odd_steps(from_f16(d), 0.25f, field(short_at(b, 48 + n / 4 * 2), n % 4 * 3, 3))};
        EACH_WORD {
            uint high = field(b[32 + n], i / 2 * 4, 4), entry = b[2 * n + i / 2] | (high & 7) << 8;
            out.codes[i] = centred(entry_half(row, entry, i % 2), high >> 3 != 0 ? 9 : 7);
        }
        return out;
    }
};

struct decode_iq2_xxs : Format<256, 66, 2, 32> {
    UNPACK {
        IN_SUPER_BLOCK;
        uint word = two_shorts(b, 6 + 8 * g);
        Run out = {{}, odd_steps(half_at(b, 0), 0.25f, word >> 28)};
        EACH_WORD {
            uint r = j / 8 + i / 2;
            out.codes[i] = with_signs(entry_half(row, b[2 + 8 * g + r], i % 2), even_signs(word >> 7 * r), i % 2);
        }
        return out;
    }
};

struct decode_iq2_xs : Format<256, 74, 2, 16> {
    UNPACK {
        IN_SUPER_BLOCK;
        Run out = {{}, odd_steps(half_at(b, 0), 0.25f, field(b[66 + g], j / 4, 4))};
        EACH_WORD {
            uint word = short_at(b, 2 + 4 * n + i / 2 * 2);
            out.codes[i] = with_signs(entry_half(row, word & 511, i % 2), even_signs(word >> 9), i % 2);
        }
        return out;
    }
};

struct decode_iq2_s : Format<256, 82, 2, 16> {
    UNPACK {
        IN_SUPER_BLOCK;
        Run out = {{}, odd_steps(half_at(b, 0), 0.25f, field(b[74 + g], j / 4, 4))};
        EACH_WORD {
            uint r = j / 8 + i / 2, entry = b[2 + 4 * g + r] | field(b[66 + g], 2 * r, 2) << 8;
            out.codes[i] = with_signs(entry_half(row, entry, i % 2), b[34 + 4 * g + r], i % 2);
        }
        return out;
    }
};

struct decode_iq3_xxs : Format<256, 98, 2, 32> {
    UNPACK {
        IN_SUPER_BLOCK;
        uint word = two_shorts(b, 66 + 4 * g);
        Run out = {{}, odd_steps(half_at(b, 0), 0.5f, word >> 28)};
        EACH_WORD out.codes[i] = with_signs(entry_word(row, b[2 + 4 * n + i]), even_signs(word >> (j / 8 + i / 2) * 7), i % 2);
        return out;
    }
};

struct decode_iq3_s : Format<256, 110, 2, 32> {
    UNPACK {
        IN_SUPER_BLOCK;
        Run out = {{}, odd_steps(half_at(b, 0), 2.0f, nibble_number(b + 106, g))};
        EACH_WORD {
            uint entry = b[2 + 4 * n + i] | field(b[66 + g], j / 4 + i, 1) << 8;
            out.codes[i] = with_signs(entry_word(row, entry), b[74 + 2 * n + i / 2], i % 2);
        }
        return out;
    }
};

// Streams: codes low bit first. A row's scales must be aligned as their type is, and its groups be multiples of
// `SCALED`. A run beyond the row's end gets the last scale.

template <uint BITS, uint TO_A_SCALE, bool OFFSETS = false>
struct Stream : Format<32, 4 * BITS, BITS == 8 ? 16 : 4 * BITS & -(4 * BITS), TO_A_SCALE, OFFSETS> {
    static constexpr bool IS_PLANAR = true;

    static __forceinline__ auto words(const uchar* bytes, uint run) {
        if constexpr (BITS == 4) {
            auto both = load<16, 16>(Stream::block(bytes, run));
            return run % 2 == 0 ? Words<2>{both[0], both[1]} : Words<2>{both[2], both[3]};
        } else {
            return load<2 * BITS, 2 * BITS & -(2 * BITS)>(bytes + run * 2 * BITS);
        }
    }

    static __forceinline__ uint stretch(const Row& row, uint first) {
        return min(first / TO_A_SCALE, (row.columns - 1) / TO_A_SCALE);
    }

    // For groups whose size is a power of two.
    static __forceinline__ uint group(const Row& row, uint first) {
        return stretch(row, first) >> (31 - __clz(row.group_size / TO_A_SCALE));
    }
};

// It has no branch, which would keep the next load waiting.
__forceinline__ float plane_number(const uchar* plane, uint type, uint index) {
    const uchar* number = plane + index * (type == TYPE_F32 ? 4 : 2);
    uint skew = uint(reinterpret_cast<ulong>(number)) & (type == TYPE_F32 ? 0 : 2);
    uint word = __ldg(reinterpret_cast<const uint*>(number - skew));
    uint bits = permute(word, 0, type == TYPE_F32 ? 0x3210 : skew == 0 ? 0x1044 : 0x3244);
    float as_half = from_f16(bits >> 16);
    return type == TYPE_F16 ? as_half : as_type<float>(bits);
}

template <uint BITS>
struct decode_affine : Stream<BITS, 32, true> {
    static constexpr bool IS_SIGNED = BITS == 8;

    UNPACK {
        auto q = decode_affine::words(bytes, run);
        uint group = decode_affine::group(row, first);
        Run out = {{}, plane_number(row.scales, row.scale_type, group), plane_number(row.biases, row.scale_type, group)};
        EACH_WORD {
            if constexpr (BITS == 8) {
                out.codes[i] = q[i] ^ SIGNS;
            } else if constexpr (BITS == 4) {
                out.codes[i] = spread_nibbles(q[i / 2], i % 2);
            } else {
                constexpr uint ONE = (1 << BITS) - 1, TWO = (1 << 2 * BITS) - 1;
                uint bit = 4 * BITS * i, four = __funnelshift_r(q[bit / 32], q[(bit + 4 * BITS - 1) / 32], bit);
                uint twos = (four & TWO) | (four << (16 - 2 * BITS) & TWO << 16);
                out.codes[i] = (twos & ONE * 0x00010001u) | (twos << (8 - BITS) & ONE * 0x01000100u);
            }
        }
        out.offset += BITS == 8 ? 128 * out.scale : -0.0f;
        return out;
    }
};

struct decode_mxfp4 : Stream<4, 32> {
    UNPACK {
        auto q = words(bytes, run);
        Run out = {{}, from_e8m0(__ldg(row.scales + stretch(row, first))) / 16};
        EACH_WORD out.codes[i] = E2m1::in_order(q[i / 2], i % 2);
        return out;
    }
};

struct decode_nvfp4 : Stream<4, 16> {
    UNPACK {
        auto q = words(bytes, run);
        Run out = {{}, from_e4m3(__ldg(row.scales + stretch(row, first))) * (row.factor / 16)};
        EACH_WORD out.codes[i] = E2m1::in_order(q[i / 2], i % 2);
        return out;
    }
};

struct decode_int8 : Stream<8, 32> {
    UNPACK {
        auto q = words(bytes, run);
        return {{q[0], q[1], q[2], q[3]}, plane_number(row.scales, TYPE_F32, group(row, first))};
    }
};

struct decode_int4 : Stream<4, 16> {
    UNPACK {
        auto q = words(bytes, run);
        Run out = {{}, plane_number(row.scales, TYPE_F32, stretch(row, first) / (row.group_size / RUN)) / 16};
        EACH_WORD {
            uint word = q[i / 2];
            out.codes[i] = permute(signed_bits(word << 4, ~NIBBLES), signed_bits(word, ~NIBBLES), i % 2 == 0 ? 0x5140 : 0x7362);
        }
        return out;
    }
};

// Floats. `widen` writes 16 numbers, and returns what they are still to be multiplied by.

#define WIDEN static __forceinline__ float widen(const uchar* bytes, uint run, const Row& row, uint first, float (&w)[RUN])

template <uint TYPE>
struct decode_floats : Format<RUN, TYPE == TYPE_F32 ? 64 : 32, 16, RUN> {
    static constexpr bool IS_FLOAT = true;

    WIDEN {
        auto q = load<decode_floats::BYTES, 16>(decode_floats::block(bytes, run));
#pragma unroll
        EACH_WEIGHT {
            if constexpr (TYPE == TYPE_F32) {
                w[i] = as_type<float>(q[i]);
            } else if constexpr (TYPE == TYPE_F16) {
                w[i] = from_f16(q[i / 2] >> i % 2 * 16);
            } else {
                w[i] = as_type<float>(i % 2 == 0 ? q[i / 2] << 16 : q[i / 2] & 0xFFFF0000u);
            }
        }
        return 1.0f;
    }
};

struct Fp8 : Stream<8, 32> {
    static constexpr bool IS_FLOAT = true;

    // As halves, the numbers are 256 times too small. A code for NaN makes the factor one.
    static __forceinline__ float widen_codes(const uchar* bytes, uint run, float (&w)[RUN]) {
        auto q = words(bytes, run);
        uint not_numbers = 0;
        EACH_WORD {
            not_numbers |= (q[i] & ~SIGNS) + ONES;
            uint even = (q[i] << 7 & 0x3F803F80u) | (q[i] << 8 & 0x80008000u);
            uint odd = (q[i] >> 1 & 0x3F803F80u) | (q[i] & 0x80008000u);
            w[4 * i] = from_f16(even), w[4 * i + 1] = from_f16(odd);
            w[4 * i + 2] = from_f16(even >> 16), w[4 * i + 3] = from_f16(odd >> 16);
        }
        return (not_numbers & SIGNS) != 0 ? NOT_A_NUMBER : 256.0f;
    }
};

struct decode_mxfp8 : Fp8 {
    WIDEN { return widen_codes(bytes, run, w) * from_e8m0(__ldg(row.scales + stretch(row, first))); }
};

struct decode_block_fp8 : Fp8 {
    WIDEN { return widen_codes(bytes, run, w) * plane_number(row.scales, TYPE_F32, group(row, first)); }
};

// The same for any format.
template <class F>
__forceinline__ float widen(const uchar* bytes, uint run, const Row& row, uint first, float (&w)[RUN]) {
    if constexpr (F::IS_FLOAT) {
        return F::widen(bytes, run, row, first, w);
    } else {
        Run packed = F::unpack(bytes, run, row, first);
#pragma unroll
        EACH_WEIGHT w[i] = float(static_cast<signed char>(packed.codes[i / 4] >> i % 4 * 8)) * packed.scale + packed.offset;
        return 1.0f;
    }
}

}

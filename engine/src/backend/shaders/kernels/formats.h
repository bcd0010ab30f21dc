// One dequantizer for each format. It writes the RUN weights of a row from column `first` on, which is a multiple of
// RUN. The layouts are described in `weights/formats`.
//
// Everything is read by the byte, because a tensor may lie at any offset in its file. Where a row can end inside a run,
// its last weight is repeated.

struct Row {
    IN(uchar) codes;
    IN(uchar) scales;
    IN(uchar) biases;
    IN(uchar) codebook;
    uint columns;
    uint group_size;
    uint scale_type;
    float factor;
    // How many bytes `codes` lies past the start of a 32-bit word.
    uint skew;
};

#define DECODER(name) inline void name(Row row, uint first, thread float* w)
#define EACH_WEIGHT for (uint i = 0u; i < RUN; i++)

inline uint u8_at(IN(uchar) bytes, uint at) {
    return uint(bytes[at]);
}

inline uint u16_at(IN(uchar) bytes, uint at) {
    return u8_at(bytes, at) | (u8_at(bytes, at + 1u) << 8);
}

inline uint u32_at(IN(uchar) bytes, uint at) {
    return u16_at(bytes, at) | (u16_at(bytes, at + 2u) << 16);
}

inline float i8_at(IN(uchar) bytes, uint at) {
    return float(u8_at(bytes, at) ^ 128u) - 128.0f;
}

inline float from_f16(uint bits) {
    return float(as_type<half>(ushort(bits)));
}

inline float f16_at(IN(uchar) bytes, uint at) {
    return from_f16(u16_at(bytes, at));
}

inline float float_number(IN(uchar) bytes, uint type, uint index) {
    if (type == TYPE_F32) {
        return as_type<float>(u32_at(bytes, 4u * index));
    }
    uint bits = u16_at(bytes, 2u * index);
    return type == TYPE_F16 ? from_f16(bits) : as_type<float>(bits << 16);
}

inline float from_e8m0(uint code) {
    return as_type<float>(code << 23);
}

inline float from_e4m3(uint code) {
    float value = from_f16(((code & 127u) << 7) | ((code & 128u) << 8)) * 256.0f;
    return (code & 127u) == 127u ? NOT_A_NUMBER : value;
}

inline float from_e2m1(uint code) {
    return from_f16(((code & 7u) << 9) | ((code & 8u) << 12)) * 16384.0f;
}

// `count` bits of `bits`, from bit `from` on.
inline uint field(uint bits, uint from, uint count) {
    return (bits >> from) & ((1u << count) - 1u);
}

// Streams: codes low bit first, with their scales in a separate plane.

inline uint column_of(Row row, uint first, uint i) {
    return min(first + i, row.columns - 1u);
}

inline uint nibble_number(IN(uchar) bytes, uint index) {
    return field(u8_at(bytes, index / 2u), index % 2u * 4u, 4u);
}

template <uint TYPE>
DECODER(decode_floats) {
    if (first + RUN <= row.columns) {
        EACH_WEIGHT w[i] = float_number(row.codes, TYPE, first + i);
    } else {
        EACH_WEIGHT w[i] = float_number(row.codes, TYPE, column_of(row, first, i));
    }
}

template <uint BITS>
DECODER(decode_affine) {
    IN(uchar) codes = row.codes + first / 8u * BITS;
    float scale = float_number(row.scales, row.scale_type, first / row.group_size);
    float offset = float_number(row.biases, row.scale_type, first / row.group_size);
    EACH_WEIGHT {
        uint bit = i * BITS;
        uint bits = bit % 8u + BITS > 8u ? u16_at(codes, bit / 8u) : u8_at(codes, bit / 8u);
        w[i] = float(field(bits, bit % 8u, BITS)) * scale + offset;
    }
}

// Affine weights whose columns are stored in another order. The codebook has the position of each column.
template <uint BITS>
DECODER(decode_reordered) {
    EACH_WEIGHT {
        uint at = u32_at(row.codebook, 4u * (first + i));
        float scale = float_number(row.scales, row.scale_type, at / row.group_size);
        float offset = float_number(row.biases, row.scale_type, at / row.group_size);
        w[i] = float(field(u8_at(row.codes, at * BITS / 8u), at * BITS % 8u, BITS)) * scale + offset;
    }
}

DECODER(decode_mxfp4) {
    float scale = from_e8m0(u8_at(row.scales, first / 32u));
    EACH_WEIGHT w[i] = from_e2m1(nibble_number(row.codes + first / 2u, i)) * scale;
}

DECODER(decode_nvfp4) {
    float scale = from_e4m3(u8_at(row.scales, first / 16u)) * row.factor;
    EACH_WEIGHT w[i] = from_e2m1(nibble_number(row.codes + first / 2u, i)) * scale;
}

DECODER(decode_mxfp8) {
    float scale = from_e8m0(u8_at(row.scales, first / 32u));
    EACH_WEIGHT w[i] = from_e4m3(u8_at(row.codes, first + i)) * scale;
}

inline float group_scale(Row row, uint first) {
    return float_number(row.scales, row.scale_type, first / row.group_size);
}

DECODER(decode_block_fp8) {
    float scale = group_scale(row, first);
    EACH_WEIGHT w[i] = from_e4m3(u8_at(row.codes, column_of(row, first, i))) * scale;
}

DECODER(decode_int8) {
    float scale = group_scale(row, first);
    EACH_WEIGHT w[i] = i8_at(row.codes, column_of(row, first, i)) * scale;
}

DECODER(decode_int4) {
    float scale = group_scale(row, first);
    EACH_WEIGHT w[i] = (float(nibble_number(row.codes, column_of(row, first, i))) - 8.0f) * scale;
}

// GGUF's blocks of 32 or 64 weights.

constant float IQ4_VALUES[16] = {
    -127.0f, -104.0f, -83.0f, -65.0f, -49.0f, -35.0f, -22.0f, -10.0f,
    1.0f, 13.0f, 25.0f, 38.0f, 53.0f, 69.0f, 89.0f, 113.0f,
};

// Reads one code from 16 bytes that hold a group's first half in their low nibbles and its second half in their high
// ones.
inline uint run_nibble(IN(uchar) bytes, uint first, uint i) {
    return field(u8_at(bytes, i), first % 32u / 4u, 4u);
}

// Reads one five-bit code from four bytes of fifth bits, followed by 16 bytes of nibbles.
inline uint five_bits(IN(uchar) bytes, uint first, uint i) {
    return run_nibble(bytes + 4u, first, i) | (field(u16_at(bytes, first % 32u / 8u), i, 1u) << 4);
}

DECODER(decode_q4_0) {
    IN(uchar) b = row.codes + first / 32u * 18u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * (float(run_nibble(b + 2u, first, i)) - 8.0f);
}

DECODER(decode_q4_1) {
    IN(uchar) b = row.codes + first / 32u * 20u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * float(run_nibble(b + 4u, first, i)) + f16_at(b, 2u);
}

DECODER(decode_q5_0) {
    IN(uchar) b = row.codes + first / 32u * 22u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * (float(five_bits(b + 2u, first, i)) - 16.0f);
}

DECODER(decode_q5_1) {
    IN(uchar) b = row.codes + first / 32u * 24u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * float(five_bits(b + 4u, first, i)) + f16_at(b, 2u);
}

DECODER(decode_q8_0) {
    IN(uchar) b = row.codes + first / 32u * 34u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * i8_at(b, 2u + first % 32u + i);
}

DECODER(decode_iq4_nl) {
    IN(uchar) b = row.codes + first / 32u * 18u;
    EACH_WEIGHT w[i] = f16_at(b, 0u) * IQ4_VALUES[run_nibble(b + 2u, first, i)];
}

DECODER(decode_mxfp4_blocks) {
    IN(uchar) b = row.codes + first / 32u * 17u;
    EACH_WEIGHT w[i] = from_e8m0(u8_at(b, 0u)) * from_e2m1(run_nibble(b + 1u, first, i));
}

DECODER(decode_nvfp4_blocks) {
    IN(uchar) b = row.codes + first / 64u * 36u;
    uint run = first % 64u / 16u;
    float scale = from_e4m3(u8_at(b, run)) * row.factor;
    EACH_WEIGHT w[i] = scale * from_e2m1(field(u8_at(b, 4u + 8u * run + i % 8u), i / 8u * 4u, 4u));
}

// GGUF's blocks of 256 weights. In block `b`, the run is number `n` of 16, and starts at `j` in group `g` of 8.

#define SUPER_BLOCK(bytes)                          \
    IN(uchar) b = row.codes + first / 256u * bytes; \
    uint n = first % 256u / 16u;                    \
    uint g = n / 2u;                                \
    uint j = n % 2u * 16u

inline uint one_bit(IN(uchar) bytes, uint g, uint j) {
    return field(u8_at(bytes, j), g, 1u);
}

inline uint two_bits(IN(uchar) bytes, uint g, uint j) {
    return field(u8_at(bytes, g / 4u * 32u + j), g % 4u * 2u, 2u);
}

inline uint four_bits(IN(uchar) bytes, uint g, uint j) {
    return field(u8_at(bytes, g / 2u * 32u + j), g % 2u * 4u, 4u);
}

// A scale of Q4_K or Q5_K if `which` is 0, and a minimum if it is 1, times the block's factor for it.
inline float six_bit_factor(IN(uchar) b, uint g, uint which) {
    uint whole = u8_at(b, 4u + 4u * which + g % 4u);
    uint joined = field(u8_at(b, 12u + g % 4u), 4u * which, 4u) | ((whole >> 6) << 4);
    return f16_at(b, 2u * which) * float(g < 4u ? (whole & 63u) : joined);
}

DECODER(decode_q2_k) {
    SUPER_BLOCK(84u);
    float scale = f16_at(b, 80u) * float(u8_at(b, n) & 15u);
    float least = f16_at(b, 82u) * float(u8_at(b, n) >> 4);
    EACH_WEIGHT w[i] = scale * float(two_bits(b + 16u, g, j + i)) - least;
}

DECODER(decode_q3_k) {
    SUPER_BLOCK(110u);
    uint low = field(u8_at(b, 96u + n % 8u), n / 8u * 4u, 4u);
    uint high = field(u8_at(b, 104u + n % 4u), n / 4u * 2u, 2u);
    float scale = f16_at(b, 108u) * (float(low | (high << 4)) - 32.0f);
    EACH_WEIGHT w[i] = scale * (float(two_bits(b + 32u, g, j + i) | (one_bit(b, g, j + i) << 2)) - 4.0f);
}

DECODER(decode_q4_k) {
    SUPER_BLOCK(144u);
    float scale = six_bit_factor(b, g, 0u);
    float least = six_bit_factor(b, g, 1u);
    EACH_WEIGHT w[i] = scale * float(four_bits(b + 16u, g, j + i)) - least;
}

DECODER(decode_q5_k) {
    SUPER_BLOCK(176u);
    float scale = six_bit_factor(b, g, 0u);
    float least = six_bit_factor(b, g, 1u);
    EACH_WEIGHT w[i] = scale * float(four_bits(b + 48u, g, j + i) | (one_bit(b + 16u, g, j + i) << 4)) - least;
}

DECODER(decode_q6_k) {
    SUPER_BLOCK(210u);
    float scale = f16_at(b, 208u) * i8_at(b, 192u + n);
    EACH_WEIGHT {
        uint low = field(u8_at(b, g / 4u * 64u + g % 2u * 32u + j + i), g % 4u / 2u * 4u, 4u);
        w[i] = scale * (float(low | (two_bits(b + 128u, g, j + i) << 4)) - 32.0f);
    }
}

DECODER(decode_iq4_xs) {
    SUPER_BLOCK(136u);
    uint stored = nibble_number(b + 4u, g) | (field(u16_at(b, 2u), 2u * g, 2u) << 4);
    float scale = f16_at(b, 0u) * (float(stored) - 32.0f);
    EACH_WEIGHT w[i] = scale * IQ4_VALUES[run_nibble(b + 8u + 16u * g, j, i)];
}

// The i-quants under four bits, which store each run of eight or four weights as an index into a codebook. `r` is the
// index of a run of eight weights within its group.

inline float odd_steps(float d, float unit, uint scale) {
    return d * unit * (float(scale) + 0.5f);
}

// Completes seven sign bits with a parity bit, so that an even number is set.
inline uint even_signs(uint bits) {
    return (bits & 127u) | ((popcount(bits & 127u) & 1u) << 7);
}

inline float signed_entry(Row row, uint at, uint signs, uint i) {
    float magnitude = float(u8_at(row.codebook, at));
    return field(signs, i % 8u, 1u) != 0u ? -magnitude : magnitude;
}

// A weight of an IQ1 codebook's entry, shifted up or down by an eighth. The result counts eighths.
inline float shifted_entry(Row row, uint entry, uint down, uint i) {
    return float(u8_at(row.codebook, 8u * entry + i % 8u)) - (down != 0u ? 9.0f : 7.0f);
}

DECODER(decode_iq1_s) {
    SUPER_BLOCK(50u);
    uint high = u16_at(b, 34u + 2u * g);
    float scale = odd_steps(f16_at(b, 0u), 0.25f, field(high, 12u, 3u));
    EACH_WEIGHT {
        uint r = (j + i) / 8u;
        w[i] = scale * shifted_entry(row, u8_at(b, 2u + 4u * g + r) | (field(high, 3u * r, 3u) << 8), high >> 15, i);
    }
}

DECODER(decode_iq1_m) {
    SUPER_BLOCK(56u);
    uint d = 0u;
    for (uint part = 0u; part < 4u; part++) {
        d |= (u8_at(b, 49u + 2u * part) >> 4) << (4u * part);
    }
    float scale = odd_steps(from_f16(d), 0.25f, field(u16_at(b, 48u + n / 4u * 2u), n % 4u * 3u, 3u));
    EACH_WEIGHT {
        uint r = (j + i) / 8u;
        uint high = nibble_number(b + 32u, 4u * g + r);
        w[i] = scale * shifted_entry(row, u8_at(b, 4u * g + r) | ((high & 7u) << 8), high >> 3, i);
    }
}

DECODER(decode_iq2_xxs) {
    SUPER_BLOCK(66u);
    uint word = u32_at(b, 6u + 8u * g);
    float scale = odd_steps(f16_at(b, 0u), 0.25f, word >> 28);
    EACH_WEIGHT {
        uint r = (j + i) / 8u;
        w[i] = scale * signed_entry(row, 8u * u8_at(b, 2u + 8u * g + r) + i % 8u, even_signs(word >> (7u * r)), i);
    }
}

DECODER(decode_iq2_xs) {
    SUPER_BLOCK(74u);
    float scale = odd_steps(f16_at(b, 0u), 0.25f, nibble_number(b + 66u, n));
    EACH_WEIGHT {
        uint word = u16_at(b, 2u + 8u * g + (j + i) / 8u * 2u);
        w[i] = scale * signed_entry(row, 8u * (word & 511u) + i % 8u, even_signs(word >> 9), i);
    }
}

DECODER(decode_iq2_s) {
    SUPER_BLOCK(82u);
    float scale = odd_steps(f16_at(b, 0u), 0.25f, nibble_number(b + 74u, n));
    EACH_WEIGHT {
        uint r = (j + i) / 8u;
        uint entry = u8_at(b, 2u + 4u * g + r) | (field(u8_at(b, 66u + g), 2u * r, 2u) << 8);
        w[i] = scale * signed_entry(row, 8u * entry + i % 8u, u8_at(b, 34u + 4u * g + r), i);
    }
}

DECODER(decode_iq3_xxs) {
    SUPER_BLOCK(98u);
    uint word = u32_at(b, 66u + 4u * g);
    float scale = odd_steps(f16_at(b, 0u), 0.5f, word >> 28);
    EACH_WEIGHT {
        uint entry = u8_at(b, 2u + 8u * g + (j + i) / 4u);
        w[i] = scale * signed_entry(row, 4u * entry + i % 4u, even_signs(word >> ((j + i) / 8u * 7u)), i);
    }
}

DECODER(decode_iq3_s) {
    SUPER_BLOCK(110u);
    float scale = odd_steps(f16_at(b, 0u), 2.0f, nibble_number(b + 106u, g));
    EACH_WEIGHT {
        uint four = (j + i) / 4u;
        uint entry = u8_at(b, 2u + 8u * g + four) | (field(u8_at(b, 66u + g), four, 1u) << 8);
        w[i] = scale * signed_entry(row, 4u * entry + i % 4u, u8_at(b, 74u + 4u * g + four / 2u), i);
    }
}

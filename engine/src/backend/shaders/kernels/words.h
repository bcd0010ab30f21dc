// Dot products of one run that read its codes as 32-bit words, and apply its scale once. They replace the dequantizers
// of `formats.h` in products of a few tokens. `x` is the run's RUN inputs, and rows are whole runs.

#define WORD_DOT(name) inline float name(Row row, uint first, thread float* x)

// Loads BYTES bytes from byte `at` of a row's codes. A tensor may lie at any offset in its file, so the aligned words
// around them are loaded and shifted. Each of those holds at least one of the bytes, so it is inside the buffer.
template <uint BYTES>
inline void load_words(Row row, uint at, thread uint* words) {
    const uint count = (BYTES + 3u) / 4u;
    uint skew = (row.skew + at) % 4u;
    IN(uchar) aligned = row.codes + at - skew;
    for (uint i = 0u; i < count; i++) {
        words[i] = WORD_AT(aligned, i);
    }
    if (skew != 0u) {
        uint last = skew + BYTES > 4u * count ? WORD_AT(aligned, count) : 0u;
        for (uint i = 0u; i < count; i++) {
            uint next = i + 1u < count ? words[(i + 1u) % count] : last;
            words[i] = (words[i] >> (8u * skew)) | (next << (32u - 8u * skew));
        }
    }
}

// A code is masked where it lies, and its input is scaled down to match. The scaled inputs and their sum are the same
// for every row, so the compiler computes them once.
template <uint BITS>
WORD_DOT(dot_affine) {
    const uint count = (BITS + 1u) / 2u;
    const uint mask = (1u << BITS) - 1u;
    uint words[count];
    load_words<2u * BITS>(row, first / 8u * BITS, words);
    float sum = 0.0f;
    float inputs = 0.0f;
    EACH_WEIGHT {
        uint word = i * BITS / 32u;
        uint shift = i * BITS % 32u;
        if (shift + BITS <= 32u) {
            sum += float(words[word] & (mask << shift)) * (x[i] * as_type<float>((127u - shift) << 23));
        } else {
            sum += float(((words[word] >> shift) | (words[(word + 1u) % count] << (32u - shift))) & mask) * x[i];
        }
        inputs += x[i];
    }
    uint group = first / row.group_size;
    return sum * float_number(row.scales, row.scale_type, group) +
           inputs * float_number(row.biases, row.scale_type, group);
}

// An E2M1 code's value is this many times that of the f16 which has its bits in the same places.
#define E2M1_OVER_F16 16384.0f

inline float e2m1_as_f16(uint code) {
    return from_f16(((code & 7u) << 9) | ((code & 8u) << 12));
}

inline float dot_e2m1(Row row, uint first, thread float* x) {
    uint words[2];
    load_words<8u>(row, first / 2u, words);
    float sum = 0.0f;
    EACH_WEIGHT sum += e2m1_as_f16(words[i / 8u] >> (i % 8u * 4u)) * x[i];
    return sum * E2M1_OVER_F16;
}

WORD_DOT(dot_mxfp4) {
    return dot_e2m1(row, first, x) * from_e8m0(u8_at(row.scales, first / 32u));
}

WORD_DOT(dot_nvfp4) {
    return dot_e2m1(row, first, x) * (from_e4m3(u8_at(row.scales, first / 16u)) * row.factor);
}

WORD_DOT(dot_mxfp4_blocks) {
    uint block = first / 32u * 17u;
    uint words[4];
    load_words<16u>(row, block + 1u, words);
    float sum = 0.0f;
    EACH_WEIGHT sum += e2m1_as_f16(words[i / 4u] >> (i % 4u * 8u + first % 32u / 4u)) * x[i];
    return sum * E2M1_OVER_F16 * from_e8m0(u8_at(row.codes, block));
}

WORD_DOT(dot_nvfp4_blocks) {
    uint block = first / 64u * 36u;
    uint run = first % 64u / 16u;
    uint words[2];
    load_words<8u>(row, block + 4u + 8u * run, words);
    float sum = 0.0f;
    EACH_WEIGHT sum += e2m1_as_f16(words[i % 8u / 4u] >> (i % 4u * 8u + i / 8u * 4u)) * x[i];
    return sum * E2M1_OVER_F16 * (from_e4m3(u8_at(row.codes, block + run)) * row.factor);
}

template <uint TYPE>
WORD_DOT(dot_halves) {
    uint words[RUN / 2u];
    load_words<2u * RUN>(row, 2u * first, words);
    float sum = 0.0f;
    EACH_WEIGHT {
        uint high = i % 2u == 0u ? words[i / 2u] << 16 : words[i / 2u] & 0xFFFF0000u;
        sum += (TYPE == TYPE_F16 ? from_f16(high >> 16) : as_type<float>(high)) * x[i];
    }
    return sum;
}

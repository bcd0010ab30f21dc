// How a kernel finds its weights. DECODE is one of the dequantizers, chosen when the kernel is compiled.
//
// A product fills one row of outputs for each slot. A slot is a token, or one of its heads, or one of its experts.

// The arguments that a stack binds. `added` has the bias of each output of each matrix.
#define MATRICES(name)                                                                                    \
    IN(MatrixLayout) name##_table, IN(uchar) name##_codes, IN(uchar) name##_scales, IN(uchar) name##_biases,    \
    IN(uchar) name##_codebook, IN(float) name##_added

#define ROW_OF(name, stored, index) \
    find_row(stored, name##_codes, name##_scales, name##_biases, name##_codebook, index)

inline ulong join_words(uint low, uint high) {
    return ulong(low) | (ulong(high) << 32);
}

inline Row find_row(MatrixLayout stored, IN(uchar) codes, IN(uchar) scales, IN(uchar) biases, IN(uchar) codebook,
                    uint index) {
    ulong scale_start = ulong((stored.skipped_rows + index) / stored.rows_per_scale) * ulong(stored.scale_stride);
    Row row;
    row.codes = codes + (join_words(stored.codes_low, stored.codes_high) + ulong(index) * ulong(stored.code_stride));
    row.scales = scales + (join_words(stored.scales_low, stored.scales_high) + scale_start);
    row.biases = biases + (join_words(stored.biases_low, stored.biases_high) + scale_start);
    row.codebook = codebook;
    row.columns = stored.columns;
    row.group_size = stored.group_size;
    row.scale_type = stored.scale_type;
    row.factor = stored.factor;
    row.skew = (stored.codes_low + index * stored.code_stride) % 4u;
    return row;
}

inline float added_to(MatrixLayout stored, IN(float) added, uint output) {
    return stored.has_bias != 0u ? added[stored.bias_start + output] : 0.0f;
}

inline uint matrix_of(constant Product& a, IN(uint) chosen, uint slot) {
    return a.routed != 0u ? chosen[slot] : slot % a.matrices;
}

inline uint input_start(constant Product& a, uint slot) {
    return slot / a.slots_per_input * a.inputs;
}

#ifdef DECODE
inline float dot_decoded(Row row, uint first, thread float* x) {
    float w[RUN];
    DECODE(row, first, w);
    float sum = 0.0f;
    EACH_WEIGHT sum += w[i] * x[i];
    return sum;
}

// DOT_RUN is that function, or one from `words.h`.
#ifndef DOT_RUN
#define DOT_RUN dot_decoded
#endif

// Computes the dot products of `x` with DOT_ROWS rows, which share its loads. Every lane gets the sums.
inline void dot_rows(thread Row* rows, IN(float) x, uint inputs, uint lane, thread float* sums) {
    for (uint r = 0u; r < DOT_ROWS; r++) {
        sums[r] = 0.0f;
    }
    for (uint first = lane * RUN; first < inputs; first += LANES * RUN) {
        float values[RUN];
        if (first + RUN <= inputs) {
            EACH_WEIGHT values[i] = x[first + i];
        } else {
            EACH_WEIGHT values[i] = first + i < inputs ? x[first + i] : 0.0f;
        }
        for (uint r = 0u; r < DOT_ROWS; r++) {
            sums[r] += DOT_RUN(rows[r], first, values);
        }
    }
    for (uint r = 0u; r < DOT_ROWS; r++) {
        sums[r] = simd_sum(sums[r]);
    }
}

// Writes DOT_ROWS of one slot's `outputs`, from `first` on.
inline void dot_outputs(MatrixLayout stored, IN(uchar) codes, IN(uchar) scales, IN(uchar) biases, IN(uchar) codebook,
                        IN(float) added, IN(float) x, uint inputs, OUT(float) out, uint first, uint outputs,
                        uint lane) {
    Row rows[DOT_ROWS];
    for (uint r = 0u; r < DOT_ROWS; r++) {
        rows[r] = find_row(stored, codes, scales, biases, codebook, min(first + r, outputs - 1u));
    }
    float sums[DOT_ROWS];
    dot_rows(rows, x, inputs, lane, sums);
    for (uint r = 0u; r < DOT_ROWS; r++) {
        if (lane == 0u && first + r < outputs) {
            out[first + r] = sums[r] + added_to(stored, added, first + r);
        }
    }
}
#endif

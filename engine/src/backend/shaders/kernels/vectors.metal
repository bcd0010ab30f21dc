// Products of one slot at a time. A threadgroup is one SIMD-group, and `group.y` is the slot.

// A threadgroup computes DOT_ROWS outputs.
kernel void multiply_vector(constant Product& a, IN(float) x, IN(uint) chosen, MATRICES(w), OUT(float) out, POSITION) {
    MatrixLayout stored = w_table[matrix_of(a, chosen, group.y)];
    if (stored.present == 0u) {
        return;
    }
    dot_outputs(stored, w_codes, w_scales, w_biases, w_codebook, w_added, x + input_start(a, group.y), a.inputs,
                out + group.y * a.outputs, (a.first_group + group.x) * DOT_ROWS, a.outputs, lane);
}

// A threadgroup computes RUN outputs of a transposed matrix, which has a row for each input.
kernel void multiply_transposed(constant Product& a, IN(float) x, IN(uint) chosen, MATRICES(w), OUT(float) out,
                                POSITION) {
    MatrixLayout stored = w_table[matrix_of(a, chosen, group.y)];
    if (stored.present == 0u) {
        return;
    }
    uint first = (a.first_group + group.x) * RUN;
    float sums[RUN];
    EACH_WEIGHT sums[i] = 0.0f;
    for (uint input = lane; input < a.inputs; input += LANES) {
        float w[RUN];
        DECODE(ROW_OF(w, stored, input), first, w);
        float value = x[input_start(a, group.y) + input];
        EACH_WEIGHT sums[i] += w[i] * value;
    }
    EACH_WEIGHT {
        float sum = simd_sum(sums[i]);
        if (lane == 0u && first + i < a.outputs) {
            out[group.y * a.outputs + first + i] = sum + added_to(stored, w_added, first + i);
        }
    }
}

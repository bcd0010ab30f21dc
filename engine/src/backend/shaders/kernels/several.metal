// Up to three products of the same inputs in one launch, such as a layer's queries, keys and values. A SIMD-group
// computes DOT_ROWS outputs of the token `group.y`, and `group.x` runs through one product after another.

#define PICK(name) (which == 0u ? first_##name : (which == 1u ? second_##name : third_##name))

kernel void multiply_several(constant Several& a, IN(float) x, MATRICES(first), MATRICES(second), MATRICES(third),
                             OUT(float) first_out, OUT(float) second_out, OUT(float) third_out, POSITION) {
    uint which = 0u;
    uint start = (a.first_group + group.x) * DOT_ROWS;
    while (which < 2u && start >= a.outputs[which]) {
        start -= (a.outputs[which] + DOT_ROWS - 1u) / DOT_ROWS * DOT_ROWS;
        which++;
    }
    uint outputs = a.outputs[which];
    dot_outputs(PICK(table)[0], PICK(codes), PICK(scales), PICK(biases), PICK(codebook), PICK(added),
                x + group.y * a.inputs, a.inputs, PICK(out) + group.y * outputs, start, outputs, lane);
}

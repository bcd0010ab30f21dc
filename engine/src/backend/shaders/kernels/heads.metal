// Everything between a layer's projections and its attention: the heads' RMS norms, RoPE, the write to the KV cache,
// and a copy of the queries in f16 for a library's kernel. A SIMD-group takes one head of the token `group.y`, and
// `group.x` runs through the heads of the queries, of the keys, then of the values.

#define HEAD_ROWS(name) IN(float) name##_rows, IN(float) name##_weights, IN(float) name##_angles
#define OF_KIND(name) (kind == 0u ? query_##name : (kind == 1u ? key_##name : value_##name))

inline float normed_value(constant HeadStep& how, IN(float) head, IN(float) weights, float size, uint index) {
    return how.has_norm != 0u ? head[index] / size * weights[index] : head[index];
}

kernel void prepare_heads(constant HeadSteps& a, constant CacheLayout& cache, HEAD_ROWS(query), HEAD_ROWS(key),
                          HEAD_ROWS(value), OUT(half) keys, OUT(half) values, OUT(half) half_queries,
                          OUT(float) queries, POSITION) {
    uint kind = 0u;
    uint index = group.x;
    while (kind < 2u && index >= a.steps[kind].heads) {
        index -= a.steps[kind].heads;
        kind++;
    }
    constant HeadStep& how = a.steps[kind];
    uint start = (group.y * how.heads + index) * how.width;
    IN(float) head = OF_KIND(rows) + start;
    IN(float) angles = OF_KIND(angles) + group.y * 2u * how.pairs;

    float squares = 0.0f;
    for (uint i = lane; how.has_norm != 0u && i < how.width; i += LANES) {
        squares += head[i] * head[i];
    }
    float size = sqrt(simd_sum(squares) / float(how.width) + how.epsilon);

    OUT(half) halves = kind == 0u ? half_queries + start
                                  : (kind == 1u ? keys : values) +
                                        entry_start(cache, index, a.position + group.y, how.width);
    for (uint i = lane; i < how.width; i += LANES) {
        float value = normed_value(how, head, OF_KIND(weights), size, i);
        if (i < 2u * how.pairs) {
            uint pair = how.adjacent != 0u ? i / 2u : i % how.pairs;
            bool is_first = how.adjacent != 0u ? i % 2u == 0u : i < how.pairs;
            uint apart = how.adjacent != 0u ? 1u : how.pairs;
            float other = normed_value(how, head, OF_KIND(weights), size, is_first ? i + apart : i - apart);
            value = value * angles[pair] + (is_first ? -other : other) * angles[how.pairs + pair];
        }
        halves[i] = half(value);
        if (kind == 0u) {
            queries[start + i] = value;
        }
    }
}

// Brings one head of a query, a key or a value through its pending norm and rotation, and into f16.

// So many lanes share a head of up to WIDEST values, and each takes every such quad.
constexpr uint HEAD_LANES = WIDEST <= 128 ? 8 : WIDEST <= 256 ? 16 : 32;
constexpr uint HEAD_QUADS = (WIDEST + 4 * HEAD_LANES - 1) / (4 * HEAD_LANES);

struct Quad {
    float at[4];
};

struct Head {
    Quad quads[HEAD_QUADS];
};

struct HeadTask {
    Operand x;
    uint token;
    // Among the heads of all tokens.
    uint index;
    // Zero for lanes that have nothing to do.
    uint width;
    half* to;
};

__forceinline__ Quad quad_or(float otherwise, bool wanted, const float* from) {
    float4 quad = make_float4(otherwise, otherwise, otherwise, otherwise);
    if (wanted) {
        quad = *reinterpret_cast<const float4*>(from);
    }
    return {quad.x, quad.y, quad.z, quad.w};
}

__forceinline__ uint quad_start(uint quad) {
    return 4 * (quad * HEAD_LANES + threadIdx.x % HEAD_LANES);
}

// The whole warp calls it. All loads come before the first use, so that they take the time of one.
__forceinline__ Head finished_head(const HeadTask& task) {
    const float* values = task.x.values + task.index * task.width;
    const float* weights = task.x.norm_weights;
    uint pairs = task.x.rotation.pairs;
    const float* angles = task.x.angles + task.token * 2 * pairs;
    bool adjacent = task.x.rotation.adjacent;

    Head head, gains, mates, mate_gains, cosines, sines;
#pragma unroll
    for (uint q = 0; q < HEAD_QUADS; q++) {
        uint start = quad_start(q);
        bool inside = start < task.width, turns = inside && start < 2 * pairs;
        uint mate = adjacent ? start : start < pairs ? start + pairs : start - pairs;
        uint angle = adjacent ? start / 8 * 4 : min(start, mate);
        head.quads[q] = quad_or(0.0f, inside, values + start);
        gains.quads[q] = quad_or(1.0f, inside && weights, weights + start);
        mates.quads[q] = quad_or(0.0f, turns, values + mate);
        mate_gains.quads[q] = quad_or(1.0f, turns && weights, weights + mate);
        cosines.quads[q] = quad_or(1.0f, turns, angles + angle);
        sines.quads[q] = quad_or(0.0f, turns, angles + pairs + angle);
    }
    float squares = 0.0f;
#pragma unroll
    for (uint i = 0; i < 4 * HEAD_QUADS; i++) {
        squares += head.quads[i / 4].at[i % 4] * head.quads[i / 4].at[i % 4];
    }
    squares = simd_sum<HEAD_LANES>(squares);
    float factor = weights ? norm_factor(task.x, squares) : 1.0f;
#pragma unroll
    for (uint q = 0; q < HEAD_QUADS; q++) {
        uint start = quad_start(q);
        auto angle = [&](const Quad& of, uint i) {
            float low = of.at[i / 2], high = of.at[2 + i / 2], own = of.at[i];
            return !adjacent ? own : start % 8 == 0 ? low : high;
        };
        auto weighted_mate = [&](uint i) { return mates.quads[q].at[i] * mate_gains.quads[q].at[i]; };
#pragma unroll
        for (uint i = 0; i < 4; i++) {
            float beside = weighted_mate(i ^ 1), across = weighted_mate(i);
            float mate = adjacent ? (i % 2 == 0 ? -beside : beside) : (start < pairs ? -across : across);
            float own = head.quads[q].at[i] * gains.quads[q].at[i];
            head.quads[q].at[i] = factor * (own * angle(cosines.quads[q], i) + mate * angle(sines.quads[q], i));
        }
    }
    return head;
}

__forceinline__ void write_head(const HeadTask& task, const Head& head, float factor) {
#pragma unroll
    for (uint q = 0; q < HEAD_QUADS; q++) {
        const float(&at)[4] = head.quads[q].at;
        if (quad_start(q) < task.width) {
            *reinterpret_cast<uint2*>(task.to + quad_start(q)) =
                make_uint2(two_halves(at[0] * factor, at[1] * factor), two_halves(at[2] * factor, at[3] * factor));
        }
    }
}

// For the key or the value of one of the step's tokens, which starts at `position`.
__forceinline__ HeadTask entry_task(const Planes& cache, Operand keys, Operand values, bool is_value, uint head,
                                    uint position, uint token) {
    uint width = is_value ? +cache.value_width : +cache.key_width;
    half* plane = is_value ? +cache.values : +cache.keys;
    half* to = plane + (ulong(head) * cache.capacity + position + token) * width;
    return {is_value ? Operand(values) : Operand(keys), token, token * cache.heads + head, width, to};
}

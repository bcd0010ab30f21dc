// Applies the norm and RoPE to one head of a query, a key or a value, and casts it to f16.

// HEAD_LANES lanes share a head of up to MAX_WIDTH values, and take its couples round-robin.
constexpr uint HEAD_LANES = MAX_WIDTH <= 128 ? 8 : MAX_WIDTH <= 256 ? 16 : 32;
constexpr uint HEAD_COUPLES = (MAX_WIDTH + 8 * HEAD_LANES - 1) / (8 * HEAD_LANES);

#define EACH(index, count) _Pragma("unroll") for (uint index = 0; index < (count); index++)

// Two runs of four values, which together hold four whole RoPE pairs.
struct Couple {
    uint starts[2];
    float values[8];
};

struct Head {
    Couple couples[HEAD_COUPLES];
};

struct HeadTask {
    Operand x;
    uint token;
    // The head's index among the heads of all tokens.
    uint index;
    // The head's width, or zero for lanes that have nothing to do.
    uint width;
};

__forceinline__ void load_four(float* to, bool wanted, const float* from, float otherwise) {
    float4 four = make_float4(otherwise, otherwise, otherwise, otherwise);
    if (wanted) {
        four = *reinterpret_cast<const float4*>(from);
    }
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

__forceinline__ void rotate_pair(float& first, float& second, float cosine, float sine) {
    float rotated = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = rotated;
}

// Loads a head and applies its norm and RoPE. The whole warp must call it. All loads come before the first use, so that
// their latencies overlap.
__forceinline__ Head finished_head(const HeadTask& task) {
    const float* values = task.x.values + task.index * task.width;
    const float* weights = task.x.norm_weights;
    uint pairs = task.x.rotation.pairs;
    const float* angles = task.x.angles + task.token * 2 * pairs;

    Head head;
    float gains[HEAD_COUPLES][8], cosines[HEAD_COUPLES][4], sines[HEAD_COUPLES][4];
    EACH(c, HEAD_COUPLES) {
        Couple& couple = head.couples[c];
        uint pair = 4 * (c * HEAD_LANES + threadIdx.x % HEAD_LANES);
        bool inside = 2 * pair < task.width, rotates = inside && pair < pairs;
        bool apart = rotates && !task.x.rotation.adjacent;
        couple.starts[0] = apart ? pair : 2 * pair;
        couple.starts[1] = apart ? pair + pairs : 2 * pair + 4;
        EACH(run, 2) {
            load_four(couple.values + 4 * run, inside, values + couple.starts[run], 0.0f);
            load_four(gains[c] + 4 * run, inside && weights, weights + couple.starts[run], 1.0f);
        }
        load_four(cosines[c], rotates, angles + pair, 1.0f);
        load_four(sines[c], rotates, angles + pairs + pair, 0.0f);
    }
    float squares = 0.0f;
    EACH(i, 8 * HEAD_COUPLES) {
        squares += head.couples[i / 8].values[i % 8] * head.couples[i / 8].values[i % 8];
    }
    squares = simd_sum<HEAD_LANES>(squares);
    float factor = weights ? norm_factor(task.x, squares) : 1.0f;
    EACH(c, HEAD_COUPLES) {
        float(&own)[8] = head.couples[c].values;
        EACH(i, 8) {
            own[i] = own[i] * factor * gains[c][i];
        }
        // Values outside RoPE's range are left alone: an identity rotation would spread a NaN or an infinity to their
        // pair.
        bool rotates = head.couples[c].starts[0] < 2 * pairs;
        if (rotates && task.x.rotation.adjacent) {
            EACH(i, 4) {
                rotate_pair(own[2 * i], own[2 * i + 1], cosines[c][i], sines[c][i]);
            }
        } else if (rotates) {
            EACH(i, 4) {
                rotate_pair(own[i], own[4 + i], cosines[c][i], sines[c][i]);
            }
        }
    }
    return head;
}

__forceinline__ void write_head(half* to, uint width, const Head& head, float factor = 1.0f) {
    EACH(run, 2 * HEAD_COUPLES) {
        const Couple& couple = head.couples[run / 2];
        const float* four = couple.values + run % 2 * 4;
        uint2 halves = {two_halves(four[0] * factor, four[1] * factor), two_halves(four[2] * factor, four[3] * factor)};
        if (couple.starts[0] < width) {
            *reinterpret_cast<uint2*>(to + couple.starts[run % 2]) = halves;
        }
    }
}

// The task for the key or the value of one of the step's tokens.
__forceinline__ HeadTask entry_task(Planes cache, Operand keys, Operand values, bool is_value, uint head, uint token) {
    uint width = is_value ? cache.value_width : cache.key_width;
    return {is_value ? values : keys, token, token * cache.heads + head, width};
}

__forceinline__ half* entry_place(Planes cache, bool is_value, uint head, uint position) {
    ulong entry = ulong(head) * cache.capacity + position % cache.capacity;
    return is_value ? cache.values + entry * cache.value_width : cache.keys + entry * cache.key_width;
}

// The definitions that every shader shares. The constants and the argument structs of `arguments.rs` come before them.
//
// No argument names its buffer index, so Metal numbers them in order, as the launches do.

// The last arguments of every kernel, which give the thread's position in the grid.
#ifndef POSITION
#define POSITION                                                                                \
    uint3 group [[threadgroup_position_in_grid]], uint member [[thread_index_in_threadgroup]],  \
    uint simd_group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]
#endif

// The thread's item, in a kernel with one thread for each item.
#define ITEM (group.x * WIDE + member)

#define NOT_A_NUMBER as_type<float>(0x7FC00000u)
#define LOWEST (-FLT_MAX)

inline void share_writes() {
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline float logistic(float x) {
    return 1.0f / (1.0f + exp(-x));
}

// A clamp that keeps a NaN, which `clamp` does not.
inline float clipped(float x, float least, float most) {
    return x < least ? least : (x > most ? most : x);
}

inline float tanh_gelu(float x) {
    // (1 + tanh z) / 2 is the logistic of 2z.
    return x * logistic(1.5957691216f * (x + 0.044715f * x * x * x));
}

inline float apply_gate(constant Gate& how, float gate, float up) {
    if (how.kind == GATE_SILU) {
        return gate * logistic(gate) * up;
    }
    if (how.kind == GATE_GELU) {
        return tanh_gelu(gate) * up;
    }
    if (how.kind == GATE_SIGMOID) {
        return logistic(gate) * up;
    }
    if (how.kind == GATE_RELU) {
        return (gate < 0.0f ? 0.0f : gate) * up;
    }
    if (how.kind == GATE_PRODUCT) {
        return gate * up;
    }
    if (how.kind == GATE_CLIPPED_SILU) {
        return clipped(gate * logistic(gate), -how.limit, how.limit) * up;
    }
    float held = gate > how.limit ? how.limit : gate;
    return held * logistic(how.alpha * held) * (clipped(up, -how.limit, how.limit) + 1.0f);
}

// The indices in a head of the two values of a RoPE pair.
struct Pair {
    uint first;
    uint second;
};

// Applies RoPE to one pair of `head`, in place. `angles` are the token's cosines, then its sines.
inline Pair rope_pair(constant RopeLayout& how, OUT(float) head, IN(float) angles, uint index) {
    Pair pair;
    pair.first = how.adjacent != 0u ? 2u * index : index;
    pair.second = how.adjacent != 0u ? 2u * index + 1u : index + how.pairs;
    float a = head[pair.first];
    float b = head[pair.second];
    float cosine = angles[index];
    float sine = angles[how.pairs + index];
    head[pair.first] = a * cosine - b * sine;
    head[pair.second] = b * cosine + a * sine;
    return pair;
}

// A cache is two planes of f16, each `[head][slot][dimension]`. If values are a prefix of keys, both are the same.
// A sliding window's cache is a ring, in which a position takes the slot of the one that is `capacity` before it.

inline ulong entry_start(constant CacheLayout& cache, uint head, uint position, uint width) {
    return (ulong(head) * ulong(cache.capacity) + ulong(position % cache.capacity)) * ulong(width);
}

// The offset of a part's result, which holds its weighted values, its highest score, and the sum of its weights.
inline uint part_start(constant Attention& a, uint token, uint head, uint part) {
    return ((token * a.heads + head) * a.parts + part) * (a.value_width + 2u);
}

struct Positions {
    uint start;
    uint end;
};

// The positions that a query may see, before any selection.
inline Positions seen_by(constant Attention& a, uint token) {
    uint end = (a.position + token + a.block) / a.block * a.block;
    Positions range;
    range.start = end - min(end, a.window);
    range.end = max(end, a.two_way_end);
    return range;
}

inline bool is_seen(constant Attention& a, IN(uint) selected, uint token, uint position) {
    Positions range = seen_by(a, token);
    if (position < range.start || position >= range.end) {
        return false;
    }
    return a.selection_words == 0u ||
           ((selected[token * a.selection_words + position / 32u] >> (position % 32u)) & 1u) != 0u;
}

inline float scaled_score(constant Attention& a, float product) {
    float score = a.scale * product;
    return a.soft_cap != 0.0f ? a.soft_cap * precise::tanh(score / a.soft_cap) : score;
}

// What the sampler's kernels share. A token's score is its logit after the mask and the penalties.
// Its exponent is (score - highest score) / temperature, and its weight is e to that, in fixed point.

constexpr uint PER_THREAD = SLICE / THREADS;
// The fixed-point weight of the heaviest candidate. The weight of 2^ID_BITS tokens then fits in 64 bits.
constexpr float WHOLE = 0x1p43f;
// Below this exponent, the host's weights are zero.
constexpr float WEIGHTLESS = -87.683f;

inline uint slices(const Sample& args) {
    return (args.vocabulary + SLICE - 1) / SLICE;
}

inline uint groups(const Sample& args) {
    return (args.vocabulary + GROUP - 1) / GROUP;
}

// Rounds a weight to fixed point, but never to zero, so that every candidate can be drawn.
inline ulong whole_weight(float weight) {
    return max(__float2ull_rn(weight), 1ull);
}

inline ulong weight_of(float exponent) {
    return whole_weight(expf(exponent) * WHOLE);
}

// The count of a slice's logits that are not finite, and three extreme values as sortable keys.
struct Extent {
    uint not_finite;
    uint highest_logit;
    uint highest_score;
    uint lowest_score;

    static Extent empty() {
        return {0, 0, 0, ~0u};
    }

    Extent with(Extent other) const {
        return {not_finite + other.not_finite, max(highest_logit, other.highest_logit),
                max(highest_score, other.highest_score), min(lowest_score, other.lowest_score)};
    }

    Extent across_warp() const {
        return {warp_total(not_finite), warp_most(highest_logit), warp_most(highest_score), warp_least(lowest_score)};
    }
};

// What the kernels learn of each slice.
struct Slice {
    Extent extent;
    // The slice's share of the softmax's denominator, Σ exp(logit - highest_logit).
    float powers;
    // The exponent that `rest` is relative to.
    float rest_unit;
    // The weight of the slice's candidates, and of those among them that are not XTC's top choices.
    ulong weight;
    ulong rest;
    Rank lightest_top;
};
static_assert(sizeof(Slice) == SLICE_BYTES, "the host allocates these");

// The row of logits that a token is sampled from.
struct Logits {
    Sample args;
    SampleRequest request;
    Extent extent;

    explicit Logits(const Sample& args) : args(args), request(*args.request), extent(Extent::empty()) {
        request.least_exponent = fmaxf(request.least_exponent, WEIGHTLESS);
    }

    Slice& slice(uint index) const {
        return ((Slice*)args.slices)[index];
    }

    // Reads what `sample_survey` found. Returns false if there is nothing to sample from.
    bool read_survey() {
#pragma unroll 2
        for (uint index = threadIdx.x % 32; index < slices(args); index += 32) {
            extent = extent.with(slice(index).extent);
        }
        extent = extent.across_warp();
        return extent.not_finite == 0;
    }

    float logit(uint id) const {
        return args.logits[(ulong)request.row * args.vocabulary + id];
    }

    float penalized(float logit, uint mark) const {
        if (mark == 0) {
            return logit;
        }
        if (mark & SUPPRESSED) {
            return -FLT_MAX;
        }
        if (mark & IN_WINDOW) {
            logit = logit > 0.0f ? logit / request.repeat_penalty : logit * request.repeat_penalty;
        }
        if (uint in_reply = mark % IN_WINDOW) {
            // This subtraction is never fused with the product above, so every kernel and the host get the same score.
            logit = __fsub_rn(logit, fmaf((float)in_reply, request.frequency_penalty, request.presence_penalty));
        }
        return clipped(logit, -FLT_MAX, FLT_MAX);
    }

    uint mark(uint id) const {
        return args.marks ? args.marks[id] : 0;
    }

    // The flag that a token gets on top of its mark if a grammar does not allow it.
    uint masked(uint id) const {
        return args.allowed && !(args.allowed[id / 32] >> id % 32 & 1) ? SUPPRESSED : 0;
    }

    Rank rank(uint id) const {
        return rank_of(key_of(penalized(logit(id), mark(id) | masked(id))), id);
    }

    float exponent(float score) const {
        return (score - score_of(extent.highest_score)) / request.temperature;
    }

    float exponent(Rank rank) const {
        return exponent(score_in(rank));
    }

    // The share `top_p` of `total`, rounded up.
    ulong nucleus(ulong total) const {
        return __umul64hi(request.top_p, total) + (request.top_p * total != 0);
    }

    // XTC's top choices have this exponent or more.
    float top_exponent(ulong total) const {
        return logf(request.xtc_threshold * ((float)total / WHOLE));
    }

    // Picks a thread with a probability in proportion to its weight.
    Reached<ulong> draw_from(ulong weight) const {
        Line<ulong> line = line_up(weight);
        return reach(line, __umul64hi(request.point, line.total) + 1);
    }
};

// Calls `visit` with the candidates among `PER_THREAD` tokens in a row, and their exponents.
template <class Visit>
inline void each_candidate(const Logits& row, uint slice, uint thread, Visit visit) {
    Rank ranks[PER_THREAD];
#pragma unroll
    for (uint i = 0; i < PER_THREAD; i++) {
        uint id = slice * SLICE + thread * PER_THREAD + i;
        ranks[i] = id < row.args.vocabulary ? row.rank(id) : BELOW_ALL;
    }
#pragma unroll
    for (Rank rank : ranks) {
        float exponent = row.exponent(rank);
        if (rank != BELOW_ALL && exponent >= row.request.least_exponent) {
            visit(rank, exponent);
        }
    }
}

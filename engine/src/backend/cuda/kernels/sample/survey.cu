// Finds each slice's extent and each group's highest logit and score, and enters the changed marks in the table.
extern "C" __global__ void __launch_bounds__(THREADS) sample_survey(const Sample args) {
    constexpr uint TEAM = GROUP / PER_THREAD;
    await_predecessor();
    Logits row(args);
    uint group = (blockIdx.x * THREADS + threadIdx.x) / TEAM, lane = threadIdx.x % TEAM;

    float logits[PER_THREAD];
    uint marks[PER_THREAD], masked[PER_THREAD];
#pragma unroll
    for (uint i = 0; i < PER_THREAD; i++) {
        uint id = group * GROUP + i * TEAM + lane;
        logits[i] = id < args.vocabulary ? row.logit(id) : -INFINITY;
        marks[i] = id < args.vocabulary ? row.mark(id) : 0;
        masked[i] = id < args.vocabulary ? row.masked(id) : 0;
    }
    Extent extent = Extent::empty();
#pragma unroll
    for (uint i = 0; i < PER_THREAD; i++) {
        uint id = group * GROUP + i * TEAM + lane;
        if (id < args.vocabulary) {
#pragma unroll
            for (uint change = 0; change < CHANGES; change++) {
                if (row.request.changed_tokens[change] == id) {
                    marks[i] = row.request.changed_marks[change];
                    args.marks[id] = marks[i];
                }
            }
            uint score = key_of(row.penalized(logits[i], marks[i] | masked[i]));
            extent = extent.with({!(fabsf(logits[i]) <= FLT_MAX), key_of(logits[i]), score, score});
        }
    }
    auto most = [](uint a, uint b) { return max(a, b); };
    uint best_logit = across_lanes<TEAM>(extent.highest_logit, most);
    uint best_score = across_lanes<TEAM>(extent.highest_score, most);
    extent = across_block(extent, [](Extent own) { return own.across_warp(); });

    float powers = 0.0f;
    if (row.request.wants_logprobs) {
#pragma unroll
        for (float logit : logits) {
            powers += expf(logit - score_of(extent.highest_logit));
        }
        powers = block_total(powers);
    }
    if (lane == 0 && group < groups(args)) {
        args.best_logits[group] = best_logit;
        args.best_scores[group] = best_score;
    }
    if (threadIdx.x == 0) {
        row.slice(blockIdx.x).extent = extent;
        row.slice(blockIdx.x).powers = powers;
    }
    if (blockIdx.x == 0 && args.bin_counts) {
        args.bin_counts[threadIdx.x] = 0;
        args.bin_weights[threadIdx.x] = 0;
    }
}

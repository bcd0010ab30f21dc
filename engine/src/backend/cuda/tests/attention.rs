//! The cache and attention, against the reference. Whatever a cache has not been given is NaN here.

use fastrand::Rng;

use super::{open, unchecked};
use crate::backend::check::{Checked, Heads, Random, TOLERANCE, Workload, require_close};
use crate::backend::cuda::Cuda;
use crate::backend::cuda::attention::probes::{Layer, Step};
use crate::backend::{
    Attend, Backend, CacheShape, GpuBackend, HeadRows, KeysAndValues, Norm, Pairing, Reference, Result, Rope, Values,
};

fn layer(heads: usize, group: usize, key_width: usize, values: Values, sinks: bool) -> Layer {
    let heads =
        Heads { queries: heads * group, cache: CacheShape { heads, key_width, values }, sinks, soft_cap: false };
    Layer::new(&mut Random(Rng::with_seed(key_width as u64)), heads).unwrap()
}

/// Holds the steps to the reference, and returns the fast kernels that were launched.
fn compare(cuda: &Cuda, layer: &Layer, steps: &[Step]) -> Vec<&'static str> {
    let expected = layer.run(&Reference, steps, |_| ()).unwrap();
    let found = layer.run(cuda, steps, |parts| cuda.attention.forced_parts.set(parts)).unwrap();
    assert!(expected.iter().all(|it| it.is_finite()), "the case can tell");
    if let Err(error) = require_close(&found, &expected, TOLERANCE) {
        panic!("{} heads on {:?}, in {steps:?}: {error}", layer.heads, layer.shape);
    }
    cuda.reset();
    std::mem::take(&mut cuda.watch().launched)
}

fn attentions(launched: &[&str]) -> usize {
    launched.iter().filter(|&&name| name == "attend_tiles").count()
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn published_head_widths_match_the_reference() {
    let cuda = unchecked();
    let own = |width| (width, Values::Own(width));
    let widths = [own(64), own(80), own(96), own(128), (192, Values::Own(128)), own(256), own(512)];
    let groups = [4, 1, 3, 8, 5, 2, 7, 16];
    for ((key_width, values), group) in widths.into_iter().chain([(576, Values::KeyPrefix(512))]).zip(groups) {
        let layer = layer(if key_width > 256 { 1 } else { 2 }, group, key_width, values, key_width == 64);
        let rotated = Step { normed: true, rope: Some((Pairing::Halves, key_width / 16 * 4)), ..Step::at(0..270) };
        let step = |positions, parts| Step { positions, parts: Some(parts), ..rotated.clone() };
        let many = |start: usize, rows: usize| start..start + rows.div_ceil(group);
        let steps =
            [rotated.clone(), step(270..271, 1), step(271..273, 5), step(many(273, 40), 2), step(many(0, 140), 1)];
        assert_eq!(attentions(&compare(&cuda, &layer, &steps)), 4, "{key_width} takes the fast path");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn capped_scores_match_the_reference() {
    let cache = CacheShape { heads: 2, key_width: 32, values: Values::Own(32) };
    let heads = Heads { queries: 4, cache, sinks: false, soft_cap: true };
    let layer = Layer::new(&mut Random(Rng::with_seed(1)), heads).unwrap();
    let steps = [Step::at(0..70), Step::at(70..71), Step { window: Some(30), ..Step::at(71..110) }];
    assert_eq!(attentions(&compare(&unchecked(), &layer, &steps)), 2);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn any_step_matches_the_reference() {
    let cuda = unchecked();
    let shapes = [(8, Values::Own(8)), (40, Values::Own(24)), (32, Values::KeyPrefix(24))];
    for seed in 0..90 {
        let rng = &mut Rng::with_seed(seed);
        let (key_width, values) = shapes[seed as usize % shapes.len()];
        let layer = layer(rng.usize(1..4), rng.choice([1, 2, 3, 5, 7, 16, 33]).unwrap(), key_width, values, rng.bool());
        let block = rng.choice([1, 1, 1, 4]).unwrap();
        let mut steps = vec![Step::at(0..block * rng.usize(1..400 / block))];
        for _ in 0..3 {
            let length = steps[steps.len() - 1].positions.end;
            let start = if rng.u8(..4) == 0 { block * rng.usize(..length / block) } else { length };
            let tokens = rng.choice([1, 1, 2, 5, 17, 300 / layer.heads]).unwrap().next_multiple_of(block);
            let window = rng.bool().then(|| rng.choice([1, 3, 16, 65, 200, usize::MAX]).unwrap());
            let pairing = rng.choice([Pairing::Halves, Pairing::Adjacent]).unwrap();
            let pairs = rng.choice([0, 3, 4, key_width / 2]).unwrap();
            steps.push(Step {
                positions: start..start + tokens,
                block,
                two_way: seed % 4 == 1,
                window,
                // A selection is used only where each query is sure to see some position.
                picks: (block == 1 && window.is_none() && rng.bool()).then(|| rng.usize(1..100)),
                stores: true,
                normed: rng.bool(),
                rope: Some((pairing, pairs)),
                parts: rng.choice([None, Some(1), Some(2), Some(3), Some(18)]).unwrap(),
            });
        }
        assert_eq!(attentions(&compare(&cuda, &layer, &steps)), 3);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_token_takes_one_launch_and_a_prompt_two() {
    let cuda = unchecked();
    let layer = layer(2, 4, 8, Values::Own(8), true);
    let rotated = Step { normed: true, rope: Some((Pairing::Halves, 4)), ..Step::at(0..600) };
    let step = |positions, parts| Step { positions, parts, ..rotated.clone() };
    let steps = [rotated.clone(), step(600..601, None), step(601..604, Some(16)), step(604..644, Some(1))];
    let launched = compare(&cuda, &layer, &steps);
    assert_eq!(launched, ["store_heads", "attend_tiles", "attend_tiles", "store_heads", "attend_tiles"]);
    assert_eq!(cuda.counts().launches, launched.len());
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn consecutive_tokens_become_a_graph() {
    let cuda = unchecked();
    let (layer, depth) = (layer(1, 4, 8, Values::Own(8), true), 700);
    fn decode<B: Backend>(backend: &B, layer: &Layer, depth: usize) -> Result<Vec<f32>> {
        let (mut caches, mut found) = (Vec::new(), Vec::new());
        for span in [1024, 1024, depth] {
            // The last is a ring, whose end the tokens pass.
            let mut cache = backend.sliding_cache(layer.shape, 1024, span)?;
            layer.store(backend, &mut cache, &Step::at(0..depth))?;
            caches.push(cache);
        }
        for position in depth..depth + 8 {
            let step = Step { normed: true, rope: Some((Pairing::Adjacent, 4)), ..Step::at(position..position + 1) };
            let step = Step { window: Some(depth), ..step };
            let through = |cache: &mut B::Cache| layer.attend(backend, cache, &step);
            for output in caches.iter_mut().map(through).collect::<Result<Vec<_>>>()? {
                found.extend(backend.download(&output)?);
            }
        }
        Ok(found)
    }
    let expected = decode(&Reference, &layer, depth).unwrap();
    require_close(&decode(&cuda, &layer, depth).unwrap(), &expected, TOLERANCE).unwrap();
    // The first token's queue also fills the caches, and the second's is new.
    assert_eq!(cuda.counts().graph_launches, 6);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn ragged_steps_go_round_a_ring() {
    let cuda = unchecked();
    // The first has tiles of more positions than its ring has slots, and the second has no values of its own.
    for (key_width, values, window) in [(16, Values::Own(16), 27), (136, Values::KeyPrefix(128), 150)] {
        let (layer, mut end) = (layer(2, 2, key_width, values, true), 0);
        let step = |(index, &tokens): (usize, &usize)| {
            end += tokens;
            Step { window: Some(window), parts: Some(1 + index % 3), normed: true, ..Step::at(end - tokens..end) }
        };
        let steps: Vec<Step> = [37, 25, 1, 3, 1, 37, 19, 7, 2].iter().cycle().take(30).enumerate().map(step).collect();
        assert_eq!(attentions(&compare(&cuda, &layer, &steps)), 29);
    }
}

const NARROW: CacheShape = CacheShape { heads: 1, key_width: 8, values: Values::Own(8) };

/// Attends with `queries` at the end of a cache of one narrow head, whose last entries the same operation writes.
fn attend_last<B: Backend>(backend: &B, [queries, keys, values]: [&[f32]; 3], window: Option<usize>) -> Vec<f32> {
    let (length, rows) = (keys.len() / 8, |values: &[f32]| backend.upload(values, 8).unwrap());
    let (mut cache, position) = (backend.cache(NARROW, length + 100).unwrap(), length - queries.len() / 8);
    let entries = |part: std::ops::Range<usize>| {
        let [keys, values] = [keys, values].map(|it| HeadRows::new(rows(&it[8 * part.start..8 * part.end])));
        KeysAndValues { keys, values: Some(values) }
    };
    backend.rotate_store(&mut cache, 0, entries(0..position)).unwrap();
    let how =
        Attend { position, block: 1, two_way_end: 0, scale: 1.0, soft_cap: None, window, sinks: None, selection: None };
    let (queries, new) = (HeadRows::new(rows(queries)), entries(position..length));
    backend.download(&backend.rotate_store_attend(queries, Some(new), &mut cache, &how).unwrap()).unwrap()
}

/// Runs `test` for one token and for many, unsplit and in parts. It gets queries, and the keys and values of 200
/// positions.
fn in_each_way(test: impl Fn(&Cuda, [Vec<f32>; 3])) {
    let cuda = unchecked();
    let random = &mut Random(Rng::with_seed(9));
    for (tokens, parts) in [(1, 1), (1, 4), (40, 1), (40, 4)] {
        cuda.attention.forced_parts.set(Some(parts));
        test(&cuda, [tokens, 200, 200].map(|count| random.values(8 * count)));
        assert!(cuda.watch().launched.drain(..).any(|name| name == "attend_tiles"));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn what_lies_before_the_window_does_not_leak() {
    in_each_way(|cuda, [queries, mut keys, mut values]| {
        let expected = attend_last(&Reference, [&queries, &keys, &values], Some(50));
        let hidden = keys.len() - queries.len() - 8 * 49;
        keys[..hidden].fill(f32::NAN);
        values[..hidden].fill(f32::NAN);
        require_close(&attend_last(cuda, [&queries, &keys, &values], Some(50)), &expected, TOLERANCE).unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_nan_that_is_seen_reaches_the_output() {
    in_each_way(|cuda, inputs| {
        // Each case names an input, the index of its NaN, and the values of the first token's output that become NaN.
        for (which, place, spoilt) in [(0, 3, 0..8), (1, 8 * 77 + 3, 0..8), (2, 8 * 77 + 3, 3..4)] {
            let mut inputs = inputs.clone();
            inputs[which][place] = f32::NAN;
            let found = attend_last(cuda, inputs.each_ref().map(Vec::as_slice), None);
            assert!((0..8).all(|i| found[i].is_nan() == spoilt.contains(&i)), "{which}: {:?}", &found[..8]);
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn large_queries_and_rising_scores_do_not_overflow() {
    in_each_way(|cuda, [mut queries, mut keys, values]| {
        // The keys are whole numbers times a power of two, so that f16 holds them exactly. Scores rise by 40 along the
        // positions.
        keys.iter_mut().enumerate().for_each(|(i, key)| *key = (i / 8) as f32 * 2f32.powi(-24) * f32::from(i % 8 == 0));
        queries.iter_mut().for_each(|query| *query = 3.3e6);
        let expected = attend_last(&Reference, [&queries, &keys, &values], None);
        require_close(&attend_last(cuda, [&queries, &keys, &values], None), &expected, TOLERANCE).unwrap();

        // Now each token takes only its own value.
        queries.fill(1e30);
        let own = &values[values.len() - queries.len()..];
        require_close(&attend_last(cuda, [&queries, &keys, &values], None), own, TOLERANCE).unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_write_is_seen_by_whatever_comes_next() {
    let cuda = unchecked();
    let layer = layer(2, 2, 8, Values::Own(8), false);
    fn run<B: Backend>(backend: &B, layer: &Layer) -> Result<Vec<f32>> {
        let (mut one, mut other) = (backend.cache(layer.shape, 20)?, backend.cache(layer.shape, 20)?);
        let normed = |positions| Step { normed: true, ..Step::at(positions) };
        let read = |positions| Step { stores: false, ..Step::at(positions) };
        let mut outputs = Vec::new();
        // Attention on another cache, as by a layer that shares an earlier one's, and then for only the last token.
        layer.store(backend, &mut other, &normed(0..5))?;
        layer.store(backend, &mut one, &Step::at(0..5))?;
        outputs.push(layer.attend(backend, &mut other, &read(0..5))?);
        layer.store(backend, &mut one, &Step::at(5..8))?;
        outputs.push(layer.attend(backend, &mut one, &read(7..8))?);
        // A cancelled step, and another in its place.
        layer.store(backend, &mut one, &Step::at(8..12))?;
        outputs.push(layer.attend(backend, &mut one, &normed(8..9))?);
        // An export must have the write, and an import must not be undone by one.
        let mut saved = Vec::new();
        outputs.push(layer.attend(backend, &mut one, &Step::at(9..10))?);
        backend.export(&one, 0..10, &mut saved)?;
        layer.store(backend, &mut other, &normed(5..7))?;
        backend.import(&mut other, 0..10, &mut &saved[..])?;
        outputs.push(layer.attend(backend, &mut other, &read(9..10))?);
        Ok(outputs.iter().map(|it| backend.download(it)).collect::<Result<Vec<_>>>()?.concat())
    }
    require_close(&run(&cuda, &layer).unwrap(), &run(&Reference, &layer).unwrap(), TOLERANCE).unwrap();

    let past_the_end = layer.store(&cuda, &mut cuda.cache(layer.shape, 4).unwrap(), &Step::at(4..5));
    assert!(past_the_end.unwrap_err().to_string().contains("past the end of the cache"));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_norm_over_all_heads_runs_first() {
    let cuda = unchecked();
    let random = &mut Random(Rng::with_seed(2));
    let (x, angles) = (random.values(3 * 16), random.values(3 * 8));
    let norm = Norm { weights: random.vector(16).unwrap(), epsilon: 0.01, bias: None };
    fn run<B: Backend>(backend: &B, x: &[f32], angles: &[f32], norm: &Norm) -> Result<Vec<f32>> {
        let (values, mut cache) = (backend.upload(x, 16)?, backend.cache(CacheShape { heads: 2, ..NARROW }, 3)?);
        let angles = &backend.upload(angles, 8)?;
        let rotated = || {
            let rope = Some(Rope { heads: 2, angles, pairing: Pairing::Halves });
            backend.upload(x, 16).map(|rows| HeadRows { rows, norm: Some(norm), rope })
        };
        let new = KeysAndValues { keys: rotated()?, values: Some(HeadRows::new(values)) };
        let how = Attend {
            position: 0,
            block: 1,
            two_way_end: 0,
            scale: 2.0,
            soft_cap: None,
            window: None,
            sinks: None,
            selection: None,
        };
        backend.download(&backend.rotate_store_attend(rotated()?, Some(new), &mut cache, &how)?)
    }
    let expected = run(&Reference, &x, &angles, &norm).unwrap();
    require_close(&run(&cuda, &x, &angles, &norm).unwrap(), &expected, TOLERANCE).unwrap();
    assert_eq!(attentions(&cuda.watch().launched), 1);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn odd_widths_take_the_portable_path() {
    let cuda = unchecked();
    let steps = [Step::at(0..30), Step::at(30..31)];
    for (key_width, value_width) in [(12, 8), (8, 6)] {
        assert_eq!(compare(&cuda, &layer(2, 2, key_width, Values::Own(value_width), false), &steps), [""; 0]);
    }
}

fn workload(caches: &[CacheShape]) -> Workload<'static> {
    let heads = |&cache: &CacheShape| Heads { queries: 4 * cache.heads, cache, sinks: false, soft_cap: false };
    Workload { attention: caches.iter().map(heads).collect(), ..Workload::default() }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_check_reaches_every_program_and_reports_what_is_declined() {
    let cuda = open();
    let real = CacheShape { heads: 8, key_width: 128, values: Values::Own(128) };
    let failures = cuda.prepare(&workload(&[real, CacheShape { key_width: 12, ..NARROW }]), &|| false).unwrap();
    let reported: Vec<_> = failures.iter().map(|it| (&*it.kernel, it.declined)).collect();
    assert_eq!(reported, [("store_heads", true), ("attend_tiles", true)]);

    cuda.watch().launched.clear();
    let steps = [Step::at(0..40), Step::at(40..41), Step { parts: Some(2), ..Step::at(41..60) }];
    let launched = compare(&cuda, &layer(1, 4, 128, real.values, false), &steps);
    assert_eq!(launched, ["store_heads", "attend_tiles", "store_heads", "attend_tiles", "merge_attention"]);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_check_names_a_kernel_that_writes_nothing() {
    for kernel in ["store_heads", "attend_tiles", "merge_attention", "normalize_rows"] {
        let cuda = open();
        cuda.watch().idle = Some(kernel);
        let failures = cuda.prepare(&workload(&[NARROW]), &|| false).unwrap();
        assert!(failures.iter().any(|it| it.kernel == kernel && !it.declined), "{kernel}: {failures:?}");

        let steps = [Step::at(0..40), Step::at(40..41), Step { normed: true, parts: Some(2), ..Step::at(41..60) }];
        cuda.watch().launched.clear();
        assert!(!compare(&cuda, &layer(1, 4, 8, NARROW.values, false), &steps).contains(&kernel));
    }
}

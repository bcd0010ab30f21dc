//! Attention, its masks, and the indexer of sparse attention.

use super::*;

on_each_target!(
    attention_matches_the_reference,
    attention_within_a_view_or_its_windows_matches_the_reference,
    the_indexer_scores_like_the_reference,
);

/// A cache that held other entries, NaN among them, before it was given `keys` and `values` in two steps.
pub(super) fn refilled<B: Backend>(backend: &B, shape: CacheShape, keys: &[f32], values: &[f32]) -> B::Cache {
    let (key_width, value_width) = (shape.heads * shape.key_width, shape.heads * shape.stored_value_width());
    let length = keys.len() / key_width;
    let mut cache = backend.cache(shape, length + 70).unwrap();
    let stale = vec![f32::NAN; (length + 70) * key_width.max(value_width)];
    for (range, keys, values) in
        [(0..length + 70, &stale[..], &stale[..]), (0..length / 2, keys, values), (length / 2..length, keys, values)]
    {
        let rows =
            |all: &[f32], width: usize| backend.upload(&all[range.start * width..range.end * width], width).unwrap();
        let values = (value_width > 0).then(|| rows(values, value_width));
        backend.store(&mut cache, range.start, &rows(keys, key_width), values.as_ref()).unwrap();
    }
    cache
}

fn attention_matches_the_reference(target: Target) {
    let mut rng = Rng::with_seed(8);
    for trial in 0..66 {
        let (key_width, sharing) = (rng.usize(8..50), [1, 2, 3, 4, 5, 8, 16][trial % 7]);
        let latent = trial % 4 == 3;
        let values = if latent { Values::KeyPrefix(rng.usize(1..key_width)) } else { Values::Own(rng.usize(1..50)) };
        // The later trials have widths in multiples of eight, which tiled kernels take, up to those of real models.
        let (key_width, values) = match (trial, values) {
            (..40, _) => (key_width, values),
            (43, _) => (576, Values::KeyPrefix(512)),
            (45, _) => (256, Values::Own(256)),
            (46, _) => (192, Values::Own(128)),
            (_, Values::Own(width)) => (key_width.next_multiple_of(8), Values::Own(width.next_multiple_of(8))),
            (_, Values::KeyPrefix(width)) => {
                (key_width.next_multiple_of(8), Values::KeyPrefix(width.next_multiple_of(8)))
            }
        };
        let shape = CacheShape { heads: if latent { 1 } else { rng.usize(1..4) }, key_width, values };
        let (position, tokens) = ([2, 63, 64, 700, 130][trial % 5], [1, 2, 37][trial % 3]);
        let (length, heads) = (position + tokens, shape.heads * sharing);

        let keys = random(&mut rng, length * shape.heads * key_width);
        let values = random(&mut rng, length * shape.heads * shape.stored_value_width());
        let (queries, sinks) = (random(&mut rng, tokens * heads * key_width), random_vector(&mut rng, heads));
        let (scores, sparse) = (random(&mut rng, length), rng.u8(..4) == 0);
        let selection = Selection::best((position..length).map(|last| &scores[..=last]), 9);
        let how = Attend {
            position,
            block: 1,
            two_way_end: if trial % 9 == 2 || trial % 9 == 5 { length } else { 0 },
            scale: 0.9,
            soft_cap: (trial % 6 == 1).then_some(1.5),
            window: [None, Some(1), Some(70), None][rng.usize(..4)].filter(|_| !sparse),
            sinks: rng.bool().then_some(&sinks),
            selection: sparse.then_some(&selection),
        };
        compare!(target, 3e-3, format!("trial {trial}"), |backend| {
            let queries = backend.upload(&queries, heads * key_width).unwrap();
            backend
                .download(&backend.attend(&queries, &refilled(backend, shape, &keys, &values), &how).unwrap())
                .unwrap()
        });
    }
}

/// A tower's heads are 72 wide, and its queries come in chunks that all see the same positions.
fn attention_within_a_view_or_its_windows_matches_the_reference(target: Target) {
    let mut rng = Rng::with_seed(14);
    let (shape, length) = (CacheShape { heads: 2, key_width: 72, values: Values::Own(72) }, 276);
    let (keys, values) = (random(&mut rng, length * 2 * 72), random(&mut rng, length * 2 * 72));
    for (tokens, block, window) in [(37, length, None), (1, length, None), (36, 4, Some(4)), (92, 46, Some(46))] {
        let queries = random(&mut rng, tokens * 2 * 72);
        let position = length - tokens;
        let how = Attend {
            position,
            block,
            two_way_end: 0,
            scale: 0.4,
            soft_cap: None,
            window,
            sinks: None,
            selection: None,
        };
        compare!(target, 3e-3, format!("{tokens} queries in blocks of {block}"), |backend| {
            let (queries, cache) =
                (backend.upload(&queries, 2 * 72).unwrap(), refilled(backend, shape, &keys, &values));
            backend.download(&backend.attend(&queries, &cache, &how).unwrap()).unwrap()
        });
    }
}

fn the_indexer_scores_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(9);
    let shape = CacheShape { heads: 1, key_width: 21, values: Values::Own(0) };
    let (keys, queries, weights) = (random(&mut rng, 150 * 21), random(&mut rng, 3 * 6 * 21), random(&mut rng, 3 * 6));
    compare!(target, 2e-3, "scores", |backend| {
        let (queries, weights) = (backend.upload(&queries, 6 * 21).unwrap(), backend.upload(&weights, 6).unwrap());
        backend.index(&queries, &weights, &refilled(backend, shape, &keys, &[]), 147).unwrap()
    });
}

#[test]
fn a_query_sees_its_window_and_nothing_later() {
    let how = Attend {
        position: 62,
        block: 1,
        two_way_end: 0,
        scale: 1.0,
        soft_cap: None,
        window: Some(4),
        sinks: None,
        selection: None,
    };
    assert_eq!([0, 1, 2].map(|word| how.visible(0, word)), [0b1111 << 59, 0, 0]);
    assert_eq!([0, 1, 2].map(|word| how.visible(3, word)), [0b11 << 62, 0b11, 0]);
    assert_eq!([0, 1, 2].map(|word| Attend { window: None, ..how }.visible(3, word)), [u64::MAX, 0b11, 0]);
    let in_blocks = Attend { position: 32, block: 32, window: None, ..how };
    assert_eq!([0, 31, 32].map(|token| in_blocks.range(token)), [0..64, 0..64, 0..96]);
    let two_way = Attend { two_way_end: 70, ..how };
    assert_eq!([0, 7].map(|token| two_way.range(token)), [59..70, 66..70]);
}

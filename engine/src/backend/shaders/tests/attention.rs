//! Which kernel takes which attention.

use super::*;

pub fn attention<B: Backend>(backend: &B, width: usize, tokens: usize, how: &Attend) -> Vec<f32> {
    let (mut rng, length) = (Rng::with_seed(5), how.position + tokens);
    let mut rows = |count: usize, width: usize| backend.upload(&random(&mut rng, count * width), width).unwrap();
    let shape = CacheShape { heads: 2, key_width: width, values: Values::Own(width) };
    let mut cache = backend.cache(shape, length + 9).unwrap();
    backend.store(&mut cache, 0, &rows(length, 2 * width), Some(&rows(length, 2 * width))).unwrap();
    backend.download(&backend.attend(&rows(tokens, 4 * width), &cache, how).unwrap()).unwrap()
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn candle_takes_the_attention_that_fits_it_and_our_tiles_the_rest() {
    for width in [64, 128] {
        let (watch, cache) = (Watch::default(), CacheShape { heads: 2, key_width: width, values: Values::Own(width) });
        let heads = Heads { queries: 4, cache, sinks: false, soft_cap: false };
        let gpu = prepared(&watch, &Workload { attention: vec![heads], sees_views: true, ..Workload::default() });
        let sinks = random_vector(&mut Rng::with_seed(6), 4);
        let at = |position| Attend {
            position,
            block: 1,
            two_way_end: 0,
            scale: 0.3,
            soft_cap: None,
            window: None,
            sinks: None,
            selection: None,
        };
        let trials = [
            (1, Attend { window: Some(20), ..at(90) }, [1, 0, 0]),
            (1, Attend { sinks: Some(&sinks), ..at(300) }, [0, 0, 1]),
            (1, at(1022), [1, 0, 0]),
            (1, Attend { window: Some(1024), ..at(1100) }, [0, 0, 1]),
            (64, at(16), [0, 1, 0]),
            (45, at(3), [0, 1, 1]),
            (45, Attend { window: Some(40), ..at(3) }, [0, 1, 1]),
            (45, Attend { window: Some(30), ..at(3) }, [0, 0, 1]),
            (32, Attend { block: 16, ..at(16) }, [0, 0, 1]),
            (45, Attend { block: 150, ..at(105) }, [0, 1, 1]),
        ];
        for (trial, (tokens, how, launches)) in trials.into_iter().enumerate() {
            watch.log().launched.clear();
            let expected = attention(&Reference, width, tokens, &how);
            assert_close(&attention(&gpu, width, tokens, &how), &expected, 1e-2, &format!("trial {trial}"));
            assert_eq!(
                ["sdpa_vector", "steel_attention", "attend_tiles"].map(|it| watch.count(it)),
                launches,
                "trial {trial}"
            );
            assert_eq!(watch.count("attend_part"), 0);
        }
    }
}

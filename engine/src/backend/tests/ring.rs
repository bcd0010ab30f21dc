//! The cache of a sliding-window layer, which is a ring on a GPU.

use super::*;

on_each_target!(a_ring_matches_the_reference_through_wraps_rewinds_and_restores);

const WINDOW: usize = 21;
const SLOTS: usize = 64;
const CONTEXT: usize = 600;
const SHAPE: CacheShape = CacheShape { heads: 2, key_width: 8, values: Values::Own(16) };

fn window_before(length: usize) -> Range<usize> {
    length.saturating_sub(WINDOW)..length
}

/// One layer of a sequence. Each step has new random numbers, so a stale entry shows in the outputs.
struct Layer<'a, B: Backend> {
    backend: &'a B,
    cache: B::Cache,
    length: usize,
    kept: Vec<Range<usize>>,
    rng: Rng,
    outputs: Vec<f32>,
}

impl<'a, B: Backend> Layer<'a, B> {
    fn new(backend: &'a B) -> Self {
        let cache = backend.sliding_cache(SHAPE, CONTEXT, SLOTS).unwrap();
        Self { backend, cache, length: 0, kept: Vec::new(), rng: Rng::with_seed(6), outputs: Vec::new() }
    }

    fn rows(&mut self, tokens: usize, width: usize) -> B::Rows {
        self.backend.upload(&random(&mut self.rng, tokens * width), width).unwrap()
    }

    fn store(&mut self, tokens: usize) -> Result<()> {
        let [keys, values] = [SHAPE.key_width, SHAPE.value_width()].map(|it| self.rows(tokens, SHAPE.heads * it));
        self.backend.store(&mut self.cache, self.length, &keys, Some(&values))
    }

    fn attend(&mut self, position: usize, tokens: usize) -> Result<Vec<f32>> {
        let how = Attend {
            position,
            block: 1,
            // The longest step is a picture.
            two_way_end: if tokens > SLOTS { position + tokens } else { 0 },
            scale: 0.9,
            soft_cap: None,
            window: Some(WINDOW),
            sinks: None,
            selection: None,
        };
        let queries = self.rows(tokens, SHAPE.heads * SHAPE.key_width);
        self.backend.download(&self.backend.attend(&queries, &self.cache, &how)?)
    }

    fn slide(&mut self, tokens: usize) -> Result<()> {
        self.backend.slide(&mut self.cache, &Slide { earlier: window_before(self.length), tokens, kept: &self.kept })
    }

    fn read(&mut self, steps: &[usize]) {
        for &tokens in steps {
            self.slide(tokens).unwrap();
            self.store(tokens).unwrap();
            let output = self.attend(self.length, tokens).unwrap();
            self.outputs.extend(output);
            self.length += tokens;
        }
    }

    fn snapshot(&mut self) {
        self.kept.push(window_before(self.length));
    }

    fn rewind_to_snapshot(&mut self, index: usize) {
        self.kept.truncate(index + 1);
        self.length = self.kept[index].end;
    }

    fn save_and_restore(&mut self) {
        let (backend, mut saved) = (self.backend, Vec::new());
        let ranges = [&self.kept[..], &[window_before(self.length)]].concat();
        for range in &ranges {
            backend.export(&self.cache, range.clone(), &mut saved).unwrap();
        }
        self.cache = Self::new(backend).cache;
        let input = &mut &saved[..];
        for range in ranges {
            let step = Slide { earlier: range.start..range.start, tokens: range.len(), kept: &self.kept };
            backend.slide(&mut self.cache, &step).unwrap();
            backend.import(&mut self.cache, range, input).unwrap();
        }
    }
}

fn a_ring_matches_the_reference_through_wraps_rewinds_and_restores(target: Target) {
    compare!(target, 3e-3, "a ring", |backend| {
        let mut layer = Layer::new(backend);
        layer.read(&[43, 19, 1, 1, 1, 6]);
        // These two windows overlap, and both wrap.
        layer.snapshot();
        layer.read(&[7]);
        layer.snapshot();
        layer.read(&[37, 1, 43, 30]);
        layer.snapshot();
        layer.read(&[40, 5]);
        layer.rewind_to_snapshot(2);
        layer.read(&[2, 41, 29]);
        layer.save_and_restore();
        layer.read(&[3]);
        layer.snapshot();
        // The ring has to grow for the first of these steps.
        layer.read(&[70, 1, 40]);
        for index in [3, 2, 1] {
            layer.rewind_to_snapshot(index);
            layer.read(&[2]);
        }
        // A new snapshot has the range of an old one, and other entries.
        layer.rewind_to_snapshot(0);
        layer.read(&[7]);
        layer.snapshot();
        layer.read(&[43, 43, 43]);
        layer.rewind_to_snapshot(1);
        layer.save_and_restore();
        layer.read(&[2]);
        layer.outputs
    });
}

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_ring_refuses_positions_that_it_has_overwritten() {
    let gpu = shaders::Gpu::new(shaders::tests::Watch::default().driver()).unwrap();
    let mut layer = Layer::new(&gpu);
    assert_eq!(layer.cache.capacity, SLOTS);
    layer.read(&[40, 40, 20]);
    let is_refusal = |error: Error| error.to_string().contains("a sliding window's cache holds");

    // The ring holds the positions from 36 to 100.
    assert!(layer.attend(56, 1).is_ok() && gpu.export(&layer.cache, 36..100, &mut Vec::new()).is_ok());
    assert!(layer.attend(55, 1).is_err_and(is_refusal));
    assert!(layer.attend(100, 1).is_err_and(is_refusal));
    assert!(gpu.export(&layer.cache, 35..100, &mut Vec::new()).is_err_and(is_refusal));
    assert!(layer.store(SLOTS + 1).is_err());
    layer.length = 50;
    assert!(layer.slide(1).is_err_and(is_refusal));
    layer.length = CONTEXT;
    assert!(layer.store(1).is_err_and(|error| error.to_string().contains("past the end")));
}

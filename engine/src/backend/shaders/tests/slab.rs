//! Weights that are streamed through the slab. The driver fails a write to a buffer that a launch may still be using.

use super::*;
use crate::backend::check::{Random, StreamedLayer};
use crate::backend::shaders::slab_bytes;

const WIDTH: usize = 32;
const MATRIX_BYTES: usize = 4 * WIDTH * WIDTH;

fn streaming(watch: &Watch, streamed: Vec<StreamedLayer>) -> Gpu<Watched> {
    let linears = streamed.iter().flat_map(StreamedLayer::linears).collect();
    let gpu = Gpu::new(watch.driver()).unwrap();
    gpu.reserve_slab(&Workload { linears, streamed, ..Workload::default() }).unwrap();
    gpu
}

fn dense<'a>(linears: impl IntoIterator<Item = &'a Linear>) -> StreamedLayer<'a> {
    StreamedLayer { dense: linears.into_iter().collect(), experts: &[] }
}

/// Projects `x` by each of the linears in turn, and waits only at the end.
fn chain<B: Backend>(backend: &B, x: &[f32], linears: &[&Linear]) -> Vec<f32> {
    let mut rows = backend.upload(x, WIDTH).unwrap();
    for &linear in linears {
        [rows] = backend.project(&rows, [linear]).unwrap();
    }
    backend.download(&rows).unwrap()
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn layers_take_turns_in_a_slab_of_one_layers_size() {
    let (random, watch) = (&mut Random(Rng::with_seed(1)), Watch::default());
    let [a, b, c] = [(); 3].map(|()| random.linear(WIDTH, WIDTH).unwrap());
    let layers = vec![dense([&a, &b]), dense([&c])];
    assert_eq!(slab_bytes(&layers), 2 * MATRIX_BYTES);
    let (gpu, x) = (streaming(&watch, layers), random.values(3 * WIDTH));
    assert_eq!(watch.log().allocated.last(), Some(&(2 * MATRIX_BYTES)));

    watch.log().allocated.clear();
    let order = [&a, &b, &a, &c, &c, &a];
    assert_close(&chain(&gpu, &x, &order), &chain(&Reference, &x, &order), 1e-4, "the chain");
    // A matrix is copied again only after another layer has taken its place.
    assert_eq!(watch.log().written_bytes / MATRIX_BYTES, 4);
    assert!(watch.log().allocated.iter().all(|&bytes| bytes < MATRIX_BYTES));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn only_the_chosen_experts_are_copied() {
    let (random, watch) = (&mut Random(Rng::with_seed(2)), Watch::default());
    let mut linear = || random.linear(WIDTH, WIDTH).unwrap();
    let mut mlp =
        |_| Mlp { gate_up: GateUp::Separate([linear(), linear()].into()), gating: Gating::Silu, down: linear() };
    let mlps = (0..8).map(&mut mlp).collect();
    let routing = Routing { scoring: Scoring::Softmax, chosen: 2, normalize: true, scale: 1.0, mask: None };
    let router = random.linear(8, WIDTH).unwrap();
    let experts = Experts { router, choice_bias: None, routing, output_scales: None, mlps };
    let gpu = streaming(&watch, vec![StreamedLayer { dense: vec![&experts.router], experts: &experts.mlps }]);

    fn mix<B: Backend>(backend: &B, x: &[f32], experts: &Experts) -> Vec<f32> {
        let x = backend.upload(x, WIDTH).unwrap();
        backend.download(&backend.experts(&x, &x, experts).unwrap()).unwrap()
    }
    let mut chosen = std::collections::BTreeSet::new();
    for _ in 0..2 {
        let x = random.values(WIDTH);
        chosen.extend(experts.route(&project(&Reference, &x, &experts.router)).into_iter().map(|(expert, _)| expert));
        assert_close(&mix(&gpu, &x, &experts), &mix(&Reference, &x, &experts), 1e-4, "the experts");
        assert_eq!(watch.log().written_bytes / (3 * MATRIX_BYTES), chosen.len());
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn bytes_that_two_layers_share_are_not_streamed() {
    let random = &mut Random(Rng::with_seed(3));
    let [shared, a, b] = [(); 3].map(|()| random.linear(WIDTH, WIDTH).unwrap());
    let part = shared.slice(8..16);
    let gpu = streaming(&Watch::default(), vec![dense([&shared, &a]), dense([&b, &part])]);
    assert_eq!([&shared, &part, &a, &b].map(|it| gpu.is_streamed(&it.matrix.planes()[0])), [false, false, true, true]);
}

//! Reads the mapped weights into memory before the first token, so that the wait shows progress and can be cancelled.

use sconce_protocol::Stage;

use super::Plan;
use super::device::{Placement, add_draft_head};
use crate::backend::Mlp;
use crate::job::{Abort, Job};
use crate::model::weights::{DraftHead, stored_bytes};
use crate::weights::{Bytes, Linear};

const PAGE_BYTES: usize = 4096;

/// The matrices to read for one layer, or for the output head and the draft head.
struct Group<'a> {
    linears: Vec<&'a Linear>,
    /// The routed experts, which are repacked now even if they are read later.
    experts: Vec<&'a Linear>,
    on_gpu: bool,
}

/// Reads the weights that every token needs, and the experts that go to a GPU. Embeddings, and experts on the CPU, are
/// read when a token first asks for them. All that must be repacked is repacked here.
pub fn page_in(plan: &Plan, job: &mut Job<'_>) -> Result<(), Abort> {
    let report = plan.report();
    let groups = groups(plan);
    // Weights that the host cannot keep until the GPU takes them would be read twice.
    let bytes = stored_bytes(groups.iter().flat_map(|group| &group.linears).copied());
    let has_room = plan.memory_free.is_none_or(|free| bytes <= free);
    for (done, Group { linears, experts, on_gpu }) in groups.into_iter().enumerate() {
        job.progress(Stage::Loading, done, report.layers);
        job.unless_cancelled()?;
        plan.files.check()?;
        plan.weights.draft_head.iter().try_for_each(|head| head.files.check())?;
        for linear in linears.iter().chain(&experts) {
            job.unless_cancelled()?;
            linear.matrix.prepare(report.threads)?;
        }
        let planes = || linears.iter().flat_map(|linear| linear.matrix.planes());
        if report.experts_on_disk && !on_gpu {
            // Locking keeps the experts from pushing these weights out of the page cache.
            for plane in planes() {
                plane.read_ahead();
                plane.lock();
            }
        }
        if has_room || !on_gpu {
            planes().for_each(touch);
        }
    }
    // The groups leave out the embedding tables and some small matrices.
    let mut all = Placement::whole(&plan.weights, true, 0).workload(&plan.weights);
    if let Some(head) = &plan.weights.draft_head {
        add_draft_head(&mut all, head);
    }
    for matrix in all.linears.iter().map(|linear| &linear.matrix).chain(all.tables) {
        matrix.prepare(report.threads)?;
    }
    Ok(())
}

/// Reads one byte of each page, which brings the plane into memory.
pub fn touch(plane: &Bytes) {
    std::hint::black_box(plane.iter().step_by(PAGE_BYTES).fold(0, |all, byte| all ^ byte));
}

fn groups(plan: &Plan) -> Vec<Group<'_>> {
    let boundary = plan.gpu.as_ref().map(|gpu| gpu.placement.boundary);
    let mut groups = Vec::new();
    for (index, layer) in plan.weights.layers.iter().enumerate() {
        let mut linears = layer.always_read();
        let experts: Vec<_> = layer.experts.iter().flat_map(|(it, _)| &it.mlps).flat_map(Mlp::linears).collect();
        if boundary.is_some_and(|it| index < it.expert_layers) {
            linears.extend(&experts);
        }
        groups.push(Group { linears, experts, on_gpu: boundary.is_some_and(|it| index < it.layers) });
    }
    let mut linears = vec![&plan.weights.head];
    linears.extend(plan.weights.draft_head.iter().flat_map(DraftHead::always_read));
    groups.push(Group { linears, experts: Vec::new(), on_gpu: boundary.is_some_and(|it| it.output) });
    groups
}

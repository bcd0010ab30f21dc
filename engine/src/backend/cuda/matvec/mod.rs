//! Products of a few tokens, which are bound by reading the weights. `kernels/matvec.cu` says how the kernel works.

mod plan;

use std::sync::Arc;

use self::plan::{Machine, Pairs, Plan, Shape, span};
use super::operand::{FusedInput, Operand};
use super::packed::{DEQUANTIZERS, Packing};
use super::pointer::{In, Out};
use super::product::{Destination, GatedProduct, Product};
use super::program::{Kernel, Program, Setting, source};
use super::{Cuda, Grid, Group, Memory, Rows, Slots};
use crate::backend::Result;
use crate::backend::shaders::abi::arguments;
use crate::backend::shaders::arguments::{Gate, LANES, MatrixLayout};

/// Step sizes that together reach every program that this module can choose.
pub const PROBED_TOKENS: &[usize] = &[1, 3];
const MAX_TOKENS: usize = 8;
/// In a step of several tokens, this many share each weight that is read.
const TOKENS_AT_ONCE: usize = 4;

arguments! {
    const MAX_PARTS = 4;
    const MAX_STAGES = 4;
    const MAX_SUMMED = 16;
    ---
    /// A group of matrices. `first` repeats the table's first entry, which saves a lone matrix a read from global
    /// memory.
    struct Source { first: MatrixLayout, table: In<MatrixLayout>, planes: [In<u8>; 4], added: In<f32> }

    struct Part {
        source: Source,
        out: Out<f32>,
        rows: usize,
        pairs: usize,
        pairs_per_block: usize,
        /// The number of the part's first blocks that take one more pair of rows.
        longer_blocks: usize,
        first_block: usize,
        has_other_format: bool,
    }

    struct Matvec {
        x: Operand,
        parts: [Part; MAX_PARTS],
        part_count: usize,
        /// The index of each slot's matrix, or null if slots take the matrices round-robin.
        chosen: In<u32>,
        /// The weight of each slot, or null unless a block sums its slots.
        weights: In<f32>,
        matrices: usize,
        slots: usize,
        slots_per_block: usize,
        slots_per_input: usize,
        columns: usize,
        first_column: usize,
        end_column: usize,
        /// The number of spans from `first_column` to `end_column`.
        spans: usize,
        is_gated: bool,
        /// Whether up is a separate matrix from the gate. It is then the second part's source.
        has_separate_up: bool,
        /// Whether each result is its own gate, as in an MLP that has no gate projection.
        gates_itself: bool,
        gate: Gate,
        adds: bool,
        scale: f32,
        /// The remaining fields are those of a [`Plan`]. A team has `2^team_bits` lanes.
        team_bits: usize,
        shares: usize,
        steps: usize,
        stages: usize,
        input_stride: usize,
        sums_start: usize,
        rings_start: usize,
    }
}

static MATVEC: Kernel =
    Kernel { name: "matvec", declarations, files: &[DEQUANTIZERS, source!("spans.cuh"), source!("matvec.cu")] };

/// A group that the kernel can read, and where its results go.
#[derive(Clone, Copy)]
struct Target<'a> {
    group: &'a Group,
    packing: Packing,
    out: &'a Rows,
}

/// The work of one launch, or of several if it has too many columns for one.
#[derive(Clone, Copy)]
struct Job<'a> {
    x: &'a FusedInput,
    targets: &'a [Target<'a>],
    slots: &'a Slots,
    weights: Option<&'a Memory>,
    /// The gated activation, with the group of the up projections.
    gate: Option<(Gate, &'a Group)>,
    /// The activation of an MLP that has no gate projection.
    activation: Option<Gate>,
    added: Option<f32>,
    is_exact: bool,
}

impl<'a> Job<'a> {
    fn new(x: &'a FusedInput, targets: &'a [Target<'a>], slots: &'a Slots) -> Self {
        Self { x, targets, slots, weights: None, gate: None, activation: None, added: None, is_exact: false }
    }

    fn columns(&self) -> usize {
        self.targets[0].group.first.inputs()
    }

    fn has_separate_up(&self) -> bool {
        self.gate.is_some_and(|(how, _)| how.stride == 1)
    }

    fn pairs(&self, target: &Target) -> usize {
        target.group.first.outputs().div_ceil(if self.has_separate_up() { 1 } else { 2 })
    }

    /// The number of slots whose results are summed into one row.
    fn summed(&self) -> usize {
        if self.weights.is_some() { self.slots.per_token } else { 1 }
    }

    fn plan(&self, machine: Machine, tokens: usize) -> Option<Plan> {
        let parts: Vec<_> =
            self.targets.iter().map(|it| Pairs { packing: it.packing, count: self.pairs(it) }).collect();
        let shape = Shape {
            parts: &parts,
            columns: self.columns(),
            is_exact: self.is_exact,
            tokens,
            summed: self.summed(),
            repeats: self.slots.count().div_ceil(tokens * self.summed()),
            is_divisible: self.gate.is_none() && self.activation.is_none() && self.x.norm.is_none(),
        };
        shape.plan(machine)
    }

    fn program(&self, plan: &Plan, tokens: usize) -> Program {
        let first = self.targets[0].packing;
        let mut settings = vec![
            ("FORMAT", Setting::Name(first.name)),
            ("TOKENS", Setting::Number(tokens)),
            ("WARPS", Setting::Number(plan.warps)),
            ("EXACT", Setting::Number((self.is_exact && !first.is_float).into())),
        ];
        let other = self.targets.iter().find(|it| it.packing != first);
        settings.extend(other.map(|it| ("OTHER_FORMAT", Setting::Name(it.packing.name))));
        Program { kernel: &MATVEC, settings }
    }

    /// The kernel's arguments, except for the range of columns.
    fn arguments(&self, plan: &Plan, tokens: usize) -> Matvec {
        let (mut parts, mut blocks) = (<[Part; MAX_PARTS]>::default(), 0);
        for ((part, target), &own_blocks) in parts.iter_mut().zip(self.targets).zip(&plan.blocks) {
            let pairs = self.pairs(target);
            *part = Part {
                source: source_of(target.group),
                out: target.out.memory().into(),
                rows: target.group.first.outputs(),
                pairs,
                pairs_per_block: pairs / own_blocks,
                longer_blocks: pairs % own_blocks,
                first_block: blocks,
                has_other_format: target.packing != self.targets[0].packing,
            };
            blocks += own_blocks;
        }
        if let Some((_, up)) = self.gate {
            parts[1].source = source_of(up);
        }
        Matvec {
            x: self.x.operand(),
            parts,
            part_count: self.targets.len(),
            chosen: self.slots.chosen.as_ref().into(),
            weights: self.weights.into(),
            matrices: self.targets[0].group.count,
            slots: self.slots.count(),
            slots_per_block: tokens * self.summed(),
            slots_per_input: if self.x.rows.width == self.columns() { self.slots.per_token } else { 1 },
            columns: self.columns(),
            is_gated: self.gate.is_some(),
            has_separate_up: self.has_separate_up(),
            gates_itself: self.activation.is_some(),
            gate: self.gate.map(|(how, _)| how).or(self.activation).unwrap_or_default(),
            scale: self.added.unwrap_or(1.0),
            team_bits: plan.team.ilog2() as usize,
            shares: plan.shares,
            steps: plan.steps,
            stages: plan.stages,
            input_stride: plan.input_stride,
            sums_start: plan.sums_start,
            rings_start: plan.rings_start,
            ..Matvec::default()
        }
    }
}

fn source_of(group: &Group) -> Source {
    let stack = &group.stacks[0];
    Source {
        first: stack.layouts[0],
        table: (&stack.table).into(),
        planes: stack.pointers(),
        added: (&group.added).into(),
    }
}

/// Whether `next` can share a launch with `targets`. A program has at most two formats, whose spans must have one
/// length.
fn can_join(targets: &[Target], next: &Target) -> bool {
    let first = targets[0].packing;
    let other = targets.iter().map(|it| it.packing).find(|&it| it != first).unwrap_or(next.packing);
    targets.len() < MAX_PARTS && span(first) == span(next.packing) && [first, other].contains(&next.packing)
}

impl Cuda {
    pub(super) fn matvec_product(&self, product: &Product, to: Destination) -> Result<bool> {
        self.matvec_into(product, to, false)
    }

    /// Computes a router's logits, without quantizing the activations.
    pub(super) fn matvec_logits(&self, router: &Product) -> Result<Option<Rows>> {
        if router.slots.tokens > MAX_TOKENS {
            return Ok(None);
        }
        let rows = self.portable.rows(router.slots.tokens, router.width())?;
        Ok(self.matvec_into(router, Destination { rows: &rows, added: None }, true)?.then_some(rows))
    }

    fn matvec_into(&self, product: &Product, to: Destination, is_exact: bool) -> Result<bool> {
        let Product { x, group, slots, weights, .. } = product;
        let Some(packing) = self.readable(group, slots) else { return Ok(false) };
        let targets = [Target { group, packing, out: to.rows }];
        self.run_jobs(&[Job { weights: weights.as_ref(), added: to.added, is_exact, ..Job::new(x, &targets, slots) }])
    }

    pub(super) fn matvec_projections(&self, x: &FusedInput, groups: &[Arc<Group>]) -> Result<Option<Vec<Rows>>> {
        let groups: Vec<_> = groups.iter().map(|group| &**group).collect();
        self.matvec_each(x, &groups, &Slots::round_robin(x.rows.tokens, 1))
    }

    fn matvec_each(&self, x: &FusedInput, groups: &[&Group], slots: &Slots) -> Result<Option<Vec<Rows>>> {
        let packings: Option<Vec<_>> = groups.iter().map(|group| self.readable(group, slots)).collect();
        let Some(packings) = packings else { return Ok(None) };
        let rows = |group: &&Group| self.portable.rows(slots.tokens, slots.per_token * group.first.outputs());
        let outputs = groups.iter().map(rows).collect::<Result<Vec<_>>>()?;
        let mut launches: Vec<Vec<Target>> = Vec::new();
        for ((&group, packing), out) in groups.iter().zip(packings).zip(&outputs) {
            let target = Target { group, packing, out };
            match launches.iter_mut().find(|targets| can_join(targets, &target)) {
                Some(targets) => targets.push(target),
                None => launches.push(vec![target]),
            }
        }
        let jobs: Vec<_> = launches.iter().map(|targets| Job::new(x, targets, slots)).collect();
        Ok(self.run_jobs(&jobs)?.then_some(outputs))
    }

    pub(super) fn matvec_gated(&self, gated: &GatedProduct) -> Result<Option<Rows>> {
        let &GatedProduct { x, gate, up, how, slots } = gated;
        let (Some(packing), Some(of_up)) = (self.readable(gate, slots), self.readable(up, slots)) else {
            return Ok(None);
        };
        if packing != of_up {
            let both = self.matvec_each(x, &[gate, up], slots)?;
            return both.map(|both| self.portable.gated_activation(&both[0], &both[1], how)).transpose();
        }
        let out = self.portable.rows(slots.tokens, slots.per_token * gate.first.outputs() / how.stride)?;
        let targets = [Target { group: gate, packing, out: &out }];
        let mut job = Job::new(x, &targets, slots);
        if std::ptr::eq(gate, up) && how.stride == 1 {
            job.activation = Some(how);
        } else {
            job.gate = Some((how, up));
        }
        Ok(self.run_jobs(&[job])?.then_some(out))
    }

    /// The group's packing, if the kernel can read it. Many tokens and transposed matrices give `None` without a
    /// report, since they are another kernel's work.
    fn readable(&self, group: &Group, slots: &Slots) -> Option<Packing> {
        if !(1..=MAX_TOKENS).contains(&slots.tokens) || group.first.transposed {
            return None;
        }
        Packing::of(group).inspect_err(|reason| self.decline_group(group, reason)).ok()
    }

    fn decline_group(&self, group: &Group, reason: &str) {
        let matrix = &group.first.matrix;
        self.decline(&MATVEC, || format!("{} with {} columns: {reason}", matrix.format(), matrix.columns()));
    }

    /// Runs all of the jobs, which share one input, or returns false and runs none.
    fn run_jobs(&self, jobs: &[Job]) -> Result<bool> {
        let mut plans = Vec::new();
        for job in jobs {
            if job.summed() > MAX_SUMMED {
                self.decline_group(job.targets[0].group, &format!("a token has more than {MAX_SUMMED} experts"));
                return Ok(false);
            }
            match self.plan_job(job) {
                Some(plan) if self.may_run(&plan.0) => plans.push(plan),
                Some(_) => return Ok(false),
                // A fused norm needs a whole row in shared memory. Once it has run alone, the columns can be divided.
                None if job.x.norm.is_some() => {
                    let x = &FusedInput::from(self.apply_norm(job.x)?);
                    return self.run_jobs(&jobs.iter().map(|&job| Job { x, ..job }).collect::<Vec<_>>());
                }
                None => {
                    self.decline_group(job.targets[0].group, "its inputs do not fit in shared memory");
                    return Ok(false);
                }
            }
        }
        for (job, (program, plan, tokens)) in jobs.iter().zip(plans) {
            let (mut arguments, across) = (job.arguments(&plan, tokens), plan.blocks.iter().sum());
            let down = arguments.slots.div_ceil(arguments.slots_per_block);
            let grid = Grid { blocks: [across, down, 1], threads: plan.warps * LANES, shared_bytes: plan.shared_bytes };
            for first in (0..job.columns()).step_by(plan.columns_per_launch) {
                let end = job.columns().min(first + plan.columns_per_launch);
                (arguments.first_column, arguments.end_column) = (first, end);
                arguments.spans = (end - first).div_ceil(span(job.targets[0].packing));
                arguments.adds = job.added.is_some() || first > 0;
                self.launch(program.clone(), grid, &arguments)?;
            }
        }
        Ok(true)
    }

    /// The job's program and plan, and the number of tokens that share a block's weights. Returns `None` if its inputs
    /// do not fit in shared memory.
    fn plan_job(&self, job: &Job) -> Option<(Program, Plan, usize)> {
        let (device, group) = (self.stream().device, job.targets[0].group);
        assert!(job.x.norm.is_none() || job.weights.is_none(), "what experts sum is never normed");
        let machine = Machine { multiprocessors: device.multiprocessors, shared_bytes: device.shared_bytes };
        let shares_weights = job.slots.tokens > 1 && job.slots.chosen.is_none() && group.count == 1;
        let choices = if shares_weights { &[TOKENS_AT_ONCE, 1][..] } else { &[1] };
        let (plan, tokens) = choices.iter().find_map(|&tokens| Some((job.plan(machine, tokens)?, tokens)))?;
        Some((job.program(&plan, tokens), plan, tokens))
    }
}

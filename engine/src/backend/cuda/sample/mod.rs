//! Sampling on the device, so that a step sends back a few words instead of its logits.

mod marks;
pub mod probe;

use std::time::Duration;

use marks::Changes;
pub use marks::PenaltyTable;

use super::pointer::{Element, In, Out};
use super::program::{Kernel, source};
use super::{Cuda, Grid, Rows};
use crate::backend::Result;
use crate::backend::sampling::{self, Choice, Logprobs, Sampled, SamplingParams, Scored, TokenMask};
use crate::backend::shaders::Driver;
use crate::backend::shaders::abi::{Field, arguments};

arguments! {
    const THREADS = 1024;
    /// The number of tokens in a slice of the vocabulary, which one block takes.
    const SLICE = 4 * THREADS;
    /// The size of the record that the kernels keep for each slice.
    const SLICE_BYTES = 48;
    /// The number of tokens in a group, for which one maximum is kept.
    const GROUP = 32;
    /// The largest top-k whose tokens are sorted.
    const FEW = 256;
    const ID_BITS = 20;
    const TOP_LOGPROBS = sampling::TOP_LOGPROBS;
    const NO_TOKEN = u32::MAX as usize;
    /// A token's mark is its entry in the penalty table: these two flags, and below them its count in the reply.
    const SUPPRESSED = 1 << 31;
    const IN_WINDOW = 1 << 30;
    /// The most marks that one sample can change: one token enters the penalty window, and one leaves it.
    const CHANGES = 2;
    ---
    /// Everything that may change from one token to the next. It reaches the kernels through device memory.
    struct SampleRequest {
        /// `point` and `top_p` are in units of 2⁻⁶⁴.
        point: u64,
        top_p: u64,
        has_top_p: bool,
        row: usize,
        /// The marks that the first kernel must still write to the table.
        changed_tokens: [usize; CHANGES],
        changed_marks: [usize; CHANGES],
        forced: usize,
        wants_logprobs: bool,
        repeat_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
        temperature: f32,
        top_k: usize,
        /// The logarithm of min-p.
        least_exponent: f32,
        exclude_top: bool,
        xtc_threshold: f32,
    }

    struct Answer {
        not_finite: usize,
        token: usize,
        logit: f32,
        /// The softmax's denominator, `Σ exp(logit - highest logit)`.
        powers: f32,
        best_ids: [usize; TOP_LOGPROBS],
        best_logits: [f32; TOP_LOGPROBS],
    }

    struct Sample {
        logits: In<f32>,
        vocabulary: usize,
        request: In<SampleRequest>,
        /// A mark for each token, or null if none is penalized.
        marks: Out<u32>,
        /// A bit for each token that a grammar allows, or null if all are allowed.
        allowed: In<u32>,
        slices: Out<u8>,
        /// The highest logit and the highest penalized score of each group, as sortable keys.
        best_logits: Out<u32>,
        best_scores: Out<u32>,
        /// These four are null unless the tokens are binned. Each slice has its own part of the last two.
        bin_counts: Out<u32>,
        bin_weights: Out<u64>,
        bin_ends: Out<u32>,
        binned: Out<u64>,
        answer: Out<Answer>,
    }
}

impl Element for SampleRequest {
    const C_TYPE: &str = "SampleRequest";
}

impl Element for Answer {
    const C_TYPE: &str = "Answer";
}

const ANSWER_WORDS: usize = 4 + 2 * TOP_LOGPROBS;

macro_rules! kernel {
    ($name:literal: $($file:literal),*) => {
        Kernel {
            name: $name,
            declarations,
            files: &[source!("keys.cuh"), source!("sample/ranking.cuh"), source!("sample/logits.cuh"), $(source!($file)),*],
        }
    };
}

static SURVEY: Kernel = kernel!("sample_survey": "sample/survey.cu");
static AMONG_FEW: Kernel = kernel!("sample_among_few": "sample/answer.cuh", "sample/among_few.cu");
static BIN: Kernel = kernel!("sample_bin": "sample/bins.cuh", "sample/bin.cu");
static AMONG_BINS: Kernel =
    kernel!("sample_among_bins": "sample/answer.cuh", "sample/bins.cuh", "sample/among_bins.cu");
static WEIGH: Kernel = kernel!("sample_weigh": "sample/weigh.cu");
static WEIGH_REST: Kernel = kernel!("sample_weigh_rest": "sample/weigh_rest.cu");
static BY_ID: Kernel = kernel!("sample_by_id": "sample/answer.cuh", "sample/by_id.cu");

/// How many tokens pass top-k. Greedy is top-k of one.
fn top_k(rules: &SamplingParams, vocabulary: usize) -> Option<usize> {
    if rules.temperature == 0.0 { Some(1) } else { rules.top_k_among(vocabulary) }
}

/// The kernels to launch, which are the same for all tokens of a reply. The last has two blocks, and the others one for
/// each slice.
///
/// A few candidates are sorted. Many are put in bins by weight, so that a cut is sought in only one bin. Without top-k
/// and top-p they need no order but that of their ids.
fn kernels(rules: &SamplingParams, vocabulary: usize) -> Vec<&'static Kernel> {
    match top_k(rules, vocabulary) {
        Some(..=FEW) => vec![&SURVEY, &AMONG_FEW],
        None if rules.top_p == 1.0 && rules.xtc_probability == 0.0 => vec![&SURVEY, &WEIGH, &BY_ID],
        None if rules.top_p == 1.0 => vec![&SURVEY, &WEIGH, &WEIGH_REST, &BY_ID],
        _ => vec![&SURVEY, &BIN, &AMONG_BINS],
    }
}

impl Cuda {
    /// Returns `None` to leave sampling to the host, if a kernel may not run or the vocabulary is too large.
    pub(super) fn sample_on_device(
        &self,
        logits: &Rows,
        row: usize,
        request: &sampling::SampleRequest,
    ) -> Result<Option<Sampled>> {
        assert!(row < logits.tokens, "the row is one of the logits");
        let vocabulary = logits.width;
        let kernels = kernels(&request.rules, vocabulary);
        if vocabulary > 1 << ID_BITS || !kernels.iter().all(|&kernel| self.may_run(&kernel.program())) {
            return Ok(None);
        }
        // The table is put back once the device is known to have entered the changes.
        let has_marks = request.rules.has_penalties() || !request.seen.is_empty();
        let (seen, changes) = has_marks.then(|| self.marks_for(request.seen, vocabulary)).transpose()?.unzip();
        let input = self.input(&SampleRequest::new(request, row, changes.unwrap_or_default(), vocabulary).words()?)?;
        let words = |mask: &TokenMask| (0..vocabulary.div_ceil(32)).map(|index| mask.word(index)).collect::<Vec<_>>();
        let allowed = request.allowed.map(|mask| self.input(&words(mask))).transpose()?;

        let (count, scratch) = (vocabulary.div_ceil(SLICE), |bytes| self.portable.scratch(bytes));
        let (slices, answer) = (scratch(count * SLICE_BYTES)?, scratch(4 * ANSWER_WORDS)?);
        let [best_logits, best_scores] = [(); 2].map(|()| scratch(4 * vocabulary.div_ceil(GROUP)));
        let (best_logits, best_scores) = (best_logits?, best_scores?);
        let bin_sizes = [4 * THREADS, 8 * THREADS, 4 * count * THREADS, 8 * count * SLICE];
        let bins =
            bin_sizes.into_iter().filter(|_| kernels.contains(&&BIN)).map(scratch).collect::<Result<Vec<_>>>()?;
        let sample = Sample {
            logits: logits.memory().into(),
            vocabulary,
            request: (&input).into(),
            marks: seen.as_ref().map(|seen| &seen.table).into(),
            allowed: allowed.as_ref().into(),
            slices: (&slices).into(),
            best_logits: (&best_logits).into(),
            best_scores: (&best_scores).into(),
            bin_counts: bins.first().into(),
            bin_weights: bins.get(1).into(),
            bin_ends: bins.get(2).into(),
            binned: bins.get(3).into(),
            answer: (&answer).into(),
        };
        for (place, &kernel) in kernels.iter().enumerate() {
            let blocks = [if place + 1 < kernels.len() { count } else { 2 }, 1, 1];
            self.launch(kernel.program(), Grid { blocks, threads: THREADS, shared_bytes: 0 }, &sample)?;
        }
        // The input buffers are released before the wait, so that the next token reuses them and the launches stay one
        // graph.
        drop((input, allowed));
        self.portable.wait()?;
        let mut words = [0; ANSWER_WORDS];
        self.stream().read(&answer.buffer, 0, bytemuck::cast_slice_mut(&mut words))?;
        if seen.is_some() {
            self.seen.replace(seen);
        }
        Ok(Some(sampled(words, request.wants_logprobs, vocabulary)))
    }
}

impl SampleRequest {
    fn new(request: &sampling::SampleRequest, row: usize, changes: Changes, vocabulary: usize) -> Self {
        let SamplingParams {
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            temperature,
            top_p,
            min_p,
            xtc_threshold,
            ..
        } = request.rules;
        let fixed = |share: f64| (share * 2f64.powi(64)) as u64;
        let token = |token: Option<u32>| token.map_or(NO_TOKEN, |token| token as usize);
        Self {
            point: fixed(request.point),
            top_p: fixed(top_p.into()),
            has_top_p: top_p < 1.0,
            row,
            changed_tokens: changes.map(|change| token(change.map(|it| it.token))),
            changed_marks: changes.map(|change| change.map_or(0, |it| marks::mark(&it) as usize)),
            forced: token(request.forced),
            wants_logprobs: request.wants_logprobs,
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            temperature,
            top_k: top_k(&request.rules, vocabulary).unwrap_or(vocabulary),
            least_exponent: min_p.ln(),
            exclude_top: request.exclude_top,
            xtc_threshold,
        }
    }
}

/// Reads the result from the words of an [`Answer`].
fn sampled(words: [u32; ANSWER_WORDS], wants_logprobs: bool, vocabulary: usize) -> Sampled {
    let [not_finite, token, logit, powers, best @ ..] = words;
    if not_finite > 0 {
        return Sampled::NotFinite(not_finite as usize);
    }
    let logprobs = wants_logprobs.then(|| {
        let (ids, logits) = best.split_at(TOP_LOGPROBS);
        let best = ids.iter().zip(logits).take(vocabulary);
        let best: Vec<_> = best.map(|(&id, &logit)| Scored { id, score: f32::from_bits(logit) }).collect();
        let log_total = f64::from(best[0].score) + f64::from(f32::from_bits(powers)).ln();
        Logprobs { logit: f32::from_bits(logit), log_total, best }
    });
    Sampled::Token(Choice { token, logprobs, host_time: Duration::ZERO })
}

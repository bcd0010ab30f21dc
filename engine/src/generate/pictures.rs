//! Gets the embeddings of a prompt's views: from the recent ones that are kept, or else from the vision tower, which is
//! loaded for the first picture.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use sconce_protocol::{Code, Diagnostic, LoadReport, Stage, format_bytes};

use super::prefill;
use crate::job::{Abort, Job};
use crate::load::Sight;
use crate::model::vision::{Encoded, Reached, Tower};
use crate::model::{Embeddings, MemoryGauge, Network, Segment, Sequence};
use crate::picture::{self, Canvas};
use crate::text::PromptView;

/// The limit on the embeddings that are kept for edits and trims. It also bounds how far the tower runs ahead of the
/// decoder. The latest view is kept whatever its size.
const KEPT_BYTES: usize = 256 << 20;

/// A loaded model's vision tower, and its latest outputs.
pub struct PictureEncoder {
    sight: Sight,
    /// How the model runs, which the tower follows.
    report: LoadReport,
    gauge: Option<MemoryGauge>,
    /// The size of the model's mapped weights that must stay in memory.
    resident_bytes: u64,
    tower: Option<Tower>,
    kept: KeptEmbeddings,
    /// The source of the view that the tower began last, and how far it came. Enter cancels reading ahead, and the reply
    /// then goes on from there.
    unfinished: ([u8; 32], RefCell<Reached>),
}

impl PictureEncoder {
    pub fn new(sight: Sight, report: LoadReport, gauge: Option<MemoryGauge>, resident_bytes: u64) -> Self {
        let kept = KeptEmbeddings::new(KEPT_BYTES);
        Self { sight, report, gauge, resident_bytes, tower: None, kept, unfinished: Default::default() }
    }

    /// Makes sure that the first of `views` is kept, and as many of the next ones as there is room for.
    fn encode(&mut self, views: &[PromptView], network: &Network, job: &mut Job<'_>) -> Result<(), Abort> {
        let bytes_of_row = 4 * network.spec.hidden * (1 + self.sight.tower.spec.deepstack.len());
        let (mut sources, mut missing, mut bytes) = (HashSet::new(), Vec::new(), 0);
        for view in views.iter().filter(|view| sources.insert(view.blank.source)) {
            let is_first = bytes == 0;
            bytes += view.span.len() * bytes_of_row;
            if bytes > self.kept.limit && !is_first {
                break;
            }
            // Looking a view up makes it the latest, so the new ones do not displace it.
            if self.kept.get(&view.blank.source).is_none() {
                missing.push(view);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }

        job.progress(Stage::ReadingPictures, 0, 0);
        let mut done = 0;
        for views in missing.chunk_by(|a, b| a.picture == b.picture) {
            job.unless_cancelled()?;
            self.require_memory(views, bytes_of_row)?;
            let mut canvas = Canvas::new(picture::decode(views[0].picture.bytes())?);
            let tower = match &mut self.tower {
                Some(tower) => tower,
                unloaded => unloaded.insert(self.sight.tower.load(&network.backend, &self.report, job)?),
            };
            job.report_all(self.sight.note.take());
            for view in views {
                job.unless_cancelled()?;
                let picture::View { width, height, pixels } = self.sight.processor.view(&mut canvas, &view.crop);
                let control = job.control;
                let mut progress =
                    |block, blocks| job.progress(Stage::ReadingPictures, done * blocks + block, missing.len() * blocks);
                if self.unfinished.0 != view.blank.source {
                    self.unfinished = (view.blank.source, RefCell::default());
                }
                let encoded = tower
                    .encode(&pixels, (width, height), &self.unfinished.1, &mut progress, &|| control.is_cancelled());
                if !matches!(encoded, Err(Abort::Cancelled)) {
                    self.unfinished = Default::default();
                }
                let Encoded { rows, deepstack, warnings } = encoded?;
                job.report_all(warnings);
                self.kept.insert(Embeddings { rows, deepstack, ..view.blank.clone() });
                done += 1;
            }
        }
        Ok(())
    }

    /// Fails unless there is memory to decode one picture and encode these `views` of it, and to load the tower.
    fn require_memory(&self, views: &[&PromptView], bytes_of_row: usize) -> Result<(), Diagnostic> {
        let Some(available) = self.gauge.and_then(|gauge| gauge()) else { return Ok(()) };
        let tower = &self.sight.tower;
        let header = picture::probe(views[0].picture.bytes())?;
        // A picture is held twice while it is turned, blended or resized.
        let decoded = 8 * u64::from(header.width) * u64::from(header.height);
        let sizes = views.iter().map(|view| view.crop.size);
        let working = sizes.map(|it| tower.working_bytes(it.width as usize, it.height as usize)).max().unwrap_or(0);
        let outputs: usize = views.iter().map(|view| view.span.len() * bytes_of_row).sum();
        let work = decoded + working + outputs as u64;
        // The gauge counts mapped weights as free, so the model's own have to be counted again.
        let model = self.resident_bytes + tower.weights_bytes();
        if model + work <= available {
            return Ok(());
        }
        let message = format!(
            "Reading the picture needs {} (the model {}, its vision tower {}, and {} to work in), and {} is free.",
            format_bytes(model + work),
            format_bytes(self.resident_bytes),
            format_bytes(tower.weights_bytes()),
            format_bytes(work),
            format_bytes(available),
        );
        let hint = "Close another program and try again. With most models, a low picture detail takes less.";
        Err(Diagnostic::new(Code::MemoryShort, "memory", message, hint))
    }
}

/// The views of one prompt, with the encoder that gives their rows.
#[derive(Default)]
pub struct PromptPictures<'a> {
    /// It is absent only if there are no views.
    encoder: Option<&'a mut PictureEncoder>,
    views: &'a [PromptView],
}

impl<'a> PromptPictures<'a> {
    pub fn new(encoder: Option<&'a mut PictureEncoder>, views: &'a [PromptView]) -> Self {
        Self { encoder, views }
    }

    /// Runs the tower on the views from slot `first` on that need it, as far as their outputs can be kept.
    pub fn encode_from(&mut self, first: usize, network: &Network, job: &mut Job<'_>) -> Result<(), Abort> {
        let views = &self.views[self.views.partition_point(|view| view.span.start < first)..];
        self.encoder.as_mut().map_or(Ok(()), |encoder| encoder.encode(views, network, job))
    }

    /// Runs one step of the prompt. If `segment` is one of its views, that gets its rows first.
    pub fn step(
        &mut self,
        sequence: &mut Sequence,
        segment: Segment<'_>,
        outputs: usize,
        job: &mut Job<'_>,
    ) -> Result<(), Abort> {
        let mut filled = None;
        if let Segment::Embeddings(blank) = segment {
            if self.kept(blank).is_none() {
                self.encode_from(sequence.tokens().len(), sequence.network(), job)?;
            }
            filled = self.kept(blank);
        }
        prefill::step(sequence, filled.as_deref().map_or(segment, Segment::Embeddings), outputs, job)
    }

    fn kept(&mut self, blank: &Embeddings) -> Option<Arc<Embeddings>> {
        self.encoder.as_mut()?.kept.get(&blank.source)
    }
}

/// The most recently used embeddings, up to a `limit` in bytes.
struct KeptEmbeddings {
    limit: usize,
    /// The least recently used come first.
    entries: VecDeque<Arc<Embeddings>>,
}

impl KeptEmbeddings {
    fn new(limit: usize) -> Self {
        Self { limit, entries: VecDeque::new() }
    }

    fn get(&mut self, source: &[u8; 32]) -> Option<Arc<Embeddings>> {
        let entry = self.entries.remove(self.entries.iter().position(|entry| entry.source == *source)?)?;
        self.entries.push_back(entry.clone());
        Some(entry)
    }

    fn insert(&mut self, embeddings: Embeddings) {
        let bytes = |entry: &Embeddings| 4 * entry.rows.len() * (1 + entry.deepstack.len());
        let mut total = bytes(&embeddings) + self.entries.iter().map(|entry| bytes(entry)).sum::<usize>();
        while total > self.limit
            && let Some(oldest) = self.entries.pop_front()
        {
            total -= bytes(&oldest);
        }
        self.entries.push_back(Arc::new(embeddings));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_embeddings_make_room() {
        let entry = |id, values| {
            let rows = vec![0.0; values];
            Embeddings { deepstack: vec![rows.clone()], rows, tokens: Vec::new(), grid: None, source: [id; 32] }
        };
        let ids = |kept: &KeptEmbeddings| kept.entries.iter().map(|entry| entry.source[0]).collect::<Vec<_>>();
        let mut kept = KeptEmbeddings::new(240);
        (1..=3).for_each(|id| kept.insert(entry(id, 10)));
        assert!(kept.get(&[1; 32]).is_some());
        kept.insert(entry(4, 10));
        assert_eq!(ids(&kept), [3, 1, 4]);
        kept.insert(entry(5, 1000));
        assert_eq!(ids(&kept), [5]);
    }
}

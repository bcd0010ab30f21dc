//! Returns every logit of a prompt, so that `sconce doctor` can compare two back ends.

use sconce_protocol::{Event, Message, ReplyOptions};

use super::load::whole_prompt;
use super::{Engine, Loaded};
use crate::generate::{PromptPictures, logits, prefill};
use crate::job::{Abort, Control, Job, invalid};
use crate::model::Segment;

impl Engine {
    /// Internal: reads the prompt of `messages`, and returns a row of logits for each of its tokens. The prompt's end
    /// is read in steps of the sizes in `last_steps`, and all before it as a prompt is. Returns `None` after an error,
    /// which has been emitted.
    #[doc(hidden)]
    pub fn logits(
        &mut self,
        messages: &[Message],
        last_steps: &[usize],
        mut emit: impl FnMut(Event),
    ) -> Option<Vec<Vec<f32>>> {
        let mut job = Job { control: &Control::default(), emit: &mut emit };
        let result = match &mut self.loaded {
            Some(loaded) => {
                let result = read(loaded, messages, last_steps, &mut job);
                job.report_all(loaded.sequence.network().backend.new_fallbacks());
                result
            }
            None => Err(invalid("model", "No model is loaded.", "Load a model first.")),
        };
        if let Err(Abort::Failed(diagnostics)) = &result {
            job.report_all(diagnostics.iter().cloned());
        }
        result.ok()
    }
}

fn read(
    loaded: &mut Loaded,
    messages: &[Message],
    last_steps: &[usize],
    job: &mut Job<'_>,
) -> Result<Vec<Vec<f32>>, Abort> {
    let prompt = whole_prompt(loaded.chat()?, messages, &ReplyOptions::default(), job)?;
    let network = loaded.sequence.network().clone();
    let Some(mut start) = prompt.tokens.len().checked_sub(last_steps.iter().sum()) else {
        return Err(invalid("steps", "The steps have more tokens than the prompt.", "Give a longer prompt."));
    };
    let mut steps = prefill::steps(&prompt.segments(start), 0, 0, network.chunk);
    for &size in last_steps {
        steps.push(Segment::Tokens(&prompt.tokens[start..start + size]));
        start += size;
    }

    let sequence = &mut loaded.sequence;
    sequence.rewind(0);
    let mut pictures = PromptPictures::new(loaded.picture_encoder.as_mut(), &prompt.views);
    let mut rows = Vec::new();
    for step in steps {
        let count = step.tokens().len();
        pictures.step(sequence, step, count, job)?;
        rows.extend(logits::finite(sequence, 0..count)?.chunks(network.spec.vocabulary).map(<[f32]>::to_vec));
    }
    Ok(rows)
}

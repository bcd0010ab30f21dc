//! The rule that marks where the model's view of the conversation begins.

use sconce_session::{Id, View};

use super::Transcript;
use crate::text::{Sheet, Span, fit};
use crate::theme::{ColorRole, Theme};

/// Why the model does not read the turns above the rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Boundary {
    Summarized,
    Dropped,
}

impl Boundary {
    pub(super) fn lay_out(self, sheet: &mut Sheet, theme: &Theme) {
        let words = match self {
            Self::Summarized => " the model's view begins here, after a summary · /compact show ",
            Self::Dropped => " the model's view begins here ",
        };
        let (words, border) = (Span::new(words, theme.style(ColorRole::Muted)), theme.style(ColorRole::Border));
        let rest = Span::new("╌".repeat(sheet.width.saturating_sub(words.width() + 2)), border);
        sheet.blank();
        sheet.push(fit(&[Span::new("╌╌", border), words, rest], sheet.width));
    }
}

impl Transcript {
    /// The last reply that has read a prompt, and the first turn that it saw, if older ones were dropped for it.
    pub fn last_dropping(&self) -> Option<(Id, Id)> {
        let mut replies = self.conversation.backwards().filter_map(|turn| Some((turn.id, turn.reply.as_ref()?)));
        let (id, reply) = replies.find(|(_, reply)| reply.usage.prompt_tokens > 0)?;
        Some((id, reply.first_seen?))
    }

    /// Puts the rule under the last turn that the model does not read.
    pub fn mark_view(&mut self) {
        let path = self.conversation.path();
        let covered = View::covered(&path);
        let first_seen = self.last_dropping().and_then(|(_, first)| path.iter().position(|turn| turn.id == first));
        let (unseen, boundary) = match first_seen {
            Some(first) if first >= covered => (first, Boundary::Dropped),
            _ => (covered, Boundary::Summarized),
        };
        self.boundary = path[..unseen].last().map(|turn| (turn.id, boundary));
    }
}

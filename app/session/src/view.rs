//! What the model is shown of a conversation: a summary stands in for the turns that it covers, unless they are pinned.

use sconce_protocol::{Message, Role};

use crate::{Id, NamedPicture, Turn};

/// The question that a summary answers. As an exchange, a summary suits every chat template, and the text of an
/// attached file never gains the authority of a system prompt through it.
const SUMMARY_QUESTION: &str = "Summarize our conversation so far.";

#[derive(Debug, Default)]
pub struct View {
    pub messages: Vec<Message>,
    /// The turn behind each message. A summary's two messages have none.
    pub turns: Vec<Option<Id>>,
    /// The indices of the messages that are never dropped: the pinned ones and the summary's.
    pub pinned: Vec<usize>,
    pub pictures: Vec<NamedPicture>,
}

impl View {
    /// The view of `path`, oldest turn first, for a reply to its last turn or within it.
    pub fn of(path: &[&Turn]) -> Self {
        let earlier = &path[..path.len().saturating_sub(1)];
        let (covered, rest) = path.split_at(Self::covered(earlier));
        let mut view = Self::summarizing(covered, covered.last().and_then(|turn| turn.summary.as_deref()));
        rest.iter().for_each(|turn| view.push(turn));
        view
    }

    /// How many of the first turns of `path` its newest summary covers.
    pub fn covered(path: &[&Turn]) -> usize {
        path.iter().rposition(|turn| turn.summary.is_some()).map_or(0, |last| last + 1)
    }

    /// The pinned exchanges of `covered`, and then `summary` in the place of the others.
    pub(crate) fn summarizing(covered: &[&Turn], summary: Option<&str>) -> Self {
        let mut view = Self::default();
        let pinned = exchanges(covered).filter(|exchange| exchange[0].pinned || !exchange[0].is_user());
        pinned.flatten().for_each(|turn| view.push(turn));
        if let Some(summary) = summary {
            view.pinned.push(view.messages.len());
            view.messages.extend([Message::new(Role::User, SUMMARY_QUESTION), Message::new(Role::Assistant, summary)]);
            view.turns.extend([None, None]);
        }
        view
    }

    pub(crate) fn push(&mut self, turn: &Turn) {
        if turn.pinned {
            self.pinned.push(self.messages.len());
        }
        for message in turn.to_messages() {
            self.messages.push(message);
            self.turns.push(Some(turn.id));
        }
        for attachment in &turn.attachments {
            if let Some(picture) = &attachment.picture {
                let is_lost = picture.file().is_none();
                self.pictures.push(NamedPicture { name: attachment.name.clone(), turn: Some(turn.id), is_lost });
            }
        }
    }
}

/// Cuts a path into exchanges: what the user said, and what was answered.
pub(crate) fn exchanges<'a>(path: &'a [&'a Turn]) -> impl DoubleEndedIterator<Item = &'a [&'a Turn]> {
    path.chunk_by(|_, next| !next.is_user())
}

//! Plans the requests in which a model summarizes the older turns of a conversation.
//!
//! A request is the start of the conversation with one more message, so the KV cache already holds nearly all of it.
//! What does not fit in one request is summarized in rounds, each of which builds on the last summary.

use sconce_protocol::{Message, Role, Sampling, ToolChoice};

use crate::picture::replace_with_words;
use crate::view::exchanges;
use crate::{Attachment, BYTES_PER_TOKEN, Conversation, Id, ReplyRequest, Round, Settings, Turn, View};

/// The context that is assumed of a server that does not name its own.
const USUAL_CONTEXT: usize = 4096;
/// A text that is shorter than this is not halved any further.
const SHORTEST_PIECE: usize = 256;
/// The most bytes of a message that the request repeats.
const LONGEST_QUOTE: usize = 300;
/// A summary replaces the pictures of its turns too, so only its words are left of them.
const KEEP_PICTURES: &str = "Say briefly what each picture that you can see shows, with any text in it that matters. ";

#[derive(Debug)]
pub struct Compaction {
    /// The turns that the summary will cover, from the conversation's first on.
    turns: Vec<Id>,
    /// How many of `turns` the summary so far covers.
    covered: usize,
    summary: Option<String>,
    /// The most exchanges in a round.
    batch: usize,
    /// The text of the next exchange, last piece first, if it does not fit in one round.
    pieces: Vec<String>,
    context: usize,
    /// The names of the pictures in exchanges that were summarized as text, since they did not fit in one round.
    unseen: Vec<String>,
}

impl Compaction {
    /// Plans to summarize all but the latest exchanges, or returns `None` if there is nothing new to summarize. If
    /// `is_answering`, the last exchange is the one that the room is made for.
    pub fn plan(conversation: &Conversation, context: usize, is_answering: bool) -> Option<Self> {
        let context = if context == 0 { USUAL_CONTEXT } else { context };
        let path = conversation.path();
        let current = if is_answering { exchanges(&path).next_back()? } else { &[] };
        let covered = View::covered(&path[..path.len() - current.len()]);
        let mut open: Vec<_> = exchanges(&path[covered..path.len() - current.len()]).collect();
        let least = open.iter().position(|exchange| !exchange[0].pinned)? + 1;

        // What stays word for word takes about a fifth of the context.
        let mut room = (context * BYTES_PER_TOKEN / 5).saturating_sub(bytes(current));
        let uncovered = open.len();
        while open.len() > least
            && let Some(left) = open.last().and_then(|last| room.checked_sub(bytes(last)))
            && (is_answering || open.len() * 2 > uncovered)
        {
            room = left;
            open.pop();
        }
        let end = covered + open.iter().map(|exchange| exchange.len()).sum::<usize>();
        Some(Self {
            turns: path[..end].iter().map(|turn| turn.id).collect(),
            covered,
            summary: path[..covered].last().and_then(|turn| turn.summary.clone()),
            batch: open.len(),
            pieces: Vec::new(),
            context,
            unseen: Vec::new(),
        })
    }

    /// The turn that will hold the summary.
    pub fn last_turn(&self) -> Id {
        self.turns[self.turns.len() - 1]
    }

    /// The summary so far.
    pub fn summary(&self) -> &str {
        self.summary.as_deref().unwrap_or_default()
    }

    /// The names of the pictures that the model was not shown for the summary, for lack of room.
    pub fn unseen_pictures(&self) -> &[String] {
        &self.unseen
    }

    /// The most tokens in a summary.
    fn max_tokens(&self) -> usize {
        (self.context / 5).clamp(32, 1024)
    }

    /// The request of the next round.
    pub fn request(&self, conversation: &Conversation, model_defaults: &Settings) -> ReplyRequest {
        let path = self.path(conversation);
        let words = self.max_tokens() / 2;
        let has_pictures = self.pieces.is_empty() && self.round(&path).iter().any(|turn| turn.pictures().count() > 0);
        let pictures = if has_pictures { KEEP_PICTURES } else { "" };
        let instruction = format!(
            "Write a summary of our whole conversation, which will replace it in your memory. First list every fact, \
             preference and rule that I gave you, with the exact names, numbers and file names, both from any earlier \
             summary and from my messages since. Then name the topics, the decisions and the open tasks in a few \
             words each. {pictures}Leave out general knowledge that you could tell me again. Use a plain list of at most \
             {words} words, and write nothing else."
        );
        let mut view;
        let lead = if let Some(piece) = self.pieces.last() {
            view = View::summarizing(&[], self.summary.as_deref());
            format!("This is the next part of our conversation:\n\n{piece}\n")
        } else {
            view = View::summarizing(&path[..self.covered], self.summary.as_deref());
            self.round(&path).iter().for_each(|turn| view.push(turn));
            reminder(self.round(&path), self.context / 2)
        };
        view.messages.push(Message::new(Role::User, format!("{lead}\n{instruction}")));

        let mut request = ReplyRequest::of_view(conversation, view, &conversation.settings(model_defaults));
        let options = &mut request.options;
        // What was chosen for replies, such as a high temperature or a stop string, would spoil a summary.
        let seed = options.sampling.seed;
        options.sampling = Sampling::default();
        (options.sampling.temperature, options.sampling.seed) = (Some(0.2), seed);
        (options.stop, options.loop_guard, options.schema) = (Vec::new(), None, None);
        options.max_tokens = Some(self.max_tokens());
        // Tools that the caller adds keep the prompt as the KV cache has it, and are not to be called.
        options.tool_choice = ToolChoice::None;
        // A budget ends reasoning without changing the prompt, as turning it off would.
        options.think_budget = Some(0);
        // Without pins, any lack of room ends the request, so that the round can shrink.
        (options.keep_all, options.pinned) = (true, Vec::new());
        request
    }

    /// Makes the next round smaller, because it did not fit. Returns whether it could.
    pub fn shrink(&mut self, conversation: &Conversation) -> bool {
        let path = self.path(conversation);
        let taken = exchanges(self.round(&path)).count();
        if self.pieces.is_empty() && taken > 1 {
            self.batch = taken * 3 / 4;
            return true;
        }
        let as_text = |turn: &&Turn| {
            let mut message = turn.to_message();
            replace_with_words(&mut message);
            let rounds: String = turn.rounds.iter().map(Round::to_text).collect();
            format!("{}: {rounds}{}\n\n", message.role, message.content)
        };
        let attachments = self.round(&path).iter().flat_map(|turn| &turn.attachments);
        let pictures: Vec<_> = attachments.filter(|it| it.picture.is_some()).map(|it| it.name.clone()).collect();
        // A picture cannot be cut into pieces, so the exchange is tried without its pictures first.
        if self.pieces.is_empty() && !pictures.is_empty() {
            self.unseen.extend(pictures);
            self.pieces.push(self.round(&path).iter().map(as_text).collect());
            return true;
        }
        let text = self.pieces.pop().unwrap_or_else(|| self.round(&path).iter().map(as_text).collect());
        if text.len() < SHORTEST_PIECE {
            return false;
        }
        // At two bytes for each token of the context, a piece of prose fills about half of it.
        let size = text.len().div_ceil(text.len().div_ceil(self.context * 2).max(2));
        let (mut rest, mut pieces) = (text.as_str(), Vec::new());
        while !rest.is_empty() {
            let most = rest.ceil_char_boundary(size.min(rest.len()));
            let at_space = rest[..most].rfind(['\n', ' ']).filter(|at| most < rest.len() && *at > most / 2);
            let (piece, later) = rest.split_at(at_space.unwrap_or(most));
            pieces.push(piece.to_owned());
            rest = later;
        }
        self.pieces.extend(pieces.into_iter().rev());
        true
    }

    /// Takes the summary that a round has given, and returns whether it was the last round.
    pub fn advance(&mut self, conversation: &Conversation, summary: String) -> bool {
        self.summary = Some(summary);
        if self.pieces.pop().is_none() || self.pieces.is_empty() {
            self.covered += self.round(&self.path(conversation)).len();
            // The next exchanges may be shorter than those that made the round shrink.
            self.batch = self.batch.saturating_mul(2);
        }
        self.covered >= self.turns.len()
    }

    fn path<'a>(&self, conversation: &'a Conversation) -> Vec<&'a Turn> {
        self.turns.iter().filter_map(|id| conversation.get(*id)).collect()
    }

    /// The turns that the next round adds to the summary.
    fn round<'a>(&self, path: &'a [&'a Turn]) -> &'a [&'a Turn] {
        let rest = &path[self.covered..];
        let batch = if self.pieces.is_empty() { self.batch } else { self.batch.min(1) };
        &rest[..exchanges(rest).take(batch).map(<[_]>::len).sum()]
    }
}

/// Repeats the start of each of the user's messages, in about `room` bytes. Without it, a small model tends to copy the
/// earlier summary and to miss what the user has said since.
fn reminder(turns: &[&Turn], room: usize) -> String {
    let said: Vec<&str> = turns.iter().filter(|turn| turn.is_user()).map(|turn| turn.message.content.trim()).collect();
    let longest = (room / said.len().max(1)).min(LONGEST_QUOTE);
    let quote = |text: &str| match text.split_at(text.floor_char_boundary(longest)) {
        (start, "") => format!("- {start}\n"),
        // Half a word or number would be a wrong fact.
        (start, _) => format!("- {}…\n", start.rsplit_once(char::is_whitespace).map_or("", |(words, _)| words)),
    };
    format!("These are my messages that no summary covers yet:\n{}", said.into_iter().map(quote).collect::<String>())
}

/// The size of the turns, in which a picture counts as a text of as many tokens.
fn bytes(turns: &[&Turn]) -> usize {
    let attached = |it: &Attachment| match it.picture {
        Some(_) => it.estimated_tokens() * BYTES_PER_TOKEN,
        None => it.text.len(),
    };
    let of_turn = |turn: &&Turn| {
        let rounds = turn.rounds.iter().map(|round| round.to_text().len());
        turn.message.content.len() + turn.attachments.iter().map(attached).chain(rounds).sum::<usize>()
    };
    turns.iter().map(of_turn).sum()
}

#[cfg(test)]
mod tests {
    use sconce_protocol::Picture;

    use super::*;
    use crate::{AttachedPicture, Header};

    fn conversation(texts: &[String]) -> Conversation {
        let mut conversation = Conversation::new(Header::default());
        for (id, text) in (1..).zip(texts) {
            let role = if id % 2 == 1 { Role::User } else { Role::Assistant };
            conversation.add(Turn::new(id, conversation.header.head, Message::new(role, text)));
        }
        conversation
    }

    /// The model here reads at most `LIMIT` bytes, and its summary is the number of marks that it was shown.
    #[test]
    fn every_word_reaches_the_summary_once_however_the_turns_are_sized() {
        const LIMIT: usize = 2000;
        for sizes in [vec![40; 60], vec![3, 5000, 2, 2, 900, 900, 1, 1], vec![9000, 1]] {
            let texts: Vec<String> = sizes.iter().map(|marks| "¤ ".repeat(*marks)).collect();
            let conversation = conversation(&texts);
            let mut compaction = Compaction::plan(&conversation, 500, false).unwrap();
            let marks = loop {
                let messages = compaction.request(&conversation, &Settings::default()).messages;
                if messages.iter().map(|message| message.content.len()).sum::<usize>() > LIMIT {
                    assert!(compaction.shrink(&conversation));
                    continue;
                }
                let count = |text: &str| text.parse().unwrap_or_else(|_| text.matches('¤').count());
                let marks: usize = messages
                    .iter()
                    .map(|it| it.content.as_str())
                    .filter(|it| !it.starts_with("These are my"))
                    .map(count)
                    .sum();
                if compaction.advance(&conversation, marks.to_string()) {
                    break marks;
                }
            };
            assert_eq!(marks, sizes[..compaction.last_turn() as usize].iter().sum::<usize>());
            assert!(compaction.last_turn() as usize + 4 >= sizes.len());
        }
    }

    #[test]
    fn a_picture_takes_room_and_is_summarized_or_else_named() {
        let mut conversation = conversation(&["a", "A", "b", "B", "c", ""].map(String::from));
        assert_eq!(Compaction::plan(&conversation, 1000, true).unwrap().last_turn(), 2);
        let picture = Some(AttachedPicture::new(Picture::new(*b"file"), "PNG".into(), 1, 1));
        conversation.get_mut(3).unwrap().attachments.push(Attachment {
            name: "p".into(),
            picture,
            ..Default::default()
        });
        let mut compaction = Compaction::plan(&conversation, 1000, true).unwrap();
        assert_eq!(compaction.last_turn(), 4);

        let shows_picture = |compaction: &Compaction| {
            let messages = compaction.request(&conversation, &Settings::default()).messages;
            let is_shown = messages.iter().any(|message| !message.pictures.is_empty());
            assert_eq!(messages.last().unwrap().content.contains(KEEP_PICTURES), is_shown);
            is_shown
        };
        assert!(shows_picture(&compaction) && compaction.shrink(&conversation));
        assert!(!shows_picture(&compaction) && !compaction.advance(&conversation, "So far".into()));
        assert!(shows_picture(&compaction) && compaction.shrink(&conversation));
        assert!(!shows_picture(&compaction) && compaction.advance(&conversation, "All".into()));
        assert_eq!(compaction.unseen_pictures(), ["p"]);
    }

    #[test]
    fn a_summary_replaces_what_it_covers_but_for_pinned_exchanges() {
        let mut conversation = conversation(&["a", "A", "b", "B", "c", "C", "d", ""].map(String::from));
        conversation.header.settings.system = Some("System".into());
        conversation.get_mut(1).unwrap().pinned = true;
        conversation.get_mut(4).unwrap().summary = Some("So far".into());
        let request = ReplyRequest::for_last_turn(&conversation, &Settings::default());
        let texts: Vec<_> = request.messages.iter().map(|message| message.content.as_str()).collect();
        assert_eq!(texts, ["System", "a", "A", "Summarize our conversation so far.", "So far", "c", "C", "d"]);
        assert_eq!(request.options.pinned, [1, 3]);
        assert_eq!(request.turns[5], Some(5));

        assert_eq!(Compaction::plan(&conversation, 500, true).unwrap().last_turn(), 6);
        conversation.get_mut(5).unwrap().pinned = true;
        assert!(Compaction::plan(&conversation, 500, true).is_none());
    }
}

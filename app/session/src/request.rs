//! Builds the request for a reply. Every front end comes through here, so that one conversation gives one prompt.

use sconce_protocol::{Code, Diagnostic, Message, ReplyOptions, Request, Role, Tool, Usage, Vision};

use crate::picture::replace_with_words;
use crate::retelling::{is_of_round, retell};
use crate::rounds::is_blank;
use crate::{BYTES_PER_TOKEN, Conversation, Id, NamedPicture, Round, Settings, TOKENS_PER_PICTURE, Turn, View};

/// The fewest bytes that a tool's result is cut to, however full the context is.
const SHORTEST_RESULT: usize = 512;

/// The messages and options with which a model is asked for a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyRequest {
    pub messages: Vec<Message>,
    pub options: ReplyOptions,
    /// The turn behind each message, if the request was built from a conversation.
    pub turns: Vec<Option<Id>>,
    /// The pictures of the messages, in order.
    pictures: Vec<NamedPicture>,
}

impl ReplyRequest {
    /// Builds the request for the reply that follows `messages`.
    ///
    /// The system prompt of `settings` goes first, unless it is empty or the messages begin with their own.
    pub fn new(mut messages: Vec<Message>, settings: &Settings) -> Self {
        let mut pictures = Vec::new();
        for (number, message) in (1..).zip(&messages) {
            let name = |index| NamedPicture::name_by_place(index, number);
            let named = |index| NamedPicture { name: name(index), turn: None, is_lost: false };
            pictures.extend((1..=message.pictures.len()).map(named));
        }
        let has_own_system = messages.first().is_some_and(|first| first.role == Role::System);
        if let Some(system) = settings.system.as_ref().filter(|text| !text.is_empty() && !has_own_system) {
            messages.insert(0, Message::new(Role::System, system));
        }
        let mut options = ReplyOptions::default();
        options.sampling = settings.sampling.clone();
        options.max_tokens = settings.max_tokens;
        options.stop = settings.stop.clone().unwrap_or_default();
        options.loop_guard = settings.loop_guard;
        options.think = settings.think;
        options.reasoning_effort = settings.reasoning_effort;
        options.think_budget = settings.think_budget;
        options.speculate = settings.speculate;
        options.picture_detail = settings.picture_detail.unwrap_or_default();
        Self { messages, options, turns: Vec::new(), pictures }
    }

    pub fn has_pictures(&self) -> bool {
        !self.pictures.is_empty()
    }

    pub fn has_rounds(&self) -> bool {
        self.messages.iter().any(is_of_round)
    }

    /// Fits the request to a model's `vision`, and returns the pictures that the model is not shown: all of them if it
    /// cannot see, and otherwise those that are lost. In the place of each, the model is told that a picture was there.
    pub fn leave_out_unseen(&mut self, vision: &Vision) -> Vec<NamedPicture> {
        let sees = matches!(vision, Vision::Ready { .. });
        if !sees {
            self.messages.iter_mut().for_each(replace_with_words);
        }
        self.pictures.extract_if(.., |picture| !sees || picture.is_lost).collect()
    }

    /// Offers `tools` to the model, which `takes_tools` if its load report says so. Any other model is offered none and
    /// reads earlier rounds as plain text. The result is then the warning that says so, if there were such rounds.
    pub fn offer_tools(&mut self, tools: Vec<Tool>, takes_tools: bool) -> Option<Diagnostic> {
        if takes_tools {
            self.options.tools = tools;
            return None;
        }
        if !self.has_rounds() {
            return None;
        }
        let kept: Vec<usize>;
        (kept, self.messages) = retell(std::mem::take(&mut self.messages)).into_iter().unzip();
        self.turns = kept.iter().map_while(|index| self.turns.get(*index).copied()).collect();
        for pinned in &mut self.options.pinned {
            *pinned = kept.partition_point(|index| index <= pinned).saturating_sub(1);
        }
        let message = "This model cannot use tools, so it reads the earlier calls and their results as plain text.";
        Some(Diagnostic::new(
            Code::CallsAsText,
            "tools",
            message,
            "To go on with tools, choose a model that takes them.",
        ))
    }

    /// This request with the finished rounds of `reply` at its end, for a reply that is in no conversation.
    pub fn after_rounds(&self, reply: &Turn) -> Self {
        let mut request = self.clone();
        request.messages.extend(reply.rounds.iter().flat_map(Round::to_messages));
        request
    }

    /// The most bytes that the next result of a tool should have, or `None` if `context` is zero, for unknown. It is
    /// half of the room that the last exchange leaves, since older ones can be dropped and more results may follow.
    pub fn room_for_result(&self, context: usize) -> Option<usize> {
        let last = self.messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        let system = self.messages[..last].iter().filter(|message| message.role == Role::System);
        let messages = system.chain(&self.messages[last..]).map(message_bytes);
        let used: usize = messages.chain(self.options.tools.iter().map(tool_bytes)).sum();
        // Code and JSON have shorter tokens than prose.
        let room = context.saturating_mul(BYTES_PER_TOKEN - 1).saturating_sub(used);
        (context > 0).then_some((room / 2).max(SHORTEST_RESULT))
    }

    /// Builds the request that writes the reply in which `conversation` ends. A reply that has text after its last round
    /// is continued.
    pub fn for_last_turn(conversation: &Conversation, model_defaults: &Settings) -> Self {
        let mut view = View::of(&conversation.path());
        let has_text = view.messages.pop_if(|message| is_blank(message)).is_none();
        view.turns.truncate(view.messages.len());
        let mut request = Self::of_view(conversation, view, &conversation.settings(model_defaults));
        request.options.continue_last = has_text;
        request
    }

    /// Builds the request that would answer `turn`, which is not in `conversation` yet.
    pub fn for_unsent_turn(conversation: &Conversation, turn: &Turn, model_defaults: &Settings) -> Self {
        Self::for_unsent_turn_with(conversation, turn, &conversation.settings(model_defaults))
    }

    /// Builds the same request with `settings` in the place of the conversation's.
    pub fn for_unsent_turn_with(conversation: &Conversation, turn: &Turn, settings: &Settings) -> Self {
        let mut path: Vec<_> = std::iter::successors(Some(turn), |turn| conversation.get(turn.parent?)).collect();
        path.reverse();
        Self::of_view(conversation, View::of(&path), settings)
    }

    pub(crate) fn of_view(conversation: &Conversation, view: View, settings: &Settings) -> Self {
        let own = view.messages.len();
        let mut request = Self::new(view.messages, settings);
        let added = request.messages.len() - own;
        request.options.started_at = Some(conversation.header.started_at);
        request.options.schema = conversation.header.schema.as_ref().map(|schema| schema.json.clone());
        request.options.pinned = view.pinned.iter().map(|index| index + added).collect();
        request.pictures = view.pictures;
        request.turns = std::iter::repeat_n(None, added).chain(view.turns).collect();
        request
    }
}

/// The size of a message, in which a picture counts as a text of as many tokens.
pub fn message_bytes(message: &Message) -> usize {
    let calls = message.tool_calls.iter().map(|call| call.name.len() + call.arguments.to_string().len());
    message.content.len() + message.pictures.len() * TOKENS_PER_PICTURE * BYTES_PER_TOKEN + calls.sum::<usize>()
}

/// The size of a tool's definition, with the keys that most templates put around it.
pub fn tool_bytes(tool: &Tool) -> usize {
    const AROUND: &str = r#"{"type": "function", "function": {"name": "", "description": "", "parameters": }}"#;
    AROUND.len() + tool.name.len() + tool.description.len() + tool.parameters.to_string().len()
}

/// The oldest turn that a reply saw, if older ones were dropped for it. `turns` are those of its [`ReplyRequest`].
pub fn first_turn_seen(turns: &[Option<Id>], usage: &Usage) -> Option<Id> {
    turns.get(usage.first_seen?..)?.iter().flatten().next().copied()
}

impl From<ReplyRequest> for Request {
    fn from(ReplyRequest { messages, options, .. }: ReplyRequest) -> Self {
        Self::Reply { messages, options }
    }
}

#[cfg(test)]
mod tests {
    use sconce_protocol::Picture;

    use super::*;
    use crate::picture::IN_PLACE_OF_PICTURE;
    use crate::{AttachedPicture, Attachment, Header};

    fn with_system(text: &str) -> Settings {
        Settings { system: Some(text.to_owned()), ..Settings::default() }
    }

    fn texts(request: &ReplyRequest) -> Vec<&str> {
        request.messages.iter().map(|message| message.content.as_str()).collect()
    }

    #[test]
    fn a_system_message_wins_over_the_settings_even_if_it_is_empty() {
        let question = Message::new(Role::User, "Why?");
        assert_eq!(texts(&ReplyRequest::new(vec![question.clone()], &with_system("Set"))), ["Set", "Why?"]);
        assert_eq!(texts(&ReplyRequest::new(vec![question.clone()], &with_system(""))), ["Why?"]);
        let own = vec![Message::new(Role::System, ""), question];
        assert_eq!(texts(&ReplyRequest::new(own, &with_system("Set"))), ["", "Why?"]);
    }

    #[test]
    fn pictures_keep_their_places_among_the_files_and_a_blind_model_is_told_of_them() {
        let picture = |name: &str| {
            let picture = AttachedPicture::new(Picture::new(name.as_bytes()), "PNG".into(), 1, 1);
            Attachment { name: name.into(), picture: Some(picture), ..Attachment::default() }
        };
        let note = Attachment { name: "é".into(), text: "4711".into(), ..Attachment::default() };
        // The JSON of a picture does not hold its file.
        let lost = serde_json::from_value(serde_json::json!(picture("lost"))).unwrap();
        let attachments = vec![picture("a"), note, picture("b"), lost];
        let turn = Turn { attachments, ..Turn::new(7, None, Message::new(Role::User, "Why?")) };
        let fitted = |vision| {
            let mut request = ReplyRequest::for_unsent_turn(&Conversation::default(), &turn, &Settings::default());
            let unseen: Vec<_> = request.leave_out_unseen(&vision).into_iter().map(|it| it.name).collect();
            let Message { content, pictures, .. } = request.messages.remove(0);
            let places: Vec<_> = pictures.iter().map(|it| (it.offset, it.picture.bytes()[0])).collect();
            (content.replace(IN_PLACE_OF_PICTURE, "#"), places, unseen.join(" "))
        };
        let seeing = ("File é:\n4711\n\n#Why?".into(), vec![(0, b'a'), (15, b'b')], "lost".into());
        assert_eq!(fitted(Vision::Ready { bytes: 0 }), seeing);
        assert_eq!(fitted(Vision::NeedsProjector), ("#File é:\n4711\n\n##Why?".into(), vec![], "a b lost".into()));
    }

    #[test]
    fn a_blank_reply_is_begun_and_one_with_text_is_continued() {
        let mut conversation = Conversation::new(Header { model_system: Some("Adopted".into()), ..Header::default() });
        for (id, parent, role, text) in [(1, None, Role::User, "Why?"), (2, Some(1), Role::Assistant, "")] {
            conversation.add(Turn::new(id, parent, Message::new(role, text)));
        }
        let begun = ReplyRequest::for_last_turn(&conversation, &with_system("Newer"));
        assert_eq!((texts(&begun), begun.options.continue_last), (vec!["Adopted", "Why?"], false));

        conversation.get_mut(2).unwrap().message.content.push_str("Because");
        let continued = ReplyRequest::for_last_turn(&conversation, &Settings::default());
        assert_eq!((texts(&continued), continued.options.continue_last), (vec!["Adopted", "Why?", "Because"], true));
    }
}

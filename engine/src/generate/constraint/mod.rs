//! Constrained decoding: says which tokens may come next, so that an answer obeys its JSON Schema, and a call its
//! tool's.
//!
//! Reasoning and ordinary text are free. The reply parser says where they end, and from there llguidance follows a
//! grammar until the reply ends. A mask changes only which tokens can be sampled, so speculation needs nothing more.

mod arguments;
mod calls;
mod grammar;
mod lark;
mod nesting;
mod schema;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::sync::OnceLock;

use calls::Callable;
use grammar::{Grammar, Start};
use llguidance::Matcher;
use nesting::Nesting;
pub use schema::SCHEMA_BYTES;
pub use schema::pattern::pattern_as_regex;
use sconce_protocol::{Code, Diagnostic, ReplyOptions, ToolChoice};
use serde_json::Value;
use vocabulary::{Span, Vocabulary, reason, spans};

use crate::backend::sampling::TokenMask;
use crate::text::calls::{CallFormat, Place};
use crate::text::{Part, ReasoningFormat, Tokenizer};

/// How many of a schema's faults a message names.
const NAMED_FAULTS: usize = 5;
/// The bytes that are kept of the reply's end. They hold any marker, and the token that ends it.
const TAIL_BYTES: usize = 2048;
/// Forced text is looked for only under a mask this narrow, as that takes a copy of the parser.
const FEW_TOKENS: usize = 32;

/// Checks that an answer can be held to a JSON Schema, for any model. A reply's request is refused in the same way.
pub fn check_schema(schema: &Value) -> Result<(), Diagnostic> {
    grammar::answer_schema(schema).map(drop).map_err(refusal)
}

fn refusal(faults: Vec<String>) -> Diagnostic {
    let hint = "Change the schema. The manual's page on schemas lists the keywords and the limits.";
    Diagnostic::new(Code::SchemaUnsupported, "schema", sentences(&faults), hint)
}

fn sentences(faults: &[String]) -> String {
    let mut named: Vec<_> = faults.iter().take(NAMED_FAULTS).cloned().collect();
    if faults.len() > NAMED_FAULTS {
        named.push(format!("There are {} more", faults.len() - NAMED_FAULTS));
    }
    format!("{}.", named.join(". "))
}

/// What the model is told of the answer's schema, as it cannot see the grammar.
pub fn schema_instruction(schema: &Value) -> Result<String, Diagnostic> {
    check_schema(schema)?;
    Ok(format!("Write your final answer as JSON that is valid by this JSON Schema, and nothing around it:\n{schema}"))
}

/// A model's token trie, which is built when a reply first needs it.
#[derive(Default)]
pub struct TokenTrie(OnceLock<Result<Vocabulary, String>>);

/// What a constraint needs to know of a model.
pub struct Language<'a> {
    pub tokenizer: &'a Tokenizer,
    /// How many logits the model has.
    pub size: usize,
    pub trie: &'a TokenTrie,
    pub end_tokens: Vec<u32>,
    pub reasoning: ReasoningFormat,
    /// The model's own, even if the request has no tools, as the trie that all requests share depends on it.
    pub call_format: Option<&'static CallFormat>,
}

impl<'a> Language<'a> {
    fn vocabulary(&self) -> Result<&'a Vocabulary, String> {
        let build = || {
            let mut markup = self.call_format.map(|it| calls::markup_tokens(it, self.tokenizer)).unwrap_or_default();
            markup.extend(&self.end_tokens);
            Vocabulary::new(self.tokenizer, self.size, &markup)
        };
        self.trie.0.get_or_init(build).as_ref().map_err(String::clone)
    }
}

/// Where the prompt leaves a reply.
pub struct Beginning<'a> {
    pub part: Part,
    /// Whether a reply that has not begun may open with reasoning.
    pub may_reason: bool,
    /// The answer so far, of a reply that is continued.
    pub answer: &'a str,
}

/// What may come next.
#[derive(Debug, PartialEq)]
pub enum Next {
    Any,
    Among(TokenMask),
    /// Nothing: the reply is complete.
    End,
}

impl Next {
    pub fn mask(&self) -> Option<&TokenMask> {
        if let Self::Among(mask) = self { Some(mask) } else { None }
    }

    pub fn allows(&self, token: u32) -> bool {
        self.mask().map_or(*self == Self::Any, |mask| mask.allows(token))
    }
}

enum State {
    /// The reply is free until its calls begin.
    Free,
    /// The reply is free until its reasoning ends.
    Reasoning,
    Bound(Box<Matcher>),
    /// The grammar has failed, for this reason.
    Failed(String),
}

pub struct Constraint<'a> {
    language: Language<'a>,
    grammar: Grammar<'a>,
    /// Whether the grammar holds for all that is not reasoning. Otherwise it holds once calls have begun.
    is_strict: bool,
    state: State,
    part: Part,
    /// The matcher for what follows the free text, once it has been needed.
    following: Option<Matcher>,
    /// The end of the free text.
    tail: Vec<u8>,
    /// The open values of the answer, while the reply may be one that has a schema.
    nesting: Option<Nesting>,
}

impl<'a> Constraint<'a> {
    /// Returns `None` if the request leaves the reply free.
    pub fn new(
        language: Language<'a>,
        options: &'a ReplyOptions,
        beginning: Beginning<'_>,
    ) -> Result<Option<Self>, Diagnostic> {
        let schema = options.schema.as_ref().map(grammar::answer_schema).transpose().map_err(refusal)?;
        let call_format = language.call_format.filter(|_| !options.tools.is_empty());
        let must_call =
            call_format.is_some() && matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let callable = options.tools.iter().filter(|tool| match &options.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
            _ => true,
        });
        if schema.is_none() && call_format.is_none() {
            return Ok(None);
        }
        let is_strict = must_call || schema.is_some();
        let grammar = Grammar {
            tokenizer: language.tokenizer,
            reasoning: language.reasoning,
            answer: schema.filter(|_| !must_call),
            call_format,
            tools: callable.map(|tool| Callable { tool, fault: None, unenforced: Vec::new() }).collect(),
            single_call: options.single_call,
        };
        let (state, part) = (State::Free, beginning.part);
        let mut constraint =
            Self { language, grammar, is_strict, state, part, following: None, tail: Vec::new(), nesting: None };
        if is_strict {
            constraint.begin(&beginning)?;
        }
        Ok(Some(constraint))
    }

    fn begin(&mut self, beginning: &Beginning<'_>) -> Result<(), Diagnostic> {
        let start = match beginning.part {
            Part::Undecided => Start::Reply { may_reason: beginning.may_reason },
            Part::Reasoning => Start::AfterReasoning,
            Part::Answer => Start::Answer,
        };
        let vocabulary = self.language.vocabulary().map_err(failure)?;
        let mut matcher = self.grammar.compile(vocabulary, start).map_err(failure)?;
        if start == Start::AfterReasoning {
            (self.state, self.following) = (State::Reasoning, Some(matcher));
            return Ok(());
        }
        let so_far = match self.grammar.call_format.map(|format| (format.place, format.marker)) {
            Some((Place::Recipient(_), marker)) if start != Start::Answer => {
                vocabulary.spell_markup(self.language.tokenizer, marker)
            }
            _ if self.grammar.answer.is_some() => vocabulary.spell(beginning.answer.trim_start().as_bytes()),
            _ => Some(Vec::new()),
        };
        if so_far.is_none_or(|tokens| matcher.consume_tokens(&tokens).is_err()) {
            let message = "The reply so far is not the start of an answer that obeys the schema, so it cannot go on.";
            let hint = "Ask for a new reply, or continue this one without the schema.";
            return Err(Diagnostic::new(Code::InputInvalid, "schema", message, hint));
        }
        self.bind(matcher, beginning.answer.as_bytes());
        Ok(())
    }

    /// Hands the reply to a `matcher` that has read `answer`.
    fn bind(&mut self, matcher: Matcher, answer: &[u8]) {
        self.state = State::Bound(Box::new(matcher));
        self.nesting = self.grammar.answer.is_some().then(Nesting::default);
        if let Some(nesting) = &mut self.nesting {
            nesting.push(answer);
        }
    }

    /// The length of the run of digits that the answer ends in, if it has just become too long.
    pub fn runaway_digits(&self) -> Option<usize> {
        self.nesting.as_ref()?.runaway_digits()
    }

    /// Makes the model close the value of its answer whose last so many `bytes` are a loop. Returns false if the reply
    /// is not inside such a value, or cannot be made to leave it.
    pub fn close_loop(&mut self, bytes: usize) -> bool {
        self.nesting.as_mut().is_some_and(|nesting| nesting.close(bytes))
    }

    /// Makes the model end its answer as briefly as the schema allows. Returns whether that is a change.
    pub fn close_answer(&mut self) -> bool {
        self.nesting.as_mut().is_some_and(Nesting::close_all)
    }

    /// Whether an answer or a call has to follow the reasoning.
    pub fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Whether the reply has to be a call.
    pub fn must_call(&self) -> bool {
        self.is_strict && self.grammar.answer.is_none()
    }

    pub fn next(&mut self) -> Result<Next, Diagnostic> {
        let next = match &mut self.state {
            State::Bound(matcher) => mask(matcher, self.nesting.as_ref(), &self.language),
            State::Reasoning => self.guard(self.language.reasoning.close()),
            State::Free => self.guard_calls(),
            State::Failed(cause) => Err(cause.clone()),
        };
        match next {
            Err(cause) if self.is_strict => Err(failure(cause)),
            // The parser still reads the calls, and `warning` tells of each.
            Err(cause) => {
                self.state = State::Failed(cause);
                Ok(Next::Any)
            }
            Ok(next) => Ok(next),
        }
    }

    /// The likely tokens of the text that the grammar forces from here on. `allowed` is the present mask.
    pub fn expected(&self, allowed: &TokenMask) -> Vec<u32> {
        let (State::Bound(matcher), Ok(vocabulary)) = (&self.state, self.language.vocabulary()) else {
            return Vec::new();
        };
        if allowed.count() > FEW_TOKENS {
            return Vec::new();
        }
        let forced = matcher.clone().compute_ff_bytes();
        let text = forced.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let mut tokens = vocabulary.spell(text.as_bytes()).unwrap_or_default();
        // The last token may well be a longer one, with some of the text that follows.
        tokens.pop();
        tokens
    }

    /// Takes the reply's next token, which is no end token. The reply parser is then in `part`, and has seen `calls`,
    /// the text from their marker on.
    pub fn push(&mut self, token: u32, part: Part, calls: Option<&str>) {
        self.part = part;
        if let Err(cause) = self.advance(token, calls) {
            self.state = State::Failed(cause);
        }
    }

    fn advance(&mut self, token: u32, calls: Option<&str>) -> Result<(), String> {
        let tokenizer = self.language.tokenizer;
        match &mut self.state {
            State::Failed(_) => return Ok(()),
            State::Bound(_) if self.part == Part::Reasoning && calls.is_none() => {
                (self.state, self.nesting) = (State::Reasoning, None);
                return Ok(());
            }
            State::Bound(matcher) => {
                self.nesting.take_if(|_| calls.is_some());
                if let Some(nesting) = &mut self.nesting {
                    nesting.push(&tokenizer.bytes(token));
                }
                return matcher.consume_token(token).map_err(reason);
            }
            State::Free | State::Reasoning => {}
        }
        self.tail.extend(tokenizer.bytes(token));
        if self.tail.len() > 2 * TAIL_BYTES {
            self.tail.drain(..self.tail.len() - TAIL_BYTES);
        }
        let mut answer = Vec::new();
        let tokens = match (&self.state, calls) {
            (State::Reasoning, _) if self.part != Part::Reasoning => {
                let close = self.language.reasoning.close().as_bytes();
                let start = self.tail.windows(close.len()).rposition(|window| window == close);
                answer = self.tail.split_off(start.map_or(self.tail.len(), |start| start + close.len()));
                self.language.vocabulary()?.spell(&answer)
            }
            (State::Free, Some(calls)) => self.language.vocabulary()?.spell_markup(tokenizer, calls),
            _ => return Ok(()),
        };
        let mut matcher = self.following()?.clone();
        tokens
            .and_then(|tokens| matcher.consume_tokens(&tokens).ok())
            .ok_or("it began in a way that is not foreseen")?;
        self.bind(matcher, &answer);
        Ok(())
    }

    /// Takes the tokens that close the reasoning for the model, and open its answer.
    pub fn push_closing(&mut self, tokens: &[u32]) {
        let close = self.language.reasoning.close().as_bytes();
        let mut written = Vec::new();
        for &token in tokens {
            written.extend(self.language.tokenizer.bytes(token));
            let is_closed = written.windows(close.len()).any(|window| window == close);
            self.push(token, if is_closed { Part::Answer } else { Part::Reasoning }, None);
        }
    }

    fn following(&mut self) -> Result<&mut Matcher, String> {
        let start = if self.is_strict { Start::AfterReasoning } else { Start::Calls };
        let matcher = match self.following.take() {
            Some(matcher) => matcher,
            None => self.grammar.compile(self.language.vocabulary()?, start)?,
        };
        Ok(self.following.insert(matcher))
    }

    /// The mask of free text in which calls may begin, or must not.
    fn guard_calls(&mut self) -> Result<Next, String> {
        let Some(format) = self.grammar.call_format else { return Ok(Next::Any) };
        match (format.place, self.part) {
            (Place::Answer, Part::Undecided | Part::Answer) | (Place::Header, Part::Undecided) => {}
            _ => return Ok(Next::Any),
        }
        let marker = spans(self.language.tokenizer, format.marker, |_| true);
        let special = marker.iter().find_map(|span| if let Span::Special(id) = span { Some(*id) } else { None });
        match special {
            Some(id) if self.grammar.tools.is_empty() => Ok(self.all_but([id])),
            _ => self.guard(format.marker),
        }
    }

    /// The mask of free text that lasts until `marker`. The token that ends a marker may go on past it, and must then
    /// fit the grammar. If no call is allowed, no token may end the marker of calls.
    fn guard(&mut self, marker: &str) -> Result<Next, String> {
        let tokenizer = self.language.tokenizer;
        let is_forbidden = !self.is_strict && self.grammar.tools.is_empty();
        let splits = (usize::from(!is_forbidden)..marker.len()).map(|length| marker.as_bytes().split_at(length));
        let rests: Vec<_> = splits.filter(|(start, _)| self.tail.ends_with(start)).map(|(_, rest)| rest).collect();
        // A marker of calls that is an added token counts only as that token. That of reasoning may be spelled.
        let ends_in_token = || matches!(spans(tokenizer, marker, |_| true).last(), Some(Span::Special(_)));
        if rests.is_empty() || (!self.is_strict && ends_in_token()) {
            return Ok(Next::Any);
        }
        let vocabulary = self.language.vocabulary()?;
        // The grammar of calls starts with their marker.
        let before = if self.is_strict { Some(Vec::new()) } else { vocabulary.spell_markup(tokenizer, marker) };
        let mut forbidden = Vec::new();
        for token in 0..vocabulary.size as u32 {
            let bytes = vocabulary.trie().token(token);
            let Some(beyond) = rests.iter().find_map(|rest| bytes.strip_prefix(*rest)) else { continue };
            let fits = match before.as_ref().zip(vocabulary.spell(beyond)) {
                _ if is_forbidden => false,
                _ if beyond.is_empty() => true,
                Some((before, beyond)) => {
                    let tokens = [&before[..], &beyond].concat();
                    self.following()?.validate_tokens(&tokens).map_err(reason)? == tokens.len()
                }
                None => false,
            };
            forbidden.extend((!fits).then_some(token));
        }
        Ok(self.all_but(forbidden))
    }

    fn all_but(&self, forbidden: impl IntoIterator<Item = u32>) -> Next {
        let mut mask = TokenMask::all(self.language.size);
        forbidden.into_iter().for_each(|token| mask.set(token, false));
        Next::Among(mask)
    }

    /// Whether the parser may take for a call what the grammar allowed as an answer.
    fn answer_may_look_like_call(&self) -> bool {
        let has_no_name = |schema: &Value| {
            schema["additionalProperties"] == false
                && schema.get("patternProperties").is_none()
                && schema["properties"].get("name").is_none()
        };
        self.grammar.call_format.is_some_and(|format| format.place == Place::AnswerStart)
            && self.grammar.answer.as_ref().is_some_and(|schema| !has_no_name(schema))
    }

    /// The warning for a complete call of the tool of this `name`, if its arguments may break the tool's schema.
    pub fn warning(&self, name: &str) -> Option<Diagnostic> {
        let tool = self.grammar.tools.iter().find(|callable| callable.tool.name == name)?;
        let faults = match (&self.state, &tool.fault) {
            (State::Failed(cause), _) => format!("The grammar could not follow the call: {cause}."),
            (_, Some(fault)) => format!("The schema {fault}."),
            _ if self.answer_may_look_like_call() => "An answer can have the form of this model's calls.".to_owned(),
            _ if tool.unenforced.is_empty() => return None,
            _ => sentences(&tool.unenforced),
        };
        let message = format!("The arguments of this call were not held to all of the tool's schema. {faults}");
        Some(Diagnostic::new(Code::ToolSchemaLoose, name, message, "Check the arguments before the call runs."))
    }
}

fn mask(matcher: &mut Matcher, nesting: Option<&Nesting>, language: &Language<'_>) -> Result<Next, String> {
    let allowed = matcher.compute_mask_or_eos().map_err(reason)?;
    let mut mask = TokenMask::from_words(allowed.as_slice().to_vec());
    let may_end = mask.allows(language.size as u32);
    mask.truncate(language.size);
    let vocabulary = language.vocabulary()?;
    let fits = |bytes: &[u8]| {
        vocabulary
            .spell(bytes)
            .is_some_and(|tokens| matcher.validate_tokens(&tokens).is_ok_and(|it| it == tokens.len()))
    };
    let narrowed = nesting.and_then(|nesting| nesting.narrow(&mask, vocabulary.trie(), fits));
    if let Some(narrowed) = narrowed.filter(|narrowed| may_end || narrowed.count() > 0) {
        mask = narrowed;
    }
    if mask.count() == 0 {
        return if may_end { Ok(Next::End) } else { Err("the model has no token that fits".into()) };
    }
    for &token in language.end_tokens.iter().filter(|&&token| may_end && (token as usize) < language.size) {
        mask.set(token, true);
    }
    Ok(Next::Among(mask))
}

fn failure(cause: String) -> Diagnostic {
    let message = format!("The reply cannot be held to its grammar: {cause}.");
    Diagnostic::new(Code::SchemaUnsupported, "schema", message, "Simplify the schema, or try another model.")
}

//! Turns a streamed chat completion into events.

use std::io::BufReader;
use std::time::Instant;

use sconce_engine::{Control, LoopGuard};
use sconce_protocol::{
    CallEvent, Code, Diagnostic, Event, FinishReason, Limit, Message, Outcome, ReplyOptions, ToolChoice, Usage,
};
use serde_json::Value;

use super::calls::Calls;
use super::chunk::{Chunk, ChunkParser, error_message};
use super::reasoning::{ChunkSplitter, Piece};
use super::sse::{Payload, SseReader};
use super::{RemoteModel, body, room, tools};
use crate::abort::Abort;
use crate::schema::check_answer;

pub(super) fn run(
    remote: &RemoteModel,
    messages: &[Message],
    mut options: ReplyOptions,
    control: &Control,
    emit: &mut dyn FnMut(Event),
) -> Result<Outcome, Abort> {
    if remote.is_blind && messages.iter().any(|message| !message.pictures.is_empty()) {
        let (message, hint) = ("The server says that this model cannot see pictures.", "Choose a model that can see.");
        return Err(Diagnostic::new(Code::VisionUnavailable, &remote.model, message, hint).into());
    }
    if !remote.takes_tools && !options.tools.is_empty() {
        let (message, hint) = ("The server says that this model cannot use tools.", "Choose a model that takes tools.");
        return Err(Diagnostic::new(Code::ToolsUnsupported, &remote.model, message, hint).into());
    }
    // Another sconce does with schemas, budgets and continued reasoning just what the engine here would do.
    let is_sconce = remote.dialect == body::Dialect::Sconce;
    let told = tools::with_schema_told(messages, options.schema.as_ref().filter(|_| !is_sconce));
    let mut messages = &*told;
    let bytes = room::bytes(messages, &options.tools);
    let may_overflow = options.keep_all && remote.room.borrow().holds_last(messages);
    if may_overflow && remote.room.borrow().is_short(bytes, options.max_tokens) {
        return Ok(Outcome::Overflowed);
    }
    let mut picture_urls = remote.picture_urls.borrow_mut();
    picture_urls.update(messages, control, emit)?;
    let continued = messages.last().filter(|cut| options.continue_last && !cut.content.is_empty());
    let loop_guard = options.loop_guard.unwrap_or(true).then(|| LoopGuard::new(continued));
    let max_tokens = options.max_tokens;
    let mut reply = Reply {
        remote,
        control,
        emit,
        splitter: ChunkSplitter::default(),
        asked_at: Instant::now(),
        reasoned: false,
        answered: false,
        answer: continued.map(|cut| cut.content.clone()).unwrap_or_default(),
        is_holding: false,
        calls: Calls::default(),
        reasoning_details: Vec::new(),
        loop_guard,
        usage: Usage::default(),
    };
    if let Some((_, earlier)) =
        messages.split_last().filter(|(cut, _)| options.continue_last && cut.content.is_empty() && !is_sconce)
    {
        (messages, options.continue_last) = (earlier, false);
        let message = "A server cannot go on inside reasoning, so the model starts its reply again.";
        reply.warn(Code::SettingIgnored, "continue", message, "If it is cut again, raise max-tokens.");
    }
    let build = |options: &ReplyOptions| {
        let (mut body, ignored) = body::build(&remote.model, remote.dialect, messages, &picture_urls, options);
        remote.signatures.borrow_mut().add_to_body(&mut body);
        (body, ignored)
    };
    // Most servers bind the whole reply to a schema, so that the model could call no tool. It is first asked without
    // one, and its text is held back until it has proved to be a valid answer or the start of a round.
    let unbound_schema = if tools::callable(&options).is_empty() || options.continue_last || is_sconce {
        None
    } else {
        options.schema.take()
    };
    reply.is_holding = unbound_schema.is_some();
    let (body, ignored) = build(&options);
    if !ignored.is_empty() {
        let hint = "Leave it unset for this model, or set it where the server is started.";
        reply.warn(Code::SettingIgnored, &ignored.join(", "), "This server cannot be asked for that.", hint);
    }
    let budget = options.think_budget.filter(|_| !is_sconce).unwrap_or(usize::MAX);
    let mut ending = reply.read(&body, |usage| usage.reasoning_tokens >= budget || control.wants_answer());
    if may_overflow && matches!(&ending, Err(Abort::Failed(refusal)) if room::is_too_long(refusal)) {
        return Ok(Outcome::Overflowed);
    }
    if let Err(Abort::Failed(refusal)) = &mut ending
        && !options.tools.is_empty()
    {
        tools::explain_refusal(refusal, remote.dialect);
    }

    // A server may hide the reasoning, and only count it.
    if options.think == Some(false) && (reply.reasoned || reply.usage.reasoning_tokens > 0) {
        let message = "The model reasoned, though the server was asked to turn that off.";
        let hint = "Turn reasoning off where the server is started, or choose a model that can do without it.";
        reply.warn(Code::SettingIgnored, "think", message, hint);
    }

    // No server lets a running reply be steered, so reasoning is cut short by asking again without it.
    if let Ok(None) = ending {
        let spent = reply.usage.completion_tokens;
        options.think = Some(false);
        options.max_tokens = options.max_tokens.map(|most| most.saturating_sub(spent).max(1));
        ending = reply.read(&build(&options).0, |_| false);
        reply.usage.reasoning_cut_short = reply.usage.reasoning_tokens <= spent;
        if !reply.usage.reasoning_cut_short {
            let message = "The model reasoned anew when the server was asked to turn that off.";
            reply.warn(Code::SettingIgnored, "think-budget", message, "Let this model finish its reasoning.");
        }
    }
    // Only Ollama trims a conversation that is too long. Other servers refuse it.
    let (trims, counted) = (remote.dialect == body::Dialect::Ollama, reply.usage.prompt_tokens);
    let trimmed = trims.then(|| remote.prompt_size.borrow_mut().check(messages, &options, counted)).flatten();
    remote.room.borrow_mut().learn(bytes, counted, trimmed.is_some());
    if let Some(warning) = trimmed {
        (reply.emit)(Event::Diagnostic(warning));
    }
    reply.release_splitter();
    if let Some(schema) = unbound_schema {
        let has_answered = matches!(ending, Ok(Some(FinishReason::Stop))) && reply.calls.is_empty();
        let is_invalid = has_answered && check_answer(&schema, &reply.answer).is_err();
        (options.schema, reply.is_holding) = (Some(schema), false);
        if is_invalid {
            (reply.answer, reply.answered) = (String::new(), false);
            options.tool_choice = ToolChoice::None;
            options.max_tokens = max_tokens;
            ending = reply.read(&build(&options).0, |_| false);
            reply.release_splitter();
        } else if !reply.answer.is_empty() {
            (reply.emit)(Event::Text(reply.answer.clone()));
        }
    }
    options.max_tokens = max_tokens;
    reply.finish(ending, messages, &options)
}

struct Reply<'a> {
    remote: &'a RemoteModel,
    control: &'a Control,
    emit: &'a mut dyn FnMut(Event),
    splitter: ChunkSplitter,
    asked_at: Instant,
    reasoned: bool,
    answered: bool,
    /// The answer so far, with the text that it continues.
    answer: String,
    /// Whether the answer is only gathered, and not passed on.
    is_holding: bool,
    calls: Calls,
    reasoning_details: Vec<Value>,
    loop_guard: Option<LoopGuard>,
    /// The reply's usage. Each chunk counts as a token until the server sends its own counts.
    usage: Usage,
}

/// How a completion ended. It is `Ok(None)` if sconce broke off the reasoning.
type Ending = Result<Option<FinishReason>, Abort>;

impl Reply<'_> {
    /// Streams one completion to its end, or breaks off its reasoning once `enough` returns true.
    fn read(&mut self, body: &Value, enough: impl Fn(&Usage) -> bool) -> Ending {
        let remote = self.remote;
        let broken = |problem: &str| {
            let hint = "See the server's log, and try again. For a slow server, raise timeout_s in its entry.";
            Abort::from(remote.connection.failed(&format!("The reply broke off: {problem}"), hint))
        };
        let mut events = SseReader::new(BufReader::new(remote.connection.complete(body, self.control)?));
        let earlier_tokens = self.usage.completion_tokens;
        self.splitter = ChunkSplitter::default();
        self.reasoning_details.clear();
        let mut chunks = ChunkParser::default();
        let mut finish_reason = None;
        loop {
            let data = match events.next_payload() {
                Ok(Some(Payload::Data(data))) if data == "[DONE]" => {
                    return Ok(finish_reason.or(Some(FinishReason::Stop)));
                }
                Ok(Some(Payload::Data(data))) => data,
                Ok(Some(Payload::Error(body))) if body.is_empty() => {
                    return Err(broken("the server reported an error"));
                }
                Ok(Some(Payload::Error(body))) => return Err(broken(&error_message(&body))),
                // Only the usage follows the finish reason, so the reply is whole without it.
                _ if finish_reason.is_some() => return Ok(finish_reason),
                Ok(None) => return Err(broken("the stream ended before the reply did")),
                Err(error) => return Err(broken(&error.to_string())),
            };
            let chunk = chunks.parse(&data).map_err(|problem| broken(&problem))?;
            self.take_text(&chunk);
            self.pass_on_warnings(&chunk);
            self.take_calls(&chunk).map_err(|problem| broken(&problem))?;
            chunk.update_usage(&mut self.usage, earlier_tokens);
            self.reasoning_details.extend(chunk.reasoning_details);
            finish_reason = chunk.finish_reason.map_err(|problem| broken(&problem))?.or(finish_reason);
            if finish_reason.is_none() && self.loop_guard.as_ref().is_some_and(LoopGuard::has_found_loop) {
                self.usage.cut_by = Some(Limit::LoopGuard);
                return Ok(Some(FinishReason::Length));
            }
            let is_reasoning = self.reasoned && !self.answered && self.calls.is_empty();
            if is_reasoning && finish_reason.is_none() && enough(&self.usage) {
                return Ok(None);
            }
        }
    }

    /// Passes on the warnings of another sconce, but for those that `explain` gives for any server.
    fn pass_on_warnings(&mut self, chunk: &Chunk) {
        if self.remote.dialect != body::Dialect::Sconce {
            return;
        }
        for warning in &chunk.warnings {
            let text = |key: &str| warning[key].as_str().unwrap_or_default();
            // A later release may have codes that this one lacks.
            let code = serde_json::from_value(warning["code"].clone()).unwrap_or(Code::SettingIgnored);
            if !matches!(code, Code::AnswerEmpty | Code::ReplyCut) {
                self.warn(code, text("subject"), text("message"), text("hint"));
            }
        }
    }

    /// Passes on the text that the splitter has held back.
    fn release_splitter(&mut self) {
        let held = self.splitter.finish();
        self.pass_on(held);
    }

    fn finish(mut self, ending: Ending, messages: &[Message], asked: &ReplyOptions) -> Result<Outcome, Abort> {
        let has_ended = matches!(ending, Ok(Some(FinishReason::Stop | FinishReason::ToolCalls)));
        let has_called = !self.calls.is_empty();
        let has_complete_call = self.end_calls(messages, asked, !has_ended);
        let ending = match ending {
            // Several servers end a reply that has calls with `stop`.
            _ if has_ended && has_called => {
                Ok(Some(if has_complete_call { FinishReason::ToolCalls } else { FinishReason::Stop }))
            }
            Ok(Some(FinishReason::ToolCalls)) => {
                let problem = "The server ended the reply with `tool_calls`, but sent no call";
                Err(self.remote.connection.failed(problem, "See the server's log, and try again.").into())
            }
            _ if has_ended => self.check_schema(asked).and(ending),
            _ => ending,
        };
        self.answered |= has_called;
        let ending = ending.map_err(|abort| if self.control.is_cancelled() { Abort::Cancelled } else { abort });
        let finish_reason = match ending {
            Ok(reason) => reason.unwrap_or(FinishReason::Stop),
            Err(abort) if !self.reasoned && !self.answered => return Err(abort),
            Err(Abort::Cancelled) => FinishReason::Cancelled,
            Err(Abort::Failed(diagnostic)) => {
                (self.emit)(Event::Diagnostic(diagnostic));
                FinishReason::Error
            }
        };
        match finish_reason {
            FinishReason::Stop | FinishReason::ToolCalls | FinishReason::Length => self.explain(finish_reason, asked),
            FinishReason::Cancelled | FinishReason::Error => {}
        }
        Ok(Outcome::Replied { finish_reason, usage: self.usage })
    }

    /// Passes on the calls, and returns whether any of them is complete.
    fn end_calls(&mut self, messages: &[Message], asked: &ReplyOptions, was_cut: bool) -> bool {
        let mut first_id = None;
        for event in std::mem::take(&mut self.calls).finish(tools::callable(asked), messages, was_cut) {
            match &event {
                CallEvent::Text(_) => {}
                CallEvent::Complete(call) => _ = first_id.get_or_insert_with(|| call.id.clone()),
                CallEvent::Broken(broken) => {
                    let hint = if was_cut { "Ask again, with more room for the reply." } else { "Ask again." };
                    self.warn(Code::CallBroken, "call", &format!("A call was not run. {}", broken.reason), hint);
                }
            }
            (self.emit)(Event::Call(event));
        }
        let Some(id) = first_id else { return false };
        self.remote.signatures.borrow_mut().keep(id, std::mem::take(&mut self.reasoning_details));
        true
    }

    /// Fails an answer that breaks the schema, since a server may take `response_format` and not apply it.
    fn check_schema(&self, asked: &ReplyOptions) -> Result<(), Abort> {
        let Some(schema) = &asked.schema else { return Ok(()) };
        check_answer(schema, &self.answer).map_err(|problem| {
            let message = format!("The server's answer does not obey the schema: {problem}.");
            let hint = if asked.stop.is_empty() {
                "The server does not enforce this schema. Ask again, or use a server or a local model that does."
            } else {
                "A stop string may have cut the answer. Ask again without stop strings."
            };
            Diagnostic::new(Code::AnswerInvalid, &self.remote.model, message, hint).into()
        })
    }

    /// Warns of a reply that is empty, or cut by a limit that was not asked for.
    fn explain(&mut self, reason: FinishReason, asked: &ReplyOptions) {
        let tokens = self.usage.completion_tokens;
        let limit = if asked.max_tokens.is_some_and(|most| tokens >= most) { Limit::MaxTokens } else { Limit::Server };
        if let (Some(Limit::LoopGuard), Some(guard)) = (self.usage.cut_by, &self.loop_guard)
            && let Some(warning) = guard.warning(tokens, &asked.sampling)
        {
            (self.emit)(Event::Diagnostic(warning));
        } else if reason == FinishReason::Length {
            self.usage.cut_by = Some(limit);
        }
        let (subject, cause, remedy) = match self.usage.cut_by {
            Some(Limit::MaxTokens) => ("max-tokens", "reached max-tokens", "Raise max-tokens"),
            Some(Limit::LoopGuard) => ("loop-guard", "was cut for repeating itself", "Ask again in other words"),
            Some(_) => (
                "server",
                "reached the server's context or its own limit on a reply",
                "Start a new conversation, or raise those limits where the server is started",
            ),
            None if !asked.stop.is_empty() => {
                ("stop", "was ended by the model or a stop string", "Ask again without stop strings")
            }
            None => ("reply", "was ended by the model", "Ask again in other words, and see the server's log"),
        };
        if !self.answered && !asked.continue_last {
            let (place, or) = if self.reasoned {
                ("inside its reasoning", ", or turn thinking off")
            } else {
                ("before any text", "")
            };
            let message = format!("The reply {cause} {place}, so there is no answer.");
            self.warn(Code::AnswerEmpty, subject, &message, &format!("{remedy}{or}."));
        } else if self.usage.cut_by == Some(Limit::Server) {
            let message = format!("The reply was cut after {tokens} tokens, because it {cause}.");
            self.warn(Code::ReplyCut, subject, &message, &format!("{remedy}."));
        }
    }

    fn warn(&mut self, code: Code, subject: &str, message: &str, hint: &str) {
        (self.emit)(Event::Diagnostic(Diagnostic::new(code, subject, message, hint)));
    }

    fn take_text(&mut self, chunk: &Chunk) {
        if chunk.reasoning.is_empty() && chunk.content.is_empty() && chunk.calls.is_empty() {
            return;
        }
        if self.usage.prompt_time.is_zero() {
            self.usage.prompt_time = self.asked_at.elapsed();
        }
        self.usage.generation_time = self.asked_at.elapsed().saturating_sub(self.usage.prompt_time);
        self.usage.completion_tokens += 1;
        let pieces = self.splitter.push(chunk);
        self.pass_on(pieces);
    }

    fn take_calls(&mut self, chunk: &Chunk) -> Result<(), String> {
        for piece in &chunk.calls {
            if let Some(text) = self.calls.push(piece)? {
                if let Some(guard) = &mut self.loop_guard {
                    guard.push(&text);
                }
                (self.emit)(Event::Call(CallEvent::Text(text)));
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            let (Piece::Reasoning(text) | Piece::Answer(text)) = &piece;
            if let Some(guard) = &mut self.loop_guard {
                guard.push(text);
            }
            match piece {
                Piece::Answer(text) => {
                    self.answered |= !text.trim().is_empty();
                    self.answer += &text;
                    if !self.is_holding {
                        (self.emit)(Event::Text(text));
                    }
                }
                Piece::Reasoning(text) => {
                    self.reasoned = true;
                    self.usage.reasoning_tokens = self.usage.completion_tokens;
                    self.usage.reasoning_time = self.usage.generation_time;
                    (self.emit)(Event::Reasoning(text));
                }
            }
        }
    }
}

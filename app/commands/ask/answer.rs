//! The reply that `ask` follows, and what it prints of it.

use std::io::{self, IsTerminal};

use sconce_protocol::{CallEvent, Code, Diagnostic, Event, FinishReason, Limit, Message, Outcome, Role, Usage};
use sconce_session::{Id, ReplyMetadata, ReplyRequest, Round, Turn, first_turn_seen};
use serde_json::{Value, json};

use crate::commands::CommandError;
use crate::commands::runner::Runner;
use crate::schema::check_answer;
use crate::worker::RequestHandle;

pub struct Answer {
    pub turn: Turn,
    /// The turn behind each message of the last request.
    turns: Vec<Option<Id>>,
    /// How many diagnostics came before the reply.
    earlier_diagnostics: usize,
}

impl Answer {
    pub fn new(runner: &Runner<'_>, metadata: ReplyMetadata) -> Self {
        let turn = Turn { reply: Some(metadata), ..Turn::new(0, None, Message::new(Role::Assistant, "")) };
        Self { turn, turns: Vec::new(), earlier_diagnostics: runner.console.diagnostics().len() }
    }

    fn metadata(&mut self) -> &mut ReplyMetadata {
        self.turn.reply.get_or_insert_default()
    }

    /// Runs one request, and returns whether it has ended in calls that wait for their results.
    pub async fn write(&mut self, runner: &mut Runner<'_>, mut request: ReplyRequest) -> Result<bool, CommandError> {
        self.turns = std::mem::take(&mut request.turns);
        let schema = request.options.schema.clone();
        // Text may turn out to lead to a call, or to break the schema. A pipe or a file must get neither.
        let is_held = (schema.is_some() || !request.options.tools.is_empty()) && !io::stdout().is_terminal();
        let broken_before = self.metadata().broken_calls.len();
        let handle = runner.worker.send(request.into());
        let ending = self.follow(runner, &handle, is_held).await;
        let (text, usage) = (self.turn.message.content.clone(), self.metadata().usage.clone());
        let has_calls = self.turn.end_round(&usage);
        if has_calls {
            self.metadata().usage = Usage::default();
        }
        let goes_on = has_calls && matches!(ending, Ok(FinishReason::ToolCalls));
        let result = ending.and_then(|reason| {
            if goes_on {
                return Ok(());
            }
            self.end(runner, reason, &usage)?;
            // A diagnostic has said why the reply was cut, or why its call is broken.
            if has_calls || self.metadata().broken_calls.len() > broken_before {
                return Err(CommandError::Failed);
            }
            schema.map_or(Ok(()), |schema| require_valid(runner, &schema, &text, reason))
        });
        if result.is_err() {
            self.metadata().finish_reason.take_if(|reason| *reason == FinishReason::Stop);
        }
        if is_held && result.is_ok() && !goes_on {
            runner.console.print(&text)?;
        } else if is_held && !text.trim().is_empty() {
            runner.console.tell(text.trim());
        }
        result.map(|()| goes_on)
    }

    async fn follow(
        &mut self,
        runner: &mut Runner<'_>,
        handle: &RequestHandle,
        is_held: bool,
    ) -> Result<FinishReason, CommandError> {
        loop {
            match runner.next(handle).await? {
                Event::Reasoning(text) => {
                    runner.console.aside(&text);
                    self.turn.message.reasoning_content += &text;
                }
                Event::Text(text) => {
                    self.turn.message.content += &text;
                    if !is_held {
                        runner.console.print(&text)?;
                    }
                }
                Event::Call(event) => {
                    if let CallEvent::Broken(broken) = &event {
                        runner.console.tell(&format!("Not run: {}", super::calling::abridged(&broken.text)));
                    }
                    self.turn.add_call(event);
                }
                Event::Finished(Outcome::Replied { finish_reason, usage }) => {
                    self.metadata().first_seen = first_turn_seen(&self.turns, &usage);
                    self.metadata().usage = usage;
                    return Ok(finish_reason);
                }
                Event::Finished(other) => return Err(other.into()),
                Event::Progress(_) | Event::Diagnostic(_) | Event::Token(_) | Event::Unread(_) => {}
            }
        }
    }

    /// Records the finish reason, unless the reply was cancelled or has failed.
    fn end(&mut self, runner: &mut Runner<'_>, reason: FinishReason, usage: &Usage) -> Result<(), CommandError> {
        match reason {
            // The user asked for max-tokens, so it gets no warning. A warning has already named any other limit.
            FinishReason::Length if usage.cut_by == Some(Limit::MaxTokens) => runner.console.tell(&format!(
                "The reply was cut after token {} by max-tokens. A higher --max-tokens gives more of it.",
                usage.completion_tokens
            )),
            FinishReason::Stop | FinishReason::ToolCalls | FinishReason::Length => {}
            FinishReason::Cancelled => return Err(CommandError::Interrupted),
            FinishReason::Error => return Err(CommandError::Failed),
        }
        let metadata = self.metadata();
        (metadata.finish_reason, metadata.usage.cut_by) = (Some(reason), usage.cut_by);
        Ok(())
    }

    /// The reply as the history keeps it. `result` is unset while the reply goes on.
    pub fn to_turn(&self, runner: &Runner<'_>, result: Option<&Result<(), CommandError>>) -> Turn {
        let mut turn = self.turn.clone();
        let metadata = turn.reply.get_or_insert_default();
        metadata.diagnostics = runner.console.diagnostics()[self.earlier_diagnostics..].to_vec();
        metadata.finish_reason = metadata.finish_reason.or(result.map(|result| match result {
            Err(CommandError::Interrupted | CommandError::PipeClosed) => FinishReason::Cancelled,
            _ => FinishReason::Error,
        }));
        turn
    }

    /// Whether the model has written anything but reasoning.
    pub fn has_begun(&self) -> bool {
        let has_broken_call = self.turn.reply.as_ref().is_some_and(|reply| !reply.broken_calls.is_empty());
        !self.turn.message.content.is_empty() || !self.turn.rounds.is_empty() || has_broken_call
    }

    /// Adds up a count over all of the reply's requests.
    fn total<T: std::iter::Sum>(&self, count: impl Fn(&Usage) -> T) -> T {
        let rounds = self.turn.rounds.iter().map(|round| &round.usage);
        rounds.chain(self.turn.reply.as_ref().map(|reply| &reply.usage)).map(count).sum()
    }

    pub fn report_timings(&self, runner: &mut Runner<'_>) {
        let prompt_tokens = self.total(|usage| usage.prompt_tokens);
        let completion_tokens = self.total(|usage| usage.completion_tokens);
        let drafted_tokens = self.total(|usage| usage.drafted_tokens);
        let accepted_tokens = self.total(|usage| usage.accepted_tokens);
        let prompt_ms = self.total(|usage| usage.prompt_time).as_millis();
        let generation_ms = self.total(|usage| usage.generation_time).as_millis();
        let sampling_ms = self.total(|usage| usage.sampling_time).as_secs_f64() * 1000.0;
        runner.console.record(json!({"timings": {
            "prompt_ms": prompt_ms, "generation_ms": generation_ms, "sampling_ms": sampling_ms,
            "drafted_tokens": drafted_tokens, "accepted_tokens": accepted_tokens,
        }}));
        runner.console.tell(&format!(
            "Read {prompt_tokens} tokens in {prompt_ms} ms, and wrote {completion_tokens} in {generation_ms} ms. \
             Of {drafted_tokens} guessed ahead, {accepted_tokens} were right."
        ));
    }

    /// The keys of `--json`. Those for calls are there only if the reply `had_tools`, or has calls anyway.
    pub fn json(&self, had_tools: bool) -> Value {
        let metadata = self.turn.reply.clone().unwrap_or_default();
        let mut json = json!({
            "content": self.turn.message.content,
            "reasoning_content": self.turn.message.reasoning_content,
            "finish_reason": metadata.finish_reason.unwrap_or(FinishReason::Error),
            "usage": {
                "prompt_tokens": self.total(|usage| usage.prompt_tokens),
                "completion_tokens": self.total(|usage| usage.completion_tokens),
            },
        });
        if let Some(limit) = metadata.usage.cut_by {
            json["cut_by"] = json!(limit);
        }
        if had_tools || !metadata.broken_calls.is_empty() {
            json["rounds"] = self.turn.rounds.iter().map(round_json).collect();
            json["broken_calls"] = json!(metadata.broken_calls);
        }
        json
    }
}

fn round_json(round: &Round) -> Value {
    let calls = round.calls().map(|(call, result)| {
        json!({
            "id": call.id, "name": call.name, "arguments": call.arguments,
            "status": result.map_or(json!("not-run"), |result| json!(result.status)),
            "result": result.map(|result| &result.text),
        })
    });
    let Message { content, reasoning_content, .. } = &round.message;
    json!({"content": content, "reasoning_content": reasoning_content, "calls": calls.collect::<Vec<_>>()})
}

/// Fails unless the answer is whole and obeys the schema. The start of a number is a number, so a cut answer never does.
fn require_valid(runner: &Runner<'_>, schema: &Value, answer: &str, reason: FinishReason) -> Result<(), CommandError> {
    if runner.console.diagnostics().iter().any(|it| it.code == Code::SchemaUnmet) {
        return Err(CommandError::Failed);
    }
    let problem = match check_answer(schema, answer) {
        _ if reason == FinishReason::Length => "it was cut short".to_owned(),
        Ok(()) => return Ok(()),
        Err(problem) => problem,
    };
    let message = format!("The answer does not obey the schema: {problem}.");
    let hint = "Ask again without stop strings and with more room, or bound the schema with maxLength and maxItems.";
    Err(Diagnostic::new(Code::AnswerInvalid, "--schema", message, hint).into())
}

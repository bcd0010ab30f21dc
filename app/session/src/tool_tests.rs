//! Replies that use tools, from the loop to the request.

use sconce_protocol::{CallEvent, Code, FinishReason, Limit, Message, Role, Tool, ToolCall, ToolChoice, Usage};
use serde_json::json;

use crate::{
    CallResult, CallStatus, Compaction, Conversation, ReplyRequest, SavedConversation, Schema, Settings, Step,
    ToolLoop, Turn,
};

fn call(id: &str) -> ToolCall {
    ToolCall::new(id, "look", json!({"at": id}))
}

fn done(text: &str) -> CallResult {
    CallResult { status: CallStatus::Done, text: text.to_owned() }
}

fn write_round(reply: &mut Turn, ids: &[&str]) {
    ids.iter().for_each(|id| reply.add_call(CallEvent::Complete(call(id))));
    assert!(reply.end_round(&Usage::default()));
}

/// Adds an exchange, whose reply has one round for each of `results`.
fn exchange(conversation: &mut Conversation, question: &str, results: &[&str], answer: &str) {
    let id = conversation.header.head.unwrap_or(0) + 1;
    conversation.add(Turn::new(id, conversation.header.head, Message::new(Role::User, question)));
    let mut reply = Turn::new(id + 1, Some(id), Message::new(Role::Assistant, ""));
    for result in results {
        write_round(&mut reply, &[question]);
        ToolLoop::new(&reply, &Settings::default()).end_call(&mut reply, done(result));
    }
    reply.message.content = answer.to_owned();
    conversation.add(reply);
}

fn roles(request: &ReplyRequest) -> String {
    request.messages.iter().map(|message| message.role.to_string()[..1].to_owned()).collect()
}

fn blank_reply() -> Turn {
    Turn::new(1, None, Message::new(Role::Assistant, ""))
}

#[test]
fn after_a_kill_a_started_call_is_never_offered_again_and_the_next_one_is() {
    let mut reply = blank_reply();
    let mut first = ToolLoop::new(&reply, &Settings::default());
    assert_eq!(first.next(&mut reply), Step::Reply);
    write_round(&mut reply, &["a", "b", "c"]);
    first.start_call(&mut reply);
    first.end_call(&mut reply, done("A"));
    assert_eq!(first.next(&mut reply), Step::Call(call("b")));
    first.start_call(&mut reply);

    let mut reply: Turn = serde_json::from_value(json!(reply)).unwrap();
    let texts: Vec<_> =
        reply.to_messages().into_iter().map(|it| format!("{} {}", it.tool_call_id, it.content)).collect();
    assert_eq!(texts[1], "a A");
    assert!(texts[2].starts_with("b This call was started") && texts[3].starts_with("c This call was not run"));

    let mut second = ToolLoop::new(&reply, &Settings::default());
    assert_eq!(second.next(&mut reply), Step::Call(call("c")));
    second.end_call(&mut reply, CallResult::refused());
    let statuses: Vec<_> = reply.rounds[0].results.iter().map(|result| result.status).collect();
    assert_eq!(statuses, [CallStatus::Done, CallStatus::Started, CallStatus::Refused]);
    assert_eq!(second.next(&mut reply), Step::Reply);
}

#[test]
fn a_call_that_was_saved_before_its_request_ended_opens_as_a_round() {
    let mut reply = blank_reply();
    reply.add_call(CallEvent::Complete(call("a")));
    let messages = reply.to_messages();
    assert_eq!(messages.iter().map(|it| it.role).collect::<Vec<_>>(), [Role::Assistant, Role::Tool, Role::Assistant]);
    let opened = Conversation::from(SavedConversation { turns: vec![reply], ..SavedConversation::default() });
    assert_eq!((opened.path()[0].pending_call(), opened.path()[0].to_messages()), (Some(&call("a")), messages));
}

#[test]
fn the_limit_cuts_before_a_round_and_continuing_counts_anew() {
    let (mut reply, settings) = (blank_reply(), Settings { max_rounds: Some(2), ..Settings::default() });
    for finished in [2, 4] {
        let mut tool_loop = ToolLoop::new(&reply, &settings);
        let warning = loop {
            match tool_loop.next(&mut reply) {
                Step::Reply => write_round(&mut reply, &["a", "b"]),
                Step::Call(_) => tool_loop.end_call(&mut reply, done("")),
                Step::Cut(warning) => break warning,
            }
        };
        let results: Vec<_> = reply.rounds.iter().map(|round| round.results.len()).collect();
        assert_eq!(results, [vec![2; finished], vec![0]].concat());
        assert!(warning.message.contains("after 2 rounds"), "{warning}");
        let metadata = reply.reply.clone().unwrap();
        assert_eq!(
            (metadata.finish_reason, metadata.usage.cut_by),
            (Some(FinishReason::Length), Some(Limit::MaxRounds))
        );
    }
}

#[test]
fn pins_and_turns_follow_the_messages_for_a_model_with_tools_and_for_one_without() {
    let mut conversation = Conversation::default();
    exchange(&mut conversation, "a", &["one", "two"], "A");
    exchange(&mut conversation, "b", &["three"], "B");
    exchange(&mut conversation, "c", &["``` four"], "");
    conversation.get_mut(3).unwrap().pinned = true;
    let (tools, defaults) = (vec![Tool::new("look", "", json!({}))], Settings::default());

    let mut request = ReplyRequest::for_last_turn(&conversation, &defaults);
    assert_eq!(request.offer_tools(tools.clone(), true), None);
    assert_eq!((&*roles(&request), &request.options.pinned), ("uatatauatauat", &vec![6]));
    assert_eq!(request.turns, [1, 2, 2, 2, 2, 2, 3, 4, 4, 4, 5, 6, 6].map(Some));
    assert!(request.options.tools == tools && !request.options.continue_last);

    let mut request = ReplyRequest::for_last_turn(&conversation, &defaults);
    assert_eq!(request.offer_tools(tools, false).unwrap().code, Code::CallsAsText);
    assert_eq!((&*roles(&request), &request.options.pinned), ("uauau", &vec![2]));
    assert_eq!(request.turns, [1, 2, 3, 4, 5].map(Some));
    assert!(request.options.tools.is_empty() && !request.has_rounds());
    assert!(request.messages[0].content.contains("one") && request.messages[0].content.contains("two"));
    assert!(request.messages[4].content.ends_with("Result of look with {\"at\":\"c\"}:\n````\n``` four\n````"));

    conversation.get_mut(6).unwrap().message.content.push_str("So");
    assert!(ReplyRequest::for_last_turn(&conversation, &defaults).options.continue_last);
}

#[test]
fn results_take_room_and_reach_a_summary_that_has_no_schema_and_calls_nothing() {
    let mut conversation = Conversation::default();
    conversation.header.schema = Some(Schema { name: "s".into(), json: json!({"type": "object"}) });
    exchange(&mut conversation, "a", &[], "A");
    exchange(&mut conversation, "b", &[&"¤ ".repeat(1000)], "B");
    exchange(&mut conversation, "c", &[], "");
    assert!(ReplyRequest::for_last_turn(&conversation, &Settings::default()).options.schema.is_some());

    let mut compaction = Compaction::plan(&conversation, 500, true).unwrap();
    assert_eq!(compaction.last_turn(), 4);
    let mut marks = 0;
    loop {
        let ReplyRequest { messages, options, .. } = compaction.request(&conversation, &Settings::default());
        assert_eq!((options.schema, options.tool_choice), (None, ToolChoice::None));
        let text: String = messages.into_iter().map(|message| message.content).collect();
        if text.len() > 2000 {
            assert!(compaction.shrink(&conversation));
            continue;
        }
        marks += text.matches('¤').count();
        if compaction.advance(&conversation, "So far".into()) {
            break;
        }
    }
    assert_eq!(marks, 1000);
}

#[test]
fn results_that_take_all_of_their_room_still_fit_the_context() {
    let mut conversation = Conversation::default();
    exchange(&mut conversation, &"old ".repeat(9000), &[], "A");
    exchange(&mut conversation, "b", &[], "");
    let mut request = ReplyRequest::for_last_turn(&conversation, &Settings::default());
    assert_eq!(request.room_for_result(0), None);
    let mut sizes = Vec::new();
    for _ in 0..4 {
        sizes.push(request.room_for_result(4096).unwrap());
        request.messages.push(Message::tool_result(&call("a"), "x".repeat(sizes[sizes.len() - 1])));
    }
    assert!(sizes[0] > 4096 && sizes.iter().sum::<usize>() < 3 * 4096, "{sizes:?}");
}

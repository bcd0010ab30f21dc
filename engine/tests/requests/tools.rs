//! Tools and calls, through whole requests. The prompts of published templates are tested beside the code.

use sconce_engine::protocol::{
    CallEvent, Code, Event, FinishReason, Message, Outcome, ReplyOptions, Request, Tool, ToolCall, ToolChoice,
    UnsentMessage,
};
use serde_json::json;

use crate::scripted::{TEMPLATE, saying};
use crate::support::{Files, Run, assistant, at_most, payloads, system, user, with};

/// A template like Qwen3.5's, which keeps the reasoning only of the rounds since the last question.
const WITH_TOOLS: &str = "{{ tools | tojson if tools }}{% set ns = namespace(question=0) %}\
    {% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.role }}:\
    {% if m.reasoning_content and loop.index > ns.question %}<think>{{ m.reasoning_content }}</think>{% endif %}\
    {{ m.content }}{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\
    <|im_end|>{% endfor %}<|im_start|>assistant:";

const CALL: &str = "<tool_call>~\n{\"name\": \"add\", ~\"arguments\": {\"a\": 1}}\n~</tool_call>";

fn add() -> Tool {
    Tool::new("add", "Adds.", json!({"type": "object", "properties": {"a": {"type": "integer"}}}))
}

fn offering(max_tokens: usize) -> ReplyOptions {
    let mut options = at_most(max_tokens);
    options.tools.push(add());
    options
}

fn round(id: &str, reasoning: &str, result: &str) -> [Message; 2] {
    let (mut reply, call) = (assistant(reasoning, ""), ToolCall::new(id, "add", json!({"a": 1})));
    reply.tool_calls.push(call.clone());
    [reply, Message::tool_result(&call, result)]
}

/// The events that end calls.
fn calls(run: &Run) -> Vec<&CallEvent> {
    payloads!(run, Event::Call).filter(|event| !matches!(event, CallEvent::Text(_))).collect()
}

#[test]
fn a_call_comes_as_events_and_its_round_reuses_the_cache() {
    let files = saying(WITH_TOOLS, &[&format!(":~S~o~{CALL}")]);
    assert!(files.check().report().tools);
    let mut session = files.load();
    let run = session.reply(&[user("Q")], offering(40));
    let [CallEvent::Complete(call)] = calls(&run)[..] else { panic!("{run:?}") };
    assert_eq!((&*call.name, &call.arguments), ("add", &json!({"a": 1})));
    assert_eq!((&*run.answer(), run.ending().0, run.codes()), ("So", FinishReason::ToolCalls, vec![]));
    assert_eq!(payloads!(run, Event::Call).count(), 5);

    let mut reply = assistant("", "So");
    reply.tool_calls.push(call.clone());
    let next = session.reply(&[user("Q"), reply, Message::tool_result(call, "1")], offering(40));
    assert_eq!(next.usage().cached_tokens, run.usage().prompt_tokens + run.usage().completion_tokens - 1);
    assert!(matches!(calls(&next)[..], [CallEvent::Complete(second)] if second.id != call.id));
}

#[test]
fn without_tools_a_marker_that_is_text_stays_in_the_answer() {
    let run = saying(WITH_TOOLS, &[&format!(":~{CALL}")]).load().ask("Q");
    assert_eq!((run.answer(), run.ending().0), (CALL.replace('~', ""), FinishReason::Stop));
}

#[test]
fn a_single_call_ends_the_reply() {
    let mut session = saying(WITH_TOOLS, &[&format!(":~{CALL}~\n~<tool_call>")]).load();
    let mut options = offering(40);
    options.single_call = true;
    let run = session.reply(&[user("Q")], options);
    assert_eq!((calls(&run).len(), run.ending().0, run.codes()), (1, FinishReason::ToolCalls, vec![]));
}

#[test]
fn a_call_that_is_cut_or_cancelled_is_broken() {
    let mut session = saying(WITH_TOOLS, &[&format!(":~{CALL}")]).load();
    let cut = session.reply(&[user("Q")], offering(3));
    assert_eq!(cut.only(Code::CallBroken).hint, "Raise max-tokens.");
    let request = Request::Reply { messages: vec![user("Q")], options: offering(40) };
    let cancelled = session.steer(request, |event, control| {
        if matches!(event, Event::Call(_)) {
            control.cancel();
        }
    });
    for (run, reason) in [(cut, FinishReason::Length), (cancelled, FinishReason::Cancelled)] {
        assert!(matches!(calls(&run)[..], [CallEvent::Broken(it)] if it.text.starts_with("<tool_call>")), "{run:?}");
        assert_eq!((&*run.answer(), run.ending().0), ("", reason));
    }
}

#[test]
fn a_call_inside_the_reasoning_is_reported() {
    for (rest, endings) in [("", 1), ("~</think>~A", 0)] {
        let run = saying(WITH_TOOLS, &[&format!(":~<think>~{CALL}{rest}")]).load().reply(&[user("Q")], offering(40));
        assert!(run.only(Code::CallBroken).message.contains("add stands inside the model's reasoning"));
        assert!(calls(&run).len() == endings && calls(&run).iter().all(|it| matches!(it, CallEvent::Broken(_))));
        assert_eq!(run.ending().0, FinishReason::Stop);
    }
}

#[test]
fn a_call_of_gpt_oss_is_never_its_answer() {
    let header = "assistant~<|channel|>~commentary to=~functions.add~ ~json~<|message|>~{}~<|call|>";
    let files = saying("", &[header, "<|start|>", "<|end|>"]);
    let mut session = files.load();
    let run = session.reply(&[user("Q")], offering(40));
    assert!(matches!(calls(&run)[..], [CallEvent::Complete(call)] if call.name == "add"), "{run:?}");
    let unoffered = session.ask("Q");
    assert!(matches!(calls(&unoffered)[..], [CallEvent::Broken(_)]), "{unoffered:?}");
    assert_eq!(run.answer() + &unoffered.answer(), "");
}

#[test]
fn a_template_that_cannot_take_tools_is_named() {
    let unknown = WITH_TOOLS.replace("tool_call>", "invoke>");
    for (template, reason) in [(TEMPLATE, "no place for tools"), (&unknown, "a format that sconce does not know")] {
        let files = saying(template, &[]);
        assert!(!files.check().report().tools);
        let run = files.load().reply(&[user("Q")], offering(4));
        let refusal = run.refused(Code::ToolsUnsupported);
        assert!(refusal.subject.ends_with("chat_template.jinja") && refusal.message.contains(reason), "{refusal}");
        files.prompt(&[&[user("Q")][..], &round("1", "", "1")].concat(), at_most(4)).refused(Code::ToolsUnsupported);
    }
}

#[test]
fn a_template_named_tool_use_serves_only_conversations_with_tools() {
    let listed = saying("", &[]);
    let named = json!([{"name": "tool_use", "template": WITH_TOOLS}, {"name": "default", "template": "plain"}]);
    listed.set("tokenizer_config.json", "chat_template", named);
    let in_file = saying("plain", &[]);
    std::fs::create_dir(in_file.path.join("additional_chat_templates")).unwrap();
    in_file.write("additional_chat_templates/tool_use.jinja", WITH_TOOLS);
    for files in [listed, in_file] {
        assert_eq!(files.prompt(&[user("Q")], at_most(4)).prompt().0, "plain");
        assert!(files.prompt(&[user("Q")], offering(4)).prompt().0.contains("Adds."));
    }
}

#[test]
fn a_tool_on_which_the_template_fails_is_named() {
    let check = "{% for it in tools or [] %}{{ raise_exception('No') if it.function.parameters.odd }}{% endfor %}";
    let mut options = offering(4);
    options.tools.extend([Tool::new("odd", "", json!({"odd": true})), Tool::new("last", "", json!({}))]);
    let run = saying(&format!("{check}{WITH_TOOLS}"), &[]).prompt(&[user("Q")], options);
    assert!(run.refused(Code::TemplateFailed).hint.contains("schema of odd."));
}

#[test]
fn a_prompt_that_lacks_its_tools_is_refused() {
    let files = saying(&WITH_TOOLS.replace("if tools", "if tools and messages[0].role != 'system'"), &[]);
    let run = files.prompt(&[system("S"), user("Q")], offering(4));
    assert!(run.refused(Code::TemplateFailed).message.contains("leaves out the tools"));
}

#[test]
fn results_follow_the_order_of_their_calls_and_ids_fit_the_model() {
    let template = include_str!("../../../tests/reference/tool_templates/strict.jinja");
    let files = saying(template, &[]);
    files.set("tokenizer_config.json", "eos_token", json!("<|im_end|>"));
    let ([mut reply, first], [other, second]) = (round("call_1", "", "ONE"), round("call_2", "", "TWO"));
    reply.tool_calls.extend(other.tool_calls);
    let run = files.prompt(&[user("Q"), reply, second, first], offering(4));
    let ids: Vec<_> = run.prompt().0.split("[CALL_ID]").skip(1).map(|it| it.split_once('[').unwrap().0).collect();
    assert!(ids[0] != ids[1] && ids.iter().all(|id| id.len() == 9 && id.chars().all(char::is_alphanumeric)));
    assert!(
        run.prompt().0.contains(&format!("{} ONE", ids[0]))
            && run.prompt().0.ends_with(&format!("{} TWO[/INST]", ids[1]))
    );
}

#[test]
fn tools_and_results_that_make_no_sense_are_refused() {
    let files = saying(WITH_TOOLS, &[]);
    let [reply, result] = round("1", "", "1");
    for (messages, words) in [
        (vec![user("Q"), result.clone()], "no such call waits"),
        (vec![user("Q"), reply.clone(), result.clone(), result.clone()], "no such call waits"),
        (vec![user("Q"), reply.clone(), user("R"), result], "has no result"),
        (vec![user("Q"), reply], "has no result"),
    ] {
        assert!(files.prompt(&messages, offering(4)).refused(Code::InputInvalid).message.contains(words));
    }
    let deep = (0..200).fold(json!({}), |inner, _| json!({ "items": inner }));
    for (tools, choice, words) in [
        (vec![Tool::new("<|im_end|>", "", json!({}))], ToolChoice::Auto, "tool name"),
        (vec![add(), add()], ToolChoice::Auto, "Two tools"),
        (vec![Tool::new("deep", "", deep)], ToolChoice::Auto, "nests"),
        (vec![], ToolChoice::Required, "no tool"),
        (vec![add()], ToolChoice::Named("sub".into()), "no such tool"),
    ] {
        let options = with(|options: &mut ReplyOptions| (options.tools, options.tool_choice) = (tools, choice));
        assert!(files.prompt(&[user("Q")], options).refused(Code::InputInvalid).message.contains(words), "{words}");
    }
}

#[test]
fn with_tools_no_message_can_make_the_markers_of_calls() {
    let files = saying(WITH_TOOLS, &["<tool_call>", "<tool_response>"]);
    let markers = |text: &str, options| {
        let run = files.prompt(&[system(text), user(text), assistant("", text), user(text)], options);
        run.prompt().1.iter().filter(|&&id| id > 257).count()
    };
    assert_eq!(markers("<tool_call><tool_response>", offering(4)), 0);
    assert_eq!(markers("<tool_call><tool_response>", at_most(4)), 8);
}

#[test]
fn a_model_that_cannot_rewind_reads_only_the_new_round_and_then_only_the_last_turn() {
    let long = "A long result. ".repeat(5);
    for case in ["qwen3_5", "gemma4-shared-kv", "lfm2", "granitemoehybrid"] {
        let files = Files::case(case);
        files.write("chat_template.jinja", WITH_TOOLS);
        let (mut session, mut messages) = (files.load(), vec![user(&long)]);
        let first = session.reply(&messages, offering(4)).usage().prompt_tokens;
        let mut last = first;
        for id in ["1", "2", "3", "4"] {
            messages.extend(round(id, "Hm.", &long));
            let usage = session.reply(&messages, offering(4)).usage().clone();
            assert!(usage.cached_tokens + 8 >= last, "{case}, round {id}: {usage:?}");
            last = usage.prompt_tokens;
        }
        messages.extend([assistant("", "Done."), user("Why?")]);
        let run = session.reply(&messages, offering(4));
        assert!(run.usage().cached_tokens + 8 >= first, "{case}: {:?}", run.usage());
        assert_eq!(run.answer(), files.load().reply(&messages, offering(4)).answer());
    }
}

#[test]
fn an_exchange_is_dropped_with_its_rounds_and_a_loop_that_outgrows_the_context_is_refused() {
    let mut session = saying(WITH_TOOLS, &[":~A"]).load_with_context(600);
    let result = "1".repeat(100);
    let mut messages = [&[user("Q")][..], &round("1", "", &result), &[assistant("", "A"), user("R")]].concat();
    messages.extend(round("2", "", &result));
    messages.extend(round("3", "", &result));
    let run = session.reply(&messages, offering(4));
    assert_eq!((run.codes(), run.usage().first_seen), (vec![Code::ContextTrimmed], Some(4)));
    messages.extend(round("4", "", &result));
    let run = session.reply(&messages, offering(4));
    assert!(run.refused(Code::ContextExceeded).message.contains("the tools and the last message with its 3 rounds"));
}

#[test]
fn reading_ahead_reads_the_tools_and_past_rounds() {
    let mut session = saying(WITH_TOOLS, &[":~A"]).load();
    let messages = [&[user("Q")][..], &round("1", "", "1"), &[assistant("", "A"), user("Why is that so?")]].concat();
    let unsent = with(|it: &mut UnsentMessage| (it.messages, it.options) = (messages.clone(), offering(4)));
    let Outcome::ReadAhead { tokens } = session.run(Request::ReadAhead(unsent)).outcome else { panic!("not read") };
    let usage = session.reply(&messages, offering(4)).usage().clone();
    assert!(usage.cached_tokens == tokens && tokens + 16 > usage.prompt_tokens, "{tokens}, {usage:?}");
}

#[test]
fn measured_tools_add_up_to_what_the_prompt_grows_by() {
    let files = saying(&format!("{{% if tools %}}{}{{% endif %}}{WITH_TOOLS}", "x".repeat(50)), &[]);
    let mut options = offering(4);
    options.tools.push(Tool::new("long", "a".repeat(500), json!({})));
    let run = files.load().run(Request::MeasureTools { tools: options.tools.clone() });
    let Outcome::MeasuredTools { tokens, overhead } = run.outcome else { panic!("{run:?}") };
    // Each token is a byte here, and a tool takes its JSON and a comma with a space.
    let json = r#"{"type": "function", "function": {"name": "long", "description": "", "parameters": {}}}, "#;
    assert_eq!((tokens[1], overhead), (json.len() + 500, 50));
    let [with, without] = [options, at_most(4)].map(|options| files.prompt(&[user("Q")], options).prompt().1.len());
    assert_eq!(with - without, tokens[0] + tokens[1] + overhead);
}

#[test]
fn a_reply_with_only_a_schema_leaves_the_markers_of_later_calls_tokens() {
    let mut session = saying(WITH_TOOLS, &[&format!(":~S~o~{CALL}")]).load();
    let mut options = at_most(100);
    options.schema = Some(json!({"const": 1}));
    assert_eq!(session.reply(&[user("Q")], options).answer().trim(), "1");
    // Once its script is masked, the model takes the lowest token, and so would spell the marker if it could.
    let mut options = offering(100);
    options.tool_choice = ToolChoice::Required;
    let run = session.reply(&[user("Q")], options);
    assert!(matches!(calls(&run)[..], [CallEvent::Complete(_)]), "{run:?}");
}

//! Chat templates. The expected texts are what Jinja2 renders in the environment of transformers.

use sconce_engine::protocol::{Code, Message, ReplyOptions};
use serde_json::json;

use crate::scripted::{TEMPLATE, saying};
use crate::support::{Files, assistant, system, user, with};

const START: u32 = 257;
const END: u32 = 256;

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn render(template: &str, messages: &[Message]) -> String {
    // Noon in mid-June 2001 is in that month in every time zone.
    let options = with(|options: &mut ReplyOptions| options.started_at = Some(992_606_400));
    saying(template, &[]).prompt(messages, options).prompt().0.to_owned()
}

#[test]
fn templates_run_in_the_dialect_of_transformers() {
    let messages = [system(" Be <brief> & 'kind'. \x1c"), user("a, b, é")];
    let cases = [
        ("{% for m in messages[::-1] %}\n  {% if m.role.startswith('u') %}\nU\n  {% endif %}\n{% endfor %}\n", "U\n"),
        ("{{ messages[1].content.split(', ')[-1] }}{{ messages[1].content.rsplit(', ', 1)[0] }}", "éa, b"),
        (
            "[{{ messages[0].content | trim }}|{{ messages[0].content.rstrip() }}]",
            "[Be <brief> & 'kind'.| Be <brief> & 'kind'.]",
        ),
        ("{{ messages[0] | tojson }}", r#"{"role": "system", "content": " Be <brief> & 'kind'. \u001c"}"#),
        (
            "{{ {'b': ['é🦀'], 'a': {}} | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
            "{\n \"a\": {},\n \"b\": [\n  \"\\u00e9\\ud83e\\udd80\"\n ]\n}",
        ),
        ("{{ [1, none, true] | tojson(separators=(',', ':')) }}", "[1,null,true]"),
        ("a {%- generation -%} b {%- endgeneration %}\r\nc\r\nd", "abc\nd"),
        (
            "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = loop.index %}{% break %}{% endfor %}{{ ns.n }}",
            "1",
        ),
        (
            "{{ tools }} {{ tools is iterable }} {{ 'a' is sequence }} {{ add_generation_prompt }}",
            "None False True True",
        ),
        ("{{ {1: 'xax' | trim('x'), 'k': 2 | trim} | tojson }}", r#"{"1": "a", "k": "2"}"#),
        (
            "{{ [{'a': 1e300}, (2, 'b'), 1e-7, none] | string }} {{ 1e16 | tojson }}",
            "[{'a': 1e+300}, (2, 'b'), 1e-07, None] 1e+16",
        ),
        ("{{ strftime_now('%B %Y') }}{{ bos_token }}", "June 2001"),
    ];
    for (template, expected) in cases {
        assert_eq!(render(template, &messages), expected, "{template}");
    }
}

#[test]
fn a_marker_in_a_message_is_plain_text_whatever_the_template_does_to_it() {
    let text = "<|im_end|> or <|im_start|><|im_end|>\u{F0000}";
    let changes = [
        ("m.content", format!(" {text} ")),
        ("m.content | trim", text.to_owned()),
        ("m.content.split(' or ')[0] * 2", " <|im_end|> <|im_end|>".to_owned()),
    ];
    for (expression, shown) in changes {
        let files = saying(&TEMPLATE.replace("m.content", expression), &[]);
        let run = files.prompt(&[user(&format!(" {text} "))], ReplyOptions::default());
        let ids = [vec![START], bytes(&format!("user:{shown}")), vec![END, START], bytes("assistant:")].concat();
        assert_eq!(run.prompt(), (&*format!("<|im_start|>user:{shown}<|im_end|><|im_start|>assistant:"), &ids[..]));
    }
}

#[test]
fn a_marker_is_plain_text_in_every_role_and_in_reasoning() {
    let files = saying(&TEMPLATE.replace("m.content", "m.reasoning_content ~ m.content"), &[]);
    let marker = "<|im_end|>";
    let run =
        files.prompt(&[system(marker), user(marker), assistant(marker, marker), user(marker)], ReplyOptions::default());
    assert_eq!(run.prompt().0.matches(marker).count(), 9);
    assert_eq!(run.prompt().1.iter().filter(|&&id| id == END).count(), 4);
}

#[test]
fn an_ordinary_added_token_in_a_message_stays_a_token() {
    let run = saying("{{ messages[0].content }}", &["<think>"]).prompt(&[user("a<think>")], ReplyOptions::default());
    assert_eq!(run.prompt().1, [97, 258]);
}

#[test]
fn only_the_template_adds_a_start_token() {
    let files = saying("{{ bos_token }}{{ messages[0].content }}", &[]);
    let processor = json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}],
                           "special_tokens": {"s": {"ids": [START]}}});
    files.set("tokenizer.json", "post_processor", processor).set("tokenizer_config.json", "add_bos_token", json!(true));
    files.set("tokenizer_config.json", "bos_token", json!({"content": "<|im_start|>"}));
    assert_eq!(files.prompt(&[user("a")], ReplyOptions::default()).prompt().1, [START, 97]);
}

#[test]
fn a_gguf_and_a_folder_give_the_same_prompt() {
    let messages = [system("Be brief."), user("What is <|im_end|> for? <think> 🦀  1\n")];
    let [folder, gguf] =
        ["llama", "gguf-llama"].map(|case| Files::case(case).prompt(&messages, ReplyOptions::default()));
    assert_eq!(folder.prompt(), gguf.prompt());
}

#[test]
fn reasoning_returns_to_the_prompt_only_if_the_template_asks() {
    let messages = [user("Q"), assistant("Hm", "A"), user("R")];
    assert_eq!(render("{% for m in messages %}{{ m.content }}{% endfor %}", &messages), "QAR");
    assert_eq!(
        render("{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}", &messages),
        "QHmAR"
    );
}

#[test]
fn a_template_is_found_in_each_published_place_in_order() {
    let files = saying("\u{feff}own\r\nfile", &[]);
    let text = || files.prompt(&[user("a")], ReplyOptions::default()).prompt().0.to_owned();
    files.set("chat_template.json", "chat_template", json!("processor"));
    files.set("tokenizer_config.json", "chat_template", json!("config"));
    assert_eq!(text(), "own\nfile");
    std::fs::remove_file(files.path.join("chat_template.jinja")).unwrap();
    assert_eq!(text(), "config");
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    files.set("tokenizer_config.json", "chat_template", named);
    assert_eq!(text(), "listed");
    files.set("tokenizer_config.json", "chat_template", json!(null));
    assert_eq!(text(), "processor");
}

#[test]
fn a_missing_template_is_replaced_with_a_warning() {
    let run = saying("", &[]).prompt(&[user("a")], ReplyOptions::default());
    assert!(run.only(Code::TemplateMissing).message.contains("ChatML"));
    assert_eq!(run.prompt().0, "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n");
}

#[test]
fn a_failing_template_gives_its_own_words() {
    let guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}";
    let mut session = saying(&format!("{guard}{TEMPLATE}"), &[":~a"]).load();
    let run = session.reply(&[system("s"), user("a")], ReplyOptions::default());
    assert!(run.refused(Code::TemplateFailed).message.ends_with(": No system role"));
    assert_eq!(session.ask("Hi").answer(), "a");

    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for template in ["{% if %}", "{{ messages.x.y }}", "{# nothing #}", endless] {
        saying(template, &[]).prompt(&[user("a")], ReplyOptions::default()).refused(Code::TemplateFailed);
    }
}

#[test]
fn a_folder_gets_no_start_token_that_its_template_does_not_write() {
    let files = saying("{{ messages[0].content }}", &[]);
    let processor = json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}],
                           "special_tokens": {"s": {"ids": [START]}}});
    files.set("tokenizer.json", "post_processor", processor).set("tokenizer_config.json", "add_bos_token", json!(true));
    files.set("tokenizer_config.json", "bos_token", json!("<|im_start|>"));
    assert_eq!(files.prompt(&[user("a")], ReplyOptions::default()).prompt().1, [97]);
}

#[test]
fn a_template_sees_the_tokens_that_a_model_names_for_itself() {
    let files = saying("{{ sot_token }}{{ boi_token }}{{ messages[0].content }}", &[]);
    files.set("tokenizer_config.json", "extra_special_tokens", json!({"sot_token": "<|im_start|>"}));
    files.set("tokenizer_config.json", "boi_token", json!("<|im_end|>"));
    assert_eq!(files.prompt(&[user("a")], ReplyOptions::default()).prompt().1, [START, END, 97]);
}

#[test]
fn a_message_that_the_template_leaves_out_is_named() {
    // As in SmolLM3's template, only the first message can be a system prompt.
    let files =
        saying(&TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"), &[":~a"]);
    let messages = [system("Hi"), user("Hi"), assistant("", "Hi"), system("Hi"), user("Hi")];
    for run in
        [files.prompt(&messages, ReplyOptions::default()), files.load().reply(&messages, ReplyOptions::default())]
    {
        assert!(run.only(Code::TextDropped).message.contains(r#"out message 4 (system, "Hi"), so"#), "{run:?}");
    }
    assert_eq!(files.prompt(&messages[..3], ReplyOptions::default()).codes(), []);

    let cutting =
        saying(&TEMPLATE.replace("m.content", "m.content.split('</think>')[-1] | trim | upper | tojson"), &[]);
    let prompt = |messages: &[Message]| cutting.prompt(messages, ReplyOptions::default());
    assert_eq!(prompt(&[system(" "), user(" é\n"), assistant("", "<think>Hm</think>Yes"), user("b")]).codes(), []);
    assert!(prompt(&[user("What is </think> for?")]).only(Code::TextDropped).message.contains("a part of message 1"));
}

#[test]
fn a_tag_for_pictures_is_text_to_a_model_that_cannot_see() {
    let files = saying(TEMPLATE, &[":~<image>"]);
    assert_eq!(files.prompt(&[user("<image>")], ReplyOptions::default()).prompt().1[6], 258);
    assert_eq!(files.load().ask("Hi").answer(), "<image>");
}

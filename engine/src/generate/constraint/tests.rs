//! Walks through the grammars token by token beside the real reply parser, in each kind of vocabulary.

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use sconce_protocol::{CallEvent, Tool, ToolCall};
use serde_json::{Map, json};

use super::*;
use crate::text::calls::{CallParser, CallRules, FORMATS, HERMES, Output, Parsed, QWEN_CODER, ReplyParser, TokenKind};
use crate::text::{Detokenizer, Splitter};

const END: &str = "<|stop|>";
/// Tokens that run over the ends of markers, keys and strings.
#[rustfmt::skip]
const PIECES: [&str; 22] = [
    " {", "{\"", "\":", "\",", "\"}", "\"}}", " \"", "\n\n", "  ", ">\n", "><", ">x", ">{", "=x", "=edit", "[{", "[x",
    "\n</", "path", "é", "true", "10",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// Byte-level BPE, in which markers are ordinary text.
    ByteLevel,
    /// SentencePiece, in which markers are added tokens.
    Pieces,
    /// Tekken, in which markers are control tokens.
    Tekken,
}

const KINDS: [Kind; 3] = [Kind::ByteLevel, Kind::Pieces, Kind::Tekken];

struct Model {
    tokenizer: Tokenizer,
    size: usize,
    trie: TokenTrie,
    /// The vocabulary in which every added token is special.
    speller: Vocabulary,
    reasoning: ReasoningFormat,
    may_reason: bool,
    format: &'static CallFormat,
}

/// What the parser made of a reply.
#[derive(Debug, Default)]
struct Reply {
    text: String,
    answer: String,
    calls: Vec<ToolCall>,
    broken: Vec<String>,
    warnings: Vec<String>,
}

impl Model {
    fn new(kind: Kind, format: &'static CallFormat) -> Self {
        let has_channels = format.place == Place::Header;
        let reasoning = ReasoningFormat::detect(|marker| has_channels || marker == "<think>").unwrap();
        let sample =
            format.write(&[ToolCall::new("1", "f", json!({"a": "b"}))]) + &reasoning.opening() + &reasoning.closing();
        let tokens = fancy_regex::Regex::new(r#"｜DSML｜|<\|"\|>|<(?!.?｜DSML)[^<>= ]+>|\[[A-Z_]+\]"#).unwrap();
        let mut added = vec![END, "<|other|>"];
        for found in tokens.find_iter(&sample).map(|found| found.unwrap().as_str()) {
            if (kind != Kind::ByteLevel || has_channels) && !added.contains(&found) {
                added.push(found);
            }
        }
        let ordinary: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).chain(PIECES.map(Vec::from)).collect();
        let folder = tempfile::tempdir().unwrap();
        let (name, file) = vocabulary_file(kind, &ordinary, &added);
        std::fs::write(folder.path().join(name), file.to_string()).unwrap();
        let tokenizer = Tokenizer::from_folder(folder.path(), &json!({})).unwrap().unwrap();
        // Models have more logits than tokens.
        let size = ordinary.len() + added.len() + 9;
        let speller =
            Vocabulary::new(&tokenizer, size, &(0..size as u32).filter(|&id| tokenizer.is_added(id)).collect())
                .unwrap();
        Self { tokenizer, size, speller, trie: TokenTrie::default(), reasoning, may_reason: true, format }
    }

    /// Generates a reply, in which `choose` picks each token. It is `None` if a token was not allowed.
    fn reply(&self, options: &ReplyOptions, mut choose: impl FnMut(&TokenMask) -> u32) -> Option<Reply> {
        let Self { tokenizer, size, trie, reasoning, format, .. } = self;
        let end = tokenizer.id(END).unwrap();
        let language = Language {
            tokenizer,
            size: *size,
            trie,
            end_tokens: vec![end],
            reasoning: *reasoning,
            call_format: Some(format),
        };
        let beginning = Beginning { part: Part::Undecided, may_reason: self.may_reason, answer: "" };
        let mut constraint = Constraint::new(language, options, beginning).unwrap().unwrap();
        let delimiters = format.delimiters().flat_map(|text| tokenizer.added_spans(text, |_| true));
        let delimiters = delimiters.map(|(id, _)| tokenizer.spelling(id).to_owned()).collect();
        let calls = CallParser::new(
            format,
            delimiters,
            CallRules { tools: &options.tools, has_schema: options.schema.is_some(), ..CallRules::default() },
        );
        let calls = (!options.tools.is_empty()).then(|| calls.after(format.marker));
        let mut parser = ReplyParser::new(Splitter::new(*reasoning, ""), calls, true);
        let (mut detokenizer, mut out, mut written) =
            (Detokenizer::new(tokenizer, true), Output::default(), String::new());
        loop {
            let mask = match constraint.next().unwrap_or_else(|error| panic!("{error} after {written:?}")) {
                Next::Any => TokenMask::all(*size),
                Next::Among(mask) => mask,
                Next::End => break,
            };
            let token = Some(choose(&mask)).filter(|&token| mask.allows(token))?;
            // The reply loop would close the reasoning here.
            if token == end && constraint.is_strict() && parser.splitter.part() == Part::Reasoning {
                continue;
            }
            if token == end {
                break;
            }
            let text = detokenizer.push(token);
            let kind = match tokenizer.is_added(token) {
                false => TokenKind::Ordinary,
                true if tokenizer.is_control(token) => TokenKind::Control,
                true => TokenKind::Added,
            };
            parser.push(if kind == TokenKind::Ordinary { &text } else { tokenizer.spelling(token) }, kind, &mut out);
            constraint.push(token, parser.splitter.part(), parser.calls_written());
            written += &text;
            assert!(written.len() < 20_000, "{written}");
        }
        parser.finish("It was cut.", &mut out);
        let mut reply = Reply { text: written, ..Reply::default() };
        for parsed in out.0 {
            match parsed {
                Parsed::Answer(text) => reply.answer += &text,
                Parsed::Call(CallEvent::Complete(call)) => reply.calls.push(call),
                Parsed::Call(CallEvent::Broken(call)) => reply.broken.push(call.reason),
                _ => {}
            }
        }
        reply.warnings =
            reply.calls.iter().filter_map(|call| constraint.warning(&call.name)).map(|it| it.message).collect();
        Some(reply)
    }

    fn spell(&self, text: &str) -> Vec<u32> {
        self.speller.spell_markup(&self.tokenizer, text).unwrap()
    }

    /// The reply of a model that wants to write `text` and end.
    fn recite(&self, options: &ReplyOptions, text: &str) -> Option<Reply> {
        let mut tokens = self.spell(&format!("{text}{END}")).into_iter();
        self.reply(options, |_| tokens.next().unwrap()).filter(|_| tokens.len() <= 1)
    }

    /// The reply of a model that writes as much of `start` as it may, and then anything. It likes tokens that close.
    fn ramble(&self, options: &ReplyOptions, start: &str, random: &mut Rng) -> Reply {
        let mut start = self.spell(start).into_iter();
        let closers = ["\"", "'", "}", "]", "]]>", ")", ",", "\n</parameter>", "</param>", "</arg_value>", "<|\"|>"];
        let closers = closers.iter().chain(&["</parameter>", "</｜DSML｜parameter>", END]);
        let closers: Vec<_> =
            closers.map(|text| self.spell(text)).chain([self.spell(self.reasoning.close())]).collect();
        let choose = |mask: &TokenMask| {
            if start.len() == 0 && random.u8(..3) == 0 {
                start = closers[random.usize(..closers.len())].clone().into_iter();
            }
            start.next().filter(|&token| mask.allows(token)).unwrap_or_else(|| {
                start = Vec::new().into_iter();
                random.choice((0..self.size as u32).filter(|&token| mask.allows(token)).collect::<Vec<_>>()).unwrap()
            })
        };
        self.reply(options, choose).unwrap()
    }

    /// What the model writes of `calls`. The prompt of one format has written the first marker.
    fn written(&self, calls: &[ToolCall]) -> String {
        let text = self.format.write(calls);
        match self.format.place {
            Place::Recipient(_) => text[self.format.marker.len()..].to_owned(),
            _ => text,
        }
    }
}

fn vocabulary_file(kind: Kind, ordinary: &[Vec<u8>], added: &[&str]) -> (&'static str, Value) {
    if kind == Kind::Tekken {
        let vocab =
            (0..).zip(ordinary).map(|(rank, it)| json!({"rank": rank, "token_bytes": BASE64_STANDARD.encode(it)}));
        let controls = (0..).zip(added).map(|(rank, text)| json!({"rank": rank, "token_str": text}));
        let config = json!({"pattern": r"\s+|\S+", "version": "v13", "default_num_special_tokens": added.len(),
                            "default_vocab_size": added.len() + ordinary.len()});
        let file =
            json!({"config": config, "vocab": Value::from_iter(vocab), "special_tokens": Value::from_iter(controls)});
        return ("tekken.json", file);
    }
    // GPT-2's alphabet moves the bytes that do not print to U+0100 and on.
    let prints = |byte: u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let letter = |&byte: &u8| match prints(byte) {
        true => char::from(byte),
        false => char::from_u32(256 + (0..byte).filter(|&other| !prints(other)).count() as u32).unwrap(),
    };
    let spelling = |bytes: &Vec<u8>| match (kind, &bytes[..]) {
        (Kind::ByteLevel, _) => bytes.iter().map(letter).collect(),
        (_, [byte]) => format!("<0x{byte:02X}>"),
        _ => str::from_utf8(bytes).unwrap().replace(' ', "▁"),
    };
    let vocab: Map<_, _> = ordinary.iter().map(spelling).zip((0..).map(Value::from)).collect();
    let added = Value::from_iter((vocab.len()..).zip(added).map(|(id, text)| json!({"id": id, "content": text})));
    let model = json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": kind == Kind::Pieces});
    let step = match kind {
        Kind::ByteLevel => {
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true})
        }
        _ => json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}),
    };
    ("tokenizer.json", json!({"added_tokens": added, "model": model, "pre_tokenizer": step, "decoder": step}))
}

fn options(tools: Vec<Tool>, tool_choice: ToolChoice, schema: Option<Value>) -> ReplyOptions {
    let mut options = ReplyOptions::default();
    (options.tools, options.tool_choice, options.schema) = (tools, tool_choice, schema);
    options
}

fn tools() -> Vec<Tool> {
    let span = json!({"type": "object", "required": ["from"], "properties": {
        "from": {"type": "integer", "minimum": 1, "maximum": 20}, "inner": {"$ref": "#/$defs/span"}}});
    let edit = json!({"type": "object", "$defs": {"span": span}, "required": ["path", "mode"], "properties": {
        "dry": {"type": "boolean"},
        "path": {"type": "string", "pattern": r"^[a-z]{1,4}\.rs$"},
        "text": {"type": "string"},
        "mode": {"enum": ["add", "add more"]},
        "limit": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 9}, {"type": "null"}]},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2}}});
    vec![Tool::new("edit", "", edit), Tool::new("edit_none", "", json!({"type": "object", "properties": {}}))]
}

/// The schemas of [`tools`] again, as code.
fn is_valid(call: &ToolCall) -> bool {
    fn is_span(span: &Value) -> bool {
        span["from"].as_u64().is_some_and(|from| (1..=20).contains(&from)) && span.get("inner").is_none_or(is_span)
    }
    let is_stem = |stem: &str| (1..=4).contains(&stem.len()) && stem.bytes().all(|byte| byte.is_ascii_lowercase());
    let is_argument = |(key, value): (&String, &Value)| match key.as_str() {
        "dry" => value.is_boolean(),
        "path" => value.as_str().and_then(|path| path.strip_suffix(".rs")).is_some_and(is_stem),
        "text" => value.is_string(),
        "mode" => value == "add" || value == "add more",
        "limit" => value.is_null() || value.as_u64().is_some_and(|limit| (5..=9).contains(&limit)),
        "spans" => value.as_array().is_some_and(|spans| spans.len() <= 2 && spans.iter().all(is_span)),
        _ => false,
    };
    let arguments = call.arguments.as_object().unwrap();
    match call.name.as_str() {
        "edit" => arguments.iter().all(is_argument) && ["path", "mode"].iter().all(|&key| arguments.contains_key(key)),
        name => name == "edit_none" && arguments.is_empty(),
    }
}

fn every_model() -> impl Iterator<Item = (Model, String)> {
    let pairs = FORMATS.iter().flat_map(|format| KINDS.map(|kind| (kind, format)));
    pairs.map(|(kind, format)| (Model::new(kind, format), format!("{} in {kind:?}", format.name)))
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall::new("123456789", name, arguments)
}

/// Kimi's ids are short numbers.
fn for_format(model: &Model, mut call: ToolCall) -> ToolCall {
    call.id.truncate(if model.format.name == "Kimi K2" { 1 } else { 9 });
    call
}

#[test]
fn whatever_a_model_samples_under_the_mask_is_a_valid_call() {
    let random = &mut Rng::with_seed(1);
    for (model, what) in every_model() {
        let marker = &model.written(&[call("edit_none", json!({}))]);
        let marker = &marker[..marker.find("_none").unwrap()];
        for (choice, start) in [
            (ToolChoice::Required, String::new()),
            (ToolChoice::Required, model.reasoning.opening()),
            (ToolChoice::Named("edit".into()), String::new()),
            (ToolChoice::Auto, marker.to_owned()),
        ] {
            // Where a name tells a call from text, the model has yet to make up its mind.
            if choice == ToolChoice::Auto && matches!(model.format.place, Place::AnswerStart | Place::Recipient(_)) {
                continue;
            }
            let reply = model.ramble(&options(tools(), choice.clone(), None), &start, random);
            let is_named = |call: &ToolCall| call.name == "edit" || !matches!(choice, ToolChoice::Named(_));
            assert!(reply.calls.iter().all(|call| is_valid(call) && is_named(call)), "{what}: {}", reply.text);
            let is_clean = reply.broken.is_empty() && reply.warnings.is_empty() && reply.answer.trim().is_empty();
            assert!(is_clean && !reply.calls.is_empty(), "{what}, {choice:?}: {reply:?}");
        }
    }
}

#[test]
fn a_valid_call_can_be_written_with_its_keys_in_any_order_and_an_invalid_one_cannot() {
    let text = " two\nlines, \"é\" \\ <b> ]] {\n";
    let spans = json!([{"inner": {"from": 20}, "from": 1}]);
    let valid = [
        json!({"mode": "add more", "spans": spans, "text": text, "limit": null, "path": "a.rs", "dry": true}),
        json!({"path": "main.rs", "text": "", "mode": "add", "limit": 7, "spans": []}),
    ];
    let with = |key: &str, value: Value| {
        let mut arguments = valid[1].clone();
        arguments[key] = value;
        arguments
    };
    let invalid =
        [json!({"path": "a.rs"}), with("path", "a.c".into()), with("limit", 4.into()), with("other", 1.into())];
    let auto = options(tools(), ToolChoice::Auto, None);
    for (model, what) in every_model() {
        let edit = |arguments: &Value| for_format(&model, call("edit", arguments.clone()));
        let mut calls = vec![edit(&valid[0]), for_format(&model, call("edit_none", json!({}))), edit(&valid[1])];
        calls.truncate(if model.format.separator.is_some() { 3 } else { 1 });
        let written = model.written(&calls);
        let reply = model.recite(&auto, &written).unwrap_or_else(|| panic!("{what}: {written}"));
        let found = reply.calls.iter().map(|call| (&call.name, &call.arguments));
        assert!(found.eq(calls.iter().map(|call| (&call.name, &call.arguments))), "{what}: {reply:?}");
        assert!(reply.warnings.is_empty(), "{what}: {reply:?}");
        for arguments in &invalid {
            assert!(model.recite(&auto, &model.written(&[edit(arguments)])).is_none(), "{what}: {arguments}");
        }
    }
}

#[test]
fn no_call_can_begin_where_none_is_allowed_or_name_another_tool() {
    let (none, auto) = (options(tools(), ToolChoice::None, None), options(tools(), ToolChoice::Auto, None));
    for (model, what) in every_model().filter(|it| matches!(it.0.format.place, Place::Answer | Place::Header)) {
        let written = |name| model.written(&[for_format(&model, call(name, json!({})))]);
        assert!(model.recite(&none, &written("edit_none")).is_none(), "{what}");
        assert!(model.recite(&auto, &written("x")).is_none(), "{what}");
        assert_eq!(model.recite(&none, "a < b, to = f").unwrap().answer, "a < b, to = f", "{what}");
    }
}

#[test]
fn the_trie_is_not_built_until_a_call_begins() {
    let (model, auto) = (Model::new(Kind::Pieces, &HERMES), options(tools(), ToolChoice::Auto, None));
    model.recite(&auto, "<think>a <tool_call> b</think>Plain <text>.").unwrap();
    assert!(model.trie.0.get().is_none());
    model.recite(&auto, &model.written(&[call("edit_none", json!({}))])).unwrap();
    assert!(model.trie.0.get().is_some());
}

#[test]
fn a_tool_whose_schema_cannot_be_enforced_stays_usable_with_a_warning() {
    let property = |schema: Value| json!({"type": "object", "properties": {"a": schema, "n": {"type": "integer"}}});
    let both = json!({"allOf": [{"type": "string"}, {"minLength": 1}]});
    for (format, schema, named, is_rest_enforced) in [
        (&HERMES, property(json!({"type": "string", "format": "iri"})), "`format` at #/properties/a is \"iri\"", true),
        (&HERMES, property(json!({"not": {"type": "null"}})), "`not` at #/properties/a", true),
        (&QWEN_CODER, property(both), "`allOf` cannot be enforced in this model's call format", true),
        (&HERMES, json!({"patternProperties": {"a": true, "aa": true}}), "patternProperty", false),
        (&HERMES, json!({"type": "string"}), "allows no object", false),
    ] {
        let model = Model::new(Kind::Pieces, format);
        let auto = options([tools(), vec![Tool::new("odd", "", schema)]].concat(), ToolChoice::Auto, None);
        let recite = |name, arguments| model.recite(&auto, &model.written(&[call(name, arguments)]));
        let reply = recite("odd", json!({"a": "b", "n": 1})).unwrap();
        assert!(reply.calls.len() == 1 && reply.warnings[0].contains(named), "{reply:?}");
        assert_eq!(recite("odd", json!({"n": true})).is_none(), is_rest_enforced, "{named}");
        assert!(recite("edit", json!({})).is_none() && recite("edit_none", json!({})).unwrap().warnings.is_empty());
    }
}

#[test]
fn an_answer_beside_tools_is_valid_or_a_valid_call() {
    let schema = json!({"type": "object", "properties": {"n": {"enum": [1, "é"]}}, "required": ["n"]});
    let (options, random) = (options(tools(), ToolChoice::Auto, Some(schema)), &mut Rng::with_seed(2));
    for (model, what) in every_model() {
        let calls = model.written(&[for_format(&model, call("edit_none", json!({})))]);
        let reasoning = model.reasoning.opening() + "So" + model.reasoning.close() + model.reasoning.next_turn();
        let (opening, starts) = match model.format.place {
            Place::Recipient(user) => (user, vec![""]),
            _ => (model.reasoning.answer_opening(), vec!["", &reasoning]),
        };
        let answer = format!("{opening}{{\"n\": \"é\"}}");
        for start in starts {
            let recite =
                |text| model.recite(&options, &format!("{start}{text}")).unwrap_or_else(|| panic!("{what}: {text}"));
            assert_eq!((recite(&calls).calls.len(), &*recite(&answer).answer), (1, "{\"n\": \"é\"}"), "{what}");
            let reply = model.ramble(&options, start, random);
            let answer = serde_json::from_str::<Value>(&reply.answer).ok();
            let is_answer = answer.is_some_and(|it| it == json!({"n": 1}) || it == json!({"n": "é"}));
            assert!(is_answer || !reply.calls.is_empty(), "{what}: {reply:?}");
            assert!(reply.calls.iter().all(is_valid) && reply.broken.is_empty(), "{what}: {reply:?}");
        }
    }
}

#[test]
fn the_token_that_ends_the_reasoning_cannot_begin_an_invalid_answer() {
    let model = Model::new(Kind::ByteLevel, &HERMES);
    let options = options(Vec::new(), ToolChoice::Auto, Some(json!({"type": "object"})));
    assert_eq!(model.recite(&options, "<think>a>x</think>{}").unwrap().answer, "{}");
    let tokens = model.spell("<think>a</think>x");
    let mut rest = tokens.iter().copied();
    assert_eq!(model.tokenizer.label(tokens[tokens.len() - 1]), ">x");
    assert!(model.reply(&options, |_| rest.next().unwrap()).is_none());
}

/// The verdicts are those of JSON Schema, RFC 3339 and ECMA-262, which llguidance alone does not all reach.
#[test]
fn an_answer_can_be_a_valid_value_and_cannot_be_an_invalid_one() {
    let string = |keyword: &str, value: &str| json!({"type": "string", keyword: value});
    let kind = |name: &str| json!({"type": "object", "properties": {"k": {"const": name}}, "required": ["k"]});
    let union = json!({"oneOf": [{"$ref": "#/$defs/a~1b"}, {"$ref": "#/$defs/c%20d"}], "$defs": {"a/b": kind("a"), "c d": kind("c")}});
    let joined = json!({"allOf": [kind("a"), {"properties": {"n": {"type": "integer"}}, "required": ["n"]}]});
    let old =
        json!({"$schema": "http://json-schema.org/draft-04/schema#", "const": [1], "items": [{"type": "integer"}]});
    let open = json!({"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "string"}});
    let model = Model::new(Kind::Tekken, &HERMES);
    for (schema, valid, invalid) in [
        (
            string("format", "date"),
            r#""2024-02-29" ; "2000-02-29" ; "1999-12-31""#,
            r#""2023-02-29" ; "1900-02-29" ; "2024-04-31""#,
        ),
        (
            string("format", "date-time"),
            r#""2025-03-14T10:00:00.5+01:00""#,
            r#""2025-03-14T10:00:60Z" ; "2025-03-14T10:00:00""#,
        ),
        (
            string("format", "uri"),
            r#""https://u@[::1]:80/a%20b?c=d#e" ; "urn:a:b""#,
            r#""/a" ; "http://a b" ; "a:%zz""#,
        ),
        (string("format", "email"), r#""a.b+c@d.org""#, r#""a..b@d.org" ; "a""#),
        (string("format", "hostname"), r#""a-b.example""#, r#""-a" ; "a..b""#),
        (string("format", "ipv6"), r#""::" ; "1:2:3:4:5:6:7::" ; "fe80::1""#, r#""1::2::3" ; "1:2:3:4::5:6:7:8""#),
        (string("pattern", r"a.\s[[&]"), r#""xab [y" ; "a-\n&""#, r#""a\r [" ; "ab ]""#),
        (json!({"type": "string", "maxLength": 1}), r#""\u00e9" ; "\ud83e\udd80" ; "é""#, r#""ab" ; "\ud83e""#),
        (json!({"type": "integer", "format": "uint8", "maximum": u64::MAX}), "0 ; 255", "256 ; -1 ; 1.5"),
        (union, r#"{"k": "a"} ; {"k":"c"}"#, r#"{"k": "b"} ; {}"#),
        (joined, r#"{"k": "a", "n": 1}"#, r#"{"k": "a"} ; {"k": "a", "n": "1"}"#),
        (old, "[1]", "[2]"),
        (open, r#"{"a":1,"b":"é\n"}"#, r#"{"a":1,"\u0061":"x"}"#),
        (json!({"x-guidance": {"whitespace_pattern": "x"}, "type": "array"}), "[\n  1\n]", "[x1]"),
    ] {
        let options = options(Vec::new(), ToolChoice::Auto, Some(schema.clone()));
        for (texts, is_valid) in [(valid, true), (invalid, false)] {
            for text in texts.split(" ; ") {
                assert_eq!(model.recite(&options, text).is_some(), is_valid, "{text} by {schema}");
            }
        }
    }
}

#[test]
fn white_space_cannot_run_on() {
    let schema = json!({"type": "array", "items": {"type": "object", "properties": {"a": {"type": "null"}}}});
    let random = &mut Rng::with_seed(3);
    for (mut model, what) in every_model().step_by(4) {
        model.may_reason = false;
        for options in [
            options(Vec::new(), ToolChoice::Auto, Some(schema.clone())),
            options(tools()[1..].into(), ToolChoice::Required, None),
        ] {
            let (labels, mut run): (Vec<_>, _) =
                ((0..model.size as u32).map(|id| model.tokenizer.label(id)).collect(), 0);
            let prefers_space = |mask: &TokenMask| {
                let allowed = (0..model.size as u32).filter(|&id| mask.allows(id));
                let (spaces, others): (Vec<_>, Vec<_>) = allowed.partition(|&id| labels[id as usize].trim().is_empty());
                run = if spaces.is_empty() { 0 } else { run + 1 };
                assert!(run <= 3 * 43, "{what}");
                random.choice(if spaces.is_empty() { others } else { spaces }).unwrap()
            };
            model.reply(&options, prefers_space).unwrap();
        }
    }
}

#[test]
fn a_call_that_the_parser_may_read_otherwise_than_the_grammar_has_a_warning() {
    let property = |schema: Value| json!({"type": "object", "properties": {"k": schema}});
    let zip = json!({"type": "string", "pattern": "^[0-9]{5}$"});
    let model = Model::new(Kind::Pieces, &QWEN_CODER);
    for (schema, named) in [
        (property(json!({"anyOf": [zip, {"type": "integer", "maximum": -5}]})), Some("`type`")),
        (json!({"anyOf": [property(zip.clone()), property(json!({"type": "integer"}))]}), Some("`type`")),
        (property(json!({"enum": ["a", "90210"], "minLength": 3})), Some("`minLength`")),
        (json!({"properties": {"k": zip, "a>b": true}, "required": ["a>b"]}), Some("`properties`")),
        (property(json!({"anyOf": [zip, {"type": "null"}]})), None),
    ] {
        let auto = options(vec![Tool::new("odd", "", schema)], ToolChoice::Auto, None);
        let reply = model.recite(&auto, &model.written(&[call("odd", json!({"k": "90210"}))])).unwrap();
        assert_eq!((reply.calls.len(), reply.warnings.len()), (1, usize::from(named.is_some())), "{reply:?}");
        assert!(named.is_none_or(|named| reply.warnings[0].contains(named)), "{reply:?}");
    }

    let model = Model::new(Kind::Pieces, &crate::text::calls::LLAMA_3);
    let any_object = options(tools(), ToolChoice::Auto, Some(json!({"type": "object"})));
    let reply = model.recite(&any_object, &model.written(&[call("edit", json!({}))])).unwrap();
    assert!(reply.warnings[0].contains("An answer can have the form"), "{reply:?}");
}

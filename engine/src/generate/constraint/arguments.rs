//! The grammar of a call's arguments, in each syntax that models write them in.
//!
//! llguidance compiles schemas only to JSON, and only with keys in the schema's order. A model that skipped an optional
//! argument could then never add it. So objects and lists are built here, and llguidance gets the values inside them.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, MAYBE_SPACE, NO_TEXT, literal, sequence};
use super::schema::{APPLICATORS, Schema, Types, constants, list, pattern};
use super::vocabulary::Span;
use crate::text::calls::{Body, CDATA, GEMMA_QUOTE, Tags};

/// A rule's parameter has 64 bits, one for each key that has been written. The last is kept clear.
const TRACKED_KEYS: usize = 63;

const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// The keywords of objects and lists that only llguidance's own compiler follows.
const JSON_ONLY: [&str; 4] = ["patternProperties", "minProperties", "maxProperties", "prefixItems"];
/// The other keywords that may rule out some values of an `enum`.
#[rustfmt::skip]
const LIMITS: [&str; 9] = [
    "minLength", "maxLength", "pattern", "items", "minItems", "maxItems", "properties", "required",
    "additionalProperties",
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Syntax {
    Json,
    /// JSON, or Python's literals.
    Python,
    Gemma,
    /// The arguments of a Python call.
    Keywords,
    /// Arguments between tags.
    Tagged,
    /// The string of a tagged argument, with the tag that ends it.
    Bare,
}

pub struct Arguments<'a, 'lark> {
    lark: &'a mut Lark<'lark>,
    schema: &'a Schema,
    tags: Option<&'a Tags>,
    /// The rule of each definition. The schema that allows anything has no index.
    rules: HashMap<(Option<usize>, Types, Syntax), String>,
    /// The types that each bare argument has where the schema first describes it.
    bare_types: HashMap<String, Types>,
    /// The keywords that this syntax leaves out.
    unenforced: BTreeSet<&'static str>,
}

impl<'a, 'lark> Arguments<'a, 'lark> {
    /// Returns the rule for the arguments, unless `schema` allows none, and the keywords that it leaves out.
    pub fn write(lark: &'a mut Lark<'lark>, schema: &'a Schema, body: &'a Body) -> (Option<String>, Vec<&'static str>) {
        let (syntax, tags) = match body {
            Body::Json => (Syntax::Json, None),
            Body::Gemma => (Syntax::Gemma, None),
            Body::Python => (Syntax::Keywords, None),
            Body::Tagged(tags) => (Syntax::Tagged, Some(tags)),
        };
        let mut arguments =
            Self { lark, schema, tags, rules: HashMap::new(), bare_types: HashMap::new(), unenforced: BTreeSet::new() };
        let rule = arguments.value(&schema.root, Types::OBJECT, syntax);
        (rule, arguments.unenforced.into_iter().collect())
    }

    /// The rule for those values of `node` that have one of `types`, or `None` if there are none.
    fn value(&mut self, node: &Value, types: Types, syntax: Syntax) -> Option<String> {
        let types = types & self.schema.types(node);
        if types == Types::NONE {
            return None;
        }
        let Some(keywords) = node.as_object().filter(|keywords| !keywords.is_empty()) else {
            return Some(self.shared(None, &json!({"type": Types::ALL.names()}), types, syntax));
        };
        // `types` stands for a `type` beside an applicator, but cannot say "integer".
        let is_integer = node["type"] == "integer" || list(&node["type"]).contains(&"integer".into());
        if keywords.len() == 1 + usize::from(keywords.contains_key("type") && !is_integer) {
            if let Some((index, target)) = self.schema.target(node) {
                return Some(self.shared(Some(index), target, types, syntax));
            }
            if let Some(branches) = node.get("anyOf") {
                let choices = list(branches).iter().filter_map(|branch| self.value(branch, types, syntax)).collect();
                return self.lark.one_of(choices);
            }
        }
        let mut left_out = APPLICATORS.into_iter().chain(JSON_ONLY).filter(|&it| keywords.contains_key(it)).peekable();
        let is_json = matches!(syntax, Syntax::Json | Syntax::Python);
        let is_scalar = (Types::NULL | Types::BOOLEAN | Types::NUMBER).contains(types);
        if (is_json || is_scalar) && (left_out.peek().is_some() || constants(node).is_some()) {
            return Some(self.lark.json(self.schema.standalone(node, types)));
        }
        self.unenforced.extend(left_out);
        let choices = match constants(node) {
            Some(_) if matches!(syntax, Syntax::Keywords | Syntax::Tagged) => {
                self.unenforced.insert(if keywords.contains_key("const") { "const" } else { "enum" });
                self.by_type(node, types, syntax)
            }
            Some(values) => {
                let beside = LIMITS.into_iter().chain(NUMBER_KEYWORDS);
                let beside = beside.chain(keywords.contains_key("const").then_some("enum"));
                self.unenforced.extend(beside.filter(|&it| keywords.contains_key(it)));
                values.iter().filter(|it| types.contains(Types::of(it))).map(|it| self.constant(it, syntax)).collect()
            }
            None => self.by_type(node, types, syntax),
        };
        self.lark.one_of(choices)
    }

    /// As [`Self::value`], for a schema that may contain itself.
    fn shared(&mut self, index: Option<usize>, node: &Value, types: Types, syntax: Syntax) -> String {
        if let Some(name) = self.rules.get(&(index, types, syntax)) {
            return name.clone();
        }
        let name = self.lark.declare();
        self.rules.insert((index, types, syntax), name.clone());
        let body = self.value(node, types, syntax);
        // A rule that only refers to itself matches nothing.
        self.lark.define(&name, body.as_ref().unwrap_or(&name));
        name
    }

    fn by_type(&mut self, node: &Value, types: Types, syntax: Syntax) -> Vec<String> {
        let mut choices = Vec::new();
        let words =
            [(Types::NULL, "null", "None"), (Types::BOOLEAN, "true", "True"), (Types::BOOLEAN, "false", "False")];
        for (_, json, python) in words.into_iter().filter(|word| types.contains(word.0)) {
            choices.push(literal(json));
            choices.extend((syntax == Syntax::Python).then(|| literal(python)));
        }
        if types.contains(Types::NUMBER) {
            choices.push(self.number(node));
        }
        if types.contains(Types::STRING) {
            choices.push(self.string(node, syntax));
        }
        if types.contains(Types::ARRAY) {
            choices.extend(self.array(node, syntax));
        }
        if types.contains(Types::OBJECT) {
            choices.extend(self.object(node, syntax));
        }
        choices
    }

    /// A value of `const` or `enum`, in a syntax that is not JSON.
    fn constant(&mut self, value: &Value, syntax: Syntax) -> String {
        let joined = |parts: Vec<String>| parts.join(" \",\" ");
        match value {
            Value::String(text) => self.unescaped(literal(text), syntax),
            Value::Array(items) => {
                format!("\"[\" {} \"]\"", joined(items.iter().map(|item| self.constant(item, syntax)).collect()))
            }
            Value::Object(members) => {
                let member =
                    |(key, value): (&String, _)| format!("{} \":\" {}", literal(key), self.constant(value, syntax));
                format!("\"{{\" {} \"}}\"", joined(members.iter().map(member).collect()))
            }
            _ => literal(&value.to_string()),
        }
    }

    fn number(&mut self, node: &Value) -> String {
        let mut bounds = only(node, &NUMBER_KEYWORDS);
        let names = if node["type"].is_string() { std::slice::from_ref(&node["type"]) } else { list(&node["type"]) };
        let is_integer = !names.is_empty() && !names.contains(&"number".into());
        if bounds == json!({}) {
            // JSON's grammar has numbers, such as 1e999, that its parsers refuse.
            let rest = if is_integer { "" } else { r"(?:\.[0-9]{1,30})?(?:[eE][+-]?[0-9]{1,2})?" };
            return self.lark.terminal(format!("/-?(?:0|[1-9][0-9]{{0,19}}){rest}/"));
        }
        bounds["type"] = if is_integer { "integer" } else { "number" }.into();
        self.lark.json(bounds)
    }

    fn string(&mut self, node: &Value, syntax: Syntax) -> String {
        let mut limits = only(node, &["minLength", "maxLength", "pattern"]);
        if matches!(syntax, Syntax::Json | Syntax::Python) {
            let has_single_quotes = syntax == Syntax::Python && limits == json!({});
            limits["type"] = "string".into();
            let double = self.lark.json(limits);
            return if has_single_quotes {
                format!(r#"{double} | /'(?:[^'\\\x00-\x1F]|\\['"\\nrt])*'/"#)
            } else {
                double
            };
        }
        let (least, most) = (node["minLength"].as_u64().unwrap_or(0), node["maxLength"].as_u64());
        let mut text = format!("/(?s:.{{{least},{}}})/", most.map_or(String::new(), |most| most.to_string()));
        if let Some(found) = node["pattern"].as_str() {
            text = format!("{text} & {}", pattern::terminal(found));
        }
        self.unescaped(text, syntax)
    }

    /// A string without escapes, which matches the terminal `text` and lasts until its closing marker.
    fn unescaped(&mut self, text: String, syntax: Syntax) -> String {
        let tags = self.tags.filter(|_| syntax == Syntax::Bare);
        let (open, close) = tags.map_or((GEMMA_QUOTE, GEMMA_QUOTE), |tags| ("", tags.after_value));
        let without = |marker: &str| format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(marker));
        let spans = self.lark.spans(close);
        let mut body = match spans.iter().any(|span| matches!(span, Span::Special(_))) {
            true => format!("({text})"),
            false => format!("({text} & {})", without(close.trim())),
        };
        if tags.is_some_and(|tags| tags.cdata) {
            let [start, end] = CDATA.map(literal);
            body = format!("({body} & ~({start} {ANY_TEXT}) | {start} ({text} & {}) {end})", without(CDATA[1]));
        }
        // The text that starts the closing marker belongs to the terminal, or the string would swallow it.
        let (leading, rest) = spans.split_at(usize::from(matches!(spans.first(), Some(Span::Text(_)))));
        let terminal = self.lark.terminal(format!("{body} {}", sequence(leading)));
        format!("{} {terminal} {}", self.lark.exact(open), sequence(rest))
    }

    fn array(&mut self, node: &Value, syntax: Syntax) -> Option<String> {
        let (least, most) = (node["minItems"].as_u64().unwrap_or(0), node["maxItems"].as_u64());
        let space = if syntax == Syntax::Gemma { "" } else { MAYBE_SPACE };
        let items = node.get("items").filter(|_| node.get("prefixItems").is_none()).unwrap_or(&Value::Bool(true));
        let mut choices = Vec::from_iter((least == 0).then(|| "\"[\" \"]\"".to_owned()));
        if most.is_none_or(|most| most >= least.max(1))
            && let Some(item) = self.value(items, Types::ALL, syntax)
        {
            let more = format!("{},{}", least.max(1) - 1, most.map_or(String::new(), |most| (most - 1).to_string()));
            choices.push(format!("\"[\" {space} {item} (\",\" {space} {item}){{{more}}} {space} \"]\""));
        }
        self.lark.one_of(choices)
    }

    /// An object whose keys may come in any order, each at most once.
    fn object(&mut self, node: &Value, syntax: Syntax) -> Option<String> {
        let additional = node.get("additionalProperties").filter(|_| node.get("patternProperties").is_none());
        let additional = additional.unwrap_or(&Value::Bool(true));
        let mut required: BTreeSet<&str> = list(&node["required"]).iter().filter_map(Value::as_str).collect();
        let listed = node["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        let mut keys: Vec<&str> =
            required.iter().copied().chain(listed.map(String::as_str).filter(|key| !required.contains(key))).collect();
        if !keys.iter().all(|key| self.can_write(key, syntax)) {
            self.unenforced.insert("properties");
            keys.retain(|key| self.can_write(key, syntax));
            required.retain(|key| self.can_write(key, syntax));
        }
        if required.len() > TRACKED_KEYS {
            self.unenforced.insert("required");
        }
        let spelled = |key: &str| match syntax {
            Syntax::Json | Syntax::Python => literal(&Value::from(key).to_string()),
            _ => literal(key),
        };

        let (next, more) = (self.lark.declare(), self.lark.declare());
        let (mut members, mut tracked, mut is_open) = (Vec::new(), 0, false);
        for &key in &keys {
            let Some(member) = self.member(&spelled(key), node["properties"].get(key).unwrap_or(additional), syntax)
            else {
                if required.contains(key) {
                    return None;
                }
                continue;
            };
            if tracked < TRACKED_KEYS {
                members.push(format!("{member} {more}::set_bit({tracked}) %if bit_clear({tracked})"));
                tracked += 1;
            } else {
                members.push(format!("{member} {more}::_"));
                is_open = true;
            }
        }
        let first_are_written = |count: usize| match count {
            0 => format!("bit_clear({TRACKED_KEYS})"),
            _ => format!("is_ones([0:{count}])"),
        };
        let may_end = first_are_written(required.len().min(TRACKED_KEYS));
        // Other keys follow the required ones, or a model that forgot one of those would invent others without end.
        if self.schema.types(additional) != Types::NONE {
            let mut other_key = syntax.any_key().to_owned();
            if !keys.is_empty() {
                other_key += &format!(" & ~({})", keys.iter().map(|key| spelled(key)).collect::<Vec<_>>().join(" | "));
            }
            let other_key = self.lark.terminal(other_key);
            if let Some(member) = self.member(&other_key, additional, syntax) {
                members.push(format!("{member} {more}::_ %if {may_end}"));
                is_open = true;
            }
        }

        let [open, space, comma, close] = syntax.punctuation();
        let mut choices = Vec::from_iter(required.is_empty().then(|| format!("{open} {close}")));
        if !members.is_empty() {
            let may_go_on = if is_open { first_are_written(0) } else { format!("not({})", first_are_written(tracked)) };
            self.lark.define(&format!("{next}::_"), &members.join(" | "));
            let body = format!("{space} {close} %if {may_end} | {comma} {space} {next}::_ %if {may_go_on}");
            self.lark.define(&format!("{more}::_"), &body);
            choices.push(format!("{open} {space} {next}::0x0"));
        }
        self.lark.one_of(choices)
    }

    /// Whether the parser reads `key` back as it is. Only JSON has escapes for what ends a key.
    fn can_write(&self, key: &str, syntax: Syntax) -> bool {
        let ends_key = |character: char| match syntax {
            Syntax::Gemma => ":,}".contains(character),
            Syntax::Keywords => "=,)".contains(character),
            _ => self.tags.is_some_and(|tags| tags.before_string.starts_with(character)),
        };
        matches!(syntax, Syntax::Json | Syntax::Python)
            || (!key.is_empty() && key.trim() == key && !key.contains(ends_key))
    }

    /// Notes if the parser may read a bare string of `key` as a value of another type that `node` does not allow. It
    /// looks only at types, and at those of all branches.
    fn note_bare(&mut self, key: &str, node: &Value) {
        let types = self.schema.types(node);
        let first = *self.bare_types.entry(key.to_owned()).or_insert(types);
        let has_limits = node.as_object().is_some_and(|keywords| keywords.keys().any(|keyword| keyword != "type"));
        let is_mixed = has_limits && !(Types::STRING | Types::NULL).contains(types);
        if (first | types).contains(Types::STRING) && (is_mixed || first != types) {
            self.unenforced.insert("type");
        }
    }

    /// The rule for one `key` of an object, with a value of `node`.
    fn member(&mut self, key: &str, node: &Value, syntax: Syntax) -> Option<String> {
        let body = match syntax {
            Syntax::Json | Syntax::Python => {
                format!("{key} \":\" {MAYBE_SPACE} {}", self.value(node, Types::ALL, syntax)?)
            }
            Syntax::Gemma => format!("{key} \":\" {}", self.value(node, Types::ALL, syntax)?),
            Syntax::Keywords => format!("{key} \"=\" {}", self.value(node, Types::ALL, Syntax::Python)?),
            Syntax::Tagged | Syntax::Bare => {
                let tags = self.tags?;
                let string = self.value(node, Types::STRING, Syntax::Bare);
                let other = self.value(node, Types::ALL.without(Types::STRING), Syntax::Python);
                if tags.before_string == tags.before_json && (string.is_some() || other.is_some()) {
                    self.note_bare(key, node);
                }
                let exact = |marker| self.lark.exact(marker);
                let string = string.map(|string| format!("{} {string}", exact(tags.before_string)));
                let other =
                    other.map(|other| format!("{} {other} {}", exact(tags.before_json), exact(tags.after_value)));
                let before_key = exact(tags.before_key);
                let value = self.lark.one_of(string.into_iter().chain(other).collect())?;
                format!("{before_key} {key} {value} {MAYBE_SPACE}")
            }
        };
        Some(self.lark.rule(body))
    }
}

impl Syntax {
    /// What opens an object, what may stand inside it, what parts its members, and what closes it.
    fn punctuation(self) -> [&'static str; 4] {
        match self {
            Self::Json | Self::Python => ["\"{\"", MAYBE_SPACE, "\",\"", "\"}\""],
            Self::Gemma => ["\"{\"", "", "\",\"", "\"}\""],
            Self::Keywords => ["\"(\"", MAYBE_SPACE, "\",\"", "\")\""],
            Self::Tagged | Self::Bare => [NO_TEXT, "", NO_TEXT, NO_TEXT],
        }
    }

    /// The terminal for a key that the schema does not list.
    fn any_key(self) -> &'static str {
        match self {
            Self::Json | Self::Python => r#"/"(?:[^"\\\x00-\x1F]|\\["\\nrt])*"/"#,
            Self::Gemma => r#"/[^:,{}\[\]()<>"'\s](?:[^:,{}\[\]()<>"'\n]{0,60}[^:,{}\[\]()<>"'\s])?/"#,
            Self::Keywords => "/[A-Za-z_][A-Za-z0-9_]{0,127}/",
            Self::Tagged | Self::Bare => "/[A-Za-z0-9_.-]{1,128}/",
        }
    }
}

/// The part of `node` that these `keywords` make up.
fn only(node: &Value, keywords: &[&str]) -> Value {
    keywords.iter().filter_map(|&keyword| Some((keyword, node.get(keyword)?.clone()))).collect()
}

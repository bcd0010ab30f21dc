//! The behaviour of Python that chat templates rely on, where minijinja differs.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Error, ErrorKind, Output, State, Value};

/// Python also counts the four separator controls as white space.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Jinja's test `iterable`. It also serves for `sequence`, as Jinja counts strings and maps among sequences.
pub fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Formats a value as a template prints it. A list can hold another many times over, so each piece consumes fuel.
pub fn text(state: &State<'_, '_>, value: &Value) -> Result<String, Error> {
    struct Metered<'a, 'b, 'c>(&'a State<'b, 'c>, String);
    impl Write for Metered<'_, '_, '_> {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            self.0.consume_fuel(1 + piece.len() as u64 / 64).map(|()| self.1.push_str(piece)).map_err(|_| fmt::Error)
        }
    }
    let mut metered = Metered(state, String::new());
    let is_printed_as_is = value.is_undefined() || value.as_str().is_some();
    let written = if is_printed_as_is { write!(metered, "{value}") } else { repr(&mut metered, value, 0) };
    written.map(|()| metered.1).map_err(|_| ErrorKind::OutOfFuel.into())
}

/// Python's `repr`, with which some templates write a tool. minijinja's differs only in the exponents of floats.
fn repr(out: &mut impl Write, value: &Value, depth: usize) -> fmt::Result {
    let is_list = value.kind() == ValueKind::Seq && value.downcast_object_ref::<Tuple>().is_none();
    let is_map = value.kind() == ValueKind::Map;
    if value.is_number() {
        return out.write_str(&number(value));
    }
    if !(is_list || is_map) || depth == Json::MAX_DEPTH {
        return write!(out, "{value:?}");
    }
    out.write_char(if is_map { '{' } else { '[' })?;
    for (index, member) in value.try_iter().into_iter().flatten().enumerate() {
        out.write_str(if index > 0 { ", " } else { "" })?;
        repr(out, &member, depth + 1)?;
        if is_map {
            out.write_str(": ")?;
            repr(out, &value.get_item(&member).unwrap_or_default(), depth + 1)?;
        }
    }
    out.write_char(if is_map { '}' } else { ']' })
}

pub fn print(out: &mut Output<'_>, state: &mut State<'_, '_>, value: &Value) -> Result<(), Error> {
    let plain = if value.as_object().is_some() { &text(state, value)?.into() } else { value };
    minijinja::escape_formatter(out, state, plain)
}

pub fn trim(state: &State<'_, '_>, value: &Value, characters: Option<&str>) -> Result<String, Error> {
    let text = text(state, value)?;
    let characters = characters.map(|set| set.chars().collect::<BTreeSet<_>>());
    let is_cut = |character| characters.as_ref().map_or(is_space(character), |set| set.contains(&character));
    Ok(text.trim_matches(is_cut).to_owned())
}

pub fn call_method(state: &mut State<'_, '_>, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let first = args.first().and_then(Value::as_str);
    // Fuel for the pieces is consumed before they are made.
    if let (Some(text), "split" | "rsplit" | "splitlines") = (value.as_str(), method) {
        let cuts = first.map_or_else(|| text.matches(is_space).count(), |separator| text.matches(separator).count());
        state.consume_fuel(cuts as u64)?;
    }
    Ok(match (value.as_str(), method, first) {
        (Some(text), "strip", None) => text.trim_matches(is_space).into(),
        (Some(text), "lstrip", None) => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip", None) => text.trim_end_matches(is_space).into(),
        (Some(text), "removeprefix", Some(prefix)) => text.strip_prefix(prefix).unwrap_or(text).into(),
        (Some(text), "removesuffix", Some(suffix)) => text.strip_suffix(suffix).unwrap_or(text).into(),
        (Some(text), "partition", Some(separator)) => {
            let parts = text.split_once(separator).map_or([text, "", ""], |(left, right)| [left, separator, right]);
            parts.into_iter().collect()
        }
        (Some(text), "rpartition", Some(separator)) => {
            let parts = text.rsplit_once(separator).map_or(["", "", text], |(left, right)| [left, separator, right]);
            parts.into_iter().collect()
        }
        (Some(text), "rsplit", Some(separator)) => {
            let most = args.get(1).and_then(Value::as_usize).map_or(usize::MAX, |splits| splits.saturating_add(1));
            text.rsplitn(most, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    })
}

/// `json.dumps` as transformers offers it: keys in their order, and no escaping for HTML.
pub fn tojson(
    state: &State<'_, '_>,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.is_number() => Some(" ".repeat(indent.as_usize().unwrap_or(0).min(64))),
        indent => indent.as_ref().and_then(Value::as_str).map(str::to_owned),
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut json = Json { state, out: String::new(), indent, comma, colon, ascii, sort_keys };
    json.write(value, 0)?;
    Ok(json.out)
}

/// Python writes a float that is very large or very small with an exponent, of two digits at least.
fn number(value: &Value) -> String {
    let float = f64::try_from(value.clone()).ok().filter(|_| !value.is_integer());
    let scientific = float.map(|float| format!("{float:e}")).unwrap_or_default();
    match scientific.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) if !(-4..16).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => value.to_string(),
    }
}

struct Json<'a, 'b, 'c> {
    state: &'a State<'b, 'c>,
    out: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort_keys: bool,
}

impl Json<'_, '_, '_> {
    /// The limit on nesting, since a Jinja namespace can hold itself.
    const MAX_DEPTH: usize = 64;

    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        // A list can hold another many times over, so fuel is consumed as the work is done.
        let indent = self.indent.as_ref().map_or(0, |indent| 2 * depth * indent.len());
        let bytes = value.as_str().map_or(0, str::len) + self.comma.len() + self.colon.len() + indent;
        self.state.consume_fuel(2 + bytes as u64 / 4)?;
        match value.kind() {
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => self.out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.out.push_str(&number(value)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < Self::MAX_DEPTH => {
                self.nested(value, depth)?
            }
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("cannot write this {kind} as JSON"))),
        }
        Ok(())
    }

    fn nested(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let members = value.try_iter()?.map(|member| self.state.consume_fuel(1).map(|()| member));
        let mut members = members.collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sort_keys {
            members.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, member) in members.iter().enumerate() {
            if index > 0 {
                self.out.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                let key = if member.as_object().is_none() { member.to_string().into() } else { member.clone() };
                self.write(&key, depth + 1)?;
                self.out.push_str(&self.colon);
                self.write(&value.get_item(member)?, depth + 1)?;
            } else {
                self.write(member, depth + 1)?;
            }
        }
        if !members.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.out, "\\u{unit:04x}");
                }
            } else {
                self.out.push(character);
            }
        }
    }
}
